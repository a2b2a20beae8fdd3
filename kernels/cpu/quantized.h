// The layout of a quantised matrix, and GEMMs by one.
//
// Its codes come first, in panels of kPanel rows. One vector of a panel holds two consecutive bytes
// of each row: every 16-byte block has the first bytes of eight rows and then their second bytes,
// with the rows in the order of a bf16 line. The scales follow. E4M3 with a scale for each row has
// a layout of its own, which kRunSteps describes.
#pragma once

#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/cpu/panel.h"

LS_BEGIN_TARGET

inline constexpr int kVectorBytes = 4 * kLanes;
// How far ahead codes are requested.
inline constexpr int kCodesAhead = 2048;

// An E4M3 code is stored with 1 added to its low seven bits, which makes a NaN's 0. Those bits are
// a tier, and then four bits of place. Tier 0 has all that is irregular: NaN, zero and the
// subnormal codes. Above it, the next tier is four times as much, which is 1 more in a bf16's high
// byte.
inline constexpr int kPlaces = 16;

// The bf16 values of the codes under one scale, byte by byte.
struct CodeTable {
  static CodeTable For(float scale);
  static const CodeTable& Unscaled();

  uint8_t low[kPlaces];
  uint8_t high[kPlaces];     // less the tier
  uint8_t low_fix[kPlaces];  // added in tier 0, as is the next
  uint8_t high_fix[kPlaces];
  float scale;
  bool exact;  // false where a weight could overflow, or round as a subnormal number
};

// Where each row has one scale, so many steps of a panel are a run of eight vectors. Each 16-byte
// block of those belongs to one row, and a code has its place above its tier. In a run's marks, a
// channel's bit says that it has a code of tier 0. The panel begins with its RowTables and its
// marks, so that all is read in one stream.
inline constexpr int kRunSteps = 16;
using RunMarks = uint32_t;

// Where the block of `channel` lies among those eight vectors. Four of them, transposed word by
// word, have kLanes channels in order.
constexpr int PlaceOfRun(int channel) {
  return (channel / kLanes * 4 + channel % 4) * kVectorBytes + channel % kLanes / 4 * kRunSteps;
}

// The CodeTable of each row of a panel, at its PlaceOfRun.
struct RowTables {
  // `scales` has kPanel.
  static RowTables For(const float* scales);
  static const RowTables& Unscaled();

  uint8_t low[kPanel * kPlaces];
  uint8_t high[kPanel * kPlaces];
  uint8_t low_fix[kPanel * kPlaces];
  uint8_t high_fix[kPanel * kPlaces];
  float scales[kPanel];
  alignas(kCacheLine) bool exact;  // in every row
};

enum class ScaleForm : uint8_t {
  kTables,     // E4M3 where a panel has one scale: a CodeTable for each block
  kRowTables,  // E4M3 where each row has one scale: RowTables for each panel
  kFloats,     // other E4M3: [panel, block of columns, channel]
  kExponents,  // MXFP4: the same in E8M0 bytes, with the channels in the order of a bf16 line
};

// Of a panel: the codes of one step along K, and the scales of one block of columns.
constexpr int StepBytes(ScaleForm form) {
  return form == ScaleForm::kExponents ? kPanel / 2 : kPanel;
}
constexpr int ScaleBytes(ScaleForm form) {
  return form == ScaleForm::kTables      ? sizeof(CodeTable)
         : form == ScaleForm::kRowTables ? sizeof(RowTables)
         : form == ScaleForm::kFloats    ? kPanel * sizeof(float)
                                         : kPanel;
}

// E4M3 codes are stored and dequantised in multiples of so many steps.
constexpr int UnitSteps(ScaleForm form) { return form == ScaleForm::kRowTables ? kRunSteps : 2; }

class QuantizedLayout {
 public:
  QuantizedLayout(int rows, int cols, Quantization blocks)
      : form_(blocks.encoding == Encoding::kE2m1                             ? ScaleForm::kExponents
              : blocks.block_rows % kPanel == 0 || blocks.block_rows >= rows ? ScaleForm::kTables
              : blocks.block_cols >= cols                                    ? ScaleForm::kRowTables
                                                                             : ScaleForm::kFloats),
        panels_(CeilDiv(rows, kPanel)),
        panels_per_scale_(form_ == ScaleForm::kTables ? CeilDiv(blocks.block_rows, kPanel) : 1),
        scale_cols_(blocks.ScaleCols(cols)),
        head_bytes_(form_ == ScaleForm::kRowTables
                        ? RoundUp(sizeof(RowTables) + CeilDiv(cols, kRunSteps) * sizeof(RunMarks),
                                  kCacheLine)
                        : 0),
        panel_bytes_(head_bytes_ +
                     int64_t{RoundUp(blocks.CodeBytes(cols), UnitSteps(form_))} * kPanel) {}
  explicit QuantizedLayout(const Weight& weight)
      : QuantizedLayout(weight.rows, weight.cols, weight.quantization) {}

  ScaleForm form() const { return form_; }
  int panels() const { return panels_; }
  int panels_per_scale() const { return panels_per_scale_; }
  int scale_cols() const { return scale_cols_; }

  // These are in bytes, and `k` is 0 or a multiple of kMxBlock.
  int64_t CodesAt(int panel, int k = 0) const {
    return panel * panel_bytes_ + head_bytes_ + k * StepBytes(form_);
  }
  int64_t MarksAt(int panel, int k = 0) const {
    return ScalesAt(panel) + int64_t{sizeof(RowTables)} + k / kRunSteps * int64_t{sizeof(RunMarks)};
  }
  int64_t ScalesAt(int panel, int block_col = 0) const {
    if (form_ == ScaleForm::kRowTables) return panel * panel_bytes_;
    return CodesAt(panels_) +
           (int64_t{panel / panels_per_scale_} * scale_cols_ + block_col) * ScaleBytes(form_);
  }
  int64_t size() const { return ScalesAt(RoundUp(panels_, panels_per_scale_)); }

 private:
  ScaleForm form_;
  int panels_;
  int panels_per_scale_;
  int scale_cols_;
  int head_bytes_;  // of a panel, before its codes
  int64_t panel_bytes_;
};

// Where a GEMM begins in a quantised weight. `k` is a multiple of kMxBlock.
struct QuantizedPanels {
  const Weight& weight;
  int group;
  int first_panel;
  int k;
};

inline constexpr int kDequantizedBytes = 16 * 1024;

// Multiply, with `from` in place of the GEMM's panels. `buffer` has kDequantizedBytes.
void MultiplyByQuantized(const PanelGemm& gemm, const QuantizedPanels& from, char* buffer);

LS_END_TARGET
