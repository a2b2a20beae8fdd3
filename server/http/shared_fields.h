// The fields that SGLang's and vLLM's generating routes read alike.
#pragma once

#include "server/http/batch.h"

namespace lockstep::http {

// What vLLM clamps a bias to, on both sides.
inline constexpr float kMaxLogitBias = 100;

// A text or a list of token ids, or a list of either. True if it was one alone.
bool ReadPrompts(Call& call, const std::string& key, Batch& batch);

// A logit_bias below -100 counts as -100.
void ReadSharedSampling(const Fields& fields, v1::SamplingParams& sampling);

}  // namespace lockstep::http
