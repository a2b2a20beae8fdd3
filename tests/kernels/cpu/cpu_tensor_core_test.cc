// The CPU's replay of tensor cores, against real GPUs' results and at the edges of its fast path.

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "kernels/cpu/cpu_backend.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/tensor_core_records.h"

namespace lockstep {
namespace {

using check::Hash;
using check::OpCase;
using check::StepRecord;
using check::Values;

constexpr DType kBf16 = DType::kBf16;

// A GEMM starts from 0, so a step of its own first adds up the record's c from three bf16 parts.
// Record i is row i of x and of the weight, and its result lies on the diagonal.
int CountReproduced(Backend& backend, std::span<const StepRecord> records) {
  const int count = static_cast<int>(records.size());
  const int step = static_cast<int>(records[0].a.size());
  std::vector<uint16_t> x(count * 2 * step), weight(x.size());
  for (int i = 0; i < count; ++i) {
    float rest = FloatOf(records[i].c);
    for (int part = 0; part < 3; ++part) {
      x[i * 2 * step + part] = BitsOf(rest) >> 16;
      weight[i * 2 * step + part] = ToBf16(1).bits;
      rest -= FloatOf(BitsOf(rest) & 0xffff0000u);
    }
    std::ranges::copy(records[i].a, &x[i * 2 * step + step]);
    std::ranges::copy(records[i].b, &weight[i * 2 * step + step]);
  }
  std::vector<float> out(count * count);
  backend.ops().MatMul({.x = Matrix::Dense(x.data(), kBf16, count, 2 * step),
                        .weight = {weight.data(), kBf16, 1, count, 2 * step},
                        .out = Matrix::Dense(out.data(), DType::kF32, count, count)});
  int equal = 0;
  for (int i = 0; i < count; ++i) equal += BitsOf(out[i * count + i]) == records[i].d ? 1 : 0;
  return equal;
}

void ExpectRecords(const char* name, int step, Arithmetic gpu, Arithmetic other) {
  const std::string path = std::string(LOCKSTEP_TENSOR_CORE_RECORDS "/") + name;
  std::ifstream file(path);
  if (!file) GTEST_SKIP() << "no hardware records at " << path << " (LOCKSTEP_TENSOR_CORE_RECORDS)";
  const std::vector<StepRecord> records = check::ReadStepRecords(file, step);
  ASSERT_EQ(records.size(), 5000);

  for (const std::string& target : CpuTargets()) {
    const auto reproduced = [&](Arithmetic arithmetic) {
      constexpr int kAtOnce = 40;  // more than the lanes of any panel
      const auto backend = MakeCpuBackend({1, target, arithmetic}).value();
      int count = 0;
      for (size_t first = 0; first < records.size(); first += kAtOnce) {
        count += CountReproduced(*backend, std::span(records).subspan(first, kAtOnce));
      }
      return count;
    };
    EXPECT_EQ(reproduced(gpu), 5000) << target;
    EXPECT_LT(reproduced(other), 5000) << target;
  }
}

TEST(CpuTensorCore, ReproducesTheRecordsOfAnH100) {
  ExpectRecords("h100_bf16.txt", 16, Arithmetic::kHopper, Arithmetic::kAmpere);
}

TEST(CpuTensorCore, ReproducesTheRecordsOfAnA100) {
  ExpectRecords("a100_bf16.txt", 8, Arithmetic::kAmpere, Arithmetic::kHopper);
}

// Its depth ends within a step, and its outputs within a panel.
OpCase ProductCase(const std::string& name, const Values& x, const Values& weight) {
  constexpr int kOutputs = 35;
  constexpr int kInputs = 53;
  const auto run = [=](check::Rig& rig, check::RowRange rows) {
    const Matrix out = rig.Output(rows.count, kOutputs, DType::kF32);
    const Weight shape{.rows = kOutputs, .cols = kInputs, .packed = true};
    rig.ops().MatMul({.x = rig.Input(rows, kInputs, kBf16, x),
                      .weight = rig.MakeWeight(shape, weight),
                      .out = out});
    rig.Collect(out);
  };
  return {.name = name, .rows = 6, .run = run};
}

// Any sign and fraction, under a biased exponent from `top` down by less than `spread`. Row r keeps
// about one value in 2^(r % 6), so that some steps have one product or none.
Values Scattered(uint64_t seed, int top, int spread) {
  return [=](int row, int col) {
    const uint64_t bits = Hash(seed, row, col);
    const uint32_t exponent = std::clamp(top - static_cast<int>((bits >> 48) % spread), 0, 254);
    const bool kept = (bits >> 32) % (1 << row % 6) == 0;
    return FloatOf(kept ? (bits & 0x807f0000u) | exponent << 23 : bits & 0x80000000u);
  };
}

TEST_P(Conformance, ProductsOfEveryMagnitudeEqualTheReference) {
  std::vector<OpCase> cases;
  // The sum of two biased exponents. Steps of one cover the ends of the fast path, the subnormal
  // results and overflow.
  for (int sum = 0; sum <= 508;
       sum += (sum >= 96 && sum < 162) || (sum >= 368 && sum < 384) ? 1 : 8) {
    const int least = std::max(0, sum - 254);
    for (const int of_x : {least, sum / 2, sum - least}) {
      const int spread = 1 << Hash(1, sum, of_x) % 7;
      cases.push_back(ProductCase(absl::StrFormat("exponents %d and %d", of_x, sum - of_x),
                                  Scattered(sum, of_x, spread),
                                  Scattered(sum + 1000, sum - of_x, spread)));
    }
  }
  ExpectConforms(cases);
}

TEST_P(Conformance, InfinitiesAndNansEqualTheReferenceBesideZerosAndTinyFactors) {
  const auto spoilt = [](uint64_t seed, int top) -> Values {
    return [seed, finite = Scattered(seed, top, 4)](int row, int col) {
      constexpr float kSpecial[] = {kInfinity, -kInfinity, kInfinity, NAN};
      const uint64_t choice = Hash(seed + 1, row, col) % 300;
      return choice < 4 ? kSpecial[choice] : finite(row, col);
    };
  };
  std::vector<OpCase> cases;
  for (const int top : {0, 3, 60, 127, 254}) {
    const std::string name = absl::StrFormat("not finite beside exponent %d", top);
    cases.push_back(ProductCase(name + ", in x", spoilt(top, 127), Scattered(1, top, 4)));
    cases.push_back(ProductCase(name + ", in the weight", Scattered(2, top, 4), spoilt(top, 127)));
    cases.push_back(ProductCase(name + ", in both", spoilt(top + 7, top), spoilt(top + 9, top)));
  }
  ExpectConforms(cases);
}

// The first product leaves a sum below 2. On Hopper, the 16 that follow then pass 2^31 units.
TEST_P(Conformance, TheGreatestSumsOfAStepEqualTheReference) {
  const auto values = [](int row, int col) {
    const float sign = row % 2 == 0 ? 1 : -1;
    if (col == 0) return sign * (1.40625f - static_cast<float>(row) / 64);
    const int below_two = 1 + row / 8;  // in the last place
    return col >= 16 && col < 32 ? sign * (2 - static_cast<float>(below_two) / 128) : 0.0f;
  };
  ExpectConforms({ProductCase("greatest sums", values, values)});
}

// The second step undoes the first, so later ones start from zero or from a sum's last bits.
TEST_P(Conformance, SumsThatCancelEqualTheReference) {
  std::vector<OpCase> cases;
  for (const int top : {70, 78, 82, 127}) {
    for (const int spread : {1, 12}) {
      const auto mirrored = [=](uint64_t seed, float sign) -> Values {
        return [=](int row, int col) {
          if (col >= 32) return Scattered(seed, top - 15, spread)(row, col);
          return Scattered(seed, top, spread)(row, col % 16) * (col < 16 ? 1 : sign);
        };
      };
      cases.push_back(ProductCase(absl::StrFormat("cancelling at %d less %d", top, spread),
                                  mirrored(1, 1), mirrored(2, -1)));
    }
  }
  ExpectConforms(cases);
}

}  // namespace
}  // namespace lockstep
