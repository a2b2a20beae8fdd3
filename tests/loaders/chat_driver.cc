// Renders chats for the tests that compare with transformers: chat_driver < REQUESTS.
//
// Each line of the input is a JSON object with the fields of a Chat, and with a model's "folder" or
// a "template". Each line of the output has the "text" or an "error", and the "seconds" that
// rendering took. If the folder has a tokenizer, it has the "ids" too.

#include <chrono>
#include <iostream>
#include <map>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>

#include "base/status.h"
#include "loaders/chat/chat_json.h"
#include "loaders/chat/chat_template.h"
#include "loaders/config.h"
#include "loaders/tokenizer/auto_tokenizer.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {
namespace {

using nlohmann::ordered_json;

struct Model {
  std::unique_ptr<Tokenizer> tokenizer;
  std::unique_ptr<ChatTemplate> chat_template;
};

absl::StatusOr<Model> LoadModel(const std::filesystem::path& folder) {
  const absl::StatusOr<Config> config = Config::Read(folder / "config.json");
  const std::string type = config.ok() ? config->Text("model_type") : "";
  LS_ASSIGN_OR_RETURN(AutoTokenizer loaded, AutoTokenizer::Load(folder, TokenizerClassOf(type)));
  LS_ASSIGN_OR_RETURN(auto chat_template,
                      ChatTemplate::Load(folder, loaded.special_tokens, {.trust_requests = true}));
  return Model{std::move(loaded.tokenizer), std::move(chat_template)};
}

absl::StatusOr<ordered_json> Answer(const std::string& line, std::map<std::string, Model>& models) {
  LS_ASSIGN_OR_RETURN(ordered_json request, ParseChatJson(line));
  const std::string folder = request.value("folder", "no-such-folder");
  if (!models.contains(folder)) {
    LS_ASSIGN_OR_RETURN(Model model, LoadModel(folder));
    models.emplace(folder, std::move(model));
  }
  const Model& model = models.at(folder);
  std::unique_ptr<ChatTemplate> own;
  if (request.contains("template")) {
    LS_ASSIGN_OR_RETURN(own, model.chat_template->WithSource(request.value("template", "")));
  }
  const Chat chat{std::move(request["messages"]), std::move(request["tools"]),
                  std::move(request["kwargs"]), request.value("add_generation_prompt", false),
                  request.value("continue_final_message", false)};
  const auto start = std::chrono::steady_clock::now();
  LS_ASSIGN_OR_RETURN(const std::string text, (own ? own : model.chat_template)->Render(chat));
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  ordered_json reply = {{"text", text}, {"seconds", taken.count()}};
  if (model.tokenizer != nullptr) {
    LS_ASSIGN_OR_RETURN(reply["ids"], model.tokenizer->Encode(text, /*add_special_tokens=*/false));
  }
  return reply;
}

}  // namespace
}  // namespace lockstep

int main() {
  std::ios::sync_with_stdio(false);
  std::map<std::string, lockstep::Model> models;
  for (std::string line; std::getline(std::cin, line);) {
    const auto reply = lockstep::Answer(line, models);
    std::cout << (reply.ok()
                      ? *reply
                      : nlohmann::ordered_json{{"error", std::string(reply.status().message())}})
              << '\n';
  }
}
