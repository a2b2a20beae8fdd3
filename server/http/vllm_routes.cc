// vLLM's routes for watching and steering a server, as TRL and prime-rl use them.

#include <set>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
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

absl::Status Detokenize(Call& call) {
  LS_RETURN_IF_ERROR(CheckModel(call));
  v1::DetokenizeRequest request;
  const auto ids = call.body().Require<std::vector<int32_t>>("tokens");
  request.mutable_token_ids()->Add(ids.begin(), ids.end());
  LS_RETURN_IF_ERROR(call.body().status());
  call.names().Rename("token_ids", "tokens");
  call.Ask<v1::DetokenizeResponse>(
      "Inference/Detokenize", std::move(request),
      [&call](auto& response) { return call.Reply({{"prompt", response.text()}}); });
  return absl::OkStatus();
}

absl::Status WorldSize(Call& call) {
  bool include_dp = true;
  if (!absl::SimpleAtob(call.Query("include_dp", "true"), &include_dp)) {
    return Invalid("include_dp: expected true or false");
  }
  const ParallelLayout layout = call.api().options.ranks.layout();
  return call.Reply({{"world_size", include_dp ? layout.size() : layout.tp}});
}

absl::Status IsPaused(Call& call) {
  return call.Reply({{"is_paused", call.engine().condition().paused()}});
}

absl::Status IsSleeping(Call& call) {
  return call.Reply({{"is_sleeping", call.api().lifecycle.controller().state().asleep}});
}

// One id, a list of them, or none for all requests.
absl::Status AbortRequests(Call& call) {
  const Input given = call.body().Get("request_ids", Input());
  std::vector<std::string> ids;
  if (given.is_string()) {
    ids = {given.string()};
  } else {
    ids = call.body().Get("request_ids", ids);
  }
  if (std::ranges::count(ids, "") > 0) call.body().Refuse("request_ids", "an id is empty");
  LS_RETURN_IF_ERROR(call.body().status());
  size_t aborted = ids.size();
  if (ids.empty()) {
    const EngineStats stats = call.engine().stats();
    aborted = stats.running + stats.waiting;
    call.engine().AbortAll();
  }
  for (std::string& id : ids) call.engine().Abort(std::move(id));
  return call.Reply({{"status", "aborted"}, {"aborted", aborted}});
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
  const std::string level = call.Query("level", "1"), mode = call.Query("mode", "keep");
  if (level != "1" && level != "2") {
    return Invalid("level is %s; only 1 and 2 are implemented, and /pause frees no memory",
                   Quoted(level));
  }
  if (mode != "keep" && mode != "abort") {
    return Invalid("mode is %s; only keep and abort are implemented, so call /pause first",
                   Quoted(mode));
  }
  LS_RETURN_IF_ERROR(call.body().status());
  if (mode == "abort") call.engine().AbortAll();
  return call.Forward("Control/Sleep", v1::SleepRequest(),
                      {{"status", "sleeping"}, {"level", level == "1" ? 1 : 2}});
}

// The weights alone need no waking: an update takes their memory back by itself.
bool WakesAll(const std::vector<std::string>& tags) {
  return tags.empty() || std::ranges::count(tags, "kv_cache") > 0;
}

absl::Status WakeUp(Call& call) {
  std::vector<std::string> tags;
  for (const auto& [key, value] : call.request().query) {
    if (key == "tags") tags.push_back(value);
  }
  const Json reply = {{"status", WakesAll(tags) ? "awake" : "sleeping"},
                      {"tags", tags.empty() ? Json() : Json(tags)}};
  return Wake(call, tags, reply);
}

// prime-rl gives the route another body.
absl::Status UpdateWeights(Call& call) {
  const auto folder = call.body().Get<std::string>("weight_dir");
  if (!folder) return TransferPart(call);
  v1::UpdateWeightsFromDiskRequest request;
  request.set_path(*folder);
  if (folder->empty()) call.body().Refuse("weight_dir", "it is empty");
  return call.Forward("Control/UpdateWeightsFromDisk", request, {{"status", "ok"}});
}

using enum Route::Access;
constexpr Route kRoutes[] = {
    {"/v1/completions", "POST", kInference, vllm::Completions},
    {"/v1/chat/completions", "POST", kInference, ChatCompletions, "", /*renders=*/true},
    {"/inference/v1/generate", "POST", kInference, vllm::GenerateTokens},
    {"/v1/models", "GET", kInference, Models},
    {"/tokenize", "POST", kInference, Tokenize, "", /*renders=*/true},
    {"/detokenize", "POST", kInference, Detokenize},
    {"/get_world_size", "GET", kInference, WorldSize, "include_dp"},
    {"/is_paused", "GET", kInference, IsPaused},
    {"/is_sleeping", "GET", kInference, IsSleeping},
    {"/abort_requests", "POST", kInference, AbortRequests},
    {"/inference/v1/abort_requests", "POST", kInference, AbortRequests},
    {"/pause", "POST", kControl, PauseByQuery, "mode wait_for_inflight_requests clear_cache"},
    {"/resume", "POST", kControl, ResumeEngine},
    {"/sleep", "POST", kControl, Sleep, "level mode reset_connector"},
    {"/wake_up", "POST", kControl, WakeUp, "tags..."},
    {"/reset_prefix_cache", "POST", kControl, ResetPrefixCache,
     "reset_running_requests reset_external device"},
    {"/init_weight_transfer_engine", "POST", kControl, InitTransfer},
    {"/shutdown_weight_transfer_engine", "POST", kControl, ShutDownTransfer},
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

absl::Status Wake(Call& call, const std::vector<std::string>& tags, const Json& reply) {
  static const std::set<std::string> kTags = {"cuda_graph", "kv_cache", "scheduling", "weights"};
  for (const std::string& tag : tags) {
    if (kTags.contains(tag)) continue;
    return Invalid("tags has %s; expected one of %s", Quoted(tag), absl::StrJoin(kTags, ", "));
  }
  if (WakesAll(tags)) return call.Forward("Control/Wake", v1::WakeRequest(), reply);
  LS_RETURN_IF_ERROR(call.body().status());
  return call.Reply(reply);
}

std::span<const Route> VllmRoutes() { return kRoutes; }

}  // namespace lockstep::http
