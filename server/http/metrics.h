#pragma once

#include <string>

#include "runtime/control/controller.h"
#include "runtime/engine/stats.h"

namespace lockstep {

// Prometheus's text format, under vLLM's names where it has one. `experts` is the count in a layer.
std::string FormatMetrics(const EngineStats& stats, const Controller::State& control,
                          const std::string& model, int experts);

}  // namespace lockstep
