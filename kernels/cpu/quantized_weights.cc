// Writes the codes and scales of quantised weights, in the layout of quantized.h.
//
// As in weights.cc, the channels that fill up the last panel repeat the last row.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/quantized.h"

LS_BEGIN_TARGET
namespace {

uint8_t Stored(Encoding encoding, uint8_t code) {
  return encoding == Encoding::kE4m3 ? (code & 0x80) | ((code + 1) & 0x7f) : code;
}

void WriteRow(Encoding encoding, const char* row, int first, int end, int channel, char* panel) {
  const int place = PlaceInLine(DType::kBf16, channel);
  char* const to = panel + place / 8 * 16 + place % 8;
  for (int i = first; i < end; ++i) {
    to[i / 2 * kVectorBytes + i % 2 * 8] = static_cast<char>(Stored(encoding, row[i]));
  }
}

// Two bytes of a row move as one bf16 would, and are then parted.
void WritePairs(Encoding encoding, const char* const* rows, int pairs, char* panel) {
  static constexpr uint8_t kEvenThenOdd[] = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
  PackPanel(DType::kBf16, {rows, 0, pairs}, panel);
  for (int i = 0; i < pairs; ++i, panel += kVectorBytes) {
    Words codes = LookUpBytes(LoadWords(panel), LoadTable(kEvenThenOdd));
    if (encoding == Encoding::kE4m3) {
      codes = Or(And(codes, SplatByte(0x80)), And(AddBytes(codes, SplatByte(1)), SplatByte(0x7f)));
    }
    StoreWords(codes, panel);
  }
}

// The last run is filled up with ones, which need no mark.
void WriteRuns(const char* row, int count, int channel, char* panel, RunMarks* marks) {
  char* to = panel + PlaceOfRun(channel);
  for (int first = 0; first < count; first += kRunSteps, to += kRunSteps * kPanel, ++marks) {
    uint8_t run[kRunSteps];
    if (first + kRunSteps <= count) {
      std::memcpy(run, row + first, kRunSteps);
    } else {
      std::fill(std::copy(row + first, row + count, run), run + kRunSteps, 0x38);
    }
    uint8_t least_tier = 7;
    for (uint8_t& code : run) {
      const uint8_t stored = Stored(Encoding::kE4m3, code);
      const uint8_t tier = stored >> 4 & 7;
      least_tier = std::min(least_tier, tier);
      code = (stored & 0x80) | (stored & 0x0f) << 3 | tier;
    }
    std::memcpy(to, run, kRunSteps);
    *marks = (*marks & ~(1u << channel)) | RunMarks{least_tier == 0} << channel;
  }
}

// A payload could carry into the sign when the product is rounded.
float WithoutPayload(float scale) { return IsNan(scale) ? FloatOf(0x7fc00000u) : scale; }

// The scales that begin at `panel`, which other panels may share.
void WritePanelScales(const Weight& weight, int group, int panel, const float* scales) {
  const QuantizedLayout layout(weight);
  const auto scales_of = [&](int channel) {
    const int row = std::min(panel * kPanel + channel, weight.rows - 1);
    return scales + int64_t{row / weight.quantization.block_rows} * layout.scale_cols();
  };
  char* const to = static_cast<char*>(weight.GroupData(group)) + layout.ScalesAt(panel);
  if (layout.form() == ScaleForm::kTables) {
    std::transform(scales_of(0), scales_of(0) + layout.scale_cols(),
                   reinterpret_cast<CodeTable*>(to), CodeTable::For);
    return;
  }
  if (layout.form() == ScaleForm::kRowTables) {
    float of_rows[kPanel];
    for (int channel = 0; channel < kPanel; ++channel) of_rows[channel] = *scales_of(channel);
    *reinterpret_cast<RowTables*>(to) = RowTables::For(of_rows);
    return;
  }
  for (int channel = 0; channel < kPanel; ++channel) {
    const float* from = scales_of(channel);
    for (int col = 0; col < layout.scale_cols(); ++col) {
      if (layout.form() == ScaleForm::kFloats) {
        reinterpret_cast<float*>(to)[col * kPanel + channel] = WithoutPayload(from[col]);
      } else {
        to[col * kPanel + PlaceInLine(DType::kBf16, channel)] =
            static_cast<char>(BitsOf(from[col]) >> 23);
      }
    }
  }
}

}  // namespace

CodeTable CodeTable::For(float scale) {
  CodeTable table{.scale = WithoutPayload(scale),
                  .exact = 0x1p-110f < fabsf(scale) && fabsf(scale) < 0x1p110f};
  const auto bits = [&](int stored) {
    const uint8_t code = (stored - 1) & 0x7f;
    return Dequantize(Encoding::kE4m3, &code, 0, scale).bits;
  };
  for (int place = 0; place < kPlaces; ++place) {
    const int regular = bits(kPlaces + place) - 0x100;
    // The sign of the code is added to the high byte, which a NaN survives.
    const int irregular = place == 0 ? 0x7fc0 : bits(place);
    table.low[place] = regular;
    table.high[place] = regular >> 8;
    table.low_fix[place] = irregular - regular;
    table.high_fix[place] = (irregular >> 8) - (regular >> 8);
  }
  return table;
}

const CodeTable& CodeTable::Unscaled() {
  static const CodeTable table = For(1);
  return table;
}

RowTables RowTables::For(const float* scales) {
  RowTables tables{.exact = true};
  for (int channel = 0; channel < kPanel; ++channel) {
    const CodeTable table = CodeTable::For(scales[channel]);
    const int place = PlaceOfRun(channel);
    std::ranges::copy(table.low, tables.low + place);
    std::ranges::copy(table.high, tables.high + place);
    std::ranges::copy(table.low_fix, tables.low_fix + place);
    std::ranges::copy(table.high_fix, tables.high_fix + place);
    tables.scales[channel] = table.scale;
    tables.exact = tables.exact && table.exact;
  }
  return tables;
}

const RowTables& RowTables::Unscaled() {
  static const RowTables tables = For(std::vector<float>(kPanel, 1).data());
  return tables;
}

int64_t QuantizedSize(int rows, int cols, Quantization quantization) {
  const int64_t lines =
      (QuantizedLayout(rows, cols, quantization).size() + kCacheLine - 1) / kCacheLine;
  return lines * kCacheLine / SizeOf(DType::kBf16);
}

void WriteCodes(Context& context, const Weight& weight, int group, int first_row, int rows,
                const uint8_t* codes) {
  if (rows == 0) return;
  const QuantizedLayout layout(weight);
  const Encoding encoding = weight.quantization.encoding;
  const int bytes = weight.quantization.CodeBytes(weight.cols);
  char* const data = static_cast<char*>(weight.GroupData(group));
  const int first_panel = first_row / kPanel;
  const int panels = CeilDiv(first_row + rows, kPanel) - first_panel;
  context.pool.Run(LoopOver(panels, bytes * kPanel / 4), [&](int begin, int end, int) {
    for (int panel = first_panel + begin; panel < first_panel + end; ++panel) {
      const PanelRows given(weight, panel, first_row, rows, codes, bytes);
      char* const to = data + layout.CodesAt(panel);
      if (layout.form() == ScaleForm::kRowTables) {
        auto* const marks = reinterpret_cast<RunMarks*>(data + layout.MarksAt(panel));
        for (int channel = 0; channel < kPanel; ++channel) {
          if (given.rows[channel] == nullptr) continue;
          WriteRuns(given.rows[channel], bytes, channel, to, marks);
        }
        continue;
      }
      const int pairs = given.complete() ? bytes / 2 : 0;
      WritePairs(encoding, given.rows, pairs, to);
      for (int channel = 0; channel < kPanel; ++channel) {
        if (given.rows[channel] == nullptr) continue;
        WriteRow(encoding, given.rows[channel], 2 * pairs, bytes, channel, to);
      }
    }
  });
}

void WriteScales(Context& context, const Weight& weight, int group, const float* scales) {
  const QuantizedLayout layout(weight);
  const int step = layout.panels_per_scale();
  const int cycles = layout.form() == ScaleForm::kTables      ? 1024
                     : layout.form() == ScaleForm::kRowTables ? 1024 * kPanel
                                                              : 2 * kPanel;
  const Loop loop = LoopOver(CeilDiv(layout.panels(), step), cycles * layout.scale_cols());
  context.pool.Run(loop, [&](int begin, int end, int) {
    for (int i = begin; i < end; ++i) WritePanelScales(weight, group, i * step, scales);
  });
}

LS_END_TARGET
