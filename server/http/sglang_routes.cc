// SGLang's routes for watching and steering a server, as slime and SGLang's router use them.

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "lockstep/v1/control.pb.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

Json Success(const char* message) { return {{"success", true}, {"message", message}}; }

// Miles demands that these be the address which it was given, whatever the daemon listens on.
std::pair<std::string, int> AddressAsNamed(const Call& call) {
  const std::string& named = call.request().host;
  const size_t colon = named.rfind(':');
  int port = 0;
  if (colon != std::string::npos && absl::SimpleAtoi(named.substr(colon + 1), &port)) {
    return {named.substr(0, colon), port};
  }
  return {named, call.api().options.tls_cert_file.empty() ? 80 : 443};
}

// vLLM has a route of this name too, with its config under one key.
absl::Status ServerInfo(Call& call) {
  const v1::ServerInfo& info = call.info();
  const ServerOptions& options = call.api().options;
  const Json model = {{"model", info.model()},
                      {"dtype", info.precision().dtype()},
                      {"max_model_len", info.max_model_len()},
                      {"logprobs_mode", NameOf(options.logprobs_mode)},
                      {"return_sampling_mask", options.logprobs_mode == LogProbsMode::kProcessed}};
  // Without this TRL stops at once, where it would otherwise wait for us to join its group.
  const bool has_nccl =
      options.control && call.engine().executor().worker().backend().CheckNccl().ok();
  const Json transfer = has_nccl ? Json{{"backend", "nccl"}} : Json();
  const ParallelLayout layout = options.ranks.layout();
  const auto [host, port] = AddressAsNamed(call);
  return call.Reply(
      {{"model_path", info.model()},
       {"served_model_name", call.ModelName()},
       {"version", info.version()},
       {"weight_version", call.WeightVersion()},
       {"context_length", info.max_model_len()},
       {"host", host},
       {"port", port},
       {"nnodes", options.ranks.nodes},
       {"node_rank", 0},
       {"base_gpu_id", 0},  // of those in CUDA_VISIBLE_DEVICES
       {"gpu_id_step", 1},
       {"tp_size", layout.size()},  // which SGLang counts GPUs by
       {"ep_size", layout.ep},
       {"pp_size", 1},
       {"dp_size", layout.dp()},
       {"enable_dp_attention", layout.dp() > 1},
       {"disaggregation_mode", "null"},
       {"enable_memory_saver", false},  // slime never offloads an outside server
       {"enable_return_routed_experts", true},
       {"vllm_config", {{"model_config", model}, {"weight_transfer_config", transfer}}}});
}

absl::Status ModelInfo(Call& call) {
  return call.Reply({{"model_path", call.info().model()},
                     {"tokenizer_path", call.info().model()},
                     {"model_type", call.info().model_type()},
                     {"is_generation", true},
                     {"weight_version", call.WeightVersion()}});
}

absl::Status GetWeightVersion(Call& call) {
  return call.Reply({{"weight_version", call.WeightVersion()}});
}

Json Load(const Call& call) {
  const EngineStats stats = call.engine().stats();
  const int64_t tokens = int64_t{stats.held_blocks} * call.info().block_size();
  return {{"dp_rank", 0},
          {"num_reqs", stats.running + stats.waiting},
          {"num_running_reqs", stats.running},
          {"num_waiting_reqs", stats.waiting},
          {"num_tokens", tokens},
          {"num_used_tokens", tokens},
          {"token_usage", static_cast<double>(stats.held_blocks) / stats.blocks}};
}

absl::Status GetLoad(Call& call) { return call.Reply(Json::array({Load(call)})); }
absl::Status Loads(Call& call) { return call.Reply({{"loads", Json::array({Load(call)})}}); }

absl::Status Abort(Call& call) {
  v1::AbortRequest request;
  request.set_request_id(call.body().Get<std::string>("rid", ""));
  request.set_all(call.body().Get("abort_all", false));
  call.body().OnlyOff({"from_non_owner"});
  call.names().Rename("request_id", "rid");
  return call.Forward("Inference/Abort", request, Json::object());
}

absl::Status PauseGeneration(Call& call) {
  const auto mode = call.body().Get<std::string>("mode", "abort");
  if (mode != "abort" && mode != "retract" && mode != "in_place") {
    call.body().Refuse("mode", "expected abort, retract or in_place");
  }
  v1::PauseRequest request;
  request.set_mode(mode == "abort" ? v1::PAUSE_MODE_ABORT : v1::PAUSE_MODE_KEEP);
  request.set_holder(call.body().Get<std::string>("holder", ""));
  return call.Forward("Control/Pause", request, {{"status", "ok"}, {"message", "paused"}});
}

absl::Status UpdateWeightsFromDisk(Call& call) {
  const Fields& body = call.body();
  v1::UpdateWeightsFromDiskRequest request;
  request.set_path(body.Require<std::string>("model_path"));
  if (request.path().empty()) body.Refuse("model_path", "it is empty");
  request.set_weight_version(body.Get<std::string>("weight_version", ""));
  request.set_keep_weight_version(true);
  if (const auto format = body.Get<std::string>("load_format", "auto");
      format != "auto" && format != "safetensors") {
    body.Refuse("load_format", "only auto and safetensors are implemented");
  }
  const bool aborts = body.Get("abort_all_requests", false);
  body.Ignore({"keep_pause", "is_async", "token_step"});                      // So does SGLang.
  body.Ignore({"flush_cache", "torch_empty_cache", "recapture_cuda_graph"});  // It always flushes.
  LS_RETURN_IF_ERROR(body.status());
  if (aborts) call.engine().AbortAll();
  Json reply = Success("updated");
  reply["num_paused_requests"] = 0;
  return call.Forward("Control/UpdateWeightsFromDisk", request, reply);
}

// vLLM has this route too. SGLang's aborts the requests in flight by default, lest they be
// mislabelled. Here their spans stay true, so as in vLLM they run on.
absl::Status UpdateWeightVersion(Call& call) {
  v1::SetWeightVersionRequest request;
  request.set_weight_version(call.body().Require<std::string>("new_version"));
  call.names().Rename("weight_version", "new_version");
  const bool aborts = call.body().Get("abort_all_requests", false);
  LS_RETURN_IF_ERROR(call.body().status());
  const auto named = [&call](const std::string& version) {
    Json reply = Success("updated");
    reply["new_version"] = version;
    return call.Reply(reply);
  };
  if (!aborts && NameBucketedUpdate(call, request.weight_version())) {  // as Miles does
    return named(request.weight_version());
  }
  if (aborts) {
    LS_RETURN_IF_ERROR(call.api().lifecycle.controller().CheckRelabel(request.weight_version()));
    call.engine().AbortAll();  // Inference's Abort would not take the admin key.
  }
  call.Ask<v1::UpdateWeightsResponse>("Control/SetWeightVersion", request, [named](auto& weights) {
    return named(weights.weight_version());
  });
  return absl::OkStatus();
}

absl::Status PullWeights(Call& call) {
  v1::PullWeightsRequest request;
  request.set_source_dir(call.body().Require<std::string>("source_dir"));
  request.set_target_version(call.body().Require<int64_t>("target_version"));
  request.set_local_checkpoint_dir(call.body().Require<std::string>("local_checkpoint_dir"));
  return call.Forward("Control/PullWeights", request, Success("pulled"));
}

// Whatever the tags, all memory is given up, and the weights are offloaded.
absl::Status ReleaseMemory(Call& call) {
  call.body().Ignore({"tags"});
  return call.Forward("Control/Sleep", v1::SleepRequest(), nullptr);
}

absl::Status ResumeMemory(Call& call) {
  return Wake(call, call.body().Get("tags", std::vector<std::string>()), Json::object());
}

using enum Route::Access;
constexpr Route kSglangRoutes[] = {
    {"/generate", "POST PUT", kInference, SglangGenerate},
    {"/abort_request", "POST", kInference, Abort},
    {"/server_info", "GET", kInference, ServerInfo, "config_format"},
    {"/get_server_info", "GET", kInference, ServerInfo},
    {"/model_info", "GET", kInference, ModelInfo},
    {"/get_model_info", "GET", kInference, ModelInfo},
    {"/get_weight_version", "GET", kInference, GetWeightVersion},
    {"/weight_info", "GET", kInference, GetWeightVersion},
    {"/get_load", "GET", kInference, GetLoad},
    {"/v1/loads", "GET", kInference, Loads, "include dp_rank=0 format=json"},
    {"/flush_cache", "GET POST", kControl, ResetPrefixCache, "timeout"},
    {"/pause_generation", "POST", kControl, PauseGeneration},
    {"/continue_generation", "POST", kControl, ContinueGeneration},
    {"/update_weights_from_disk", "POST", kControl, UpdateWeightsFromDisk},
    {"/update_weight_version", "POST", kControl, UpdateWeightVersion},
    {"/pull_weights", "POST", kControl, PullWeights},
    {"/init_weights_update_group", "POST", kControl, InitUpdateGroup},
    {"/destroy_weights_update_group", "POST", kControl, DestroyUpdateGroup},
    {"/begin_weight_update", "POST", kControl, BeginBucketedUpdate},
    {"/update_weights_from_distributed", "POST", kControl, UpdateFromDistributed},
    {"/end_weight_update", "POST", kControl, EndBucketedUpdate},
    {"/release_memory_occupation", "POST", kControl, ReleaseMemory},
    {"/resume_memory_occupation", "POST", kControl, ResumeMemory},
};

}  // namespace

std::span<const Route> SglangRoutes() { return kSglangRoutes; }

}  // namespace lockstep::http
