// What one sample changes in its logits before the temperature: logit_bias, the three penalties,
// and the tokens that min_tokens bans.
#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "kernels/ops.h"
#include "runtime/engine/request.h"

namespace lockstep {

class Penalties {
 public:
  // The request must outlive it.
  explicit Penalties(const GenerateRequest& request) : request_(request) {}

  // If they do, a step cannot be planned before the last one's token is known.
  bool depend_on_tokens() const;

  // Adds those for the token at `position`. `tokens` is the prompt and the output so far, and only
  // grows from call to call. `drafts` count as output too, for this call alone.
  void Append(std::span<const int32_t> tokens, std::span<const int32_t> drafts, int position,
              int row, std::vector<Penalty>& out);

 private:
  struct Entry {
    Penalty penalty;
    int count = 0;  // in the output
  };

  void Observe(std::span<const int32_t> tokens);
  void Count(Entry& entry) const;

  const GenerateRequest& request_;
  std::unordered_map<int32_t, Entry> entries_;
  size_t observed_ = 0;
};

}  // namespace lockstep
