#include "runtime/models/layers/builder.h"

#include <algorithm>
#include <climits>

#include "absl/strings/str_join.h"
#include "base/check.h"
#include "base/status.h"

namespace lockstep {

absl::Status Declaration::CheckShapes(const Device& device) const {
  const ShapeLimits limits = device.Limits();
  for (const auto& [extent, limit] : widths) {
    const int size = extent.size, most = limit != nullptr ? limits.*limit : INT_MAX;
    if (size % limits.width_multiple == 0 && size <= most) continue;
    return Invalid("config.json: %s is %d; %s needs %s %d (--device cpu takes any)", extent.origin,
                   size, device.Description(), size > most ? "at most" : "a multiple of",
                   size > most ? most : limits.width_multiple);
  }
  for (const int head_dim : head_dims) {
    if (limits.head_dims.empty() || std::ranges::count(limits.head_dims, head_dim) > 0) continue;
    return Invalid("config.json: head_dim is %d; %s needs one of %s (--device cpu takes any)",
                   head_dim, device.Description(), absl::StrJoin(limits.head_dims, ", "));
  }
  return absl::OkStatus();
}

int32_t* Builder::SharedArray(const std::string& name, int64_t count) {
  if (!shared_arrays_.contains(name)) {
    shared_arrays_[name] = {memory.activations.Array<int32_t>(count), count};
  }
  const auto& [array, size] = shared_arrays_.at(name);
  LS_CHECK(count <= size);
  return array;
}

Extent Builder::Width(const Extent& extent, int ShapeLimits::* most) {
  declared.widths.push_back({extent, most});
  return extent;
}

}  // namespace lockstep
