#include "runtime/engine/route_store.h"

#include <algorithm>

#include "kernels/host_device.h"

namespace lockstep {

RouteStore::RouteStore(RoutesShape shape, const SchedulingLimits& limits)
    : layers_(shape.layers),
      top_k_(shape.top_k),
      block_size_(limits.block_size),
      routes_(HostDevice()
                  .Allocate(sizeof(ExpertId) * limits.blocks * block_size_ * shape.per_token())
                  .value()) {}

void RouteStore::Record(const Step& step) {
  const Batch::Group& places = step.input.batch.groups[0];
  const int rows = step.input.tokens() - step.input.padding;
  const int64_t layer_stride = int64_t{step.input.tokens()} * top_k_;
  // The layers of a large step lie far apart, so each gives a run of rows at a time.
  constexpr int kRun = 32;
  for (int first = 0; first < rows; first += kRun) {
    const int count = std::min(kRun, rows - first);
    ExpertId* stored[kRun];
    for (int row = 0; row < count; ++row) stored[row] = Row(places.slots[first + row]);
    for (int layer = 0; layer < layers_; ++layer) {
      const int32_t* chosen = &step.result.routes[layer * layer_stride + int64_t{first} * top_k_];
      for (int row = 0; row < count; ++row, chosen += top_k_) {
        stored[row] = std::copy_n(chosen, top_k_, stored[row]);
      }
    }
  }
  for (size_t i = 0; i < places.copy_to.size(); ++i) {
    std::copy_n(Row(places.copy_from[i]), layers_ * top_k_, Row(places.copy_to[i]));
  }
}

void RouteStore::Read(const Sequence& sequence, int first, int end,
                      std::vector<int32_t>& out) const {
  for (int position = first; position < end; ++position) {
    const int row =
        sequence.tables[0].blocks[position / block_size_] * block_size_ + position % block_size_;
    out.insert(out.end(), Row(row), Row(row + 1));
  }
}

}  // namespace lockstep
