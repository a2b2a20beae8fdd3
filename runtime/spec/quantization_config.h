// How a checkpoint is quantised, from config.json. docs/quantization.md lists what is accepted.
#pragma once

#include <string>
#include <vector>

#include "kernels/quantization.h"
#include "loaders/config.h"

namespace lockstep {

// As `block_cols`, until the width of a matrix is known.
inline constexpr int kWholeRow = 0;

struct QuantizationConfig {
  // Of the matrices that are quantised. Their types say which those are.
  Quantization matrices;
  Quantization experts;
  std::string scale_suffix;  // the usual one, after a matrix's name
  // Modules that are not quantised: names, and regular expressions.
  std::vector<std::string> plain_modules;
  std::vector<std::string> plain_patterns;

  // By layer, or empty: its routed experts stay quantised in memory. See KeepExpertsQuantized.
  std::vector<bool> layer_is_kept;

  bool keeps(int layer) const { return !layer_is_kept.empty() && layer_is_kept[layer]; }
  int kept_layers() const;
};

// Errors go to the Config's status. `transposed_experts` is that of TensorNames.
QuantizationConfig ReadQuantizationConfig(const Config& json, bool transposed_experts);

inline Quantization ForWidth(Quantization quantization, int cols) {
  if (quantization.enabled() && quantization.block_cols == kWholeRow) {
    quantization.block_cols = cols;
  }
  return quantization;
}

// "e4m3 128x128", "e4m3 by channel" or "mxfp4".
std::string NameOf(Quantization quantization);

}  // namespace lockstep
