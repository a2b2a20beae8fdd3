// Multiplies by panels as a GPU's tensor cores would.
#pragma once

#include "kernels/cpu/panel.h"

LS_BEGIN_TARGET

// Multiply, for a bf16 GEMM whose arithmetic is kHopper or kAmpere.
void MultiplyAsTensorCores(const PanelGemm& gemm);

LS_END_TARGET
