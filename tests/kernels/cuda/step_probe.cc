// MatMul's accumulators start at +0, so a step with another accumulator follows a step that makes
// it. That first step also runs alone, which tells what the accumulator really was.

#include "tests/kernels/cuda/step_probe.h"

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <span>

#include "base/status.h"
#include "kernels/check/rig.h"

namespace lockstep::check {
namespace {

// Two bf16 values.
struct Factors {
  float a;
  float b;
};

// The products of one step, at most 8 unless the step has 16. The rest are +0.
using StepTerms = std::vector<Factors>;

struct StepProbe {
  StepTerms before;  // makes the accumulator
  StepTerms step;
};

struct ProbeTopic {
  const char* name;
  std::vector<StepProbe> probes;

  void AddEachPair(const std::vector<StepTerms>& befores, const std::vector<StepTerms>& steps) {
    for (const StepTerms& before : befores) {
      for (const StepTerms& step : steps) probes.push_back({before, step});
    }
  }
};

constexpr float kGreatestBf16 = 0x1.fep127f;

// significand x 2^exponent, from two normal factors.
Factors Term(float significand, int exponent) {
  return {std::ldexp(significand, exponent / 2), std::ldexp(1.0f, exponent - exponent / 2)};
}

// Three products, of 8 bits each, whose sum is the finite `value`.
StepTerms SumOf(float value) {
  int exponent = 0;
  const auto significand = static_cast<int>(std::ldexp(std::frexp(value, &exponent), 24));
  StepTerms terms;
  for (int byte = 0; byte < 3; ++byte) {
    terms.push_back(Term(significand / (1 << 8 * byte) % 256, exponent - 24 + 8 * byte));
  }
  return terms;
}

class ProbeMaker {
 public:
  explicit ProbeMaker(int products) : products_(products) {}

  std::vector<ProbeTopic> Topics() {
    return {Zeros(), Subnormals(), Alignment(), Overflow(), Cancellation(), NonFinite()};
  }

 private:
  // Whether a zero keeps its sign, and whether its exponent takes part in the alignment.
  ProbeTopic Zeros() {
    ProbeTopic topic{"zeros"};
    const auto all = [&](float a, float b) { return StepTerms(products_, {a, b}); };
    std::vector<StepTerms> steps = {all(0, 0),  all(-0.0f, 0), all(-0.0f, -0.0f),
                                    all(0, -1), {{-0.0f, 1}},  all(-0.0f, kGreatestBf16)};
    for (int exponent : {0, -20, -60, -120}) {
      for (float other : {0.0f, 1.0f, kGreatestBf16}) {
        steps.push_back(Random(exponent, 8));
        steps.back()[Below(products_)] = {0, other};
      }
    }
    // The second underflows from below, which is the one way to an accumulator of -0.
    topic.AddEachPair({{}, {Term(-1, -151)}, SumOf(1), SumOf(-0x1.fffffep-30f), SumOf(0x1p-149f)},
                      steps);
    return topic;
  }

  // As factors, as accumulators and as results.
  ProbeTopic Subnormals() {
    ProbeTopic topic{"subnormals"};
    std::vector<StepTerms> steps;
    for (float tiny : {0x1p-133f, -0x1.8p-130f, 0x1.fcp-127f}) {
      for (float other : {1.0f, -0x1.fep-10f, 0x1.02p100f, tiny}) {
        steps.push_back({{tiny, other}});
        // A factor that is not normalised aligns the others further down than its size says.
        steps.push_back(Random(std::max(std::ilogb(other), -20) - 140, 8));
        steps.back()[Below(products_)] = {other, tiny};
      }
    }
    for (int exponent = -152; exponent <= -125; exponent += 3) {
      steps.push_back({Term(0x1.fep0f, exponent)});
      steps.push_back({Term(-0x1.fep0f, exponent)});
    }
    topic.AddEachPair({{}, SumOf(0x1p-149f), SumOf(-0x1.fffffcp-127f), SumOf(0x1p-126f)}, steps);
    return topic;
  }

  // The lowest exponent to which terms are aligned: models say from -126 to -133.
  ProbeTopic Alignment() {
    ProbeTopic topic{"alignment of tiny terms"};
    std::vector<StepTerms> steps;
    for (int exponent = -124; exponent >= -137; --exponent) {
      // A term that survives the alignment takes the result down by a unit in the last place.
      for (int small = -150; small >= -161; --small) {
        steps.push_back({Term(1, exponent), Term(-1, small)});
      }
      for (int spread : {4, 24, 24}) steps.push_back(Random(exponent, spread));
    }
    topic.AddEachPair({{}, SumOf(0x1.8p-140f)}, steps);
    return topic;
  }

  // Of the result, which truncation could hold at the greatest float, and of a term alone.
  ProbeTopic Overflow() {
    ProbeTopic topic{"overflow"};
    std::vector<StepTerms> steps;
    for (float sign : {1.0f, -1.0f}) {
      for (int exponent : {102, 103, 104, 127, 128, 129, 254}) {
        steps.push_back({Term(sign, exponent)});
        steps.push_back({Term(sign, exponent), Term(-sign, exponent), Term(sign, 110)});
      }
      steps.emplace_back(products_, Factors{sign * kGreatestBf16, 1});
    }
    for (int exponent = 124; exponent < 132; ++exponent) steps.push_back(Random(exponent, 3));
    topic.AddEachPair({{}, SumOf(0x1.fffffep127f), SumOf(-0x1p127f)}, steps);
    return topic;
  }

  // The greatest terms cancel, which leaves the bits that the alignment kept of the others.
  ProbeTopic Cancellation() {
    ProbeTopic topic{"cancellation"};
    for (int exponent : {100, 0, -110, -126}) {
      for (int below : {1, 20, 23, 24, 25, 26, 200}) {
        const Factors large = Term(0x1.5ap0f, exponent), opposite = {-large.a, large.b};
        StepTerms step = below == 200 ? StepTerms(2) : Random(exponent - below, 2);
        step[0] = opposite;
        step[1] = {};
        topic.probes.push_back({{large}, step});
        step[1] = large;
        topic.AddEachPair({{}, Random(exponent - std::min(below, 30), 2)}, {step});
      }
    }
    return topic;
  }

  static ProbeTopic NonFinite() {
    ProbeTopic topic{"infinities and NaNs"};
    topic.AddEachPair({{}, SumOf(1), {{kInfinity, 1}}, {{-kInfinity, 1}}, {{NAN, 1}}},
                      {{{1, 1}},
                       {{kInfinity, 1}},
                       {{kInfinity, -0x1p-133f}},
                       {{kInfinity, 0}},
                       {{kInfinity, 1}, {-1, kInfinity}},
                       {{-kInfinity, 1}, Term(1, 200)},
                       {{0, NAN}}});
    return topic;
  }

  // Products of either sign, whose exponents lie from `greatest` down by up to `spread`.
  StepTerms Random(int greatest, int spread) {
    const auto significand = [&] { return 1 + static_cast<float>(Below(128)) / 128; };
    StepTerms terms;
    for (int i = 0; i < products_; ++i) {
      const int exponent = greatest - (i == 0 ? 0 : Below(spread + 1));
      Factors term = Term(significand(), exponent);
      term.b *= significand();
      if (Below(2) == 0) term.b = -term.b;
      terms.push_back(term);
    }
    return terms;
  }

  int Below(int bound) { return static_cast<int>(Hash(40, hashes_++, 0) % bound); }

  int products_;
  int hashes_ = 0;
};

Factors TermAt(const StepTerms& terms, int index) {
  return index >= 0 && index < std::ssize(terms) ? terms[index] : Factors{};
}

// Each probe's result, as the diagonal of a MatMul.
absl::StatusOr<std::vector<uint32_t>> RunProbes(Backend& backend, int products,
                                                const ProbeShape& shape,
                                                std::span<const StepProbe> probes) {
  // The steps end a K that is a whole number of every tile's slices, so that no step of padding
  // follows them: it might change a zero's sign.
  constexpr int kInputs = 256;
  const int count = std::ssize(probes);
  const auto term = [&](int row, int col) {
    if (row >= count) return Factors{};
    const int index = col - (shape.steps_come_first ? products : kInputs - products);
    return index >= 0 ? TermAt(probes[row].step, index)
                      : TermAt(probes[row].before, index + products);
  };
  const auto run = [&](Rig& rig) {
    const Matrix out = rig.Output(shape.rows, shape.outputs, DType::kF32);
    backend.ops().MatMul(
        {.x = rig.Input({0, shape.rows}, kInputs, DType::kBf16,
                        [&](int row, int col) { return term(row, col).a; }),
         .weight = rig.MakeWeight({.rows = shape.outputs, .cols = kInputs},
                                  [&](int row, int col) { return term(row, col).b; }),
         .out = out});
    rig.Collect(out);
  };
  LS_ASSIGN_OR_RETURN(const Outputs outputs, Rig::Run(backend, run));
  std::vector<uint32_t> results(count);
  for (int i = 0; i < count; ++i) results[i] = BitsOf(outputs[0][i * shape.outputs + i]);
  return results;
}

}  // namespace

absl::StatusOr<std::vector<ProbedSteps>> ProbeSteps(Backend& backend, int products,
                                                    const ProbeShape& shape) {
  constexpr size_t kBatch = 8;
  std::vector<ProbedSteps> probed;
  for (const auto& [topic, probes] : ProbeMaker(products).Topics()) {
    std::vector<StepRecord>& records = probed.emplace_back(ProbedSteps{topic}).records;
    for (size_t first = 0; first < probes.size(); first += kBatch) {
      // Each probe's first step alone, and then the probe.
      std::vector<StepProbe> batch;
      for (size_t i = first; i < std::min(probes.size(), first + kBatch); ++i) {
        batch.insert(batch.end(), {{.step = probes[i].before}, probes[i]});
      }
      const absl::StatusOr<std::vector<uint32_t>> results =
          RunProbes(backend, products, shape, batch);
      LS_RETURN_IF_ERROR(WithContext(results.status(), absl::StrCat("MatMul of ", topic)));
      for (size_t i = 1; i < batch.size(); i += 2) {
        StepRecord record{.c = (*results)[i - 1], .d = (*results)[i]};
        for (int k = 0; k < products; ++k) {
          record.a.push_back(ToBf16(TermAt(batch[i].step, k).a).bits);
          record.b.push_back(ToBf16(TermAt(batch[i].step, k).b).bits);
        }
        records.push_back(std::move(record));
      }
    }
  }
  return probed;
}

std::vector<std::string> Disagreements(const std::vector<ProbedSteps>& probed,
                                       const reference::TensorCore& model) {
  std::vector<std::string> lines;
  for (const auto& [topic, records] : probed) {
    int wrong = 0;
    std::string first;
    for (const StepRecord& record : records) {
      const float d =
          model.Dot(record.a.data(), record.b.data(), std::ssize(record.a), FloatOf(record.c));
      if (BitsOf(d) == record.d || (IsNan(d) && IsNan(FloatOf(record.d))) || wrong++ > 0) continue;
      first = absl::StrFormat("%s, where it gives %08x", LineOf(record), BitsOf(d));
    }
    if (wrong == 0) continue;
    lines.push_back(absl::StrFormat("%s: the model differs in %d of %d steps, first in %s", topic,
                                    wrong, records.size(), first));
  }
  return lines;
}

absl::Status SaveRecords(const std::vector<ProbedSteps>& probed, const std::string& path) {
  std::ofstream file(path);
  for (const ProbedSteps& steps : probed) {
    for (const StepRecord& record : steps.records) file << LineOf(record) << '\n';
  }
  file.close();
  return file ? absl::OkStatus() : absl::ErrnoToStatus(errno, "cannot write " + Quoted(path));
}

}  // namespace lockstep::check
