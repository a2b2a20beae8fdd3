// Where the forward passes of two daemons begin to differ.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "clients/cli/client.h"

namespace lockstep::cli {

struct Difference {
  std::string name;  // as in TracedValue
  int position = 0;

  // Nothing for a value outside the layers.
  std::optional<int> layer() const;
};

// The first value, in the order in which they are computed, whose traces differ, at the first
// position at which they do. `tested` computes the last `decode_tokens` one in a step. Both must
// serve the weights that have that hash.
absl::StatusOr<std::optional<Difference>> FirstDifference(const Client& tested,
                                                          const Client& reference,
                                                          std::span<const int32_t> token_ids,
                                                          int decode_tokens,
                                                          const std::string& weight_hash);

// An update makes results differ that nothing is wrong with.
absl::Status CheckWeightsUnchanged(const std::string& hash, const std::string& expected);

}  // namespace lockstep::cli
