#include "server/api/options.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_split.h"
#include "base/status.h"
#include "runtime/executor/host_limits.h"
#include "server/api/settings.h"
#include "server/api/speculative_config.h"

namespace lockstep::flags {
namespace {

// Where huggingface_hub keeps its models.
std::filesystem::path HubCache() {
  using std::filesystem::path;
  if (const auto cache = Variable("HF_HUB_CACHE")) return *cache;
  if (const auto home = Variable("HF_HOME")) return path(*home) / "hub";
  const path caches =
      Variable("XDG_CACHE_HOME").value_or(Variable("HOME").value_or("") + "/.cache");
  return caches / "huggingface" / "hub";
}

// Lowers the defaults on a small host. A reply takes up to three times its size to build.
void FitOutputLimits(int64_t memory_bytes, ServerOptions& options) {
  const auto fit = [](int& mebibytes, int64_t bytes) {
    mebibytes = static_cast<int>(std::clamp<int64_t>(bytes >> 20, 1, mebibytes));
  };
  fit(options.max_output_mb, memory_bytes / 16);
  fit(options.max_total_output_mb, memory_bytes / 4);
}

// Keeps the first two numbers of a version such as 0.35.1+cu129.
Kind Release(std::optional<std::pair<int, int>>& target) {
  return {"X.Y", "a version such as 0.35 or 0.35.1", [&target](const std::string& text) {
            const std::vector<std::string> numbers = absl::StrSplit(text, '.');
            auto& [major, minor] = target.emplace();
            return numbers.size() >= 2 && absl::SimpleAtoi(numbers[0], &major) &&
                   absl::SimpleAtoi(numbers[1], &minor) && major >= 0 && minor >= 0;
          }};
}

// Switches that RL mode turns on unless they are given.
struct RlDefaults {
  std::optional<bool> moe_gate_fp32;
  std::optional<bool> rope_fp32;
  std::optional<LogProbsMode> logprobs_mode;
};

// Values that have a syntax, and a parser, of their own. Empty if they are not given.
struct Unparsed {
  std::string kernel_choices;
  std::string speculative_config;
};

void Declare(Settings& settings, ServerOptions& options, RlDefaults& rl, Unparsed& unparsed) {
  ModelOptions& loading = options.loading;
  Precision& precision = loading.precision;

  settings.Group("Serving");
  settings.Add("--model", Text("FOLDER", options.model),
               "A checkpoint folder, or a name in the Hugging Face cache (required)");
  settings.Add(
      "--load-format",
      Choice(loading.dummy_weights, {{"auto", false}, {"safetensors", false}, {"dummy", true}}),
      "dummy makes random weights from config.json alone");
  settings.Add(
      "--dequantize", Switch(loading.dequantize),
      "Hold a quantised checkpoint's experts in bf16 too, so that a trainer can update them");
  settings.Add("--dry-run", Switch(options.dry_run),
               "Print the tensors expected and the memory that a rank needs, and load nothing");
  settings.Add("--gpu-memory-gb", Integer(options.dry_run_gpu_gb, 1, 1 << 20),
               "For --dry-run: a GPU's memory (an H100 has 85), to find the layouts that fit it");
  settings.Add("--host", Text("ADDRESS", options.host), "Where to listen (127.0.0.1)");
  settings.Add("--port", Integer(options.port, 0, 65535),
               "The gRPC port (50051); 0 picks a free one");
  settings.Add("--http-port", Integer(options.http_port, 0, 65535),
               "The port of /health, /metrics, and SGLang's and vLLM's routes (none)");
  settings.Add("--served-model-name", Text("NAME", options.served_model_name),
               "What vLLM's routes call the model (--model)");
  std::vector<std::pair<std::string, std::optional<LogProbsMode>>> modes;
  for (const auto mode :
       {LogProbsMode::kRaw, LogProbsMode::kProcessed, LogProbsMode::kTemperature}) {
    modes.emplace_back(NameOf(mode), mode);
  }
  settings.Add("--logprobs-mode", Choice(rl.logprobs_mode, modes),
               "What the log-probs of vLLM's routes are (raw, or processed in RL mode)");
  settings.Add("--enable-return-routed-experts", Switch(options.return_routed_experts),
               "vLLM's routes return every token's experts");
  settings.Add("--routed-experts-format",
               Choice(options.routes_format,
                      {{"npy", RoutesFormat::kNpy}, {"prime-rl", RoutesFormat::kPrimeRl}}),
               "As vLLM writes those, or as prime-rl's server does (npy)");
  settings.Add("--tls-cert-file,--ssl-certfile", Text("PEM", options.tls_cert_file),
               "The certificate chain; with a key, both ports use TLS");
  settings.Add("--tls-key-file,--ssl-keyfile", Text("PEM", options.tls_key_file),
               "Its private key");
  settings.Add("--api-key-file", Text("FILE", options.api_key_file),
               "Holds the bearer token that clients must send");
  settings.Add("--drain-seconds", Integer(options.drain_seconds, 0, 1 << 20),
               "How long requests may run on after SIGTERM (20)");
  settings.Add("--device",
               Choice(options.device, {{"auto", DeviceChoice::kAuto},
                                       {"cpu", DeviceChoice::kCpu},
                                       {"cuda", DeviceChoice::kCuda}}),
               "auto takes the GPU if there is one, and otherwise the CPU");
  settings.Add("--threads", Integer(options.threads, 1, 1024),
               "Threads of the CPU kernels in each rank (the usable CPUs, shared out)");

  settings.Group("Chats");
  settings.Add("--chat-template", Text("FILE", loading.chat.template_file),
               "Jinja to use instead of the model's chat template");
  settings.Add(
      "--default-chat-template-kwargs", Text("JSON", loading.chat.default_kwargs),
      "Variables of the template, unless a request sets them: {\"enable_thinking\": false}");
  settings.Add("--trust-request-chat-template", Switch(loading.chat.trust_requests),
               "Let a request bring a chat template of its own");

  settings.Group("Precision");
  settings.Add("--enable-rl", Switch(options.rl_mode),
               "RL mode: an fp32 router, fp32 RoPE and weight updates. Also FD_ENABLE_RL=1");
  settings.Add("--moe-gate-fp32", Switch(rl.moe_gate_fp32),
               "An fp32 router (on in RL mode, and where the family or the checkpoint has one)");
  settings.Add("--rope-fp32", Switch(rl.rope_fp32), "Rotate with an fp32 table, and round once");
  settings.Add("--high-precision-norm,--swa-high-precision-norm",
               Switch(precision.high_precision_norm),
               "Keep the q and k norms in fp32, and k through RoPE");
  settings.Add("--lm-head-fp32", Switch(precision.lm_head_fp32), "Keep the logits in fp32");
  settings.Add("--dtype",
               Choice(precision.dtype, {{"bfloat16", DType::kBf16}, {"float32", DType::kF32}}),
               "The type of weights and activations (bfloat16)");
  settings.Add("--arithmetic",
               Choice(options.arithmetic, {{"auto", std::nullopt},
                                           {"fma", Arithmetic::kFma},
                                           {"hopper", Arithmetic::kHopper},
                                           {"ampere", Arithmetic::kAmpere}}),
               "A CPU computes that GPU's bits, and a GPU must have them (the device's own)");

  settings.Group("Weight updates");
  settings.Add("--dynamic-load-weight", Switch(options.dynamic_load_weight),
               "Turn on the Control service, as RL mode does; changes no precision");
  settings.Add("--admin-key-file", Text("FILE", options.admin_key_file),
               "Holds the bearer token of Control, which it needs beyond loopback");
  settings.Add("--allow-control-without-admin-key", Switch(options.allow_open_control),
               "Let whoever may generate also replace the weights, on any address");
  settings.Add("--update-idle-seconds", Integer(options.update_idle_seconds, 1, 1 << 20),
               "How long a streamed update or a transaction may send nothing (300)");
  settings.Add("--trainer-vllm-version", Release(options.trainer_vllm_version),
               "The vLLM that is installed beside the trainer, which decides how it packs weights");
  settings.Add("--local-checkpoint-dir", Text("FOLDER", options.local_checkpoint_dir),
               "Where /pull_weights may keep a copy of the weights (nowhere)");

  settings.Group("Trainers' layouts");
  using When = MappingOptions::When;
  settings.Add("--aoa-config", Text("FILE", loading.mapping.config),
               "AOA statements that map a checkpoint's and updates' tensors to the model's");
  settings.Add(
      "--aoa-apply",
      Choice(loading.mapping.when,
             {{"auto", When::kAuto}, {"always", When::kAlways}, {"updates", When::kUpdates}}),
      "What is mapped; auto spares what can only be in the model's own layout");
  settings.Add("--aoa-tp-degree", Integer(loading.mapping.tp_degree, 1, 1 << 16),
               "Ranks whose shares lie end to end in fused_ffn and fused_qkv_old tensors (1)");

  settings.Group("Several devices (no effect on any result's bits)");
  RankOptions& ranks = options.ranks;
  settings.Add("--tensor-parallel-size", Integer(ranks.tensor_parallel, 1, 1024),
               "Ranks that share each sequence, and divide the heads and every matrix (1)");
  settings.Add("--expert-parallel-size", Integer(ranks.expert_parallel, 1, 1024),
               "Ranks over all hosts, each with a device and a share of the experts");
  settings.Add(
      "--expert-padding-kb", Integer(loading.expert_padding_kb, 0, 1 << 20),
      "KiB of padding that a GPU may send in a layer to keep a decode step one graph (4096)");
  settings.Add("--nnodes", Integer(ranks.nodes, 1, 1024), "Hosts, with as many ranks on each (1)");
  settings.Add("--node-rank", Integer(ranks.node_rank, 0, 1023),
               "This host's number; 0 serves the API (0)");
  settings.Add("--master-addr", Text("ADDRESS", ranks.master_address),
               "Host 0, on a private network that all hosts share");
  settings.Add("--master-port", Integer(ranks.master_port, 0, 65535),
               "Where the ranks meet there (29501)");
  settings.Add("--collective-timeout-seconds", Integer(ranks.timeout_seconds, 1, 1 << 20),
               "How long a rank waits for the others in a step, or for a read (20)");
  settings.Add("--local-rank", Integer(ranks.local_rank, 0, 1023),
               "The daemon gives this to the processes that it starts");

  settings.Group("Speculative decoding (no effect on any result's bits)");
  settings.Add("--speculative-config", Text("JSON", unparsed.speculative_config),
               R"({"method": "ngram" or "mtp", "num_speculative_tokens": K} (none))");

  settings.Group("GPU kernels (no effect on any result's bits)");
  settings.Add("--autotune", Switch(loading.autotune),
               "At start, time the kernels that give equal bits and take the fastest (on)");
  settings.Add("--kernel-choices", Text("CHOICES", unparsed.kernel_choices),
               "Choices to take without timing, as the log prints them: 'pdl=off,*@1-16=16x64'");
  settings.Add("--profile-kernels", Switch(loading.profile_kernels),
               "Time every kernel, for /metrics; this slows each step");

  settings.Group("Capacity of each tensor-parallel group (no effect on any result's bits)");
  settings.Add("--max-model-len", Integer(loading.max_model_len, 2, 1 << 24),
               "The longest sequence (the model's, or what the KV cache holds)");
  settings.Add("--max-num-seqs", Integer(loading.max_num_seqs, 1, 1 << 16),
               "Sequences that run at once, if their recurrent states fit (256)");
  settings.Add("--max-num-batched-tokens", Integer(loading.max_num_batched_tokens, 1, 1 << 18),
               "Tokens in a step (2048 on a CPU, 8192 on a GPU, shared out among groups)");
  settings.Add("--block-size", Integer(loading.block_size, 1, 1 << 16),
               "Tokens in a KV cache block (16)");
  settings.Add("--num-kv-blocks", Integer(loading.num_kv_blocks, 1, 1 << 26),
               "Blocks in the KV cache (on a CPU, up to 4 GiB; on a GPU, what is left)");
  settings.Add("--num-cached-windows", Integer(loading.cached_windows, 0, 1 << 26),
               "Sliding windows that the prefix cache can keep (a third of the KV memory)");
  settings.Add("--num-state-snapshots", Integer(loading.state_snapshots, 0, 1 << 26),
               "States that the prefix cache can keep (one a sequence, and a third of the rest)");
  settings.Add("--gpu-memory-utilization", Fraction(loading.gpu_memory_utilization),
               "The share of the GPU's memory that may be in use (0.9)");
  settings.Add("--enable-prefix-caching", Switch(options.engine.prefix_caching),
               "Let requests share the KV of a common prefix (on)");
  settings.Add("--max-queued-seqs", Integer(options.engine.max_queued_seqs, 1, 1 << 30),
               "Samples that may be accepted and unfinished (262144)");
  settings.Add("--max-queued-tokens", Integer(options.engine.max_queued_tokens, 1, INT_MAX),
               "Tokens in their prompts, each counted once (268435456)");
  // A protobuf message cannot pass 2 GiB.
  settings.Add("--max-output-mb", Integer(options.max_output_mb, 1, 2000),
               "MiB of output that may wait for one call's client (1024, or a 16th of the memory)");
  settings.Add("--max-total-output-mb", Integer(options.max_total_output_mb, 1, 1 << 30),
               "The same for all calls together (16384, or a quarter of the memory)");
}

absl::Status Settle(RankOptions& ranks) {
  // Frameworks pass an expert-parallel size of 1 to mean none.
  const int tp = ranks.tensor_parallel, ep = ranks.expert_parallel.value_or(1);
  if (ep > 1 && ep % tp != 0) {
    return Invalid(
        "--expert-parallel-size is %d; expected a multiple of --tensor-parallel-size, such as %d "
        "or %d",
        ep, std::max(ep / tp, 1) * tp, (std::max(ep / tp, 1) + 1) * tp);
  }
  if (ranks.size() % ranks.nodes != 0) {
    return Invalid("--nnodes is %d, which does not divide %s, %d", ranks.nodes,
                   tp > ep ? "--tensor-parallel-size" : "--expert-parallel-size", ranks.size());
  }
  if (ranks.node_rank >= ranks.nodes) {
    return Invalid("--node-rank is %d; expected less than --nnodes, %d", ranks.node_rank,
                   ranks.nodes);
  }
  if (ranks.local_rank >= ranks.per_node()) {
    return Invalid("--local-rank is %d, and this host has no such rank", ranks.local_rank);
  }
  if (ranks.nodes == 1) ranks.master_address = "127.0.0.1";
  if (ranks.master_address.empty()) return Invalid("--nnodes needs --master-addr");
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::optional<ServerOptions>> Parse(int argc, const char* const* argv) {
  CLI::App app(
      "Serves a mixture-of-experts checkpoint over gRPC, with the same bits under any load.",
      "lockstepd");
  app.set_version_flag("--version", LOCKSTEP_VERSION);
  app.footer("Each --some-flag is also LOCKSTEP_SOME_FLAG in the environment. The flag wins.");
  const HostLimits host = ReadHostLimits();
  ServerOptions options{.arguments = {argv, argv + argc}, .hub_cache = HubCache(), .threads = 0};
  FitOutputLimits(host.memory_bytes, options);
  RlDefaults rl;
  Unparsed unparsed;
  Settings settings(app);
  Declare(settings, options, rl, unparsed);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answered) {
    app.exit(answered);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return Invalid("%s (see --help)", error.what());
  }

  LS_RETURN_IF_ERROR(settings.Resolve());
  LS_ASSIGN_OR_RETURN(options.unknown_variables, settings.UnknownVariables());
  bool fastdeploy_rl = false;
  LS_RETURN_IF_ERROR(Take(Switch(fastdeploy_rl), "FD_ENABLE_RL", Variable("FD_ENABLE_RL")));
  if (app.count("--enable-rl") == 0) options.rl_mode |= fastdeploy_rl;
  options.loading.precision.moe_gate_fp32 = rl.moe_gate_fp32.value_or(options.rl_mode);
  options.loading.router_follows_model = !rl.moe_gate_fp32.has_value();
  options.loading.precision.rope_fp32 = rl.rope_fp32.value_or(options.rl_mode);
  options.logprobs_mode =
      rl.logprobs_mode.value_or(options.rl_mode ? LogProbsMode::kProcessed : LogProbsMode::kRaw);
  options.control = options.dynamic_load_weight.value_or(options.rl_mode);

  if (options.loading.precision.dtype == DType::kF32 &&
      options.arithmetic.value_or(Arithmetic::kFma) != Arithmetic::kFma) {
    return Invalid(
        "--arithmetic is %s, but with --dtype float32 tensor cores take no part and every "
        "device's arithmetic is fma; leave out one of the two",
        NameOf(*options.arithmetic));
  }

  absl::StatusOr<KernelChoices> choices = KernelChoices::Parse(unparsed.kernel_choices);
  LS_RETURN_IF_ERROR(WithContext(choices.status(), "--kernel-choices"));
  options.loading.kernel_choices = *std::move(choices);
  if (!unparsed.speculative_config.empty()) {
    LS_ASSIGN_OR_RETURN(options.loading.speculation,
                        ParseSpeculativeConfig(unparsed.speculative_config));
  }

  LS_RETURN_IF_ERROR(Settle(options.ranks));
  if (options.threads == 0) options.threads = std::max(host.cpus / options.ranks.per_node(), 1);
  if (options.dry_run_gpu_gb && !options.dry_run) {
    return Invalid("--gpu-memory-gb needs --dry-run; --gpu-memory-utilization limits a daemon");
  }
  if (options.model.empty()) return Invalid("--model is required (see --help)");
  return options;
}

}  // namespace lockstep::flags
