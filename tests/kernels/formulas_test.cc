// The reference's ops that have no OpCase::exact, in fp32, against the models' formulas in fp64.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <numeric>

#include "kernels/check/exact.h"
#include "kernels/reference/reference.h"
#include "tests/kernels/conformance_cases.h"

namespace lockstep::check {
namespace {

// The results are near 1, and at most a few dozen roundings from their inputs.
constexpr double kTolerance = 64 * 0x1p-23;

class Formulas : public testing::Test {
 protected:
  static Vector Row(uint64_t seed, int cols, int row = 0) {
    return Rounded(DType::kF32, Noise(seed), row, 0, cols);
  }
  Matrix Input(uint64_t seed, int cols, int rows = 1) {
    return rig_.Input({0, rows}, cols, DType::kF32, Noise(seed));
  }
  float* Floats(uint64_t seed, int count) { return static_cast<float*>(Input(seed, count).data); }

  static void ExpectNear(const Matrix& actual, const Vector& expected) {
    ASSERT_EQ(actual.cols, std::ssize(expected));
    for (int i = 0; i < actual.cols; ++i) {
      EXPECT_NEAR(actual.Get(0, i), expected[i], kTolerance) << i;
    }
  }
  static double Rms(const Vector& x, double epsilon) {
    return std::sqrt(ExactDot(x, x).value / static_cast<double>(x.size()) + epsilon);
  }
  // Pins the bits of one op of RowwiseCases, as reference_test.cc does for the other lists.
  void ExpectBits(const std::string& op, uint64_t golden) {
    std::vector<OpCase> cases = RowwiseSweep();
    std::erase_if(cases, [&](const OpCase& each) { return !each.name.starts_with(op + " "); });
    const uint64_t hash = HashOf(reference_, {cases});
    EXPECT_EQ(hash, golden) << std::hex << hash;
  }

  ReferenceBackend reference_{Arithmetic::kFma};
  Rig rig_{reference_};
};

double Logistic(double x) { return 1 / (1 + std::exp(-x)); }

TEST_F(Formulas, GatedNorm) {
  const Matrix out = Input(1, 70);
  reference_.ops().GatedNorm({out, Input(2, 70), Floats(3, 70), 70, 1e-3f, out});
  Vector x = Row(1, 70);
  const Vector gate = Row(2, 70), weight = Row(3, 70);
  const double rms = Rms(x, 1e-3);
  for (int i = 0; i < 70; ++i) x[i] *= weight[i] / rms * gate[i] * Logistic(gate[i]);
  ExpectNear(out, x);
  ExpectBits("GatedNorm", 0x1cf86274e9d76e87);
}

TEST_F(Formulas, SigmoidGate) {
  const Matrix by_channel = Input(1, 9), by_row = Input(1, 9);
  reference_.ops().SigmoidGate({by_channel, Input(2, 9), nullptr, by_channel});
  reference_.ops().SigmoidGate({by_row, Input(2, 9), Floats(3, 9), by_row});
  Vector each = Row(1, 9), all = each;
  for (int i = 0; i < 9; ++i) {
    each[i] *= Logistic(Row(2, 9)[i]);
    all[i] *= Logistic(ExactDot(Row(2, 9), Row(3, 9)).value);
  }
  ExpectNear(by_channel, each);
  ExpectNear(by_row, all);
  ExpectBits("SigmoidGate", 0xa26970118ccd2cef);
}

TEST_F(Formulas, CausalConv) {
  constexpr int kChannels = 5, kTaps = 4, kTokens = 6;
  const RecurrentSequence sequence{0, kTokens};
  const Matrix out = rig_.Output(kTokens, kChannels, DType::kF32);
  reference_.ops().CausalConv({.x = Input(1, kChannels, kTokens),
                               .weight = Floats(2, kChannels * kTaps),
                               .taps = kTaps,
                               .batch = {&sequence, 1},
                               .out = out});
  const Vector weight = Row(2, kChannels * kTaps);
  for (int token = 0; token < kTokens; ++token) {
    Vector sums(kChannels);
    for (int col = 0; col < kChannels; ++col) {
      for (int back = 0; back < kTaps && back <= token; ++back) {
        sums[col] += weight[col * kTaps + kTaps - 1 - back] * Row(1, kChannels, token - back)[col];
      }
      sums[col] *= Logistic(sums[col]);
    }
    ExpectNear(out.Rows(token, 1), sums);
  }
  EXPECT_EQ(HashOf(reference_, {CausalConvCases()}), 0x77be94e30586897d);
}

// Unrolled, S_t = d_t (I - beta_t k_t k_t^T) S_(t-1) + beta_t k_t v_t^T needs no state.
TEST_F(Formulas, DeltaRule) {
  constexpr int kKeyDim = 40, kValueDim = 3, kTokens = 12;
  const RecurrentSequence sequence{0, kTokens};
  const float a_log = -2, dt_bias = 0.5f;
  const Matrix out = rig_.Output(kTokens, kValueDim, DType::kF32);
  reference_.ops().DeltaRule({.q = Input(1, kKeyDim, kTokens),
                              .k = Input(2, kKeyDim, kTokens),
                              .v = Input(3, kValueDim, kTokens),
                              .b = Input(4, 1, kTokens),
                              .a = Input(5, 1, kTokens),
                              .a_log = &a_log,
                              .dt_bias = &dt_bias,
                              .key_dim = kKeyDim,
                              .batch = {&sequence, 1},
                              .out = out});
  const auto unit = [](Vector x) {
    const double length = std::sqrt(ExactDot(x, x).value + 1e-6);
    for (double& value : x) value /= length;
    return x;
  };
  Vector q = unit(Row(1, kKeyDim, kTokens - 1)), expected(kValueDim);
  for (int token = kTokens - 1; token >= 0; --token) {
    const Vector k = unit(Row(2, kKeyDim, token)), v = Row(3, kValueDim, token);
    const double overlap = Logistic(Row(4, 1, token)[0]) * ExactDot(q, k).value;
    const double rate = std::exp(a_log) * std::log1p(std::exp(Row(5, 1, token)[0] + dt_bias));
    for (int i = 0; i < kValueDim; ++i) expected[i] += overlap * v[i] / std::sqrt(kKeyDim);
    for (int i = 0; i < kKeyDim; ++i) q[i] = std::exp(-rate) * (q[i] - overlap * k[i]);
  }
  ExpectNear(out.Rows(kTokens - 1, 1), expected);
  EXPECT_EQ(HashOf(reference_, {DeltaRuleCases()}), 0x4ba248d1f4678ba8);
}

TEST_F(Formulas, LayerNorm) {
  const Matrix out = Input(1, 1100);
  reference_.ops().LayerNorm({out, Floats(2, 1100), Floats(3, 1100), 0.1f, out});
  Vector x = Row(1, 1100);
  const Vector weight = Row(2, 1100), bias = Row(3, 1100);
  const double mean = std::reduce(x.begin(), x.end()) / 1100;
  for (double& value : x) value -= mean;
  const double deviation = Rms(x, 0.1f);
  for (int i = 0; i < 1100; ++i) x[i] = x[i] / deviation * weight[i] + bias[i];
  ExpectNear(out, x);
  ExpectBits("LayerNorm", 0x8adb14825addf642);
}

TEST_F(Formulas, MergeLoraTakesEachGroupsFactors) {
  const Matrix out = Input(1, 40, 6);
  reference_.ops().MergeLora({2, out, Input(2, 5, 6), Input(3, 40, 10), 0.25f, out});
  for (int row = 0; row < 6; ++row) {
    Vector expected = Row(1, 40, row);
    for (int k = 0; k < 5; ++k) {
      const Vector down = Row(3, 40, row / 3 * 5 + k);
      for (int i = 0; i < 40; ++i) expected[i] += 0.25 * Row(2, 5, row)[k] * down[i];
    }
    ExpectNear(out.Rows(row, 1), expected);
  }
  ExpectBits("MergeLora", 0xb732641dddca04cc);
}

TEST_F(Formulas, MergeLoraOfANewAdapterKeepsTheSignOfZero) {
  const auto filled = [&](float value) {
    return rig_.Input({0, 1}, 1, DType::kF32, [=](int, int) { return value; });
  };
  const Matrix out = filled(-0.0f);
  reference_.ops().MergeLora({1, out, filled(0), filled(1), 2, out});
  EXPECT_EQ(BitsOf(out.Get(0, 0)), BitsOf(-0.0f));
}

TEST_F(Formulas, RmsNormWithoutAWeight) {
  const Matrix out = Input(1, 40);
  reference_.ops().RmsNorm({.x = out, .width = 40, .epsilon = 0.1f, .out = out});
  Vector x = Row(1, 40);
  const double rms = Rms(x, 0.1f);
  for (double& value : x) value /= rms;
  ExpectNear(out, x);
}

TEST_F(Formulas, InverseInterleavedRope) {
  const Matrix out = Input(1, 12);
  const int32_t position = 0;
  reference_.ops().Rope({out,
                         12,
                         6,
                         &position,
                         Floats(2, 6),
                         true,
                         out,
                         {.first = 4, .interleaved = true, .inverse = true}});
  Vector x = Row(1, 12);
  const Vector table = Row(2, 6);
  for (int i = 0; i < 3; ++i) {
    const double real = x[4 + 2 * i], imaginary = x[5 + 2 * i];
    x[4 + 2 * i] = real * table[i] + imaginary * table[3 + i];
    x[5 + 2 * i] = imaginary * table[i] - real * table[3 + i];
  }
  ExpectNear(out, x);
}

TEST_F(Formulas, PoolOfOverlappingRuns) {
  const int32_t zero = 0, position = 8;  // the last of the third run of 3
  int32_t first = 0, entry_row = 0;
  const Matrix out = Input(0, 5);
  reference_.ops().Pool({{Input(1, 10, 9), &zero},
                         Input(2, 10, 9),
                         Floats(3, 30),
                         {&position, &zero, 16, 9},
                         {{}, &zero, 3, 3},
                         out,
                         &first,
                         &entry_row});
  Vector expected;
  for (int channel = 0; channel < 5; ++channel) {
    double sum = 0, total = 0;
    for (int p = 3; p < 9; ++p) {
      const int col = p < 6 ? channel : 5 + channel;
      const double weight = std::exp(Row(2, 10, p)[col] + Row(3, 30)[p % 3 * 10 + col]);
      sum += weight * Row(1, 10, p)[col];
      total += weight;
    }
    expected.push_back(sum / total);
  }
  ExpectNear(out, expected);
  EXPECT_EQ(first, 6);
  EXPECT_EQ(entry_row, 2);
}

// Of three streams. The first row of the matrix is at 6.
void Sinkhorn(Vector& c, int rounds, double epsilon) {
  const auto divide = [&](int between, int within, double extra) {
    for (int first = 6; first < 6 + 3 * between; first += between) {
      const double sum = c[first] + c[first + within] + c[first + 2 * within] + extra;
      for (int i = 0; i < 3; ++i) c[first + i * within] /= sum;
    }
  };
  for (int i = 6; i < 15; ++i) c[i] = std::exp(c[i]);
  divide(3, 1, 0);
  for (int i = 6; i < 15; ++i) c[i] += epsilon;
  divide(1, 3, epsilon);
  for (int round = 1; round < rounds; ++round) {
    divide(3, 1, epsilon);
    divide(1, 3, epsilon);
  }
}

TEST_F(Formulas, ReadingAndWritingStreams) {
  const Matrix streams = Input(1, 21), coefficients = Input(2, 15), out = Input(0, 7);
  reference_.ops().ReadStreams(
      {streams, coefficients, Floats(3, 3), Floats(4, 15), 0.1f, {3, 3, 0.01f}, out});
  reference_.ops().WriteStreams({streams, Input(5, 7), coefficients});

  const Vector x = Row(1, 21), scale = Row(3, 3), base = Row(4, 15), delta = Row(5, 7);
  Vector c = Row(2, 15), read(7), written(21);
  for (int i = 0; i < 15; ++i) c[i] = c[i] / Rms(x, 0.1f) * scale[std::min(i / 3, 2)] + base[i];
  for (int i = 0; i < 3; ++i) c[i] = 1 / (1 + std::exp(-c[i])) + 0.01f;
  for (int i = 3; i < 6; ++i) c[i] = 2 / (1 + std::exp(-c[i]));
  Sinkhorn(c, 3, 0.01f);
  for (int at = 0; at < 21; ++at) {
    const int stream = at / 7, col = at % 7;
    read[col] += c[stream] * x[at];
    written[at] = c[3 + stream] * delta[col];
    for (int i = 0; i < 3; ++i) written[at] += c[6 + 3 * i + stream] * x[7 * i + col];
  }
  ExpectNear(coefficients, c);
  ExpectNear(out, read);
  ExpectNear(streams, written);
}

TEST_F(Formulas, SqrtSoftplusWeighsTheChoiceOfTheBiasOrOfATable) {
  const float bias[] = {0, 10, 0, 20};
  const int32_t table[] = {1, 3, 2, 0}, token = 1;
  const Vector logits = Row(1, 4);
  const auto score = [&](int expert) { return std::sqrt(std::log1p(std::exp(logits[expert]))); };
  for (const bool by_table : {false, true}) {
    int32_t ids[2];
    const Matrix weights = Input(0, 2);
    reference_.ops().Route({Input(1, 4),
                            bias,
                            {Scoring::kSqrtSoftplus, 2, true, 1, 1, 1.5f},
                            DType::kF32,
                            ids,
                            static_cast<float*>(weights.data),
                            by_table ? table : nullptr,
                            &token});
    const int a = by_table ? 2 : 3, b = by_table ? 0 : 1;
    EXPECT_THAT(ids, testing::ElementsAre(a, b));
    const double factor = 1.5 / (score(a) + score(b));
    ExpectNear(weights, {score(a) * factor, score(b) * factor});
  }
}

}  // namespace
}  // namespace lockstep::check
