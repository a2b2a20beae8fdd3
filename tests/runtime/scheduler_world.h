// A trivial model of the KV cache, against which the scheduler runs.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <map>
#include <memory>
#include <random>
#include <set>

#include "runtime/engine/scheduler.h"

namespace lockstep {

struct Client : Sequence {
  explicit Client(std::vector<int32_t> prompt) : own(std::move(prompt)) { Update(); }

  void Append(int32_t token) {
    own.push_back(token);
    Update();
  }
  void Update() {
    tokens = own;
    reusable = static_cast<int>(own.size()) - 1;
  }

  std::vector<int32_t> own;
  int id = 0;
  int length = 0;               // at which it ends
  std::vector<int32_t> drafts;  // in the step that is running
};

// A sliding-window group for each lookback, after that of full attention.
inline CacheSpec WithWindows(const std::vector<int>& lookbacks) {
  CacheSpec cache;
  for (const int lookback : lookbacks) cache.Add(SlidingWindow{lookback}, {.width = 1});
  return cache;
}

// The same with a recurrent group last.
inline CacheSpec WithStates(const std::vector<int>& lookbacks = {}) {
  CacheSpec cache = WithWindows(lookbacks);
  cache.Add(Recurrent(), {.width = 1});
  return cache;
}

// A cache in which each row holds the scope and all the tokens that its key or its state depends
// on. A step reads what the layers would, through the Batch. Tokens are mostly zeros, so that
// prefixes of every length are shared.
class World {
 public:
  static constexpr int kTraced = 3;  // tokens a step

  World(const CacheSpec& cache, const SchedulingLimits& limits, uint32_t seed)
      : cache_(cache), limits_(limits), scheduler_(cache, limits, kTraced), random_(seed) {
    for (const CacheGroupSpec& group : cache.groups) {
      if (std::holds_alternative<Recurrent>(group.kind)) {
        states_.resize(group.Blocks(limits));
      } else {
        rows_.emplace_back(group.SpareRow(limits));
      }
    }
  }

  void Arrive() {
    const int length = 1 + Below(static_cast<int>(rows_[0].size()));
    std::vector<int32_t> prompt(1 + Below(length));
    for (int32_t& token : prompt) token = Token();
    const PrefixId scope = Below(4) / 3;
    for (int copies = 1 + Below(3); copies > 0; --copies, ++next_id_) {
      Client& client = *(clients_[next_id_] = std::make_unique<Client>(prompt));
      client.id = next_id_;
      client.length = length;
      client.scope = scope;
      if (Below(5) == 0) client.first_traced = Below(length);
      scheduler_.Add(client);
    }
  }

  void CancelOne() {
    if (clients_.empty()) return;
    Leave(*std::next(clients_.begin(), Below(static_cast<int>(clients_.size())))->second);
  }

  void Step() {
    if (Below(100) == 0) scheduler_.ForgetCache();
    const std::vector<Chunk> chunks = overlapped_.empty() ? Plan() : std::exchange(overlapped_, {});
    ASSERT_EQ(chunks.empty(), clients_.empty());
    if (clients_.empty()) return;
    EXPECT_EQ(chunks[0].sequence, clients_.begin()->second.get()) << "the oldest must advance";
    EXPECT_LE(std::ssize(chunks), limits_.max_sequences);
    ExpectFewTracedTokens(chunks);
    for (size_t i = 0; i + 1 < chunks.size(); ++i) {
      EXPECT_EQ(chunks[i].end(), std::ssize(chunks[i].sequence->tokens)) << "only the last is cut";
    }
    Batch batch = Write(chunks);
    Copy(batch);
    Read(chunks, batch);
    const auto samples = [](const Chunk& c) {
      return c.end() == std::ssize(c.sequence->tokens) && c.drafts == 0;
    };
    const bool overlaps = Below(2) == 0 && std::ssize(chunks) == scheduler_.running() &&
                          std::ranges::all_of(chunks, samples) && scheduler_.ReserveOverlapped() &&
                          Below(10) > 0;  // Another rank may refuse.
    for (const Chunk& chunk : chunks) {
      const Client& client = *static_cast<Client*>(chunk.sequence);
      if (overlaps && chunk.end() == client.length) RunPastItsStop(client);
    }
    scheduler_.Finish();
    for (const Chunk& chunk : chunks) {
      Client& client = *static_cast<Client*>(chunk.sequence);
      if (chunk.end() < std::ssize(client.tokens)) continue;
      if (!Sample(client) || !overlaps) continue;
      scheduler_.Advance(client);
      ++overlapped_chunks_;
      overlapped_.push_back({&client, chunk.end(), 1});
    }
    ExpectThePoolsCountTheHeldBlocks();
  }

  int Below(int bound) { return static_cast<int>(random_() % bound); }
  const Scheduler& scheduler() const { return scheduler_; }
  int64_t copies() const { return copies_; }
  int64_t reused_with_several_windows() const { return reused_; }
  int64_t later_waves() const { return later_waves_; }
  int64_t overlapped_chunks() const { return overlapped_chunks_; }
  int64_t accepted_drafts() const { return accepted_; }
  int64_t rejected_drafts() const { return rejected_; }

 private:
  int32_t Token() { return Below(8) / 7; }

  std::vector<Chunk> Plan() {
    const auto count = std::ssize(scheduler_.Plan());
    for (int i = 0; i < count && limits_.max_drafts > 0; ++i) {
      const Chunk& chunk = scheduler_.chunks()[i];
      Client& client = *static_cast<Client*>(chunk.sequence);
      if (chunk.count > 1 || chunk.end() < std::ssize(client.tokens)) continue;
      if (chunk.end() > client.first_traced) continue;
      scheduler_.AddDrafts(i, Below(limits_.max_drafts + 1));
      std::generate_n(std::back_inserter(client.drafts), chunk.drafts, [&] { return Token(); });
    }
    return scheduler_.chunks();
  }

  // Gives it a token, and one more for each draft that is right. False if it has left instead,
  // which it may do among its drafts.
  bool Sample(Client& client) {
    const std::vector<int32_t> drafts = std::exchange(client.drafts, {});
    for (size_t i = 0;; ++i, ++accepted_) {
      if (std::ssize(client.tokens) == client.length) {
        Leave(client);
        return false;
      }
      client.Append(Token());
      if (i == drafts.size() || drafts[i] != client.own.back()) {
        rejected_ += std::ssize(drafts) - static_cast<int64_t>(i);
        break;
      }
      scheduler_.AcceptDraft(client);
    }
    if (!drafts.empty()) scheduler_.DropDrafts(client);
    return true;
  }

  static std::vector<int32_t> Key(const Client& client, int position) {
    std::vector<int32_t> key = client.own;
    key.insert(key.end(), client.drafts.begin(), client.drafts.end());
    key.resize(position + 1);
    key.push_back(static_cast<int32_t>(client.scope));
    return key;
  }

  int Lookback(size_t group) const {
    const auto* window = std::get_if<SlidingWindow>(&cache_.groups[group].kind);
    return window != nullptr ? window->lookback : INT_MAX;
  }

  Batch Write(const std::vector<Chunk>& chunks) {
    Batch batch;
    batch.groups.resize(cache_.groups.size());
    for (const Chunk& chunk : chunks) {
      const Client& client = *static_cast<Client*>(chunk.sequence);
      EXPECT_GT(chunk.count, 0);
      EXPECT_LE(chunk.end(), std::ssize(client.tokens));
      scheduler_.cache().Describe(client, chunk.first, chunk.end() + chunk.drafts, batch);
      for (int row = batch.sequences.back().first_query; row < std::ssize(batch.positions); ++row) {
        for (size_t group = 0; group < rows_.size(); ++group) {
          rows_[group].at(batch.groups[group].slots.at(row)) = Key(client, batch.positions[row]);
        }
      }
    }
    if (!states_.empty()) Recur(chunks, batch.groups.back());
    for (const Batch::Group& group : std::span(batch.groups).first(rows_.size())) {
      EXPECT_EQ(std::set(group.slots.begin(), group.slots.end()).size(), group.slots.size());
    }
    EXPECT_LE(std::ssize(batch.positions), limits_.max_tokens);
    return batch;
  }

  void Recur(const std::vector<Chunk>& chunks, const Batch::Group& batch) {
    std::map<int32_t, size_t> storers;
    for (size_t i = 0; i < chunks.size(); ++i) {
      const RecurrentSequence& sequence = batch.recurrences.at(i);
      for (const int32_t row :
           std::span(batch.slots).subspan(sequence.first_token, sequence.tokens)) {
        EXPECT_TRUE(row == kNoRow || storers.emplace(row, i).second) << "a row is stored twice";
      }
    }
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Client& client = *static_cast<Client*>(chunks[i].sequence);
      const auto& [first_token, tokens, start, wave] = batch.recurrences[i];
      if (const auto storer = storers.find(start); storer != storers.end() && storer->second != i) {
        EXPECT_LT(batch.recurrences[storer->second].wave, wave);
      }
      later_waves_ += wave > 0 ? 1 : 0;
      ASSERT_EQ(tokens, chunks[i].count + chunks[i].drafts);
      ASSERT_EQ(start == kNoRow, chunks[i].first == 0);
      if (start != kNoRow) {
        ASSERT_EQ(states_.at(start), Key(client, chunks[i].first - 1));
      }
      for (int j = 0; j < tokens; ++j) {
        const int32_t row = batch.slots[first_token + j];
        if (row != kNoRow) states_.at(row) = Key(client, chunks[i].first + j);
      }
    }
  }

  // An overlapped step computes one token more for a sample that has ended.
  void RunPastItsStop(const Client& client) {
    if (states_.empty()) return;
    Batch batch;
    batch.groups.resize(cache_.groups.size());
    scheduler_.cache().Describe(client, client.length, client.length + 1, batch);
    states_.at(batch.groups.back().slots.at(0)).clear();
  }

  void Copy(Batch& batch) {
    scheduler_.cache().DescribeCopies(batch);
    const Batch::Group& full = batch.groups[0];
    for (size_t i = 0; i < full.copy_to.size(); ++i, ++copies_) {
      EXPECT_EQ(std::ranges::count(full.copy_to, full.copy_from[i]), 0);
      rows_[0].at(full.copy_to[i]) = rows_[0].at(full.copy_from[i]);
    }
  }

  void Read(const std::vector<Chunk>& chunks, const Batch& batch) {
    const int size = limits_.block_size;
    for (size_t i = 0; i < chunks.size(); ++i) {
      const Chunk& chunk = chunks[i];
      const Client& client = *static_cast<Client*>(chunk.sequence);
      for (size_t group = 0; group < rows_.size(); ++group) {
        const int32_t* table = &batch.groups[group].block_table.at(batch.sequences[i].first_block);
        const int end = chunk.end() + chunk.drafts;
        for (int p = std::max(chunk.first - Lookback(group), 0); p < end; ++p) {
          ASSERT_EQ(rows_[group].at(table[p / size] + p % size), Key(client, p)) << group;
        }
      }
      if (rows_.size() > 2 && chunk.first == client.reused()) reused_ += chunk.first;
    }
  }

  void Leave(Client& client) {
    // An overlapped step has started, and writes its rows whoever leaves.
    if (const auto chunk = std::ranges::find(overlapped_, &client, &Chunk::sequence);
        chunk != overlapped_.end()) {
      Write({*chunk});
      overlapped_.erase(chunk);
    }
    scheduler_.Remove(client);
    clients_.erase(client.id);
  }

  static void ExpectFewTracedTokens(const std::vector<Chunk>& chunks) {
    int beyond_one = 0;
    for (const Chunk& chunk : chunks) {
      const int first = std::max(chunk.first, chunk.sequence->first_traced);
      beyond_one += std::max(chunk.end() - 1 - first, 0);
    }
    EXPECT_LT(beyond_one, kTraced);
  }

  void ExpectThePoolsCountTheHeldBlocks() const {
    std::set<int32_t> held;
    for (const auto& [id, client] : clients_) {
      if (!client->has_blocks()) continue;
      held.insert(client->tables[0].blocks.begin(), client->tables[0].blocks.end());
    }
    EXPECT_EQ(std::ssize(held), scheduler_.cache().pool(0).held());
    for (int group = 1; group < std::ssize(rows_); ++group) {
      EXPECT_LE(scheduler_.cache().pool(group).held(),
                scheduler_.running() * (limits_.BlocksFor(Lookback(group)) + 1));
    }
    if (!states_.empty()) {  // An overlapped step may have a second.
      EXPECT_LE(scheduler_.cache().pool(std::ssize(rows_)).held(), 2 * scheduler_.running());
    }
  }

  const CacheSpec cache_;
  const SchedulingLimits limits_;
  Scheduler scheduler_;
  std::vector<std::vector<std::vector<int32_t>>> rows_;  // by group
  std::vector<std::vector<int32_t>> states_;             // of the recurrent group
  std::map<int, std::unique_ptr<Client>> clients_;
  std::vector<Chunk> overlapped_;  // the next step, if it has been planned already
  int next_id_ = 1;
  int64_t copies_ = 0, reused_ = 0, overlapped_chunks_ = 0, later_waves_ = 0;
  int64_t accepted_ = 0, rejected_ = 0;
  std::mt19937 random_;
};

}  // namespace lockstep
