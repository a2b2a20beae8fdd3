#include "server/http/routed_experts.h"

#include "base/status.h"

namespace lockstep::http {
namespace {

struct Table {
  std::array<int, 3> shape;
  std::vector<int32_t> experts;
};

Table Tabulate(const ModelConfig& config, const v1::Completion& completion, int first_row,
               bool dense_layers) {
  const int top_k = config.moe.rule.top_k;
  const int mixtures = std::ranges::count(config.layer_is_moe, true);
  const int rows = std::max(0, completion.routed_experts_size() / (mixtures * top_k) - first_row);
  Table table{
      {rows, dense_layers ? static_cast<int>(config.layer_is_moe.size()) : mixtures, top_k}};
  auto next = completion.routed_experts().end() - int64_t{rows} * mixtures * top_k;
  for (int row = 0; row < rows; ++row) {
    for (const bool mixture : config.layer_is_moe) {
      if (!mixture && !dense_layers) continue;
      for (int i = 0; i < top_k; ++i) table.experts.push_back(mixture ? *next++ : 0);
    }
  }
  return table;
}

bool NeedsTwoBytes(const ModelConfig& config) { return config.moe.experts > 256; }

std::string Narrowed(const ModelConfig& config, const Table& table) {
  std::string bytes;
  for (const int32_t expert : table.experts) {
    bytes += static_cast<char>(expert & 0xff);
    if (NeedsTwoBytes(config)) bytes += static_cast<char>(expert >> 8);
  }
  return bytes;
}

}  // namespace

std::string Base64(const std::vector<int32_t>& values) {
  return absl::Base64Escape(
      {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(int32_t)});
}

std::string Int32Routes(const ModelConfig& config, const v1::Completion& completion) {
  return Base64(Tabulate(config, completion, 0, /*dense_layers=*/true).experts);
}

Json NpyRoutes(const ModelConfig& config, const v1::Completion& completion, int first_row) {
  const Table table = Tabulate(config, completion, first_row, /*dense_layers=*/false);
  const std::string header = absl::StrFormat(
      "{'descr': '%s', 'fortran_order': False, 'shape': (%d, %d, %d), }",
      NeedsTwoBytes(config) ? "<u2" : "|u1", table.shape[0], table.shape[1], table.shape[2]);
  // With the ten bytes before it, the header must be a multiple of 64 long.
  return absl::Base64Escape(std::string("\x93NUMPY\x01\x00\x76\x00", 10) +
                            absl::StrFormat("%-117s\n", header) + Narrowed(config, table));
}

// Its client looks for "data" as the first key.
Json PrimeRlRoutes(const ModelConfig& config, const v1::Completion& completion, int first_row) {
  const Table table = Tabulate(config, completion, first_row, /*dense_layers=*/true);
  return {{"data", absl::Base64Escape(Narrowed(config, table))},
          {"shape", table.shape},
          {"start", first_row},
          {"dtype", NeedsTwoBytes(config) ? "uint16" : "uint8"}};
}

}  // namespace lockstep::http
