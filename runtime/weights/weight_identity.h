#pragma once

#include <string>

namespace lockstep {

// Which weights these are: by the trainer's name for them, and by their values.
struct WeightIdentity {
  static constexpr const char* kLoaded = "initial";  // the version of those of --model

  std::string version;
  std::string hash;

  bool operator==(const WeightIdentity&) const = default;
};

}  // namespace lockstep
