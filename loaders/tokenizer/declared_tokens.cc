// This follows PreTrainedTokenizerBase._from_pretrained and TokenizersBackend.__init__.

#include "loaders/tokenizer/declared_tokens.h"

#include <algorithm>
#include <array>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/numbers.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"
#include "loaders/tokenizer/json_field.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr std::array kStandardRoles = {"bos_token", "eos_token", "unk_token", "sep_token",
                                       "pad_token", "cls_token", "mask_token"};
constexpr char kExtra[] = "extra_special_tokens";
constexpr char kOldExtra[] = "additional_special_tokens";

// A string, which is a special token, or an object whose options may be left out.
absl::StatusOr<AddedToken> ReadDeclaredToken(const JsonField& field) {
  if (field.value().is_string()) return AddedToken{.content = *field.String(), .special = true};
  if (!field.value().is_object()) return field.Expected("a string or an object");
  AddedToken token;
  LS_ASSIGN_OR_RETURN(token.content, field["content"].String());
  LS_ASSIGN_OR_RETURN(token.special, field["special"].BoolOr(false));
  LS_ASSIGN_OR_RETURN(token.normalized, field["normalized"].BoolOr(!token.special));
  LS_ASSIGN_OR_RETURN(token.lstrip, field["lstrip"].BoolOr(false));
  LS_ASSIGN_OR_RETURN(token.rstrip, field["rstrip"].BoolOr(false));
  LS_ASSIGN_OR_RETURN(token.single_word, field["single_word"].BoolOr(false));
  return token;
}

// Renames the older list of extra tokens. If the newer key is there, it wins.
void AdoptOldExtra(json& settings) {
  if (settings.contains(kOldExtra)) settings.emplace(kExtra, settings[kOldExtra]);
  settings.erase(kOldExtra);
}

// The extra tokens may be an object, which gives each a role.
void MoveExtraRoles(json& settings, json& roles) {
  if (!settings.value(kExtra, json()).is_object()) return;
  roles.update(settings[kExtra]);
  settings.erase(kExtra);
}

// The map wins, but its extra tokens add to the others.
absl::Status MergeSpecialTokensMap(const fs::path& path, json& settings) {
  if (!IsPresent(path)) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(json map, ReadJsonFile(path));
  for (auto& [key, value] : map.get_ref<json::object_t&>()) {
    json& setting = settings[key];
    if (key != kExtra && value.is_object()) value["special"] = true;
    if (key != kExtra || !value.is_array()) {
      setting = value;
      continue;
    }
    if (!setting.is_array()) setting = json::array();
    for (json& token : value) {
      if (token.is_object()) token["special"] = true;
      setting.push_back(token);
    }
  }
  return absl::OkStatus();
}

absl::Status ReadDecoder(const JsonField& decoder, std::map<int32_t, AddedToken>& numbered) {
  if (!decoder.value().is_object()) return decoder.Expected("an object that maps ids to tokens");
  for (const auto& [key, value] : decoder.value().get_ref<const json::object_t&>()) {
    int32_t id = 0;
    if (!absl::SimpleAtoi(key, &id) || id < 0 || id > kMaxTokenId) {
      return Invalid("%s has the key %s, expected an id from 0 to %d", decoder.name(), Quoted(key),
                     kMaxTokenId);
    }
    LS_ASSIGN_OR_RETURN(numbered[id], ReadDeclaredToken(decoder.Entry(key)));
  }
  return absl::OkStatus();
}

absl::Status ReadListed(const JsonField& list, std::map<int32_t, AddedToken>& numbered) {
  if (list.is_null()) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> items, list.Items());
  for (const JsonField& item : items) {
    LS_ASSIGN_OR_RETURN(const int32_t id, item["id"].TokenId());
    LS_ASSIGN_OR_RETURN(numbered[id], ReadDeclaredToken(item));
  }
  return absl::OkStatus();
}

// Adds tokens to a spec as `tokenizers` does.
class TokenAdder {
 public:
  explicit TokenAdder(TokenizerSpec& spec)
      : added_(spec.added_tokens),
        vocabulary_(spec.bpe.vocabulary.begin(), spec.bpe.vocabulary.end()),
        next_id_(static_cast<int32_t>(vocabulary_.size())) {
    for (size_t i = 0; i < added_.size(); ++i) {
      places_[added_[i].content] = i;
      next_id_ = std::max(next_id_, added_[i].id + 1);
    }
  }

  bool Has(const std::string& content) const { return places_.contains(content); }

  // Returns its id. A token that is there takes the new options, but stays special if it was.
  int32_t Add(AddedToken token) {
    const auto [place, is_new] = places_.try_emplace(token.content, added_.size());
    if (is_new) {
      const auto known = vocabulary_.find(token.content);
      token.id = known != vocabulary_.end() ? known->second : next_id_++;
      return added_.emplace_back(std::move(token)).id;
    }
    AddedToken& old = added_[place->second];
    token.id = old.id;
    token.special |= old.special;
    old = std::move(token);
    return old.id;
  }

 private:
  std::vector<AddedToken>& added_;
  const absl::flat_hash_map<std::string, int32_t> vocabulary_;
  absl::flat_hash_map<std::string, size_t> places_;  // in `added_`
  int32_t next_id_;
};

}  // namespace

absl::StatusOr<DeclaredTokens> DeclaredTokens::Read(const fs::path& folder, json settings,
                                                    const json& listed, const json& defaults) {
  DeclaredTokens tokens;
  const std::string config = ShownPath(folder / "tokenizer_config.json");
  const std::string both = config + " or special_tokens_map.json";
  json extra_roles = json::object();
  AdoptOldExtra(settings);
  MoveExtraRoles(settings, extra_roles);
  if (settings.contains("added_tokens_decoder")) {
    const JsonField decoder = JsonField(settings, "")["added_tokens_decoder"];
    LS_RETURN_IF_ERROR(WithContext(ReadDecoder(decoder, tokens.numbered_), config));
  } else {
    LS_RETURN_IF_ERROR(MergeSpecialTokensMap(folder / "special_tokens_map.json", settings));
    MoveExtraRoles(settings, extra_roles);
    LS_RETURN_IF_ERROR(WithContext(tokens.ReadSpecials(settings), both));
    LS_RETURN_IF_ERROR(tokens.ReadAddedTokensFile(folder / "added_tokens.json"));
    LS_RETURN_IF_ERROR(WithContext(ReadListed({listed, "added_tokens"}, tokens.numbered_),
                                   ShownPath(folder / "tokenizer.json")));
    AdoptOldExtra(settings);
  }
  settings.insert(defaults.begin(), defaults.end());
  settings["model_specific_special_tokens"] = std::move(extra_roles);
  LS_RETURN_IF_ERROR(WithContext(tokens.ReadSpecials(settings), both));
  return tokens;
}

absl::Status DeclaredTokens::ReadSpecials(const json& settings) {
  roles_.clear();
  specials_.clear();
  const auto add = [&](const std::string& role, const JsonField& field) {
    if (field.is_null() || roles_.contains(role)) return absl::OkStatus();
    LS_ASSIGN_OR_RETURN(AddedToken token, ReadDeclaredToken(field));
    token.special = true;
    roles_[role] = specials_.emplace_back(std::move(token)).content;
    return absl::OkStatus();
  };
  const JsonField root(settings, "");
  for (const char* role : kStandardRoles) LS_RETURN_IF_ERROR(add(role, root[role]));
  for (const auto& [key, value] : settings.get_ref<const json::object_t&>()) {
    const bool is_token = value.is_string() || value.contains("content");
    if (key.ends_with("_token") && is_token) LS_RETURN_IF_ERROR(add(key, {value, Quoted(key)}));
  }
  if (const JsonField own = root["model_specific_special_tokens"]; own.value().is_object()) {
    for (const auto& [key, value] : own.value().get_ref<const json::object_t&>()) {
      LS_RETURN_IF_ERROR(add(key, {value, Quoted(key)}));
    }
  }
  if (root[kExtra].is_null()) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(const std::vector<JsonField> extra, root[kExtra].Items());
  for (const JsonField& field : extra) {
    LS_ASSIGN_OR_RETURN(specials_.emplace_back(), ReadDeclaredToken(field));
  }
  return absl::OkStatus();
}

absl::Status DeclaredTokens::ReadAddedTokensFile(const fs::path& path) {
  if (!IsPresent(path)) return absl::OkStatus();
  LS_ASSIGN_OR_RETURN(const json ids, ReadJsonFile(path));
  for (const auto& [content, value] : ids.get_ref<const json::object_t&>()) {
    const absl::StatusOr<int32_t> id = JsonField(value, Quoted(content)).TokenId();
    LS_RETURN_IF_ERROR(WithContext(id.status(), ShownPath(path)));
    const bool special = IsSpecial(content);
    numbered_[*id] = {.content = content, .special = special, .normalized = !special};
  }
  return absl::OkStatus();
}

bool DeclaredTokens::HasRole(const std::string& content) const {
  return std::ranges::any_of(roles_, [&](const auto& role) { return role.second == content; });
}

bool DeclaredTokens::IsSpecial(const std::string& content) const {
  return std::ranges::count(specials_, content, &AddedToken::content) > 0;
}

absl::Status DeclaredTokens::AddTo(TokenizerSpec& spec, bool plain_specials) {
  TokenAdder adder(spec);
  for (auto& [declared_id, token] : numbered_) {
    if (token.content.empty()) continue;
    token.special |= HasRole(token.content);
    // transformers renumbers it, and then nothing says which id the model was trained with.
    if (const int32_t id = adder.Add(token); id != declared_id) {
      return Invalid(
          "the added token %s is declared with id %d, but transformers would give it %d; make the "
          "tokenizer's files agree",
          Quoted(token.content), declared_id, id);
    }
  }
  for (const AddedToken& token : specials_) {
    if (token.content.empty()) continue;
    if (!adder.Has(token.content)) adder.Add(token);
    if (plain_specials) adder.Add({.content = token.content, .special = true});
  }
  for (const AddedToken& token : spec.added_tokens) numbered_[token.id] = token;
  return absl::OkStatus();
}

std::optional<int32_t> DeclaredTokens::IdOf(const std::string& role) const {
  const auto content = roles_.find(role);
  if (content == roles_.end()) return std::nullopt;
  for (const auto& [id, token] : numbered_) {
    if (token.content == content->second) return id;
  }
  return std::nullopt;
}

}  // namespace lockstep
