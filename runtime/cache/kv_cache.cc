#include "runtime/cache/kv_cache.h"

#include <numeric>

namespace lockstep {
namespace {

// `take(rows, cols, dtype)` returns a matrix.
template <typename Take>
KvCache::Layer LayOut(const ModelConfig& config, int index, Precision precision, KvCache::Size size,
                      const Take& take) {
  const DType dtype = precision.dtype;
  if (config.mechanism == Mechanism::kGrouped) {
    return {.k = take(size.tokens, config.kv_width(), dtype),
            .v = take(size.tokens, config.kv_width(), dtype)};
  }
  const Reach reach = config.reach[index];
  const bool latent = config.mechanism == Mechanism::kLatent;
  KvCache::Layer layer;
  if (reach.ratio > 0) {
    // Any block size will do. One that the ratio divides wastes no row.
    layer.tokens_per_row = std::gcd(reach.ratio, size.block_size);
    const int rows = (size.tokens + layer.tokens_per_row - 1) / layer.tokens_per_row;
    layer.k = take(rows, latent ? config.latent_width() : config.head_dim, dtype);
    if (reach.indexes) layer.index_keys = take(rows, config.indexer.dim, dtype);
  }
  if (!latent) {
    layer.recent = take(size.window_tokens, config.head_dim, dtype);
    layer.unpooled = take(size.window_tokens, config.unpooled_width(index), precision.kv_dtype());
  }
  return layer;
}

int64_t Bytes(const ModelConfig& config, Precision precision, KvCache::Size size) {
  int64_t bytes = 0;
  for (int i = 0; i < config.layers(); ++i) {
    LayOut(config, i, precision, size, [&](int64_t rows, int cols, DType dtype) {
      bytes += rows * cols * SizeOf(dtype);
      return Matrix();
    });
  }
  return bytes;
}

}  // namespace

KvCache::BlockBytes KvCache::BytesOfBlock(const ModelConfig& config, Precision precision,
                                          int block_size) {
  return {Bytes(config, precision, {block_size, block_size, 0}),
          Bytes(config, precision, {block_size, 0, block_size})};
}

absl::StatusOr<KvCache> KvCache::Make(Backend& backend, const ModelConfig& config,
                                      Precision precision, Size size) {
  KvCache cache{.layers = std::vector<Layer>(config.layers())};
  const auto lay_out = [&](Arena& arena) {
    for (int i = 0; i < config.layers(); ++i) {
      cache.layers[i] = LayOut(config, i, precision, size, std::bind_front(&Arena::Rows, &arena));
    }
  };
  LS_ASSIGN_OR_RETURN(cache.memory,
                      Arena::Make(backend.device(), "the KV pool (see --num-kv-blocks)", lay_out));
  return cache;
}

}  // namespace lockstep
