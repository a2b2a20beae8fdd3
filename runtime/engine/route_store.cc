#include "runtime/engine/route_store.h"

#include <algorithm>

namespace lockstep {

RouteStore::RouteStore(const ModelConfig& config, const Scheduler::Limits& limits)
    : layers_(config.moe_layers()),
      top_k_(config.moe.rule.top_k),
      block_size_(limits.block_size),
      routes_(std::make_unique_for_overwrite<ExpertId[]>(int64_t{limits.blocks} * block_size_ *
                                                         config.routes_per_token())) {}

void RouteStore::Record(const Step& step) {
  const int rows = step.tokens() - step.padding;
  const int64_t layer_stride = int64_t{step.tokens()} * top_k_;
  for (int row = 0; row < rows; ++row) {
    ExpertId* stored = Row(step.cache_rows[row]);
    for (int layer = 0; layer < layers_; ++layer) {
      stored = std::copy_n(&step.routes[layer * layer_stride + row * top_k_], top_k_, stored);
    }
  }
  for (size_t i = 0; i < step.copy_to.size(); ++i) {
    std::copy_n(Row(step.copy_from[i]), layers_ * top_k_, Row(step.copy_to[i]));
  }
}

void RouteStore::Read(const Sequence& sequence, int first, int end,
                      std::vector<int32_t>& out) const {
  for (int position = first; position < end; ++position) {
    const int row =
        sequence.blocks()[position / block_size_] * block_size_ + position % block_size_;
    out.insert(out.end(), Row(row), Row(row + 1));
  }
}

}  // namespace lockstep
