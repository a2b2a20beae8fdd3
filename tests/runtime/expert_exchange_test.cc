// The experts' exchange between three emulated GPUs, against one rank of the reference.

#include "runtime/parallel/expert_exchange.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>
#include <thread>

#include "kernels/cuda/device_backend.h"
#include "kernels/reference/reference.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {
namespace {

constexpr int kGpus = 3, kWidth = 32, kAllExperts = 11, kChoices = 4, kDepth = 2, kRoom = 6;
constexpr int kSlots = kRoom * kChoices;
constexpr int kPaddingOfAToken = 2 * kChoices * kWidth * sizeof(Bf16) * 2 / 3;

struct StepCase {
  std::vector<int32_t> tokens;  // of each rank
  bool in_graph = true;
  int first_expert = 0;  // Tokens choose among those from this one on.
  int idle_rank = -1;
};

// The last rank holds the experts from 7 on, and the first has fewer than a token takes.
std::vector<StepCase> StepCases() {
  std::vector<StepCase> steps;
  for (const std::vector<int32_t>& tokens :
       {std::vector{6, 6, 6}, {5, 0, 3}, {0, 1, 0}, {2, 1, 2}}) {
    steps.push_back({.tokens = tokens});
    steps.push_back({.tokens = tokens, .first_expert = 7});
    steps.push_back({.tokens = {tokens[1], tokens[2], tokens[0]}, .in_graph = false});
    steps.push_back({.tokens = tokens, .idle_rank = 2});
  }
  steps.push_back({.tokens = {5, 0, 3}});
  return steps;
}

// Layers that hold nothing but routed experts, of one matrix each.
class ExpertLayers {
 public:
  // It has all experts if `exchange` is null.
  ExpertLayers(Backend& backend, Shard held, ExpertExchange* exchange)
      : ops_(backend.ops()), device_(backend.device()), exchange_(exchange) {
    memory_ = Arena::Make(device_, "layers", [&](Arena& arena) {
                x_ = arena.Rows(kRoom, kWidth, DType::kBf16);
                rows_ = arena.Rows(kSlots, kWidth, DType::kBf16);
                experts_ = {.data = arena.Array<Bf16>(held.count * kWidth * kWidth),
                            .groups = held.count,
                            .rows = kWidth,
                            .cols = kWidth,
                            .group_stride = kWidth * kWidth};
                weights_ = arena.Array<float>(kSlots);
                for (int32_t** array : {&ids_, &offsets_, &sources_, &slot_rows_}) {
                  *array = arena.Array<int32_t>(kDepth * kSlots);
                }
              }).value();
    for (int expert = 0; expert < held.count; ++expert) {
      std::mt19937 random(held.first + expert);
      UploadNoise(experts_.Group(expert), random);
    }
    std::array<float, kSlots> weights{};
    std::iota(weights.begin(), weights.end(), 1.0f);
    device_.Upload(weights_, weights.data(), sizeof(weights));
  }

  // Queues a step as the runner does, and waits for nothing.
  void Start(const StepCase& step, int rank, int seed, std::vector<uint16_t>& result) {
    const Matrix x = x_.Rows(0, step.tokens[rank]);
    std::mt19937 random(seed * kGpus + rank);
    UploadNoise(x, random);
    std::vector<int32_t> experts(kAllExperts - step.first_expert), ids;
    std::iota(experts.begin(), experts.end(), step.first_expert);
    while (ids.size() < kDepth * kSlots) {
      std::ranges::shuffle(experts, random);
      ids.insert(ids.end(), experts.begin(), experts.begin() + kChoices);
    }
    device_.Upload(ids_, ids.data(), ids.size() * sizeof(int32_t));

    if (exchange_ != nullptr) exchange_->Begin(step.tokens, step.in_graph, rank == step.idle_rank);
    const auto layers = [this, x] {
      for (int layer = 0; layer < kDepth; ++layer) RunLayer(x, ids_ + layer * kSlots);
    };
    if (step.in_graph && graphs_.contains(step.tokens)) {
      graphs_[step.tokens]();
    } else {
      layers();
      if (step.in_graph) graphs_[step.tokens] = device_.Record(layers);
    }
    result.resize(rank == step.idle_rank ? 0 : x.rows * kWidth);
    if (!result.empty()) device_.Download(result.data(), x.data, result.size() * sizeof(Bf16));
  }

 private:
  void UploadNoise(const Matrix& matrix, std::mt19937& random) {
    std::vector<Bf16> values(static_cast<size_t>(matrix.rows) * matrix.cols);
    for (Bf16& value : values) value = ToBf16(std::normal_distribution<float>()(random));
    if (!values.empty()) device_.Upload(matrix.data, values.data(), values.size() * sizeof(Bf16));
  }

  void RunLayer(const Matrix& x, int32_t* ids) {
    CombineArgs routed{rows_.Rows(0, x.rows * kChoices), ids, weights_, slot_rows_, kChoices, x};
    if (exchange_ == nullptr) {
      ops_.Dispatch({ids, x.rows, kChoices, kAllExperts, offsets_, sources_, slot_rows_});
      ops_.MatMul({.x = x, .weight = experts_, .groups = {offsets_, sources_}, .out = routed.rows});
    } else {
      const ExpertExchange::Work work = exchange_->Scatter(x, ids);
      ops_.MatMul({.x = work.x, .weight = experts_, .groups = work.groups, .out = work.out});
      exchange_->Gather(work, routed);
    }
    ops_.Combine(routed);
  }

  Ops& ops_;
  Device& device_;
  ExpertExchange* const exchange_;
  Arena memory_;
  Matrix x_, rows_;
  Weight experts_;
  float* weights_ = nullptr;
  int32_t *ids_ = nullptr, *offsets_ = nullptr, *sources_ = nullptr, *slot_rows_ = nullptr;
  std::map<std::vector<int32_t>, std::function<void()>> graphs_;
};

using StepResults = std::vector<std::vector<uint16_t>>;

// Each step starts before the one ahead of it is waited for.
StepResults RunSteps(Backend& backend, int rank, Shard held, ExpertExchange* exchange) {
  ExpertLayers layers(backend, held, exchange);
  const std::vector<StepCase> steps = StepCases();
  StepResults results(steps.size());
  Device& device = backend.device();
  Fence previous = device.Mark();
  for (int i = 0; i < std::ssize(steps); ++i) {
    layers.Start(steps[i], rank, i, results[i]);
    EXPECT_EQ(device.Await(std::exchange(previous, device.Mark())), absl::OkStatus());
  }
  EXPECT_EQ(device.Synchronize(), absl::OkStatus());
  return results;
}

// Of the four sizes of graph, `whole_graphs` are to be padded.
void ExpectTheBitsOfOneRank(int64_t max_padding_bytes, int whole_graphs) {
  std::array<emulator::Trace, kGpus> traces;
  std::array<std::unique_ptr<Backend>, kGpus> gpus;
  for (int rank = 0; rank < kGpus; ++rank) {
    gpus[rank] = cuda::MakeBackend(emulator::MakeDevice({.trace = &traces[rank]})).value();
  }
  const std::string id = gpus[0]->interconnect().value()->NewNcclId().value();
  std::array<std::unique_ptr<NcclGroup>, kGpus> groups;
  const auto run = [&](int rank) {
    Backend& gpu = *gpus[rank];
    groups[rank] = gpu.interconnect()
                       .value()
                       ->JoinNccl({.id = id,
                                   .rank = rank,
                                   .size = kGpus,
                                   .timeout = std::chrono::seconds(600),
                                   .for_graphs = true})
                       .value();
    const ParallelLayout layout{.ep = kGpus, .rank = rank};
    const auto exchange = ExpertExchange::Make(gpu.ops(), gpu.device(), *groups[rank], layout,
                                               {.hidden = kWidth,
                                                .experts = kAllExperts,
                                                .top_k = kChoices,
                                                .max_tokens = kRoom,
                                                .max_graph_tokens = kRoom,
                                                .max_padding_bytes = max_padding_bytes})
                              .value();
    ReferenceBackend alone(Arithmetic::kHopper);
    EXPECT_EQ(RunSteps(gpu, rank, layout.ExpertsOf(rank, kAllExperts), exchange.get()),
              RunSteps(alone, rank, {0, kAllExperts}, nullptr))
        << "rank " << rank;
    EXPECT_EQ(groups[rank]->Fault(), absl::OkStatus());
    EXPECT_EQ(std::ssize(traces[rank].graphs),
              whole_graphs + (4 - whole_graphs) * (2 * kDepth + 1));
  };
  std::vector<std::jthread> ranks;
  ranks.reserve(kGpus);
  for (int rank = 0; rank < kGpus; ++rank) ranks.emplace_back(run, rank);
}

TEST(ExpertExchange, GraphsInPiecesGiveTheBitsOfOneRank) { ExpectTheBitsOfOneRank(0, 0); }

TEST(ExpertExchange, PaddedGraphsGiveTheBitsOfOneRank) { ExpectTheBitsOfOneRank(INT64_MAX, 4); }

TEST(ExpertExchange, RanksWithUnevenTokensAgreeOnWhichGraphsToPad) {
  ExpectTheBitsOfOneRank(2 * kPaddingOfAToken, 2);
}

}  // namespace
}  // namespace lockstep
