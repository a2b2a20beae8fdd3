#include "runtime/executor/runner.h"

#include <algorithm>
#include <optional>

#include "runtime/executor/transfers.h"

namespace lockstep {
namespace {

// Enough rows that the head's GEMM is efficient, and few enough that their logits stay small.
constexpr int kLogitRows = 256;

}  // namespace

absl::StatusOr<std::unique_ptr<Runner>> Runner::Make(const ModelInfo& model,
                                                     const Resources& resources) {
  const SchedulingLimits& limits = model.scheduling;
  const RoutesShape routes = model.spec.routes();
  if (int64_t{limits.max_tokens} * routes.top_k > 1 << 30) {
    return Invalid("--max-num-batched-tokens is %d, which with %d experts a token passes 2^30 rows",
                   limits.max_tokens, routes.top_k);
  }
  std::unique_ptr<Runner> runner(new Runner(model, resources));
  Capacity capacity{limits.max_tokens, std::min(limits.max_tokens, kLogitRows),
                    model.max_model_len};
  if (const int tp = model.layout.tp; model.layout.exchanges_experts && routes.experts > 0) {
    const ExpertExchange::Shape shape{
        .hidden = model.spec.hidden_size,
        .experts = routes.experts,
        .top_k = routes.top_k,
        .dtype = model.rounding.activations,
        .max_tokens = CeilDiv(limits.max_tokens, tp),
        .max_graph_tokens = resources.device.Queues() ? CeilDiv(limits.MostDecodeRows(), tp) : 0,
        .max_padding_bytes = model.max_expert_padding};
    LS_ASSIGN_OR_RETURN(runner->exchange_,
                        ExpertExchange::Make(resources.ops, resources.device,
                                             *resources.collectives, model.layout, shape));
    capacity.exchanged_rows = runner->exchange_->max_rows();
  }
  LS_RETURN_IF_ERROR(runner->MakeActivations(resources, capacity));
  LS_RETURN_IF_ERROR(runner->MakeInputs(model, capacity));
  return runner;
}

absl::Status Runner::MakeActivations(const Resources& resources, const Capacity& capacity) {
  const auto declare = [&](Arena& activations, Arena& scratch) {
    Arena weights(resources.weights);
    return decoder_.Declare(resources.packer, capacity, {weights, activations, scratch});
  };
  Arena measured, measured_scratch;
  declare(measured, measured_scratch);
  const auto lay_out = [&](Arena& arena) {
    Arena scratch(arena.Bytes(measured_scratch.size()));
    Declaration declared = declare(arena, scratch);
    gemms_ = std::move(declared.gemms);
    planned_heads_ = declared.planned_heads;
  };
  LS_ASSIGN_OR_RETURN(activations_,
                      Arena::Make(device_, "activations (see --max-num-batched-tokens)", lay_out));
  if (activations_.data() != nullptr) decoder_.UploadTables(device_);  // A dry run has none.
  return absl::OkStatus();
}

absl::Status Runner::MakeInputs(const ModelInfo& model, const Capacity& capacity) {
  const SchedulingLimits& limits = model.scheduling;
  const int rows = limits.MostDecodeRows();
  batch_.block_size = limits.block_size;
  batch_.groups.resize(model.cache.groups.size());
  // Those of each sequence, and one for each stand-in.
  const int64_t blocks =
      int64_t{std::min(limits.max_sequences, rows)} * limits.BlocksFor(capacity.positions) + rows;
  const std::map<Per, int64_t> counts = {{Per::kToken, capacity.tokens},
                                         {Per::kSequence, rows},
                                         {Per::kBlock, blocks},
                                         {Per::kCopy, kMaxCopiedRows}};
  const auto lay_out = [&](Arena& arena) {
    ForEachArray([&](Per per, auto& array) { LayOut(arena, counts.at(per), array); }, batch_);
    LayOut(arena, has_mtp_ ? rows : 0, mtp_rows_);
    votes_ = arena.Array<int32_t>(model.layout.size());
    trace_window_ = arena.Bytes(model.layout.tp > 1 ? Tracer::kWindowBytes : 0);
    sampler_.LayOutArrays(arena, capacity.logit_rows, rows, has_mtp_ ? capacity.tokens : 0,
                          model.spec.vocab_size);
  };
  LS_ASSIGN_OR_RETURN(inputs_,
                      Arena::Make(device_, "a step's inputs (see --max-num-seqs)", lay_out));
  return absl::OkStatus();
}

// What follows the layers varies with the requests, and is issued while their graph runs.
void Runner::Start(Step& step, const KvCache& cache) {
  const StepInput& input = step.input;
  using enum StepInput::Kind;
  if (input.kind != kFirstDrafts) Prepare(input);
  if (input.kind == kFurtherDrafts) Issue(Part::kMtpAlone, input, cache);
  if (input.kind == kModel) {
    RunLayers(step, cache);
    sampler_.Run(input, step.result);
  } else {
    sampler_.Draft(input.sampled, step.result.sampled.token_ids);
  }
  if (input.kind == kModel && has_mtp_) {
    sampler_.FindNextTokens(input);
    Issue(Part::kMtpAfterLayers, input, cache);
  }
  step.finished = device_.Mark();
}

void Runner::RunLayers(Step& step, const KvCache& cache) {
  step.result.trace.clear();
  std::optional<Tracer> tracer;
  if (!step.input.traced.empty()) {
    tracer.emplace(Tracer::Place{device_, group_, trace_window_}, layers_, step.input.batch,
                   step.input.traced, step.result.trace);
  }
  Issue(Part::kLayers, step.input, cache, tracer ? &*tracer : nullptr);
  if (tracer) sampler_.TraceLogits(*tracer);
  std::vector<int32_t>& routes = step.result.routes;
  routes.resize(static_cast<size_t>(step.input.tokens()) * routes_per_token_);
  Download(device_, routes, 0, decoder_.routes(), routes.size());
}

void Runner::Prepare(const StepInput& input) {
  if (exchange_ != nullptr) {
    const int tp = group_.layout.tp;
    rank_tokens_.clear();
    for (int rank = 0; rank < group_.layout.size(); ++rank) {
      rank_tokens_.push_back(EvenShard(input.group_tokens[rank / tp], rank % tp, tp).count);
    }
    exchange_->Begin(rank_tokens_, input.as_graph, input.padding == input.tokens());
  }
  UploadBatch(input.batch);
  if (input.as_graph) {
    batch_.max_keys = max_positions_;
    batch_.max_recurrent_tokens = input.graph_tokens;
  }
  if (input.fed) ops_.Feed({input.tokens(), sampler_.samples(), batch_.token_ids.data});
  Upload(device_, mtp_rows_, input.mtp_rows, 0, input.mtp_rows.size());
}

void Runner::Issue(Part part, const StepInput& input, const KvCache& cache, Tracer* tracer) {
  const auto run = [this, part, &cache, tracer](const DeviceBatch& batch) {
    const Pass pass{ops_, batch, cache, exchange_.get(), tracer};
    switch (part) {
      case Part::kLayers:
        return decoder_.Run(pass);
      case Part::kMtpAfterLayers:
        return decoder_.RunMtp(pass, sampler_.next_tokens(), nullptr);
      case Part::kMtpAlone:
        return decoder_.RunMtp(pass, batch.token_ids.data, mtp_rows_.data);
    }
  };
  if (!input.as_graph) return run(batch_);

  std::function<void()>& graph = graphs_[{part, input.tokens(), input.graph_tokens}];
  if (graph) return graph();
  const std::function<void()> layers = [run, batch = batch_] { run(batch); };
  layers();  // The first such step runs plainly, which loads its kernels and hides the recording.
  graph = device_.Record(layers);
  // A trainer on some GPU may have left no room. NCCL lets no rank go on without a graph by itself.
  if (!OnEveryRank(graph != nullptr)) graph = layers;
}

// Through the device, since the links between ranks may hold the next step already.
bool Runner::OnEveryRank(bool here) {
  const ParallelLayout& layout = group_.layout;
  if (layout.size() == 1) return here;
  std::vector<int32_t> votes(layout.size(), here);
  device_.Upload(votes_ + layout.rank, votes.data(), sizeof(int32_t));
  std::vector<Transfer> sends, receives;
  for (int peer = 0; peer < layout.size(); ++peer) {
    if (peer == layout.rank) continue;
    sends.push_back({peer, votes_ + layout.rank, sizeof(int32_t)});
    receives.push_back({peer, votes_ + peer, sizeof(int32_t)});
  }
  group_.collectives->Exchange(sends, receives);
  Download(device_, votes, 0, votes_, votes.size());
  return device_.Synchronize().ok() && std::ranges::count(votes, 0) == 0;
}

void Runner::UploadBatch(const Batch& batch) {
  const auto upload = [&](Per, auto& array, const auto& host) {
    Upload(device_, array, host, 0, host.size());
  };
  ForEachArray(upload, batch_, batch);
  if (planned_heads_) {
    const auto [heads, kv_heads, head_dim] = *planned_heads_;
    batch_.attention_plan = device_.PlanAttention({batch.sequences, batch.groups[0].block_table,
                                                   batch_.block_size, heads, kv_heads, head_dim});
  }
  batch_.waves = batch.waves();
  batch_.max_queries = batch_.max_keys = 0;
  for (const AttentionSequence& sequence : batch.sequences) {
    batch_.max_queries = std::max(batch_.max_queries, sequence.num_queries);
    batch_.max_keys = std::max(batch_.max_keys, sequence.num_keys);
  }
  batch_.max_recurrent_tokens = batch.max_recurrent_tokens();
}

}  // namespace lockstep
