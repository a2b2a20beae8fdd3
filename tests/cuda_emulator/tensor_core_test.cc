// The emulated mma instruction against real GPUs, and against the reference's model.

#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <random>
#include <vector>

#include "kernels/cuda/shared_tile.cuh"
#include "kernels/cuda/stream.h"
#include "tests/cuda_emulator/mma_tile.h"
#include "tests/kernels/tensor_core_records.h"

namespace lockstep::cuda {
namespace {

using emulator::MmaTile;
using reference::TensorCore;

// A block for each tile. The operands take the way that the real kernels' do.
__global__ void MultiplyKernel(MmaTile* tiles) {
  AwaitEarlierKernels();
  MmaTile& tile = tiles[blockIdx.x];
  auto& shared = *SharedMemory<SharedTile<32, kLineChunks>>();
  for (int chunk = 0; chunk < 2; ++chunk) {
    const uint16_t* row = Lane() < 16 ? tile.a[Lane()] : tile.b[Lane() % 8];
    std::memcpy(shared.At(Lane(), chunk), row + 8 * chunk, sizeof(Chunk));
  }
  __syncwarp();
  uint32_t a[4];
  uint32_t b[4];
  shared.LoadA(a, 0, 0);
  shared.LoadB(b, 1, 0);
  float c[4];
  for (int i = 0; i < 4; ++i) c[i] = tile.c[FragmentRow(i / 2)][FragmentCol() + i % 2];
  Mma(c, a, b[0], b[1]);
  for (int i = 0; i < 4; ++i) tile.c[FragmentRow(i / 2)][FragmentCol() + i % 2] = c[i];
}

void Multiply(const TensorCore& core, std::vector<MmaTile>& tiles) {
  const auto device = emulator::MakeDevice({.tensor_core = core});
  const size_t bytes = tiles.size() * sizeof(MmaTile);
  auto* on_device = static_cast<MmaTile*>(device->Allocate(bytes));
  device->CopyToDevice(on_device, tiles.data(), bytes);
  Stream(*device, {})
      .Launch("Multiply", MultiplyKernel,
              {.blocks = static_cast<int>(tiles.size()),
               .threads = kWarpSize,
               .shared_bytes = sizeof(SharedTile<32, kLineChunks>)},
              on_device);
  device->CopyToHost(tiles.data(), on_device, bytes);
  ASSERT_EQ(device->Synchronize(), "");
}

void ExpectRecords(const char* name, int k, const TensorCore& core, const TensorCore& other) {
  const std::string path = std::string(LOCKSTEP_TENSOR_CORE_RECORDS "/") + name;
  std::ifstream file(path);
  if (!file) GTEST_SKIP() << "no hardware records at " << path << " (LOCKSTEP_TENSOR_CORE_RECORDS)";

  // Successive records take every place in the tile.
  const auto m = [](size_t record) { return record % MmaTile::kM; };
  const auto n = [](size_t record) { return record / MmaTile::kM % MmaTile::kN; };
  const std::vector<check::StepRecord> records = check::ReadStepRecords(file, k);
  ASSERT_EQ(records.size(), 5000);
  std::vector<MmaTile> tiles(records.size());
  for (size_t i = 0; i < records.size(); ++i) {
    std::ranges::copy(records[i].a, tiles[i].a[m(i)]);
    std::ranges::copy(records[i].b, tiles[i].b[n(i)]);
    tiles[i].c[m(i)][n(i)] = FloatOf(records[i].c);
  }

  const auto matches = [&](const TensorCore& model) {
    std::vector<MmaTile> products = tiles;
    Multiply(model, products);
    size_t count = 0;
    for (size_t i = 0; i < records.size(); ++i) {
      count += BitsOf(products[i].c[m(i)][n(i)]) == records[i].d;
    }
    return count;
  };
  EXPECT_EQ(matches(core), records.size());
  EXPECT_LT(matches(other), records.size());
}

TEST(TensorCore, HopperAloneReproducesEveryH100Record) {
  ExpectRecords("h100_bf16.txt", 16, reference::kHopperTensorCore, reference::kAmpereTensorCore);
}

TEST(TensorCore, AmpereAloneReproducesEveryA100Record) {
  ExpectRecords("a100_bf16.txt", 8, reference::kAmpereTensorCore, reference::kHopperTensorCore);
}

// Tiles differ in the size and spread of their values, from subnormal to infinite, and in how many
// are zero. Some have only the greatest significand, for the greatest sum.
std::vector<MmaTile> VariedTiles() {
  std::mt19937 random(1);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::vector<MmaTile> tiles(4000);
  for (MmaTile& tile : tiles) {
    const int center = below(4) == 0 ? below(280) - 140 : below(90) - 45;
    const int spread = below(3) * below(12);
    const int zeros = below(3) * below(9);
    const bool greatest = below(8) == 0;
    const auto value = [&](int exponent) {
      const uint32_t biased = std::clamp(127 + exponent + below(2 * spread + 1) - spread, 0, 255);
      const uint32_t rest = greatest ? 0x007fffffu : random() & 0x807fffffu;
      return below(16) < zeros ? rest & 0x80000000u : rest | biased << 23;
    };
    for (int k = 0; k < MmaTile::kK; ++k) {
      for (auto& row : tile.a) row[k] = value(center) >> 16;
      for (auto& row : tile.b) row[k] = value(center) >> 16;
    }
    for (auto& row : tile.c) {
      for (float& c : row) c = FloatOf(value(2 * center));
    }
  }
  return tiles;
}

TEST(TensorCore, TheFastFormEqualsTheReferenceModel) {
  const std::vector<MmaTile> tiles = VariedTiles();
  for (const TensorCore& core : {reference::kHopperTensorCore, reference::kAmpereTensorCore}) {
    std::vector<MmaTile> products = tiles;
    Multiply(core, products);
    for (size_t i = 0; i < tiles.size(); ++i) {
      for (int place = 0; place < MmaTile::kM * MmaTile::kN; ++place) {
        const int m = place / MmaTile::kN;
        const int n = place % MmaTile::kN;
        const float expected =
            core.Dot(tiles[i].a[m], tiles[i].b[n], MmaTile::kK, tiles[i].c[m][n]);
        const float actual = products[i].c[m][n];
        if (IsNan(expected) && IsNan(actual)) continue;
        ASSERT_EQ(BitsOf(actual), BitsOf(expected)) << "tile " << i << ", place " << place;
      }
    }
  }
}

}  // namespace
}  // namespace lockstep::cuda
