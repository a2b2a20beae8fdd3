#include "kernels/check/op_case.h"

#include <algorithm>

#include "base/status.h"

namespace lockstep::check {
namespace {

absl::StatusOr<Outputs> RunRows(Backend& backend, const OpCase& op, RowRange rows) {
  absl::StatusOr<Outputs> outputs = Rig::Run(backend, [&](Rig& rig) { op.run(rig, rows); });
  LS_RETURN_IF_ERROR(WithContext(outputs.status(), op.name));
  return outputs;
}

absl::Status Compare(const std::string& name, const Outputs& actual, const Outputs& expected) {
  for (size_t output = 0; output < expected.size(); ++output) {
    const auto [a, e] = std::ranges::mismatch(
        actual[output], expected[output],
        [](float x, float y) { return BitsOf(x) == BitsOf(y) || (IsNan(x) && IsNan(y)); });
    if (e == expected[output].end()) continue;
    return absl::InternalError(absl::StrFormat("%s: element %d of output %d is %a, expected %a",
                                               name, e - expected[output].begin(), output, *a, *e));
  }
  return absl::OkStatus();
}

}  // namespace

bool Accepts(const ShapeLimits& limits, const OpCase& op) {
  const auto fits = [&](int width) { return width % limits.width_multiple == 0; };
  return std::ranges::all_of(op.widths, fits) && op.key_dim <= limits.max_key_dim &&
         op.value_dim <= limits.max_value_dim && op.index_dim <= limits.max_index_dim &&
         op.state_dim <= limits.max_state_dim &&
         (op.head_dim == 0 || limits.head_dims.empty() ||
          std::ranges::count(limits.head_dims, op.head_dim) > 0);
}

absl::StatusOr<Outputs> Run(Backend& backend, const OpCase& op) {
  return RunRows(backend, op, {0, op.rows});
}

absl::Status CheckEqual(const OpCase& op, const Outputs& actual, const Outputs& expected) {
  return Compare(op.name, actual, expected);
}

absl::Status CheckBatchInvariant(Backend& backend, const OpCase& op, const Outputs& whole) {
  LS_RETURN_IF_ERROR(RunRows(backend, op, {0, 0}).status());
  if (!op.rows_are_independent || op.rows < 2) return absl::OkStatus();
  for (const RowRange rows : {RowRange{0, 1}, {op.rows - 1, 1}, {op.rows / 2, (op.rows + 2) / 3}}) {
    LS_ASSIGN_OR_RETURN(const Outputs alone, RunRows(backend, op, rows));
    Outputs expected;
    for (const std::vector<float>& output : whole) {
      const int64_t width = std::ssize(output) / op.rows;
      const auto first = output.begin() + rows.first * width;
      expected.emplace_back(first, first + rows.count * width);
    }
    const std::string name = absl::StrFormat("%s depends on the batch: with %d rows from row %d",
                                             op.name, rows.count, rows.first);
    LS_RETURN_IF_ERROR(Compare(name, alone, expected));
  }
  return absl::OkStatus();
}

absl::Status CheckWithinBound(const OpCase& op, const Outputs& actual) {
  const std::vector<Bounded> exact = op.exact();
  for (size_t i = 0; i < exact.size(); ++i) {
    if (std::abs(actual[0][i] - exact[i].value) <= exact[i].bound) continue;
    if (IsNan(actual[0][i]) && std::isnan(exact[i].value)) continue;
    return absl::InternalError(absl::StrFormat("%s: element %d is %g, and in fp64 %g +- %g",
                                               op.name, i, actual[0][i], exact[i].value,
                                               exact[i].bound));
  }
  return absl::OkStatus();
}

}  // namespace lockstep::check
