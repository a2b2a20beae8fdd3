// Multiplies by panels through the bf16 dot instruction.
#pragma once

#include "kernels/cpu/panel.h"

LS_BEGIN_TARGET

// Writes `count` bf16 values, an even number, as the words of PairedRows, and widens `range` to
// take them in. It writes whole vectors.
void PairUp(const Bf16* values, int count, uint32_t* words, ExponentRange& range);

// Multiply, for a bf16 GEMM of even depth that has `paired`.
void MultiplyByDots(const PanelGemm& gemm);

LS_END_TARGET
