// The cases of sparse_ops.h and hyper_connection_ops.h.

#include "tests/kernels/conformance_cases.h"
#include "tests/kernels/variants.h"

namespace lockstep::check {
namespace {

constexpr int kLongest = 163840;

template <typename Spec>
void AddBothTypes(OpCase (*make)(const Spec&), Spec spec, std::vector<OpCase>& cases) {
  for (DType dtype : kTypes) {
    spec.dtype = dtype;
    cases.push_back(make(spec));
  }
}

}  // namespace

std::vector<OpCase> SparseAttentionCases() {
  // The layout; heads, key_dim and value_dim; ratio, top_k and window; sinks.
  const SparseSpec shapes[] = {
      // Every token is a key: on, before and after the edges of tiles and of spans.
      {{{{3, 3}, {4, 66}, {1, 128}}, 16}, 16, 48, 32, 1},
      {{{{3, 514}, {1, 1100}, {1, 2}}, 7, kLongest}, 3, 32, 16, 1},
      {{{{35, 35}, {2, 70}}, 0}, 20, 80, 80, 1},
      // A selection, which some queries have too few entries to fill.
      {{{{6, 43}, {2, 300}, {1, 1}}, 1, 5000}, 5, 64, 48, 1, 40},
      {{{{1, 1500}, {2, 600}}, 256}, 17, 32, 32, 1, 600, 0, true},
      // A window alone.
      {{{{5, 5}, {4, 130}, {1, 700}}, 16, kLongest}, 8, 64, 64, 0, 0, 128, true},
      {{{{3, 9}}, 0}, 1, 16, 16, 0, 0, 1},
      // Both, with a tile and then a span that hold keys of each. Early queries have no entry.
      {{{{9, 9}, {5, 203}}, 16}, 33, 32, 32, 4, 0, 24, true},
      {{{{6, 6}, {3, 61}, {4, 410}}, 0}, 4, 144, 112, 4, 70, 8, true},
      {{{{2, 2400}, {1, 30}}, 6, 4000}, 2, 32, 16, 4, 500, 40},
      {{{{7, 7}, {4, 350}}, 16}, 7, 48, 48, 5, 0, 3, true},
      {{{{4, 20}, {3, 250}, {2, 11}}, 0}, 2, 16, 16, 3, 9},
      {{{{3, 129}, {1, 700}}, 16}, 16, 32, 32, 128, 0, 128, true},
      // Scores so far apart that most probabilities, and whole spans, underflow to 0.
      {{{{2, 1030}, {3, 3}}, 64}, 8, 32, 32, 1, 0, 0, true, kBf16, 40},
      // Awkward widths.
      {{{{5, 75}, {1, 530}, {6, 6}}, 5}, 5, 22, 13, 1},
      {{{{4, 200}, {3, 3}}, 0}, 19, 7, 7, 3, 20, 5, true},
  };
  std::vector<OpCase> cases;
  for (const SparseSpec& spec : shapes) AddBothTypes(SparseAttentionCase, spec, cases);
  return cases;
}

std::vector<OpCase> WideSparseAttentionCases() {
  return {SparseAttentionCase({{{{1, 70}, {2, 3}}, 16}, 64, 576, 512, 1}),
          SparseAttentionCase({{{{2, 120}}, 64, 4096}, 64, 512, 512, 4, 12, 20, true}),
          SparseAttentionCase({{{{1, 530}}, 16}, 8, 576, 512, 1}),
          SparseAttentionCase({{{{1, 5}}, 0}, 128, 576, 512, 1, 4}),
          SparseAttentionCase({{{{2, 67}}, 16}, 9, 576, 512, 1, 0, 0, false, kF32}),
          SparseAttentionCase({{{{1, 40}}, 0}, 64, 512, 512, 4, 0, 8, true, kF32})};
}

std::vector<OpCase> SelectCases() {
  // The layout; heads and key_dim; ratio and top_k.
  const SelectSpec every_flavor[] = {
      {{{{8, 8}, {6, 83}, {2, 700}}, 16}, 16, 16, 4, 20},
      {{{{2, 2}, {9, 70}}, 0, 3000}, 16, 32, 1, 1},
      {{{{5, 5}, {9, 230}}, 7}, 5, 13, 3, 11},
  };
  const SelectSpec larger[] = {
      {{{{1, 4100}, {2, 2049}}, 64, kLongest}, 16, 16, 1, 2048},
      {{{{1, 9000}, {1, 3}}, 6}, 16, 16, 4, 512},
      {{{{2, 140}, {1, 40}}, 16}, 32, 128, 1, 64},
      {{{{2, 300}}, 0}, 64, 128, 4, 33},
      {{{{3, 400}, {2, 90}}, 0}, 48, 48, 5, 17},
      {{{{2, 150}}, 1}, 19, 40, 1, 70},
  };
  std::vector<OpCase> cases;
  for (SelectSpec spec : every_flavor) {
    for (Flavor flavor : kFlavors) {
      spec.flavor = flavor;
      for (DType dtype : kTypes) {
        spec.dtype = dtype;
        cases.push_back(SelectCase(spec));
        cases.back().beyond_records = dtype == kBf16 && flavor == Flavor::kExtreme;
      }
    }
  }
  for (SelectSpec spec : larger) {
    cases.push_back(SelectCase(spec));
    spec.close = true;
    AddBothTypes(SelectCase, spec, cases);
  }
  // No query has an entry.
  cases.push_back(SelectCase({{{{3, 3}}, 16}, 16, 16, 4, 5}));
  return cases;
}

std::vector<OpCase> PoolCases() {
  // The layout, the width, the ratio and whether runs overlap.
  const PoolSpec shapes[] = {
      {{{{13, 13}, {6, 70}, {1, 4}}, 16}, 48, 4, true},
      {{{{9, 9}, {5, 41}}, 6, kLongest}, 32, 4, false},
      {{{{7, 7}, {8, 22}, {3, 30}}, 0}, 16, 3, true},
      {{{{3, 129}, {1, 384}, {1, 127}}, 16}, 32, 128, false},
      {{{{1, 128}, {2, 256}}, 0}, 16, 128, true},
      {{{{2, 8}}, 256}, 528, 4, true},
      {{{{11, 11}, {6, 36}}, 16}, 37, 5, true},
      {{{{8, 15}, {7, 7}}, 1}, 5, 7, false},
  };
  std::vector<OpCase> cases;
  for (PoolSpec spec : shapes) {
    for (Flavor flavor : kFlavors) {
      spec.flavor = flavor;
      AddBothTypes(PoolCase, spec, cases);
    }
  }
  return cases;
}

std::vector<OpCase> HyperConnectionCases() {
  std::vector<OpCase> cases;
  const auto add = [&](const RowsSpec& spec, int streams, int rounds) {
    for (bool gates_only : {false, true}) {
      cases.push_back(ReadStreamsCase(spec, {streams, rounds, 1e-6f}, gates_only));
    }
    cases.push_back(WriteStreamsCase(spec, streams));
  };
  for (DType dtype : kTypes) {
    for (int streams = 1; streams <= kMaxStreams; ++streams) add({5, 48, dtype}, streams, streams);
    add({2, 4096, dtype}, 4, 20);
    add({3, 1040, dtype}, 3, 2);
    add({2, 1031, dtype}, 2, 20);
  }
  for (const RowsSpec& spec : Variants({{14, 37}, {14, 80}})) add(spec, 4, 20);
  return cases;
}

}  // namespace lockstep::check
