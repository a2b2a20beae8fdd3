// This follows PreTrainedTokenizerBase.from_pretrained. Only a processor reads chat_template.json.

#include "loaders/chat/template_files.h"

#include <nlohmann/json.hpp>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "loaders/chat/jinja/lexer.h"
#include "loaders/input_file.h"
#include "loaders/json_file.h"

namespace lockstep {
namespace {

namespace fs = std::filesystem;
using TemplateFiles = std::map<std::string, TemplateFile>;

absl::Status ReadAdditionalTemplates(const fs::path& folder, TemplateFiles& files) {
  std::error_code error;
  if (!fs::is_directory(folder, error)) return absl::OkStatus();
  for (fs::directory_iterator entry(folder, error); entry != end(entry); entry.increment(error)) {
    if (entry->path().extension() != ".jinja") continue;
    LS_ASSIGN_OR_RETURN(files[entry->path().stem()], ReadTemplateFile(entry->path()));
  }
  return error ? FileError(error.value(), folder) : absl::OkStatus();
}

absl::StatusOr<TemplateFiles> ReadConfiguredTemplates(const fs::path& path) {
  TemplateFiles files;
  if (!IsPresent(path)) return files;
  LS_ASSIGN_OR_RETURN(nlohmann::json settings, ReadJsonFile(path));
  nlohmann::json& given = settings["chat_template"];
  const std::string origin = ShownPath(path) + ": chat_template";
  const auto add = [&](const nlohmann::json& name, const nlohmann::json& source) {
    if (!name.is_string() || !source.is_string()) {
      return Invalid("%s must be a string, or a list of objects with a name and a template",
                     origin);
    }
    const std::string label =
        given.is_string() ? "" : absl::StrCat(" ", Quoted(name.get<std::string>()));
    files[name.get<std::string>()] = {origin + label, source.get<std::string>()};
    return absl::OkStatus();
  };
  if (given.is_array()) {
    for (nlohmann::json& entry : given) {
      LS_RETURN_IF_ERROR(entry.is_object() ? add(entry["name"], entry["template"]) : add({}, {}));
    }
  } else if (given.is_object()) {
    for (const auto& entry : given.items()) LS_RETURN_IF_ERROR(add(entry.key(), entry.value()));
  } else if (!given.is_null()) {
    LS_RETURN_IF_ERROR(add(kDefaultTemplate, given));
  }
  return files;
}

}  // namespace

absl::StatusOr<TemplateFile> ReadTemplateFile(const fs::path& path) {
  LS_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path));
  if (file->size() > static_cast<int64_t>(jinja::kMaxSourceBytes)) {
    return Invalid("%s: %d bytes, over the limit of %d for a chat template", file->shown_path(),
                   file->size(), jinja::kMaxSourceBytes);
  }
  LS_ASSIGN_OR_RETURN(const std::string text, file->ReadString(0, file->size()));
  return TemplateFile{file->shown_path(), std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"))};
}

absl::StatusOr<TemplateFiles> ReadTemplateFiles(const fs::path& folder) {
  TemplateFiles files;
  if (const fs::path path = folder / "chat_template.jinja"; IsPresent(path)) {
    LS_ASSIGN_OR_RETURN(files[kDefaultTemplate], ReadTemplateFile(path));
  }
  LS_RETURN_IF_ERROR(ReadAdditionalTemplates(folder / "additional_chat_templates", files));
  if (!files.empty()) return files;
  return ReadConfiguredTemplates(folder / "tokenizer_config.json");
}

}  // namespace lockstep
