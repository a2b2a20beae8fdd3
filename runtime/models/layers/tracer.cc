#include "runtime/models/layers/tracer.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/hash.h"

namespace lockstep {
namespace {

constexpr size_t kBytesAtOnce = 16 << 20;

size_t RowBytes(const Matrix& matrix) {
  return static_cast<size_t>(matrix.cols) * SizeOf(matrix.dtype);
}

}  // namespace

void Tracer::NextScope() {
  const int layer = scopes_ / 2;
  const char* sublayer = scopes_++ % 2 == 0 ? ".attn." : ".mlp.";
  prefix_ = layer < layers_ ? absl::StrCat("layers.", layer, sublayer) : "head.";
}

void Tracer::Add(std::string_view name, const Matrix& value, int first_position) {
  std::vector<int32_t> rows;
  for (const int32_t row : rows_) {
    rows.push_back(batch_.positions[row] >= first_position ? row : kNoRow);
  }
  Hash(value, rows, Begin(name));
}

void Tracer::Add(std::string_view name, const KvCache& cache, ColumnId id) {
  const KvCache::Column& column = cache[id];
  std::vector<int32_t> rows;
  for (const int32_t row : rows_) {
    const bool ends_entry = (batch_.positions[row] + 1) % column.ratio == 0;
    const int32_t slot = batch_.groups[id.group].slots[row];
    rows.push_back(ends_entry ? slot / column.tokens_per_row : kNoRow);
  }
  Hash(column.rows, rows, Begin(name));
}

void Tracer::Add(std::string_view name, int at_once,
                 const std::function<Matrix(std::span<const int32_t>)>& make) {
  std::vector<uint64_t>& hashes = Begin(name);
  for (size_t first = 0; first < rows_.size(); first += at_once) {
    std::vector<int32_t> rows(std::min<size_t>(at_once, rows_.size() - first));
    std::iota(rows.begin(), rows.end(), 0);
    Hash(make(rows_.subspan(first, rows.size())), rows, hashes);
  }
}

std::vector<uint64_t>& Tracer::Begin(std::string_view name) {
  return values_.emplace_back(TracedValue{prefix_ + std::string(name)}).hashes;
}

// bf16 is widened, so that a hash does not depend on the type in which a side keeps the value.
void Tracer::Hash(const Matrix& matrix, std::span<const int32_t> rows,
                  std::vector<uint64_t>& hashes) {
  const size_t row_bytes = RowBytes(matrix);
  const size_t at_once = std::max<size_t>(kBytesAtOnce / row_bytes, 1);
  std::vector<float> widened(matrix.cols);
  for (size_t first = 0; first < rows.size(); first += at_once) {
    const auto piece = rows.subspan(first, std::min(at_once, rows.size() - first));
    Read(matrix, piece);
    for (size_t i = 0; i < piece.size(); ++i) {
      std::span<const std::byte> bytes(&bytes_[i * row_bytes], row_bytes);
      if (piece[i] == kNoRow) {
        bytes = {};
      } else if (matrix.dtype == DType::kBf16) {
        const auto* elements = reinterpret_cast<const Bf16*>(bytes.data());
        for (int col = 0; col < matrix.cols; ++col) widened[col] = ToFloat(elements[col]);
        bytes = std::as_bytes(std::span(widened));
      }
      hashes.push_back(Checksum(bytes, /*seed=*/0));
    }
  }
}

void Tracer::Read(const Matrix& matrix, std::span<const int32_t> rows) {
  const size_t row_bytes = RowBytes(matrix);
  bytes_.resize(rows.size() * row_bytes);
  const bool dense = matrix.stride == matrix.cols;
  for (size_t first = 0, end = 1; first < rows.size(); first = end++) {
    if (rows[first] == kNoRow) continue;
    while (dense && end < rows.size() && rows[end] == rows[end - 1] + 1) ++end;
    device_.Download(&bytes_[first * row_bytes], matrix.Address(rows[first]),
                     (end - first) * row_bytes);
  }
  device_.Synchronize().IgnoreError();
}

}  // namespace lockstep
