#pragma once

#include "runtime/cache/batch.h"
#include "runtime/cache/cache_spec.h"

namespace lockstep {

// Appends a sequence of one token, with id 0, that reads and writes no block. It fills a row of a
// CUDA graph. Any number of them may share a batch.
void AppendStandIn(const CacheSpec& cache, const SchedulingLimits& limits, Batch& batch);

}  // namespace lockstep
