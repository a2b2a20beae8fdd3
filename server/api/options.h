// The daemon's flags and environment. Nothing else reads either.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "runtime/engine/request.h"
#include "runtime/executor/model_options.h"
#include "runtime/parallel/layout.h"

namespace lockstep {

enum class DeviceChoice : uint8_t { kAuto, kCpu, kCuda };
enum class RoutesFormat : uint8_t { kNpy, kPrimeRl };

struct RankOptions {
  int tensor_parallel = 1;
  std::optional<int> expert_parallel;
  int nodes = 1;
  int node_rank = 0;
  int local_rank = 0;
  std::string master_address;
  int master_port = 29501;
  int timeout_seconds = 20;

  // If not, there is one process, without collectives.
  bool exchanges() const { return tensor_parallel > 1 || expert_parallel.has_value(); }
  int size() const { return std::max(tensor_parallel, expert_parallel.value_or(1)); }
  int per_node() const { return size() / nodes; }
  int rank() const { return node_rank * per_node() + local_rank; }
  ParallelLayout layout() const {
    return {.tp = tensor_parallel,
            .ep = expert_parallel.value_or(1),
            .rank = rank(),
            .exchanges_experts = expert_parallel == size(),
            .hosts = nodes};
  }
};

struct ServerOptions {
  std::vector<std::string> arguments;  // as they were given, from the program's name on
  std::string model;
  std::filesystem::path hub_cache;
  std::string host = "127.0.0.1";
  int port = 50051;
  std::optional<int> http_port;
  // For vLLM's routes, on which these are the server's to choose.
  std::string served_model_name;
  LogProbsMode logprobs_mode = LogProbsMode::kRaw;
  bool return_routed_experts = false;
  RoutesFormat routes_format = RoutesFormat::kNpy;
  std::string tls_cert_file;  // empty if it is not given, as are the next three
  std::string tls_key_file;
  std::string api_key_file;
  std::string admin_key_file;
  bool control = false;
  bool allow_open_control = false;
  int update_idle_seconds = 300;
  std::optional<std::pair<int, int>> trainer_vllm_version;  // major and minor
  std::string local_checkpoint_dir;  // the one folder that the daemon may write to, or empty
  int drain_seconds = 20;
  int max_output_mb = 1024;
  int max_total_output_mb = 16384;
  DeviceChoice device = DeviceChoice::kAuto;
  std::optional<Arithmetic> arithmetic;  // nothing: the device's own
  int threads = 1;
  bool rl_mode = false;
  bool dry_run = false;
  std::optional<int> dry_run_gpu_gb;
  std::optional<bool> dynamic_load_weight;
  RankOptions ranks;
  ModelOptions loading;
  EngineOptions engine;
  std::vector<std::string> unknown_variables;  // that start with LOCKSTEP_
};

// As --logprobs-mode spells it.
constexpr const char* NameOf(LogProbsMode mode) {
  constexpr const char* kNames[] = {"temperature", "raw_logprobs", "processed_logprobs"};
  return kNames[static_cast<int>(mode)];
}

namespace flags {

// Nothing means that --help or --version has been answered.
absl::StatusOr<std::optional<ServerOptions>> Parse(int argc, const char* const* argv);

}  // namespace flags
}  // namespace lockstep
