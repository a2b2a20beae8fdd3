// Cases for the tiles and paths that the CUDA backend chooses by shape and by card, beyond those
// that the conformance suite happens to reach.
#pragma once

#include <string>
#include <vector>

#include "kernels/check/cases.h"

namespace lockstep::check {

struct Path {
  std::string kernel;       // the launch that each case reaches...
  int multiprocessors = 0;  // ...on a card with this many
  std::vector<OpCase> cases;
};

// Small enough for the emulator.
std::vector<Path> SmallPaths();

// Shapes that reach every tile on a card with 80 to 150 SMs.
std::vector<OpCase> FullCardCases();

}  // namespace lockstep::check
