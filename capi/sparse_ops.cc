// Checks what kernels/sparse_ops.h leaves to the caller. A contiguous sequence is one KV block.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "capi/call.h"

namespace lockstep::capi {
namespace {

Places PlacesOf(Call& call, const lockstep_places& places) {
  call.Require(places.max_length >= 0, "max_length is negative");
  const int length = std::max(places.max_length, 1);
  return {places.positions, places.sequences, length, length};
}

PagedRows Keys(Call& call, const lockstep_entries& entries, DType dtype, int width) {
  call.Require(entries.ratio >= 0, "a ratio is negative");
  if (entries.ratio <= 0) return {};
  const Matrix rows = call.Activation(entries.rows);
  call.Require(rows.dtype == dtype && rows.cols == width,
               "the keys must have the type of q, and the width of one of its heads");
  return {rows, entries.starts, entries.ratio, entries.ratio};
}

}  // namespace

extern "C" {

// NOLINTBEGIN(readability-non-const-parameter): it misses what an initialiser list passes on.
int lockstep_pool(lockstep_device* device, lockstep_entries values, lockstep_matrix gates,
                  const float* bias, lockstep_places places, lockstep_matrix out,
                  int32_t* first_positions, int32_t* entry_rows) {
  Call call(device, "pool");
  const Matrix pooled = call.Activation(out);
  const PoolArgs args{.values = {call.Activation(values.rows), values.starts},
                      .gates = call.Activation(gates),
                      .bias = bias,
                      .places = PlacesOf(call, places),
                      .entries = {pooled, values.starts, values.ratio, values.ratio},
                      .out = pooled,
                      .first_positions = first_positions,
                      .entry_rows = entry_rows};
  call.RequireAlike(args.values.rows, args.gates);
  call.RequireVectors(bias, gates.cols, gates.cols);
  call.Require(values.ratio > 0 && bias != nullptr, "it needs a positive ratio and a bias");
  call.Require(
      gates.dtype == out.dtype && (gates.cols == out.cols || gates.cols == int64_t{2} * out.cols),
      "the values must have the type of out, and its width or twice that");
  return call.Run(&Ops::Pool, args);
}

int lockstep_select(lockstep_device* device, lockstep_matrix q, lockstep_matrix weights,
                    lockstep_entries keys, lockstep_places places, int32_t top_k,
                    int32_t* selected) {
  Call call(device, "select");
  const int dim = q.cols / std::max(weights.cols, 1);
  const SelectArgs args{.q = call.Activation(q),
                        .weights = call.Activation(weights),
                        .keys = Keys(call, keys, call.Type(q.dtype), dim),
                        .places = PlacesOf(call, places),
                        .top_k = top_k,
                        .selected = selected};
  call.Require(weights.dtype == q.dtype && weights.rows == q.rows && weights.cols * dim == q.cols,
               "the weights must have the type and rows of q, and a column for each head");
  call.Require(weights.cols <= SelectArgs::kMaxHeads,
               absl::StrCat("there may be at most ", SelectArgs::kMaxHeads, " heads"));
  call.Require(keys.ratio > 0 && top_k > 0, "the ratio and top_k must be positive");
  call.RequireKernel(dim <= call.limits().max_index_dim, "keys", dim);
  return call.Run(&Ops::Select, args);
}
// NOLINTEND(readability-non-const-parameter)

int lockstep_sparse_attention(lockstep_device* device, lockstep_matrix q, int32_t heads,
                              lockstep_keys keys, lockstep_places places, float scale,
                              const float* sinks, lockstep_matrix out) {
  Call call(device, "sparse_attention");
  call.Require(heads > 0 && q.cols % heads == 0 && out.cols % heads == 0,
               "the number of heads does not divide the widths");
  const int key_dim = q.cols / std::max(heads, 1);
  const int value_dim = out.cols / std::max(heads, 1);
  const DType dtype = call.Type(q.dtype);
  const SparseAttentionArgs args{.q = call.Activation(q),
                                 .key_dim = key_dim,
                                 .value_dim = value_dim,
                                 .scale = scale,
                                 .places = PlacesOf(call, places),
                                 .distant = Keys(call, keys.distant, dtype, key_dim),
                                 .selected = keys.selected,
                                 .top_k = keys.top_k,
                                 .recent = Keys(call, keys.recent, dtype, key_dim),
                                 .window = keys.window,
                                 .sinks = sinks,
                                 .out = call.Activation(out)};
  call.Require(out.dtype == q.dtype && out.rows == q.rows && value_dim <= key_dim,
               "out must have the type and rows of q, and heads that are no wider");
  call.RequireHeads(args.out, value_dim);
  call.RequireKernel(key_dim <= call.limits().max_key_dim, "keys", key_dim);
  call.RequireKernel(value_dim <= call.limits().max_value_dim, "values", value_dim);
  call.Require(keys.window >= 0 && keys.recent.ratio == (keys.window > 0 ? 1 : 0),
               "a window and recent keys, whose ratio is 1, need each other");
  call.Require(keys.window > 0 || keys.distant.ratio == 1, "the first query would have no key");
  call.Require(keys.selected == nullptr || (keys.top_k > 0 && keys.distant.ratio > 0),
               "a selection needs distant keys and a positive top_k");
  call.Require(scale > 0, "the scale must be positive");
  return call.Run(&Ops::SparseAttention, args);
}

}  // extern "C"
}  // namespace lockstep::capi
