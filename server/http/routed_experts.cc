#include "server/http/routed_experts.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace lockstep::http {

RoutedExperts::RoutedExperts(const ModelSpec& spec, Encoding encoding, int first_row)
    : spec_(&spec),
      encoding_(encoding),
      first_row_(first_row),
      id_bytes_(spec.routes().experts > 256 ? 2 : 1) {
  if (encoding == Encoding::kInt32) id_bytes_ = 4;
}

void RoutedExperts::Append(std::span<const int32_t> routes) {
  const RoutesShape shape = spec_->routes();
  std::string bytes;
  for (; !routes.empty(); routes = routes.subspan(shape.per_token())) {
    if (rows_++ < first_row_) continue;
    auto next = routes.begin();
    for (const LayerSpec& layer : spec_->layers) {
      for (int i = 0; i < shape.top_k; ++i) {
        const int32_t expert = layer.Find<Moe>() != nullptr ? *next++ : 0;
        bytes.append(reinterpret_cast<const char*>(&expert), id_bytes_);  // little-endian
      }
    }
  }
  data_.Append(bytes);
}

void RoutedExperts::Clear() {
  cleared_rows_ = rows_;
  first_row_ = std::max(first_row_, rows_);
  data_ = {};
}

absl::Cord RoutedExperts::text() const {
  if (rows_ == cleared_rows_) return {};
  if (encoding_ == Encoding::kInt32) return data_.text();
  const int rows = std::max(rows_ - first_row_, 0), top_k = spec_->routes().top_k;
  if (encoding_ == Encoding::kPrimeRl) {
    // Its client looks for "data" as the first key.
    return JsonObject()
        .AddText("data", data_.text())
        .Add("shape", {rows, layers(), top_k})
        .Add("start", first_row_)
        .Add("dtype", id_bytes_ == 2 ? "uint16" : "uint8")
        .text();
  }
  const std::string header =
      absl::StrFormat("{'descr': '%s', 'fortran_order': False, 'shape': (%d, %d, %d), }",
                      id_bytes_ == 2 ? "<u2" : "|u1", rows, layers(), top_k);
  // With the ten bytes before it, the header has 192: a multiple of NumPy's 64 and of base64's 3.
  return data_.text(std::string("\x93NUMPY\x01\x00\xb6\x00", 10) +
                    absl::StrFormat("%-181s\n", header));
}

int64_t RoutedExperts::LeastBytes(int64_t tokens) const {
  if (spec_->routes().per_token() == 0) return 0;
  const int64_t rows = std::max<int64_t>(tokens - 1 - first_row_, 0);
  return rows * layers() * spec_->routes().top_k * id_bytes_ * 4 / 3;
}

}  // namespace lockstep::http
