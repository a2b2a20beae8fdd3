// The tokens of one step, from any number of sequences, and their places in the KV cache.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>
#include <vector>

#include "kernels/ops.h"

namespace lockstep {

inline constexpr int kMaxCopiedRows = 1 << 16;  // in a step

// What an array has one element for.
enum class Per : uint8_t { kToken, kSequence, kBlock, kCopy };

template <template <typename> class Array>
struct BatchArrays {
  struct Group {
    Array<int32_t> slots;        // the row that each token writes
    Array<int32_t> block_table;  // the first row of each block, one sequence after another
    // Rows to copy, once the batch's own have been written. No row is in both lists.
    Array<int32_t> copy_from, copy_to;
    // A recurrent group has these in place of a block table, and its slots are their stores.
    Array<RecurrentSequence> recurrences;
  };

  Array<int32_t> token_ids;
  Array<int32_t> positions;
  Array<int32_t> first_blocks;  // where each token's sequence begins in the block tables
  Array<AttentionSequence> sequences;
  std::vector<Group> groups;  // as in CacheSpec
};

// Calls `visit(per, array...)` with each array of the batches, side by side. Clearing, padding,
// uploads and messages between ranks all follow this one list.
void ForEachArray(const auto& visit, auto& batch, auto&... others) {
  visit(Per::kToken, batch.token_ids, others.token_ids...);
  visit(Per::kToken, batch.positions, others.positions...);
  visit(Per::kToken, batch.first_blocks, others.first_blocks...);
  visit(Per::kSequence, batch.sequences, others.sequences...);
  for (size_t i = 0; i < batch.groups.size(); ++i) {
    visit(Per::kToken, batch.groups[i].slots, others.groups[i].slots...);
    visit(Per::kBlock, batch.groups[i].block_table, others.groups[i].block_table...);
    visit(Per::kCopy, batch.groups[i].copy_from, others.groups[i].copy_from...);
    visit(Per::kCopy, batch.groups[i].copy_to, others.groups[i].copy_to...);
    visit(Per::kSequence, batch.groups[i].recurrences, others.groups[i].recurrences...);
  }
}

template <typename T>
using HostArray = std::vector<T>;

struct Batch : BatchArrays<HostArray> {
  int tokens() const { return static_cast<int>(token_ids.size()); }

  // As in RecurrentBatch.
  int waves() const { return Most(&RecurrentSequence::wave) + 1; }
  int max_recurrent_tokens() const { return Most(&RecurrentSequence::tokens); }

  // Keeps the groups, and the arrays' memory.
  void Clear() {
    ForEachArray([](Per, auto& array) { array.clear(); }, *this);
  }

  // For a Message.
  static void Fields(auto& self, const auto& visit) {
    size_t count = self.groups.size();
    visit(count);
    if constexpr (requires { self.groups.resize(count); }) self.groups.resize(count);
    ForEachArray([&](Per, auto& array) { visit(array); }, self);
  }

 private:
  int Most(int32_t RecurrentSequence::* field) const {
    int most = 0;
    for (const Group& group : groups) {
      for (const RecurrentSequence& each : group.recurrences) most = std::max(most, each.*field);
    }
    return most;
  }
};

// Room on the device for a host array to be copied into.
template <typename T>
struct DeviceArray {
  T* data = nullptr;
  size_t capacity = 0;
  int size = 0;
};

struct DeviceBatch : BatchArrays<DeviceArray> {
  int block_size = 0;
  int max_queries = 0;  // These three are as in AttentionBatch.
  int max_keys = 0;
  const void* attention_plan = nullptr;
  int waves = 1;  // These two are RecurrentBatch's `waves` and `max_tokens`.
  int max_recurrent_tokens = 1;

  int tokens() const { return token_ids.size; }
  Places places() const { return {positions.data, first_blocks.data, block_size, max_keys}; }
};

}  // namespace lockstep
