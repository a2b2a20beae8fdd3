#include "kernels/cuda/gemms.h"

#include <algorithm>

#include "kernels/cuda/gemm_tiles.h"
#include "kernels/cuda/kernel_profile.h"

namespace lockstep::cuda {
namespace {

// A GEMM is cut into pieces for the library only if each has this many rows for each SM. Fewer are
// not bound by the tensor cores, and each piece reads the weights again.
constexpr int kPieceRowsPerMultiprocessor = 7;

GemmShape ShapeOf(const Gemm& gemm) {
  using Kind = GemmShape::Kind;
  const Kind kind = gemm.groups.offsets != nullptr ? Kind::kExperts
                    : gemm.diagonal.x_step > 0     ? Kind::kBlockDiagonal
                                                   : Kind::kDense;
  return GemmShape::Of(kind, gemm.weight, gemm.gated());
}

bool SuitsLibrary(const Matrix& matrix) {
  return matrix.dtype == DType::kBf16 && matrix.stride == matrix.cols &&
         reinterpret_cast<uintptr_t>(matrix.data) % LibraryOffer::kAlignment == 0;
}

Gemm RowsOf(Gemm gemm, int first, int count) {
  gemm.x = gemm.x.Rows(first, count);
  gemm.out = gemm.out.Rows(first, count);
  return gemm;
}

// Lets a profile tell the GEMMs that share a kernel apart.
void NameNextLaunch(Stream& stream, const Gemm& gemm) {
  if (stream.profile() != nullptr) stream.profile()->DescribeNext(ShapeOf(gemm).Name());
}

}  // namespace

void GemmByTile(Stream& stream, const Gemm& gemm, GemmTile tile) {
  (gemm.weight.quantization.enabled() ? GemmQuantized : GemmBf16)(stream, gemm, tile);
}

bool GemmByLibrary(Stream& stream, const Gemm& gemm, const LibraryKernel& kernel) {
  if (gemm.bias != nullptr || gemm.groups.sources != nullptr || !SuitsLibrary(gemm.x) ||
      !SuitsLibrary(gemm.weight.Group(0)) || !SuitsLibrary(gemm.out)) {
    return false;
  }
  bool ran = false;
  NameNextLaunch(stream, gemm);
  stream.Queue("cuBLASLt", [&] { ran = kernel(gemm.x.data, gemm.weight.data, gemm.out.data); });
  return ran;
}

void Gemms::Run(const Gemm& gemm) { RunOurs(RunLibrary(gemm)); }

void Gemms::Run(const Gemm& gemm, const PrepareQkvArgs& prepare) {
  const Gemm rest = RunLibrary(gemm);
  if (rest.out.rows == 0 || rest.out.rows < gemm.out.rows || gemm.x.dtype != DType::kBf16 ||
      gemm.weight.quantization.enabled()) {
    RunOurs(rest);
    return PrepareQkv(stream_, prepare);
  }
  NameNextLaunch(stream_, gemm);
  GemmQkv(stream_, gemm, TileFor(gemm), prepare);
}

GemmTile Gemms::TileFor(const Gemm& gemm) const {
  if (const auto by_rows = choices_.find(ShapeOf(gemm)); by_rows != choices_.end()) {
    const auto choice = by_rows->second.lower_bound(ExpectedRows(gemm));
    if (choice != by_rows->second.end() && choice->second.tile) return *choice->second.tile;
  }
  return DefaultTile(stream_, gemm);
}

Gemm Gemms::RunLibrary(Gemm gemm) {
  const auto by_rows = choices_.find(ShapeOf(gemm));
  if (by_rows == choices_.end()) return gemm;
  const int fewest =
      std::min(gemm.out.rows, kPieceRowsPerMultiprocessor * stream_.multiprocessors());
  for (auto next = by_rows->second.rbegin(); next != by_rows->second.rend(); ++next) {
    const auto& [rows, choice] = *next;
    while (choice.library && rows >= fewest && rows <= gemm.out.rows &&
           GemmByLibrary(stream_, RowsOf(gemm, 0, rows), choice.library)) {
      gemm = RowsOf(gemm, rows, gemm.out.rows - rows);
    }
  }
  return gemm;
}

void Gemms::RunOurs(const Gemm& gemm) {
  if (gemm.out.rows == 0) return;
  NameNextLaunch(stream_, gemm);
  if (gemm.x.dtype == DType::kF32) return GemmF32(stream_, gemm);
  GemmByTile(stream_, gemm, TileFor(gemm));
}

}  // namespace lockstep::cuda
