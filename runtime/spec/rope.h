// Rotary position embeddings: from config.json to the table that the Rope op reads.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "loaders/config.h"

namespace lockstep {

struct RopeSpec {
  std::vector<float> inverse_frequencies;  // one for each pair of rotated channels
  float table_factor = 1;                  // multiplies cos and sin
  double score_factor = 1;                 // multiplies the scale of MLA
  int extended_positions = 0;              // the context that YaRN stretches to, or 0
  std::string name;  // of its section in config.json, if the model has several tables
  // What the frequencies were computed from, with defaults filled in, by their keys in config.json.
  std::string type;
  std::vector<std::pair<std::string, double>> parameters;

  int rotary_dim() const { return 2 * static_cast<int>(inverse_frequencies.size()); }
};

inline constexpr double kUsualRopeTheta = 10000;

// Takes the default, "yarn" and "llama3" types, in the spellings of transformers 4 and 5. Without a
// `default_fraction` the whole head must rotate. Errors go to the Config's status.
RopeSpec ReadRope(const Config& json, int head_dim, int max_positions,
                  std::optional<double> default_fraction, double default_base = kUsualRopeTheta);

// For a family that says elsewhere what its base is and how many channels rotate. `rope` is the
// section under `key` with the type. YaRN takes `table_factor`, unless the section has its own.
RopeSpec ReadRopeScaling(const Config& json, const std::string& key, const Config& rope,
                         double base, int dim, int max_positions,
                         std::optional<double> table_factor = {});

// Fills whole rows of the table, from position `first` on.
void FillRopeTable(const RopeSpec& spec, int first, std::span<float> rows);

}  // namespace lockstep
