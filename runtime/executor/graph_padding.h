#pragma once

#include "runtime/cache/cache_spec.h"
#include "runtime/executor/step.h"

namespace lockstep {

// The rows of the graph that serves a decode step of `rows` sequences.
int GraphRows(int rows, const SchedulingLimits& limits);

// If the steps, one for each rank, only decode: pads them all to one size that has a graph, and
// marks them. NCCL wants every rank to replay a graph from the same recording.
void PadForGraphs(std::span<Step* const> steps, const CacheSpec& cache,
                  const SchedulingLimits& limits);

}  // namespace lockstep
