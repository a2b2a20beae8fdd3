// Cases for the tiles and paths that the CUDA backend chooses by shape and by GPU, beyond those
// that the conformance suite happens to reach.
#pragma once

#include <string>
#include <vector>

#include "kernels/check/cases.h"

namespace lockstep::check {

struct Path {
  std::string kernel;       // the launch that each case reaches...
  int multiprocessors = 0;  // ...on a GPU with this many
  std::vector<OpCase> cases;
};

// Small enough for the emulator.
std::vector<Path> SmallPaths();

// Shapes that reach every tile on a GPU with 80 to 150 SMs.
std::vector<OpCase> FullGpuCases();

}  // namespace lockstep::check
