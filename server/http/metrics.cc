#include "server/http/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <limits>

#include "runtime/engine/request.h"

namespace lockstep {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricType;

class Families {
 public:
  explicit Families(std::string model) : model_(std::move(model)) {}

  void Begin(const char* name, MetricType type, const char* help) {
    families_.push_back({std::string("lockstep:") + name, help, type, {}});
  }

  // A series of the last family.
  ClientMetric& Series(std::vector<ClientMetric::Label> labels = {}) {
    labels.push_back({"model_name", model_});
    return families_.back().metric.emplace_back(ClientMetric{.label = std::move(labels)});
  }

  void Gauge(const char* name, double value, const char* help) {
    Begin(name, MetricType::Gauge, help);
    Series().gauge.value = value;
  }

  void Counter(const char* name, int64_t value, const char* help) {
    Begin(name, MetricType::Counter, help);
    Series().counter.value = static_cast<double>(value);
  }

  void Distribution(const char* name, const Histogram& histogram, const char* help) {
    Begin(name, MetricType::Histogram, help);
    ClientMetric::Histogram& out = Series().histogram;
    out.sample_sum = histogram.sum;
    for (size_t i = 0; i < histogram.counts.size(); ++i) {
      out.sample_count += histogram.counts[i];
      out.bucket.push_back({out.sample_count, i < histogram.bounds.size()
                                                  ? histogram.bounds[i]
                                                  : std::numeric_limits<double>::infinity()});
    }
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  const std::string model_;
  std::vector<prometheus::MetricFamily> families_;
};

void AddControlState(const Controller::State& control, Families& out) {
  out.Begin("weights_info", MetricType::Gauge, "The committed weights, while they are whole.");
  if (const auto& weights = control.weights) {
    out.Series({{"weight_version", weights->version}, {"weight_hash", weights->hash}}).gauge.value =
        1;
  }
  out.Gauge("paused", !control.pause_holders.empty() || control.open_update ? 1 : 0,
            "1 while a pause or an open update keeps new requests queued.");
  out.Begin("pause_holder_info", MetricType::Gauge, "Who has paused the engine.");
  for (const std::string& holder : control.pause_holders) {
    out.Series({{"holder", holder}}).gauge.value = 1;
  }
  out.Gauge("weight_update_open", control.open_update ? 1 : 0, "1 while a transaction is open.");
  out.Gauge("asleep", control.asleep ? 1 : 0, "1 from Sleep until Wake.");
}

}  // namespace

std::string FormatMetrics(const EngineStats& stats, const Controller::State& control,
                          const std::string& model, int experts) {
  Families out(model);
  AddControlState(control, out);
  out.Gauge("num_requests_running", stats.running, "Sequences that hold KV cache blocks.");
  out.Gauge("num_requests_waiting", stats.waiting, "Sequences in the queue.");
  out.Gauge("kv_cache_usage_perc", static_cast<double>(stats.held_blocks) / stats.blocks,
            "The share of the KV cache that sequences hold, from 0 to 1.");
  out.Gauge("kv_cache_cached_perc", static_cast<double>(stats.cached_blocks) / stats.blocks,
            "The share that only the prefix cache holds, and gives up on demand.");
  out.Gauge("kv_cache_held_bytes", static_cast<double>(stats.held_bytes),
            "What sequences hold of the KV cache, with sliding windows and recurrent states.");
  out.Counter("kv_cache_evictions_total", stats.evictions, "Cached blocks that were reused.");
  out.Counter("window_evictions_total", stats.window_evictions,
              "The same for sliding-window blocks.");
  out.Counter("state_evictions_total", stats.state_evictions,
              "The same for snapshots of recurrent state.");
  out.Counter("num_preemptions_total", stats.preemptions, "Times a sequence gave its blocks back.");
  out.Counter("prefix_cache_queries_total", stats.prompt_tokens, "Prompt tokens looked up.");
  out.Counter("prefix_cache_hits_total", stats.cached_tokens, "Prompt tokens found.");
  out.Counter("prefix_cache_recomputed_tokens_total", stats.recomputed_tokens,
              "Tokens found, but computed again for lack of a window or a snapshot.");
  out.Counter("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens, once for each sample.");
  out.Counter("generation_tokens_total", stats.generated_tokens, "Tokens sampled.");
  out.Counter("spec_decode_num_drafts_total", stats.drafts,
              "One for each step and each sample that had draft tokens in it.");
  out.Counter("spec_decode_num_draft_tokens_total", stats.draft_tokens, "Draft tokens verified.");
  out.Counter("spec_decode_num_accepted_tokens_total", stats.accepted_tokens,
              "Draft tokens that equalled the sampled token.");

  out.Begin("request_success_total", MetricType::Counter, "Samples that have ended.");
  for (const FinishReason why :
       {FinishReason::kStop, FinishReason::kLength, FinishReason::kAbort}) {
    out.Series({{"finished_reason", NameOf(why)}}).counter.value =
        static_cast<double>(stats.finished[static_cast<int>(why)]);
  }
  out.Counter("request_failure_total", stats.failed_requests,
              "Accepted requests that were cancelled, timed out or failed.");
  out.Counter("request_refusal_total", stats.refused_requests,
              "Requests that a full queue refused.");

  out.Distribution("iteration_tokens_total", stats.step_tokens, "Tokens computed in a step.");
  out.Distribution("request_queue_time_seconds", stats.queue_time, "From arrival to a first step.");
  out.Distribution("time_to_first_token_seconds", stats.first_token,
                   "From arrival to a first token.");
  out.Distribution("inter_token_latency_seconds", stats.between_tokens,
                   "Between a sample's tokens.");
  out.Distribution("e2e_request_latency_seconds", stats.whole_sample,
                   "From arrival to a last token.");

  out.Begin("scheduler_seconds_total", MetricType::Counter,
            "The engine thread's time on planning steps and on handing out their results.");
  out.Series().counter.value = stats.scheduler_seconds;

  if (!stats.kernels.empty()) {
    out.Begin("kernel_seconds_total", MetricType::Counter, "The GPU's time in each kernel.");
    for (const auto& [name, time] : stats.kernels) {
      out.Series({{"kernel", name}}).counter.value = time.seconds;
    }
    out.Begin("kernel_launches_total", MetricType::Counter, "Runs of each kernel, in graphs too.");
    for (const auto& [name, time] : stats.kernels) {
      out.Series({{"kernel", name}}).counter.value = static_cast<double>(time.launches);
    }
  }

  out.Counter("expert_activations_total", stats.experts.activations,
              "One for each step and each expert that it reads, in any layer.");
  out.Begin("expert_tokens_total", MetricType::Counter, "Tokens computed by each expert.");
  for (size_t i = 0; i < stats.experts.tokens.size(); ++i) {
    out.Series(
           {{"moe_layer", std::to_string(i / experts)}, {"expert", std::to_string(i % experts)}})
        .counter.value = static_cast<double>(stats.experts.tokens[i]);
  }
  return out.Text();
}

}  // namespace lockstep
