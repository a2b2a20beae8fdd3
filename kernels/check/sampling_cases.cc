#include "kernels/check/cases.h"

namespace lockstep::check {
namespace {

template <typename T>
T Pick(int row, int which, std::initializer_list<T> options) {
  return options.begin()[Hash(50, row, which) % options.size()];
}

}  // namespace

OpCase PenalizeCase(int rows, int vocabulary, bool additive) {
  const RowsSpec spec{rows, vocabulary, DType::kF32, Flavor::kExtreme};
  const auto run = [=](Rig& rig, RowRange range) {
    std::vector<Penalty> penalties;
    for (int i = 0; i < range.count; ++i) {
      const int row = range.first + i;
      for (int token = row % 3; token < vocabulary; token += 3) {
        Penalty penalty{.row = i, .token = token, .factor = Pick(row, token, {0.0f, 0.7f, 1.3f})};
        if (additive) {
          penalty.bias = Pick(row, token + 1, {-0.0f, -100.0f, 0.3f});
          penalty.cost = Pick(row, token + 2, {0.0f, -1.1f, 6.3f});
        }
        penalties.push_back(penalty);
      }
    }
    const Matrix logits = NoisyInput(rig, spec, range, 51);
    rig.ops().Penalize({logits, rig.Array(penalties), static_cast<int>(penalties.size())});
    rig.Collect(logits);
  };
  return {Describe("Penalize", spec), rows, run};
}

OpCase SampleCase(RowsSpec logits, bool keep) {
  const auto settings = [=](int row) {
    const uint64_t random = Hash(52, row, 0);
    return SamplingRow{
        .temperature = Pick(row, 0, {0.0f, 0.05f, 0.7f, 1.0f, 1.0f, 5.0f}),
        .top_k = Pick(row, 1, {0, 0, 0, 1, 5, 40, logits.cols / 2, logits.cols + 1}),
        .top_p = Pick(row, 2, {1.0f, 1.0f, 0.999999f, 0.9f, 0.5f, 1e-20f}),
        .min_p = Pick(row, 3, {0.0f, 0.0f, 0.0f, 0.05f, 1.0f}),
        // The last word picks the last kept token, which shows where the kept set ends.
        .random = Pick<uint64_t>(row, 4, {random, random, 0, ~uint64_t{0}})};
  };
  const auto run = [=](Rig& rig, RowRange rows) {
    int32_t* tokens = rig.OutputArray<int32_t>(rows.count);
    const Matrix input = NoisyInput(rig, logits, rows, 53, 3);
    const int words = rows.count * KeptWords(logits.cols);
    uint32_t* kept = keep ? rig.OutputArray<uint32_t>(words) : nullptr;
    rig.ops().Sample({input, rig.Array(rows, settings), tokens, kept});
    rig.Collect(tokens, rows.count);
    if (!keep) return;
    rig.Collect(kept, words);
    rig.Collect(input);
  };
  return {Describe(keep ? "Sample with its kept set" : "Sample", logits), logits.rows, run};
}

OpCase UntruncatedSampleCase(RowsSpec logits) {
  const auto settings = [](int row) {
    const uint64_t random = Hash(56, row, 0);
    return SamplingRow{.temperature = Pick(row, 0, {0.7f, 1.0f, 5.0f, 50.0f}),
                       .random = row == 1   ? 0
                                 : row == 2 ? ~uint64_t{0}
                                            : random};
  };
  const auto run = [=](Rig& rig, RowRange rows) {
    int32_t* tokens = rig.OutputArray<int32_t>(rows.count);
    rig.ops().Sample({NoisyInput(rig, logits, rows, 57, 3), rig.Array(rows, settings), tokens});
    rig.Collect(tokens, rows.count);
  };
  return {Describe("Sample without truncation", logits), logits.rows, run};
}

OpCase LogProbsCase(RowsSpec logits, int top) {
  const auto temperature = [](int row) { return Pick(row, 5, {1.0f, 0.7f, 0.05f}); };
  const auto token = [=](int row) {
    return row == 2 ? kNoToken : static_cast<int32_t>(Hash(54, row, 0) % logits.cols);
  };
  const auto run = [=](Rig& rig, RowRange rows) {
    float* out = rig.OutputArray<float>(rows.count);
    int32_t* top_ids = rig.OutputArray<int32_t>(rows.count * top);
    float* top_out = rig.OutputArray<float>(rows.count * top);
    int32_t* ranks = top > 0 ? rig.OutputArray<int32_t>(rows.count) : nullptr;
    rig.ops().LogProbs({NoisyInput(rig, logits, rows, 55, 3), rig.Array(rows, temperature),
                        rig.Array(rows, token), out, top, top_ids, top_out, ranks});
    rig.Collect(out, rows.count);
    rig.Collect(top_ids, rows.count * top);
    rig.Collect(top_out, rows.count * top);
    if (ranks != nullptr) rig.Collect(ranks, rows.count);
  };
  return {Describe("LogProbs", logits), logits.rows, run};
}

OpCase FeedCase(int rows) {
  const auto run = [](Rig& rig, RowRange some) {
    int32_t* ids = rig.Array(some, [](int row) { return row * 3 % 4; });
    rig.ops().Feed({some.count, rig.Array<int32_t>({7, kNoToken, 151935, 2}), ids});
    rig.Collect(ids, some.count);
  };
  return {"Feed " + std::to_string(rows), rows, run};
}

}  // namespace lockstep::check
