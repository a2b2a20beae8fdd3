// What the experts' exchange sends, and when the host waits. One rank runs at a time, at GLM-4.5's
// sizes, and no row is moved.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "kernels/reference/reference.h"
#include "runtime/parallel/expert_exchange.h"

namespace lockstep {
namespace {

constexpr int kHidden = 5120, kExperts = 160, kTopK = 8, kLayers = 89, kRanks = 16;
constexpr int kMostTokens = 64;
constexpr int64_t kRowBytes = kHidden * sizeof(Bf16);
constexpr int64_t kDefaultPadding = 4096 << 10;

using Routes = std::vector<std::vector<int32_t>>;  // of one layer: each rank's expert ids

Routes RandomRoutes(int tokens, std::mt19937& random) {
  std::vector<int32_t> experts(kExperts);
  std::iota(experts.begin(), experts.end(), 0);
  Routes routes(kRanks);
  for (std::vector<int32_t>& ids : routes) {
    for (int token = 0; token < tokens; ++token) {
      std::ranges::sample(experts, std::back_inserter(ids), kTopK, random);
    }
  }
  return routes;
}

// It is its own device and peers, and notes what it is asked to do.
class LoneRank final : HostDevice, ReferenceOps, Collectives {
 public:
  LoneRank(int rank, int64_t max_padding_bytes)
      : ReferenceOps(Arithmetic::kFma),
        rank_(rank),
        x_(Allocate(kMostTokens * kRowBytes).value()),
        exchange_(ExpertExchange::Make(*this, *this, *this, {.ep = kRanks, .rank = rank},
                                       {.hidden = kHidden,
                                        .experts = kExperts,
                                        .top_k = kTopK,
                                        .max_tokens = kMostTokens,
                                        .max_graph_tokens = kMostTokens,
                                        .max_padding_bytes = max_padding_bytes})
                      .value()) {}

  // Returns the rows that its experts had room for.
  int RunLayer(Routes routes, bool in_graph = true) {
    routes_ = std::move(routes);
    const int tokens = static_cast<int>(routes_[rank_].size()) / kTopK;
    exchange_->Begin(std::vector(kRanks, tokens), in_graph, /*idle=*/false);
    scatters_ = true;
    const ExpertExchange::Work work = exchange_->Scatter(
        Matrix::Dense(x_.get(), DType::kBf16, tokens, kHidden), routes_[rank_].data());
    scatters_ = false;
    calls.emplace_back("experts");
    CombineArgs routed;
    exchange_->Gather(work, routed);
    return work.out.rows;
  }

  int64_t scattered = 0, returned = 0;  // bytes sent to other ranks
  std::vector<std::string> calls;
  absl::Status exchange_fault;

 private:
  void Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    calls.emplace_back("exchange");
    for (const Transfer& send : sends) {
      if (send.peer != rank_) (scatters_ ? scattered : returned) += std::ssize(BytesOf(send));
    }
    for (const Transfer& receive : receives) {
      const auto ids = std::as_bytes(std::span(routes_[receive.peer]));
      if (scatters_ && receive.bytes == ids.size()) std::ranges::copy(ids, BytesOf(receive).data());
    }
  }
  static std::span<std::byte> BytesOf(const Transfer& transfer) {
    return {static_cast<std::byte*>(transfer.data), transfer.bytes};
  }
  absl::Status Fault() override { return exchange_fault; }
  absl::Status Fault() const override { return absl::OkStatus(); }

  void CopyRows(const CopyRowsArgs&) override {}
  void Dispatch(const DispatchArgs&) override { calls.emplace_back("dispatch"); }

  Fence Mark() override {
    calls.emplace_back("mark");
    return calls.size();
  }
  absl::Status Await(Fence fence) override {
    calls.push_back(absl::StrCat("await call ", fence));
    return absl::OkStatus();
  }
  absl::Status Synchronize() override {
    calls.emplace_back("synchronize");
    return absl::OkStatus();
  }

  const int rank_;
  const Buffer x_;
  const std::unique_ptr<ExpertExchange> exchange_;
  Routes routes_;
  bool scatters_ = false;
};

// The bytes of the rows that a rank computes for the others.
int64_t NeededBytes(const Routes& routes, int rank) {
  int64_t rows = 0;
  for (int peer = 0; peer < kRanks; ++peer) {
    if (peer == rank) continue;
    rows += std::ranges::count(routes[peer], rank, [](int id) { return id / (kExperts / kRanks); });
  }
  return rows * kRowBytes;
}

TEST(ExpertTraffic, ADecodeStepOfGlm45SendsTheComputedRowsAlone) {
  std::mt19937 random(1);
  std::vector<Routes> layers(kLayers);
  for (Routes& routes : layers) routes = RandomRoutes(kMostTokens, random);
  const auto gigabytes = [](const LoneRank& me) {
    return static_cast<double>(me.scattered + me.returned) * 1e-9;
  };

  double most = 0;
  for (int rank = 0; rank < kRanks; ++rank) {
    LoneRank me(rank, kDefaultPadding);
    int64_t needed = 0;
    for (const Routes& routes : layers) {
      me.RunLayer(routes);
      needed += NeededBytes(routes, rank);
    }
    EXPECT_EQ(me.returned, needed) << "rank " << rank;
    most = std::max(most, gigabytes(me));
  }
  EXPECT_NEAR(most, 1.32, 0.01);

  LoneRank padded(0, INT64_MAX);
  for (const Routes& routes : layers) padded.RunLayer(routes);
  EXPECT_NEAR(gigabytes(padded), 7.88, 0.01);
}

TEST(ExpertTraffic, OnlyAGraphWithLittlePaddingDoesWithoutTheHost) {
  const auto pads = [](int tokens, int64_t limit, bool in_graph = true) {
    std::mt19937 random(tokens);
    const Routes routes = RandomRoutes(tokens, random);
    LoneRank me(3, limit);
    me.RunLayer(routes, in_graph);
    const int64_t padding = me.returned - NeededBytes(routes, 3);
    EXPECT_LE(padding, limit);
    EXPECT_EQ(std::ranges::count(me.calls, "mark"), padding > 0 ? 0 : 1);
    return padding > 0;
  };
  // A token on every rank brings 1.15 MB of padding.
  EXPECT_TRUE(pads(3, kDefaultPadding));
  EXPECT_FALSE(pads(4, kDefaultPadding));
  EXPECT_TRUE(pads(7, 2 * kDefaultPadding));
  EXPECT_FALSE(pads(1, 0));
  EXPECT_FALSE(pads(1, kDefaultPadding, /*in_graph=*/false));
}

TEST(ExpertTraffic, TheHostWaitsForTheIdsAloneAndOnlyOnceTheExpertsAreQueued) {
  for (const bool in_graph : {false, true}) {
    std::mt19937 random(1);
    LoneRank me(0, 0);
    me.RunLayer(RandomRoutes(2, random), in_graph);
    EXPECT_THAT(me.calls, testing::ElementsAre("exchange", "mark", "dispatch", "experts",
                                               "await call 2", "exchange"));
  }
}

TEST(ExpertTraffic, IdsFromAFailedExchangeAreNotUsed) {
  std::mt19937 random(1);
  LoneRank me(0, 0);
  me.exchange_fault = absl::UnavailableError("a peer has gone");
  EXPECT_EQ(me.RunLayer(RandomRoutes(8, random), /*in_graph=*/false), 0);
  EXPECT_EQ(me.returned, 0);
}

}  // namespace
}  // namespace lockstep
