#pragma once

#include <span>

#include "runtime/spec/model_spec.h"
#include "server/http/json_text.h"

namespace lockstep::http {

// A sample's routed experts, of the shape (rows, all layers, k), with zeros for dense layers. There
// is a row for each token but the last.
class RoutedExperts {
 public:
  // SGLang's raw int32, vLLM's .npy file, or prime-rl's object that describes its data.
  enum class Encoding : uint8_t { kInt32, kNpy, kPrimeRl };

  // `first_row` leaves out the rows that a client has from an earlier turn.
  RoutedExperts(const ModelSpec& spec, Encoding encoding, int first_row = 0);

  // Whole rows, as in Completion.routed_experts.
  void Append(std::span<const int32_t> routes);
  // For a stream: the next text starts after the rows so far.
  void Clear();
  // Empty if it was given none.
  absl::Cord text() const;
  // No more than the size of that text for a sequence of so many tokens.
  int64_t LeastBytes(int64_t tokens) const;

 private:
  int layers() const { return spec_->num_layers(); }

  const ModelSpec* spec_;
  Encoding encoding_;
  int first_row_;
  int id_bytes_;
  int rows_ = 0;  // with those that are left out
  int cleared_rows_ = 0;
  JsonBase64 data_;
};

}  // namespace lockstep::http
