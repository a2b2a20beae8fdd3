#include "kernels/quantization.h"

#include <gtest/gtest.h>

#include "kernels/reference/reference.h"
#include "tests/kernels/conformance_cases.h"

namespace lockstep::check {
namespace {

TEST(Quantization, E4m3HasABiasOfSevenAndTwoNans) {
  for (int code = 0; code < 256; ++code) {
    const int exponent = code / 8 % 16, fraction = code % 8;
    const float size = exponent == 0 ? std::ldexp(fraction / 8.0f, -6)
                                     : std::ldexp(1 + fraction / 8.0f, exponent - 7);
    if (code % 128 == 127) {
      EXPECT_TRUE(IsNan(E4m3ToFloat(code)));
    } else {
      EXPECT_EQ(BitsOf(E4m3ToFloat(code)), BitsOf(code < 128 ? size : -size)) << code;
    }
  }
}

TEST(Quantization, E2m1HasEightSizesAndTheLowHalfFirst) {
  constexpr float kValues[] = {0,     0.5f,  1,  1.5f,  2,  3,  4,  6,
                               -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
  for (int code = 0; code < 256; ++code) {
    const auto byte = static_cast<uint8_t>(code);
    EXPECT_EQ(Dequantize(Encoding::kE2m1, &byte, 0, 1).bits, ToBf16(kValues[code % 16]).bits);
    EXPECT_EQ(Dequantize(Encoding::kE2m1, &byte, 1, 1).bits, ToBf16(kValues[code / 16]).bits);
  }
}

TEST(Quantization, E8m0IsAPowerOfTwoOrNan) {
  for (int byte = 0; byte < 255; ++byte) EXPECT_EQ(E8m0ToFloat(byte), std::ldexp(1.0f, byte - 127));
  EXPECT_TRUE(IsNan(E8m0ToFloat(255)));
}

TEST(Quantization, AGemmEqualsThatByTheValuesItStandsFor) {
  ReferenceBackend reference(Arithmetic::kHopper);
  for (const auto& specs : {Fp8Gemms(), Mxfp4Gemms()}) {
    for (GemmSpec spec : specs) {
      const OpCase quantized = MatMulCase(spec, DType::kF32);
      spec.dequantize = true;
      EXPECT_EQ(CheckEqual(quantized, check::Run(reference, quantized).value(),
                           check::Run(reference, MatMulCase(spec, DType::kF32)).value()),
                absl::OkStatus());
    }
  }
}

}  // namespace
}  // namespace lockstep::check
