// vLLM's routes for watching and steering a server, as TRL and prime-rl use them.

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "lockstep/v1/control.pb.h"
#include "server/api/translate.h"
#include "server/http/json_text.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

absl::Status Models(Call& call) {
  const Json model = {{"id", call.ModelName()},
                      {"object", "model"},
                      {"created", 0},
                      {"owned_by", "lockstep"},
                      {"root", call.info().model()},
                      {"max_model_len", call.info().max_model_len()}};
  return call.Reply({{"object", "list"}, {"data", Json::array({model})}});
}

absl::Status Tokenize(Call& call) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  const Fields& body = call.body();
  body.OnlyOff({"messages", "return_token_strs"});
  const auto text = body.Require<std::string>("prompt");
  const bool special = body.Get("add_special_tokens", true);
  LS_RETURN_IF_ERROR(body.status());
  // It needs no step, and the RPC would make three more copies of the ids.
  LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(call.engine().model()));
  JsonObject reply;
  {
    const auto ids = tokenizer->Encode(text, special);
    LS_RETURN_IF_ERROR(WithContext(ids.status(), "text"));
    JsonList tokens;
    for (const int32_t id : *ids) tokens.Add(id);
    reply.AddText("tokens", tokens.text()).Add("count", ids->size());
  }
  reply.Add("max_model_len", call.info().max_model_len());
  return call.ReplyText(std::string(reply.text()));
}

absl::Status Detokenize(Call& call) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  v1::DetokenizeRequest request;
  const auto ids = call.body().Require<std::vector<int32_t>>("tokens");
  request.mutable_token_ids()->Add(ids.begin(), ids.end());
  LS_RETURN_IF_ERROR(call.body().status());
  call.Ask<v1::DetokenizeResponse>(
      "Inference/Detokenize", std::move(request),
      [&call](auto& response) { return call.Reply({{"prompt", response.text()}}); });
  return absl::OkStatus();
}

absl::Status WorldSize(Call& call) {
  return call.Reply({{"world_size", call.info().expert_parallel_size()}});
}

absl::Status IsPaused(Call& call) {
  return call.Reply({{"is_paused", call.engine().condition().paused()}});
}

// clear_cache is not read: an update clears it, and without one it cannot change a result.
absl::Status PauseByQuery(Call& call) {
  bool waits = false;
  if (!absl::SimpleAtob(call.Query("wait_for_inflight_requests", "false"), &waits)) {
    return Invalid("wait_for_inflight_requests: expected true or false");
  }
  const std::string mode = call.Query("mode", waits ? "wait" : "abort");
  static const std::map<std::string, v1::PauseMode> kModes = {{"abort", v1::PAUSE_MODE_ABORT},
                                                              {"wait", v1::PAUSE_MODE_WAIT},
                                                              {"keep", v1::PAUSE_MODE_KEEP}};
  if (!kModes.contains(mode)) {
    return Invalid("mode is %s; expected abort, wait or keep", Quoted(mode));
  }
  v1::PauseRequest request;
  request.set_mode(kModes.at(mode));
  request.set_holder(call.body().Get<std::string>("holder", ""));
  return call.Forward("Control/Pause", request, {{"status", "paused"}});
}

absl::Status ResumeEngine(Call& call) {
  v1::ResumeRequest request;
  request.set_holder(call.body().Get<std::string>("holder", ""));
  return call.Forward("Control/Resume", request, {{"status", "resumed"}});
}

// Level 2 offloads the weights too, since a transfer need not send every tensor.
absl::Status Sleep(Call& call) {
  if (const std::string level = call.Query("level", "1"); level != "1" && level != "2") {
    return Invalid("level is %s; expected 1 or 2", Quoted(level));
  }
  if (const std::string mode = call.Query("mode", "keep"); mode != "keep") {
    return Invalid("mode is %s; only keep is implemented, so call /pause first", Quoted(mode));
  }
  return call.Forward("Control/Sleep", v1::SleepRequest(), Json::object());
}

absl::Status WakeUp(Call& call) {
  std::vector<std::string> tags;
  for (const auto& [key, value] : call.request().query) {
    if (key == "tags") tags.push_back(value);
  }
  return Wake(call, tags);
}

// prime-rl gives the route another body.
absl::Status UpdateWeights(Call& call) {
  const auto folder = call.body().Get<std::string>("weight_dir");
  if (!folder) return TransferPart(call);
  v1::UpdateWeightsFromDiskRequest request;
  request.set_path(*folder);
  return call.Forward("Control/UpdateWeightsFromDisk", request, {{"status", "ok"}});
}

using enum Route::Access;
constexpr Route kRoutes[] = {
    {"/v1/completions", "POST", kInference, vllm::Completions},
    {"/inference/v1/generate", "POST", kInference, vllm::GenerateTokens},
    {"/v1/models", "GET", kInference, Models},
    {"/tokenize", "POST", kInference, Tokenize},
    {"/detokenize", "POST", kInference, Detokenize},
    {"/get_world_size", "GET", kInference, WorldSize, "include_dp"},
    {"/is_paused", "GET", kInference, IsPaused},
    {"/pause", "POST", kControl, PauseByQuery, "mode wait_for_inflight_requests clear_cache"},
    {"/resume", "POST", kControl, ResumeEngine},
    {"/sleep", "POST", kControl, Sleep, "level mode"},
    {"/wake_up", "POST", kControl, WakeUp, "tags..."},
    {"/reset_prefix_cache", "POST", kControl, ResetPrefixCache,
     "reset_running_requests reset_external device"},
    {"/init_weight_transfer_engine", "POST", kControl, InitTransfer},
    {"/start_weight_update", "POST", kControl, StartTransfer},
    {"/update_weights", "POST", kControl, UpdateWeights},
    {"/finish_weight_update", "POST", kControl, FinishTransfer},
};

}  // namespace

absl::Status CheckModel(const Call& call) {
  const std::string own = call.ModelName();
  const std::string asked = call.body().Get("model", own);
  if (asked == own || asked.empty()) return absl::OkStatus();
  return UnknownModel(absl::StrCat("model is ", Quoted(asked), ", and this server has ",
                                   Quoted(own), "; see --served-model-name"));
}

absl::Status ResetPrefixCache(Call& call) {
  return call.Forward("Control/ResetPrefixCache", v1::ResetPrefixCacheRequest(),
                      {{"success", true}});
}

// The weights alone need no waking: an update takes their memory back by itself.
absl::Status Wake(Call& call, const std::vector<std::string>& tags) {
  for (const std::string& tag : tags) {
    if (tag == "weights" || tag == "kv_cache" || tag == "cuda_graph") continue;
    return Invalid("tags has %s; expected weights, kv_cache or cuda_graph", Quoted(tag));
  }
  if (tags.empty() || std::ranges::count(tags, "kv_cache") > 0) {
    return call.Forward("Control/Wake", v1::WakeRequest(), Json::object());
  }
  LS_RETURN_IF_ERROR(call.body().status());
  return call.Reply(Json::object());
}

std::span<const Route> VllmRoutes() { return kRoutes; }

}  // namespace lockstep::http
