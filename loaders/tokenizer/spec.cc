#include "loaders/tokenizer/spec.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <string_view>

#include "base/status.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"
#include "loaders/tokenizer/json_field.h"

namespace lockstep {
namespace {

using nlohmann::json;

// The steps of one stage in order, with every Sequence opened. `list` is the key of its steps.
absl::StatusOr<std::vector<JsonField>> Steps(const JsonField& stage, const char* list) {
  std::vector<JsonField> steps;
  if (stage.is_null()) return steps;
  if (stage["type"].value() != "Sequence") return std::vector{stage};
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> items, stage[list].Items());
  for (const JsonField& item : items) {
    LS_ASSIGN_OR_RETURN(const std::vector<JsonField> inner, Steps(item, list));
    steps.insert(steps.end(), inner.begin(), inner.end());
  }
  return steps;
}

absl::StatusOr<bool> ReadNfc(const JsonField& normalizer) {
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> steps, Steps(normalizer, "normalizers"));
  for (const JsonField& step : steps) {
    if (step["type"].value() != "NFC") return step["type"].Unsupported("NFC and Sequence are");
  }
  return !steps.empty();
}

absl::StatusOr<SplitSpec> ReadSplit(const JsonField& step) {
  SplitSpec split;
  split.literal = !step["pattern"]["String"].is_null();
  LS_ASSIGN_OR_RETURN(split.pattern, step["pattern"][split.literal ? "String" : "Regex"].String());
  LS_ASSIGN_OR_RETURN(const bool invert, step["invert"].Bool());
  const JsonField behavior = step["behavior"];
  if (behavior.value() == "Removed") {
    split.keep = invert ? SplitSpec::Keep::kMatches : SplitSpec::Keep::kGaps;
  } else if (behavior.value() != "Isolated") {
    return behavior.Unsupported("Isolated and Removed are");
  }
  return split;
}

absl::StatusOr<PreTokenizerSpec> ReadPreTokenizer(const JsonField& stage) {
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> steps, Steps(stage, "pretokenizers"));
  PreTokenizerSpec spec;
  for (const JsonField& step : steps) {
    const JsonField type = step["type"];
    if (type.value() == "Split") {
      LS_ASSIGN_OR_RETURN(spec.splits.emplace_back(), ReadSplit(step));
    } else if (type.value() == "Digits") {
      LS_ASSIGN_OR_RETURN(const bool individual, step["individual_digits"].Bool());
      // This step asks Rust's own tables, which have the numbers that Unicode 17 added.
      const std::string digit = R"([\p{N}\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6}])";
      spec.splits.push_back({.pattern = individual ? digit : digit + "+"});
    } else if (type.value() == "ByteLevel") {
      if (&step != &steps.back()) return Invalid("%s: ByteLevel must come last", step.name());
      LS_ASSIGN_OR_RETURN(spec.add_prefix_space, step["add_prefix_space"].Bool());
      LS_ASSIGN_OR_RETURN(spec.use_gpt2_pattern, step["use_regex"].BoolOr(true));
      return spec;
    } else {
      return type.Unsupported("Split, Digits, ByteLevel and Sequence are");
    }
  }
  return Invalid("%s has no ByteLevel step; only byte-level BPE is supported", stage.name());
}

absl::Status CheckDecoder(const JsonField& stage) {
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> steps, Steps(stage, "decoders"));
  for (const JsonField& step : steps) {
    if (step["type"].value() != "ByteLevel") return step["type"].Unsupported("ByteLevel is");
  }
  return steps.size() == 1 ? absl::OkStatus() : stage.Expected("one ByteLevel step");
}

absl::Status CheckModelOptions(const JsonField& model) {
  // The oldest files do not name their model's type.
  if (const JsonField type = model["type"]; !type.is_null() && type.value() != "BPE") {
    return type.Unsupported("BPE is");
  }
  const std::pair<const char*, json> kOffValues[] = {{"dropout", 0},
                                                     {"byte_fallback", false},
                                                     {"continuing_subword_prefix", ""},
                                                     {"end_of_word_suffix", ""}};
  for (const auto& [key, off] : kOffValues) {
    if (const JsonField option = model[key]; !option.is_null() && option.value() != off) {
      return option.Unsupported(off.dump() + " or null is");
    }
  }
  return absl::OkStatus();
}

// Each merge is spelled ["a", "b"] or, in older files, "a b".
absl::StatusOr<std::vector<std::pair<std::string, std::string>>> ReadMerges(const JsonField& list) {
  if (!list.value().is_array()) return list.Expected("a list");
  std::vector<std::pair<std::string, std::string>> merges;
  for (size_t i = 0; i < list.value().size(); ++i) {
    const json& merge = list.value()[i];
    const auto* text = merge.get_ptr<const std::string*>();
    if (text != nullptr && text->starts_with("#version")) continue;  // merges.txt's first line
    if (text != nullptr && std::ranges::count(*text, ' ') == 1) {
      const size_t space = text->find(' ');
      merges.emplace_back(text->substr(0, space), text->substr(space + 1));
    } else if (merge.is_array() && merge.size() == 2 && merge[0].is_string() &&
               merge[1].is_string()) {
      merges.emplace_back(merge[0].get<std::string>(), merge[1].get<std::string>());
    } else {
      return list.Item(i).Expected("two tokens");
    }
  }
  return merges;
}

absl::StatusOr<BpeSpec> ReadBpe(const JsonField& model) {
  BpeSpec spec;
  const JsonField vocab = model["vocab"];
  if (!vocab.value().is_object()) return vocab.Expected("an object that maps tokens to ids");
  for (const auto& [token, id] : vocab.value().get_ref<const json::object_t&>()) {
    if (!IsTokenId(id)) return vocab.Entry(token).TokenId().status();
    spec.vocabulary.emplace_back(token, id.get<int32_t>());
  }
  LS_ASSIGN_OR_RETURN(spec.merges, ReadMerges(model["merges"]));
  LS_ASSIGN_OR_RETURN(spec.ignore_merges, model["ignore_merges"].BoolOr(false));
  LS_ASSIGN_OR_RETURN(spec.fuse_unknown, model["fuse_unk"].BoolOr(false));
  if (!model["unk_token"].is_null()) {
    LS_ASSIGN_OR_RETURN(spec.unknown_token, model["unk_token"].String());
  }
  return spec;
}

absl::StatusOr<AddedToken> ReadAddedToken(const JsonField& item) {
  AddedToken token;
  LS_ASSIGN_OR_RETURN(token.content, item["content"].String());
  LS_ASSIGN_OR_RETURN(token.id, item["id"].TokenId());
  LS_ASSIGN_OR_RETURN(token.special, item["special"].Bool());
  LS_ASSIGN_OR_RETURN(token.normalized, item["normalized"].Bool());
  LS_ASSIGN_OR_RETURN(token.lstrip, item["lstrip"].Bool());
  LS_ASSIGN_OR_RETURN(token.rstrip, item["rstrip"].Bool());
  LS_ASSIGN_OR_RETURN(token.single_word, item["single_word"].Bool());
  return token;
}

// `tokenizers` disregards the ids in this list. It takes the vocabulary's, or else counts on from
// the vocabulary's size. Where the two differ, nothing says which the model was trained with.
absl::StatusOr<std::vector<AddedToken>> ReadAddedTokens(const JsonField& list, const json& vocab) {
  std::vector<AddedToken> tokens;
  if (list.is_null()) return tokens;
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> items, list.Items());
  auto next_id = static_cast<int32_t>(vocab.size());
  for (const JsonField& item : items) {
    LS_ASSIGN_OR_RETURN(AddedToken token, ReadAddedToken(item));
    if (token.content.empty()) continue;
    const auto known = vocab.find(token.content);
    const int32_t id = known == vocab.end() ? next_id++ : known->get<int32_t>();
    if (token.id != id) {
      return Invalid("%s: %s has id %d, but model.vocab and the list's order give it %d",
                     item.name(), Quoted(token.content), token.id, id);
    }
    tokens.push_back(std::move(token));
  }
  return tokens;
}

absl::Status ReadTemplate(const JsonField& step, TokenizerSpec& spec) {
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> pieces, step["single"].Items());
  int texts = 0;
  for (const JsonField& piece : pieces) {
    if (const JsonField text = piece["Sequence"]; !text.is_null()) {
      if (text["id"].value() != "A") return text["id"].Expected("\"A\"");
      ++texts;
      continue;
    }
    LS_ASSIGN_OR_RETURN(const std::string name, piece["SpecialToken"]["id"].String());
    LS_ASSIGN_OR_RETURN(const std::vector<JsonField> ids,
                        step["special_tokens"].Entry(name)["ids"].Items());
    std::vector<int32_t>& side = texts == 0 ? spec.prefix_ids : spec.suffix_ids;
    for (const JsonField& id : ids) {
      LS_ASSIGN_OR_RETURN(side.emplace_back(), id.TokenId());
    }
  }
  if (texts == 1) return absl::OkStatus();
  return Invalid("%s holds the text %d times, expected once", step["single"].name(), texts);
}

absl::Status ReadPostProcessor(const JsonField& stage, TokenizerSpec& spec) {
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> steps, Steps(stage, "processors"));
  bool has_template = false;
  for (const JsonField& step : steps) {
    const JsonField type = step["type"];
    if (type.value() == "ByteLevel") continue;  // It only trims offsets.
    if (type.value() != "TemplateProcessing" || has_template) {
      return type.Unsupported("ByteLevel, Sequence and one TemplateProcessing are");
    }
    has_template = true;
    LS_RETURN_IF_ERROR(ReadTemplate(step, spec));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<TokenizerSpec> ParseTokenizerSpec(const json& file) {
  const JsonField root(file, "");
  const JsonField model = root["model"];
  if (!model.value().is_object()) return model.Expected("an object");
  LS_RETURN_IF_ERROR(CheckModelOptions(model));
  // "truncation" and "padding" record a trainer's last call. transformers resets both on each one.
  TokenizerSpec spec;
  LS_ASSIGN_OR_RETURN(spec.nfc, ReadNfc(root["normalizer"]));
  LS_ASSIGN_OR_RETURN(spec.pre_tokenizer, ReadPreTokenizer(root["pre_tokenizer"]));
  LS_RETURN_IF_ERROR(ReadPostProcessor(root["post_processor"], spec));
  LS_RETURN_IF_ERROR(CheckDecoder(root["decoder"]));
  LS_ASSIGN_OR_RETURN(spec.bpe, ReadBpe(model));
  LS_ASSIGN_OR_RETURN(spec.added_tokens,
                      ReadAddedTokens(root["added_tokens"], model["vocab"].value()));
  return spec;
}

absl::StatusOr<TokenizerSpec> ReadTokenizerSpec(const std::filesystem::path& path) {
  LS_ASSIGN_OR_RETURN(const json root, ReadJsonFile(path));
  absl::StatusOr<TokenizerSpec> spec = ParseTokenizerSpec(root);
  if (!spec.ok()) return WithContext(spec.status(), ShownPath(path));
  return spec;
}

}  // namespace lockstep
