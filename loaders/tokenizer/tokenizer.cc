#include "loaders/tokenizer/tokenizer.h"

#include <optional>
#include <utility>

#include "base/status.h"
#include "loaders/input_file.h"
#include "loaders/tokenizer/added_tokens.h"
#include "loaders/tokenizer/bpe.h"
#include "loaders/tokenizer/byte_alphabet.h"
#include "loaders/tokenizer/detokenizer.h"
#include "loaders/tokenizer/nfc.h"
#include "loaders/tokenizer/pre_tokenizer.h"
#include "loaders/tokenizer/spec.h"
#include "loaders/utf8.h"

namespace lockstep {

struct TokenText {
  std::string bytes;
  bool special = false;
};

namespace {

// BPE counts positions in 32 bits, and NFC can triple a text.
constexpr size_t kMaxTextBytes = size_t{1} << 29;

// What each id decodes to.
absl::StatusOr<std::vector<TokenText>> MakeTokenTexts(const TokenizerSpec& spec) {
  std::vector<const std::string*> tokens;
  const auto slot = [&](size_t id) -> const std::string*& {
    if (id >= tokens.size()) tokens.resize(id + 1);
    return tokens[id];
  };
  for (const auto& [token, id] : spec.bpe.vocabulary) {
    if (const std::string* other = std::exchange(slot(id), &token)) {
      return Invalid("model.vocab gives id %d to both %s and %s", id, Quoted(*other),
                     Quoted(token));
    }
  }
  for (const AddedToken& token : spec.added_tokens) slot(token.id) = &token.content;

  std::vector<TokenText> texts(tokens.size());
  for (size_t id = 0; id < tokens.size(); ++id) {
    // An added token too is read in the byte alphabet if it can be, as in `tokenizers`.
    if (tokens[id] != nullptr) texts[id].bytes = SpelledBytes(*tokens[id]).value_or(*tokens[id]);
  }
  for (const AddedToken& token : spec.added_tokens) texts[token.id].special |= token.special;
  return texts;
}

AddedTokenFinder MakeFinder(const TokenizerSpec& spec, bool normalized) {
  std::vector<AddedToken> tokens;
  for (const AddedToken& token : spec.added_tokens) {
    if (token.normalized == normalized) tokens.push_back(token);
  }
  return {std::move(tokens), spec.split_special_tokens};
}

}  // namespace

// The stages, in the order in which Encode uses them.
struct Tokenizer::Pipeline {
  AddedTokenFinder raw_tokens;
  bool nfc = false;
  AddedTokenFinder normalized_tokens;
  PreTokenizer pre_tokenizer;
  Bpe bpe;
  std::vector<int32_t> prefix_ids;
  std::vector<int32_t> suffix_ids;
  std::vector<TokenText> texts;

  absl::Status Build(TokenizerSpec spec) {
    nfc = spec.nfc;
    for (AddedToken& token : spec.added_tokens) {
      if (!nfc || !token.normalized) continue;
      // `tokenizers` decodes the normalised spelling, but knows a special token by its first one.
      const std::string original = std::exchange(token.content, ToNfc(token.content));
      token.special = token.special && token.content == original;
    }
    raw_tokens = MakeFinder(spec, /*normalized=*/false);
    normalized_tokens = MakeFinder(spec, /*normalized=*/true);
    LS_ASSIGN_OR_RETURN(pre_tokenizer, PreTokenizer::Create(spec.pre_tokenizer));
    LS_ASSIGN_OR_RETURN(bpe, Bpe::Create(spec.bpe));
    LS_ASSIGN_OR_RETURN(texts, MakeTokenTexts(spec));
    prefix_ids = std::move(spec.prefix_ids);
    suffix_ids = std::move(spec.suffix_ids);
    return absl::OkStatus();
  }

  absl::Status AppendIds(std::string_view text, std::vector<int32_t>& ids) const {
    Bpe::Scratch scratch;
    const PreTokenizer::PieceSink merge = [&](std::string_view piece) {
      bpe.Encode(piece, scratch, ids);
    };
    for (const AddedTokenFinder::Segment& raw : raw_tokens.Split(text)) {
      const std::string normalized = nfc ? ToNfc(raw.text) : std::string(raw.text);
      for (const AddedTokenFinder::Segment& segment : normalized_tokens.Split(normalized)) {
        LS_RETURN_IF_ERROR(pre_tokenizer.ForEachPiece(segment.text, merge));
        if (segment.id) ids.push_back(*segment.id);
      }
      if (raw.id) ids.push_back(*raw.id);
    }
    return absl::OkStatus();
  }
};

Tokenizer::Tokenizer(std::unique_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}
Tokenizer::~Tokenizer() = default;

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Load(
    const std::filesystem::path& tokenizer_json) {
  LS_ASSIGN_OR_RETURN(TokenizerSpec spec, ReadTokenizerSpec(tokenizer_json));
  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Make(std::move(spec));
  LS_RETURN_IF_ERROR(WithContext(tokenizer.status(), ShownPath(tokenizer_json)));
  return tokenizer;
}

absl::StatusOr<std::unique_ptr<Tokenizer>> Tokenizer::Make(TokenizerSpec spec) {
  auto pipeline = std::make_unique<Pipeline>();
  LS_RETURN_IF_ERROR(pipeline->Build(std::move(spec)));
  return std::unique_ptr<Tokenizer>(new Tokenizer(std::move(pipeline)));
}

absl::StatusOr<std::vector<int32_t>> Tokenizer::Encode(std::string_view text,
                                                       bool add_special_tokens) const {
  if (text.size() > kMaxTextBytes) {
    return Invalid("the text has %d bytes, over the limit of %d", text.size(), kMaxTextBytes);
  }
  if (const size_t valid = ValidUtf8Length(text); valid < text.size()) {
    return Invalid("the text is not valid UTF-8 at byte %d", valid);
  }
  std::vector<int32_t> ids;
  if (add_special_tokens) ids = pipeline_->prefix_ids;
  LS_RETURN_IF_ERROR(pipeline_->AppendIds(text, ids));
  if (add_special_tokens) {
    ids.insert(ids.end(), pipeline_->suffix_ids.begin(), pipeline_->suffix_ids.end());
  }
  return ids;
}

std::string Tokenizer::Decode(std::span<const int32_t> ids, bool skip_special_tokens) const {
  Detokenizer stream(*this, skip_special_tokens);
  std::string text;
  for (const int32_t id : ids) text += stream.Push(id);
  text += stream.Flush();
  return text;
}

int32_t Tokenizer::size() const { return static_cast<int32_t>(pipeline_->texts.size()); }

std::string_view Tokenizer::Bytes(int32_t id, bool skip_special_tokens) const {
  if (id < 0 || id >= size()) return {};
  const TokenText& text = pipeline_->texts[id];
  return text.special && skip_special_tokens ? std::string_view() : text.bytes;
}

}  // namespace lockstep
