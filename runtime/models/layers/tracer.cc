#include "runtime/models/layers/tracer.h"

#include <algorithm>
#include <cstddef>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "base/hash.h"

namespace lockstep {
namespace {

constexpr size_t kBytesAtOnce = 16 << 20;

}  // namespace

void Tracer::NextScope() {
  const int layer = scopes_ / 2;
  const char* sublayer = scopes_++ % 2 == 0 ? ".attn." : ".mlp.";
  prefix_ = layer < layers_ ? absl::StrCat("layers.", layer, sublayer) : "head.";
}

void Tracer::Add(std::string_view name, const Matrix& value, const Partition& columns,
                 int first_position) {
  std::vector<int32_t> rows;
  for (const int32_t row : rows_) {
    rows.push_back(batch_.positions[row] >= first_position ? row : kNoRow);
  }
  Hash(value, columns, rows, Begin(name));
}

void Tracer::Add(std::string_view name, const KvCache& cache, ColumnId id,
                 const Partition& columns) {
  const KvCache::Column& column = cache[id];
  std::vector<int32_t> rows;
  for (const int32_t row : rows_) {
    const bool ends_entry = (batch_.positions[row] + 1) % column.ratio == 0;
    const int32_t slot = batch_.groups[id.group].slots[row];
    rows.push_back(ends_entry ? slot / column.tokens_per_row : kNoRow);
  }
  Hash(column.rows, columns, rows, Begin(name));
}

void Tracer::Add(std::string_view name, int at_once,
                 const std::function<Matrix(std::span<const int32_t>)>& make) {
  std::vector<uint64_t>& hashes = Begin(name);
  for (size_t first = 0; first < rows_.size(); first += at_once) {
    std::vector<int32_t> rows(std::min<size_t>(at_once, rows_.size() - first));
    std::iota(rows.begin(), rows.end(), 0);
    Hash(make(rows_.subspan(first, rows.size())), {}, rows, hashes);
  }
}

std::vector<uint64_t>& Tracer::Begin(std::string_view name) {
  return values_.emplace_back(TracedValue{prefix_ + std::string(name)}).hashes;
}

// bf16 is widened, so that a hash does not depend on the type in which a side keeps the value.
void Tracer::Hash(const Matrix& matrix, const Partition& columns, std::span<const int32_t> rows,
                  std::vector<uint64_t>& hashes) {
  const int cols = columns.splits() ? columns.size() : matrix.cols;
  const size_t row_bytes = static_cast<size_t>(cols) * SizeOf(matrix.dtype);
  const size_t at_once = std::max<size_t>(kBytesAtOnce / row_bytes, 1);
  std::vector<float> widened(cols);
  for (size_t first = 0; first < rows.size(); first += at_once) {
    const auto piece = rows.subspan(first, std::min(at_once, rows.size() - first));
    Read(matrix, piece);
    if (columns.splits()) Gather(columns, piece.size(), SizeOf(matrix.dtype));
    for (size_t i = 0; i < piece.size(); ++i) {
      std::span<const std::byte> bytes(&bytes_[i * row_bytes], row_bytes);
      if (piece[i] == kNoRow) {
        bytes = {};
      } else if (matrix.dtype == DType::kBf16) {
        const auto* elements = reinterpret_cast<const Bf16*>(bytes.data());
        for (int col = 0; col < cols; ++col) widened[col] = ToFloat(elements[col]);
        bytes = std::as_bytes(std::span(widened));
      }
      hashes.push_back(Checksum(bytes, /*seed=*/0));
    }
  }
}

void Tracer::Read(const Matrix& matrix, std::span<const int32_t> rows) {
  const size_t row_bytes = static_cast<size_t>(matrix.cols) * SizeOf(matrix.dtype);
  bytes_.resize(rows.size() * row_bytes);
  const bool dense = matrix.stride == matrix.cols;
  for (size_t first = 0, end = 1; first < rows.size(); first = end++) {
    if (rows[first] == kNoRow || row_bytes == 0) continue;
    while (dense && end < rows.size() && rows[end] == rows[end - 1] + 1) ++end;
    place_.device.Download(&bytes_[first * row_bytes], matrix.Address(rows[first]),
                           (end - first) * row_bytes);
  }
  place_.device.Synchronize().IgnoreError();
}

void Tracer::Gather(const Partition& columns, size_t rows, size_t element_bytes) {
  const ParallelLayout& layout = place_.group.layout;
  std::vector<std::byte> whole(rows * columns.size() * element_bytes);
  for (int rank = 0; rank < layout.tp; ++rank) {
    if (layout.tp_rank() != 0 && layout.tp_rank() != rank) continue;
    size_t cols = 0;
    for (const Shard& shard : columns.Of(rank)) cols += shard.count;
    bytes_.resize(rows * cols * element_bytes);
    if (rank > 0) Fetch(rank, bytes_);
    const std::byte* next = bytes_.data();
    for (size_t row = 0; row < rows; ++row) {
      for (const Shard& shard : columns.Of(rank)) {
        const size_t bytes = shard.count * element_bytes;
        std::copy_n(next, bytes,
                    whole.data() + (row * columns.size() + shard.first) * element_bytes);
        next += bytes;
      }
    }
  }
  bytes_ = std::move(whole);
}

void Tracer::Fetch(int tp_rank, std::span<std::byte> bytes) {
  const auto& [device, group, window] = place_;
  const int first = group.layout.first_of_group();
  for (size_t done = 0; done < bytes.size(); done += kWindowBytes) {
    const size_t count = std::min(kWindowBytes, bytes.size() - done);
    if (group.layout.tp_rank() == tp_rank) {
      device.Upload(window, &bytes[done], count);
      group.collectives->Exchange({{{first, window, count}}}, {});
    } else {
      group.collectives->Exchange({}, {{{first + tp_rank, window, count}}});
      device.Download(&bytes[done], window, count);
    }
  }
  device.Synchronize().IgnoreError();
}

}  // namespace lockstep
