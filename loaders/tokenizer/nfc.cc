#include "loaders/tokenizer/nfc.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "base/check.h"
#include "loaders/utf8.h"

namespace lockstep {
namespace {

// Code points that must stay as they are, with nothing moved or composed across them. These ranges
// cover the combining marks and compositions added after Unicode 9, where `tokenizers` stops.
// U+11A7 is here because utf8proc 2.8 drops it after a Hangul syllable.
constexpr std::pair<int32_t, int32_t> kInert[] = {
    {0x05C8, 0x05C9},   {0x07FD, 0x07FD},   {0x0897, 0x089F},   {0x08CA, 0x08D3},
    {0x09FE, 0x09FE},   {0x0C3C, 0x0C3C},   {0x0D3B, 0x0D3C},   {0x0EBA, 0x0EBA},
    {0x11A7, 0x11A7},   {0x1715, 0x1715},   {0x1ABF, 0x1AFF},   {0x1DF6, 0x1DFA},
    {0xA82C, 0xA82C},   {0x105C0, 0x105FF}, {0x10D00, 0x10FFF}, {0x11070, 0x11070},
    {0x1133B, 0x1133B}, {0x11380, 0x113FF}, {0x1145E, 0x1145E}, {0x11800, 0x11AAF},
    {0x11D00, 0x11F5F}, {0x16100, 0x1613F}, {0x16D40, 0x16D7F}, {0x16FF0, 0x16FF1},
    {0x1D127, 0x1D128}, {0x1D250, 0x1D281}, {0x1E030, 0x1E7FF}};

bool IsInert(int32_t code_point) {
  const auto* range =
      std::ranges::lower_bound(kInert, code_point, {}, &std::pair<int32_t, int32_t>::second);
  return range != std::end(kInert) && range->first <= code_point;
}

int CombiningClass(int32_t code_point) {
  return utf8proc_get_property(code_point)->combining_class;
}

void AppendDecomposed(int32_t code_point, std::vector<int32_t>& decomposed) {
  int32_t parts[4];  // No canonical decomposition is longer.
  const utf8proc_ssize_t count =
      utf8proc_decompose_char(code_point, parts, std::ssize(parts), UTF8PROC_DECOMPOSE, nullptr);
  LS_CHECK(count > 0 && count <= std::ssize(parts));
  decomposed.insert(decomposed.end(), parts, parts + count);
}

// utf8proc's own ordering takes quadratic time on a long run of marks.
void OrderMarks(std::vector<int32_t>& decomposed) {
  for (auto mark = decomposed.begin(); mark != decomposed.end();) {
    const auto starter = std::ranges::find(mark, decomposed.end(), 0, CombiningClass);
    if (starter - mark > 1) std::ranges::stable_sort(mark, starter, {}, CombiningClass);
    mark = starter == decomposed.end() ? starter : starter + 1;
  }
}

// Empties `decomposed` into `out`.
void AppendComposed(std::vector<int32_t>& decomposed, std::string& out) {
  OrderMarks(decomposed);
  const utf8proc_ssize_t count = std::ssize(decomposed);
  decomposed.push_back(0);  // The UTF-8 is written in place, and ends with a NUL.
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  const utf8proc_ssize_t bytes = utf8proc_reencode(decomposed.data(), count, options);
  LS_CHECK(bytes >= 0);
  out.append(reinterpret_cast<const char*>(decomposed.data()), bytes);
  decomposed.clear();
}

}  // namespace

std::string ToNfc(std::string_view text) {
  if (std::ranges::all_of(text, [](uint8_t byte) { return byte < 0x80; })) return std::string(text);
  std::string out;
  std::vector<int32_t> decomposed;
  while (!text.empty()) {
    const Utf8Unit unit = FirstUtf8Unit(text);
    if (IsInert(unit.code_point)) {
      AppendComposed(decomposed, out);
      out += text.substr(0, unit.size);
    } else {
      AppendDecomposed(unit.code_point, decomposed);
    }
    text.remove_prefix(unit.size);
  }
  AppendComposed(decomposed, out);
  return out;
}

}  // namespace lockstep
