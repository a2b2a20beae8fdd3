// From the engine's deltas to gRPC's replies, and how much memory those take.
#pragma once

#include <functional>

#include "absl/container/flat_hash_map.h"
#include "lockstep/v1/inference.pb.h"
#include "runtime/engine/request.h"
#include "runtime/executor/model_info.h"

namespace lockstep {

// What it takes in a message, in memory. On the wire it is no more.
int64_t BytesOf(const Delta& delta);

// How many tokens each sample is sure to have, unless it is aborted. `room` is what the context
// leaves after the prompt.
int64_t CertainTokens(const v1::SamplingParams& sampling, int64_t room);

// Lower bounds on BytesOf, for a valid request.
struct LeastOutput {
  int64_t first_delta = 0;
  int64_t whole = 0;
};
LeastOutput LeastOutputOf(const GenerateRequest& request, int64_t certain_tokens,
                          const ModelSpec& spec);
int64_t OutputOf(const ScoreRequest& request, const ModelSpec& spec);
int64_t OutputOf(const TraceRequest& request, const ModelSpec& spec);

// INVALID_ARGUMENT if a reply of so many bytes passes one of the two limits by itself, since it
// would do so under any load.
absl::Status CheckReplyFits(int64_t bytes, int64_t max_output_bytes,
                            int64_t max_total_output_bytes);

// Passes on the log-probs and the routes of a long prompt in runs of whole positions, each of about
// `bytes`, and then the rest of the delta.
void InPieces(Delta delta, int64_t bytes, const ModelSpec& spec,
              const std::function<void(const Delta&)>& take);

// Gathers deltas into a reply, with one completion for each index.
class ReplyBuilder {
 public:
  int64_t bytes() const { return bytes_; }

  // The first delta of a call takes the prompt with it.
  void Add(const Delta& delta, std::vector<int32_t>& prompt);
  // For a reply that is complete and has to wait. It is kept as on the wire, where an expert's id
  // takes a byte or two and not four. Returns by how much that lowers bytes().
  int64_t Pack();
  // Only Clear may follow.
  v1::GenerateResponse& Finish();
  // Keeps its memory.
  void Clear();

 private:
  void CountDrafts(const Delta& delta);

  v1::GenerateResponse reply_;
  std::string packed_;                          // in its place, after Pack
  absl::flat_hash_map<int, int> places_;        // of each index among the completions
  absl::flat_hash_map<int, int> count_places_;  // and among the draft counts
  int64_t bytes_ = 0;
};

}  // namespace lockstep
