// The conformance suite's cases, by op. Widths that are not multiples of 16 are for backends that
// take any shape.
#pragma once

#include <initializer_list>
#include <vector>

#include "kernels/check/cases.h"

namespace lockstep::check {

std::vector<OpCase> RowwiseSweep();  // RowwiseCases at many shapes
std::vector<OpCase> CopyCases();
std::vector<OpCase> ElementwiseCases();
std::vector<OpCase> NormCases();
std::vector<OpCase> RopeCases();
std::vector<OpCase> DenseGemmCases();
std::vector<OpCase> GroupedGemmCases();
std::vector<OpCase> AttentionCases();
std::vector<OpCase> DecodeAttentionCases();
std::vector<OpCase> RoutingCases();
std::vector<OpCase> ShareCases();
std::vector<OpCase> FusedCases();
std::vector<OpCase> SamplingCases();
std::vector<OpCase> DistributionCases();  // kept sets and the likeliest tokens

// Of all the results of some lists, for tests that pin the reference's bits.
uint64_t HashOf(Backend& backend, std::initializer_list<std::vector<OpCase>> lists);

// head_count_cases.cc
std::vector<OpCase> OddGqaRatioCases();
std::vector<OpCase> TwentyHeadMlaCases();

// hybrid_cases.cc
std::vector<OpCase> CausalConvCases();
std::vector<OpCase> DeltaRuleCases();
std::vector<OpCase> RecurrenceWithDraftsCases();
std::vector<OpCase> WindowAttentionCases();  // and sinks
std::vector<OpCase> WideHeadCases();
std::vector<OpCase> BiasedExpertCases();

// option_cases.cc
std::vector<OpCase> SkippingCopyCases();
std::vector<OpCase> WeightlessNormCases();
std::vector<OpCase> RopeFormCases();
std::vector<OpCase> LimitCases();
std::vector<OpCase> BlockGemmCases();
std::vector<OpCase> LongRouterLogitsCases();
std::vector<OpCase> SqrtSoftplusCases();

// quantized_cases.cc
std::vector<GemmSpec> Fp8Gemms();
std::vector<GemmSpec> Mxfp4Gemms();
std::vector<OpCase> Fp8Cases();
std::vector<OpCase> Mxfp4Cases();
// Scales that are zero, negative, huge, infinite or NaN, and none that is tiny.
std::vector<OpCase> HugeScaleCases();

// sparse_cases.cc
std::vector<OpCase> SparseAttentionCases();
std::vector<OpCase> WideSparseAttentionCases();  // the real models' heads
std::vector<OpCase> SelectCases();
std::vector<OpCase> PoolCases();
std::vector<OpCase> HyperConnectionCases();

}  // namespace lockstep::check
