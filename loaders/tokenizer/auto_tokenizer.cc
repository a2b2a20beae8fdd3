#include "loaders/tokenizer/auto_tokenizer.h"

#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"
#include "loaders/tokenizer/declared_tokens.h"
#include "loaders/tokenizer/json_field.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

// The generic class takes tokenizer.json as it is. The others keep its vocabulary, its merges
// and its template, and supply the rest.
constexpr const char* kGeneric = kGenericTokenizer.name;
constexpr char kQwen2[] = "Qwen2Tokenizer";
constexpr char kQwen35[] = "Qwen3_5Tokenizer";
constexpr char kGpt2[] = "GPT2Tokenizer";

constexpr char kQwen2Pattern[] =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*)"
    R"(|\s*[\r\n]+|\s+(?!\S)|\s+)";
// The same, with combining marks among the letters.
constexpr char kQwen35Pattern[] =
    R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N})"
    R"(| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

bool Rebuilds(const std::string& name) {
  return name == kQwen2 || name == kQwen35 || name == kGpt2;
}

absl::StatusOr<json> ReadIfPresent(const fs::path& path) {
  return IsPresent(path) ? ReadJsonFile(path) : json::object();
}

std::string TextOrEmpty(const json& object, const char* key) {
  return JsonField(object, "")[key].String().value_or("");
}

std::string ChooseClass(const json& config, const json& settings, RegisteredClass registered) {
  std::string named = TextOrEmpty(settings, "tokenizer_class");
  if (named.empty()) named = TextOrEmpty(config, "tokenizer_class");
  named = std::string(absl::StripSuffix(named, "Fast"));
  const json code = settings.value("auto_map", json());
  const bool has_remote_code = code.is_array() || code.contains("AutoTokenizer");
  if (named.empty() || (registered.overrides && !has_remote_code)) named = registered.name;
  const bool generic = named.empty() || named == "PreTrainedTokenizer" || named == "PythonBackend";
  return generic ? kGeneric : named;
}

json DefaultTokensOf(const std::string& name) {
  json tokens = json::object();
  if (!Rebuilds(name)) return tokens;
  for (const char* role : {"unk_token", "eos_token", name == kGpt2 ? "bos_token" : "pad_token"}) {
    tokens[role] = "<|endoftext|>";
  }
  return tokens;
}

// As a tokenizer.json that has nothing else.
absl::StatusOr<json> ReadVocabAndMerges(const fs::path& folder) {
  json file;
  LS_ASSIGN_OR_RETURN(file["model"]["vocab"], ReadJsonFile(folder / "vocab.json"));
  LS_ASSIGN_OR_RETURN(const auto merges, InputFile::Open(folder / "merges.txt"));
  if (merges->size() > kMaxJsonBytes) {
    return Invalid("%s: %d bytes, over the limit of %d", merges->shown_path(), merges->size(),
                   kMaxJsonBytes);
  }
  LS_ASSIGN_OR_RETURN(const std::string text, merges->ReadString(0, merges->size()));
  file["model"]["merges"] =
      std::vector<std::string>(absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty()));
  return file;
}

// The tokenizer.json that the class makes of `file`, with no added tokens.
json Rebuild(json file, const std::string& name, bool add_prefix_space) {
  const bool qwen = name != kGpt2;
  json& model = file["model"];
  if (model.is_object()) {
    model = {{"vocab", std::move(model["vocab"])}, {"merges", std::move(model["merges"])}};
  }
  json steps = json::array();
  if (qwen) {
    steps.push_back({{"type", "Split"},
                     {"pattern", {{"Regex", name == kQwen2 ? kQwen2Pattern : kQwen35Pattern}}},
                     {"behavior", "Isolated"},
                     {"invert", false}});
  }
  steps.push_back(
      {{"type", "ByteLevel"}, {"add_prefix_space", add_prefix_space}, {"use_regex", !qwen}});
  file["normalizer"] = qwen ? json{{"type", "NFC"}} : json();
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", std::move(steps)}};
  file["decoder"] = {{"type", "ByteLevel"}};
  file.erase("added_tokens");
  return file;
}

struct TokenizerSwitches {
  static absl::StatusOr<TokenizerSwitches> Read(const JsonField& settings) {
    TokenizerSwitches on;
    LS_ASSIGN_OR_RETURN(on.add_bos_token, settings["add_bos_token"].BoolOr(false));
    LS_ASSIGN_OR_RETURN(on.add_eos_token, settings["add_eos_token"].BoolOr(false));
    LS_ASSIGN_OR_RETURN(on.add_prefix_space, settings["add_prefix_space"].BoolOr(false));
    LS_ASSIGN_OR_RETURN(on.split_special_tokens, settings["split_special_tokens"].BoolOr(false));
    return on;
  }

  bool add_bos_token = false;
  bool add_eos_token = false;
  bool add_prefix_space = false;
  bool split_special_tokens = false;
};

// Empty if the folder shows no sign of a tokenizer.
std::string ExplainAbsence(const fs::path& folder) {
  constexpr std::pair<const char*, const char*> kForms[] = {
      {"tiktoken.model",
       "pass the model's tiktoken.Encoding and the folder to "
       "transformers.integrations.tiktoken.convert_tiktoken_to_fast"},
      {"tokenizer.model",
       "run AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER), but only if it is "
       "byte-level BPE, which SentencePiece is not"},
      {"vocab.json",
       "load it and merges.txt with the class that they are for, and save that, as in "
       "GPT2Tokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)"},
      {"tokenizer_config.json", "download it, or run the tokenizer's save_pretrained(FOLDER)"}};
  for (const auto& [file, way_out] : kForms) {
    if (!IsPresent(folder / file)) continue;
    return absl::StrFormat(
        "%s has %s but no tokenizer.json, so there is no text; to make tokenizer.json, %s",
        ShownPath(folder), file, way_out);
  }
  return "";
}

std::string ExplainClass(const fs::path& settings_path, const std::string& name) {
  return absl::StrFormat(
      "the tokenizer_class %s is not implemented, so there is no text; set it to \"%s\" in %s, "
      "and both Lockstep and transformers will follow tokenizer.json",
      Quoted(name), kGeneric, ShownPath(settings_path));
}

}  // namespace

absl::StatusOr<AutoTokenizer> AutoTokenizer::Load(const fs::path& folder,
                                                  RegisteredClass registered) {
  const fs::path settings_path = folder / "tokenizer_config.json";
  LS_ASSIGN_OR_RETURN(const json config, ReadIfPresent(folder / "config.json"));
  LS_ASSIGN_OR_RETURN(const json settings, ReadIfPresent(settings_path));
  const auto on = TokenizerSwitches::Read({settings, ""});
  LS_RETURN_IF_ERROR(WithContext(on.status(), ShownPath(settings_path)));
  const std::string name = ChooseClass(config, settings, registered);
  const bool rebuilds = Rebuilds(name);

  const fs::path path = folder / "tokenizer.json";
  const bool has_json = IsPresent(path);
  json file = json::object();
  if (has_json) {
    LS_ASSIGN_OR_RETURN(file, ReadJsonFile(path));
  }
  LS_ASSIGN_OR_RETURN(DeclaredTokens declared,
                      DeclaredTokens::Read(folder, settings, file.value("added_tokens", json()),
                                           DefaultTokensOf(name)));
  if (!has_json) {
    const bool reads_vocab = name == kQwen2 || name == kGpt2;
    if (!reads_vocab || !IsPresent(folder / "vocab.json") || !IsPresent(folder / "merges.txt")) {
      return AutoTokenizer{nullptr, declared.IdOf("eos_token"), ExplainAbsence(folder)};
    }
    LS_ASSIGN_OR_RETURN(file, ReadVocabAndMerges(folder));
  }
  if (!rebuilds && name != kGeneric) {
    return AutoTokenizer{nullptr, declared.IdOf("eos_token"), ExplainClass(settings_path, name)};
  }
  if (rebuilds) file = Rebuild(std::move(file), name, on->add_prefix_space);

  const std::string shown =
      has_json ? ShownPath(path) : ShownPath(folder / "vocab.json") + " and merges.txt";
  absl::StatusOr<TokenizerSpec> spec = ParseTokenizerSpec(file);
  LS_RETURN_IF_ERROR(WithContext(spec.status(), shown));
  LS_RETURN_IF_ERROR(WithContext(declared.AddTo(*spec, name == kQwen2), ShownPath(folder)));
  spec->split_special_tokens = on->split_special_tokens;
  const std::optional<int32_t> bos = declared.IdOf("bos_token"), eos = declared.IdOf("eos_token");
  // Beside a tokenizer.json transformers ignores these two, and the file's template counts.
  if (!has_json && on->add_bos_token && bos) spec->prefix_ids = {*bos};
  if (!has_json && on->add_eos_token && eos) spec->suffix_ids = {*eos};

  absl::StatusOr<std::unique_ptr<Tokenizer>> tokenizer = Tokenizer::Make(*std::move(spec));
  LS_RETURN_IF_ERROR(WithContext(tokenizer.status(), shown));
  return AutoTokenizer{*std::move(tokenizer), eos, "", declared.roles()};
}

}  // namespace lockstep
