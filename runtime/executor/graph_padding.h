#pragma once

#include "runtime/executor/model_info.h"
#include "runtime/executor/step.h"

namespace lockstep {

// The rows of the graph that serves a decode step of that many.
int GraphRows(int rows, const SchedulingLimits& limits);

// If the steps, one for each group, only decode: pads them all to one size that has a graph, and
// marks them. NCCL wants every rank to replay a graph from the same recording.
//
// Attention is given each draft as a sequence of its own. Drafts then take the decode kernel, which
// divides a long context among the GPU and reads shared keys once, and any mix of draft lengths
// fits the graph of that many rows.
void PadForGraphs(std::span<Step* const> steps, const ModelInfo& model);

}  // namespace lockstep
