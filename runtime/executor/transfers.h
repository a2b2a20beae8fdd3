// Copies between a step's host arrays and the device.
#pragma once

#include <vector>

#include "base/check.h"
#include "kernels/arena.h"
#include "runtime/cache/batch.h"

namespace lockstep {

template <typename T>
void LayOut(Arena& arena, size_t capacity, DeviceArray<T>& array) {
  array = {arena.Array<T>(static_cast<int64_t>(capacity)), capacity};
}

// Copies `count` elements from `first` on.
template <typename T>
T* Upload(Device& device, DeviceArray<T>& array, const std::vector<T>& host, size_t first,
          size_t count) {
  LS_CHECK(count <= array.capacity);
  array.size = static_cast<int>(count);
  if (count > 0) device.Upload(array.data, host.data() + first, count * sizeof(T));
  return array.data;
}

template <typename T>
void Download(Device& device, std::vector<T>& host, size_t first, const T* array, size_t count) {
  device.Download(host.data() + first, array, count * sizeof(T));
}

}  // namespace lockstep
