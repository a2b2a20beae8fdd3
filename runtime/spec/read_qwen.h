// The parts of a config.json that Qwen's families share. Errors go to the Config's status.
#pragma once

#include <vector>

#include "loaders/config.h"
#include "runtime/spec/model_spec.h"

namespace lockstep {

// For the families whose configs can ask for them.
void RefuseSlidingWindows(const Config& json);

// Whether each layer is an MoE layer, by decoder_sparse_step and mlp_only_layers.
std::vector<int> ReadSparseLayers(const Config& json, const ModelSpec& spec);

// Qwen3-Next and Qwen3.5 without their FFNs: Gated DeltaNet, with gated attention in some layers.
ModelSpec ReadQwenHybrid(const Config& json);
// Their MoE layer, which has a gated shared expert.
Moe ReadQwenHybridMoe(const Config& json);

// Of a text model that lies beside a vision tower, as Qwen3.5's does even when it is saved alone.
void NameAsLanguageModel(TensorNames& names);

}  // namespace lockstep
