// bf16 GEMMs on the tensor cores: dense or grouped, plain or gated.
//
// Order: each output has one fp32 accumulator, which starts at +0 and takes k16 steps upward from
//   k = 0. K is never split. Steps beyond K multiply zeros, which changes nothing.
// Rounding: out = B(sum + bias), added in fp32. Gated: SwiGlu of B(gate) and B(up).
// Free to vary: the tile, the depth of the pipeline, the order of the blocks, and a row's place.

#include "kernels/cuda/gemm_bf16.cuh"

namespace lockstep::cuda {
namespace {

template <typename T>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerMultiprocessor)
    GemmBf16Kernel(GemmParams params) {
  const OutputTile tile = BeginTileEarly<T::kRows, T::kCols>(params);
  if (tile.rows > 0) MultiplyTile(T(), params.gemm, tile);
}

}  // namespace

void GemmBf16(Stream& stream, const Gemm& gemm, GemmTile tile) {
  WithBf16Tile(tile, [&]<typename T>(T /*type*/) {
    static const std::string name = "GemmBf16/" + tile.Name();
    const auto [shape, params] = PlanBf16Gemm<T>(stream, gemm);
    stream.Launch(name.c_str(), GemmBf16Kernel<T>, shape, params);
  });
}

}  // namespace lockstep::cuda
