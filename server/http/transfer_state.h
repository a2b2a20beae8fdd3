// What vLLM's and SGLang's protocols for weight updates say once, or imply, and Control wants in
// each call.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "base/mutex.h"

namespace lockstep::http {

struct ListedTensor {
  std::string name;
  std::string dtype;  // as safetensors spells it
  std::vector<int64_t> shape;
};

// For weight_transfer.cc.
struct Transfer {
  struct Group {
    std::string nccl_id;
    int64_t packed_bytes = 0;            // 0 unless tensors are packed
    std::optional<bool> splits_tensors;  // as in v1::Broadcast; nothing: we have not been told
    std::vector<ListedTensor> last_part;
  };

  Mutex mutex;
  Group group ABSL_GUARDED_BY(mutex);
  // Those that have come since the start, even if they never reached Control.
  int parts ABSL_GUARDED_BY(mutex) = 0;
};

// For sglang_updates.cc.
struct BucketedUpdate {
  struct Session {
    std::string id;          // of its transaction
    bool announced = false;  // by /begin_weight_update; otherwise its first bucket began it
    bool ended = false;
    std::string version;
    bool begun = false;  // Control has opened the transaction.
    // The groups and tensors that its buckets have listed, unless it was announced.
    std::set<std::pair<std::string, std::string>> names;
    int parts = 0;  // as in Transfer
  };

  Mutex mutex;
  Session last ABSL_GUARDED_BY(mutex) = {.ended = true};
  int64_t sessions ABSL_GUARDED_BY(mutex) = 0;
};

}  // namespace lockstep::http
