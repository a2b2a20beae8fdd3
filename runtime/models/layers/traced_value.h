#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

// One value of the forward pass, as in inference.proto.
struct TracedValue {
  std::string name;
  std::vector<uint64_t> hashes;  // one for each token

  static void Fields(auto& self, const auto& visit) { visit(self.name, self.hashes); }
};

}  // namespace lockstep
