// Moves bytes between the backends of several processes, and never adds them.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <span>
#include <string>

#include "absl/status/status.h"

namespace lockstep {

struct Transfer {
  int peer = 0;  // It may be this rank.
  void* data = nullptr;
  size_t bytes = 0;
};

// Transfers are ordered with the backend's ops. After the first failure they do nothing.
class Collectives {
 public:
  virtual ~Collectives() = default;

  // All to all. Between two ranks, the one's sends and the other's receives match in order and in
  // size, once the empty ones are left out.
  virtual void Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) = 0;
  // The first failure, without waiting.
  virtual absl::Status Fault() = 0;
};

enum class Element : uint8_t { kByte, kBf16, kF16, kF32 };

struct BroadcastBuffer {
  void* data = nullptr;
  size_t bytes = 0;
  Element element = Element::kByte;
};

class NcclGroup : public Collectives {
 public:
  // More could fill the GPU's queue, and a launch would then block with no timeout.
  static constexpr size_t kMostBroadcasts = 128;

  // One broadcast from rank 0 for each buffer, in place. It waits once, for all of them, within the
  // group's timeout. The ranks need not divide their broadcasts among these calls alike.
  virtual absl::Status BroadcastEach(std::span<const BroadcastBuffer> buffers) = 0;
  absl::Status Broadcast(void* data, size_t bytes, Element element) {
    const BroadcastBuffer buffer{data, bytes, element};
    return BroadcastEach({&buffer, 1});
  }
};

inline constexpr size_t kNcclIdBytes = 128;

struct NcclOptions {
  std::string id;
  int rank = 0;
  int size = 0;
  std::chrono::seconds timeout{};
  std::function<bool()> give_up;  // may be null; asked again and again during a wait
  // Exchanges can be recorded. NCCL's own calls then block, and the caller must bound them.
  bool for_graphs = false;
  // All sum one float once they have joined, as vLLM's groups do and torch's do not.
  bool warm_up = true;
};

}  // namespace lockstep
