#include "loaders/tokenizer/pre_tokenizer.h"

#include <optional>
#include <string>

#include "base/status.h"
#include "loaders/tokenizer/newer_unicode.h"
#include "loaders/utf8.h"

namespace lockstep {
namespace {

// What a ByteLevel step with use_regex splits by.
constexpr char kGpt2Pattern[] =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

constexpr size_t kMaxSplits = 64;  // Cut recurses once for each.

}  // namespace

absl::StatusOr<PreTokenizer> PreTokenizer::Create(const PreTokenizerSpec& spec) {
  if (spec.splits.size() > kMaxSplits) {
    return Invalid("pre_tokenizer has %d splits, over the limit of %d", spec.splits.size(),
                   kMaxSplits);
  }
  PreTokenizer made;
  for (const SplitSpec& split : spec.splits) {
    auto regex = split.literal ? Regex::Literal(split.pattern) : Regex::Compile(split.pattern);
    if (!regex.ok()) {
      return WithContext(regex.status(), "pre_tokenizer pattern " + Quoted(split.pattern));
    }
    made.steps_.push_back(
        {.regex = *std::move(regex), .keep = split.keep, .literal = split.literal});
  }
  made.steps_.push_back({.add_prefix_space = spec.add_prefix_space});
  if (spec.use_gpt2_pattern) {
    LS_ASSIGN_OR_RETURN(made.steps_.back().regex, Regex::Compile(kGpt2Pattern));
  }
  return made;
}

absl::Status PreTokenizer::Cut(size_t index, std::string_view text, const PieceSink& sink) const {
  if (text.empty()) return absl::OkStatus();
  if (index == steps_.size()) {
    sink(text);
    return absl::OkStatus();
  }
  const Step& step = steps_[index];
  std::string spaced;
  if (step.add_prefix_space && !text.starts_with(' ')) {
    spaced.append(" ").append(text);
    text = spaced;
  }
  if (step.regex == nullptr) return Cut(index + 1, text, sink);

  const auto pass_on = [&](size_t begin, size_t end, SplitSpec::Keep kind) {
    if (step.keep != SplitSpec::Keep::kBoth && step.keep != kind) return absl::OkStatus();
    return Cut(index + 1, text.substr(begin, end - begin), sink);
  };
  const std::optional<std::string> older = step.literal ? std::nullopt : WithOlderStandIns(text);
  const std::string_view searched = older ? *older : text;
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    LS_ASSIGN_OR_RETURN(const std::optional<Regex::Match> match, step.regex->Find(searched, from));
    if (!match) break;
    LS_RETURN_IF_ERROR(pass_on(done, match->begin, SplitSpec::Keep::kGaps));
    LS_RETURN_IF_ERROR(pass_on(match->begin, match->end, SplitSpec::Keep::kMatches));
    from = done = match->end;
    // An empty match still cuts the text. The search then goes on from the next character.
    if (match->begin == from && from < text.size()) from += FirstUtf8Unit(text.substr(from)).size;
  }
  return pass_on(done, text.size(), SplitSpec::Keep::kGaps);
}

}  // namespace lockstep
