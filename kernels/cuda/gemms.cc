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

Gemm GemmOf(const MatMulArgs& args) {
  return {args.x, args.weight, {}, args.bias, nullptr, args.groups, args.out};
}

// Null if nothing was chosen for its shape.
const GemmChoices::ByRows* ChoicesFor(const Stream& stream, const Gemm& gemm) {
  if (stream.gemm_choices() == nullptr) return nullptr;
  const auto& by_shape = stream.gemm_choices()->by_shape;
  const auto found = by_shape.find(ShapeOf(gemm));
  return found != by_shape.end() ? &found->second : nullptr;
}

GemmTile TileFor(const Stream& stream, const Gemm& gemm, bool fuses) {
  if (const GemmChoices::ByRows* by_rows = ChoicesFor(stream, gemm)) {
    const auto choice = by_rows->lower_bound(ExpectedRows(gemm));
    if (choice != by_rows->end() && choice->second.tile) return *choice->second.tile;
  }
  return DefaultTile(stream, gemm, fuses);
}

// Gives the library as many of the first rows as it may have, and returns the rest.
Gemm RunLibrary(Stream& stream, Gemm gemm) {
  const GemmChoices::ByRows* by_rows = ChoicesFor(stream, gemm);
  if (by_rows == nullptr) return gemm;
  const int fewest =
      std::min(gemm.out.rows, kPieceRowsPerMultiprocessor * stream.multiprocessors());
  for (auto next = by_rows->rbegin(); next != by_rows->rend(); ++next) {
    const auto& [rows, choice] = *next;
    while (choice.library && rows >= fewest && rows <= gemm.out.rows &&
           GemmByLibrary(stream, RowsOf(gemm, 0, rows), choice.library)) {
      gemm = RowsOf(gemm, rows, gemm.out.rows - rows);
    }
  }
  return gemm;
}

void RunOurs(Stream& stream, const Gemm& gemm) {
  if (gemm.out.rows == 0) return;
  NameNextLaunch(stream, gemm);
  if (gemm.x.dtype == DType::kF32) return GemmF32(stream, gemm);
  GemmByTile(stream, gemm, TileFor(stream, gemm, /*fuses=*/false));
}

void RunGemm(Stream& stream, const Gemm& gemm) { RunOurs(stream, RunLibrary(stream, gemm)); }

}  // namespace

void GemmByTile(Stream& stream, const Gemm& gemm, GemmTile tile) {
  if (NeedsWgmma(tile)) return GemmWgmma(stream, gemm);
  (gemm.weight.quantization.enabled() ? GemmQuantized : GemmBf16)(stream, gemm, tile);
}

void QkvByTile(Stream& stream, const Gemm& gemm, GemmTile tile, const PrepareQkvArgs& prepare) {
  if (!NeedsWgmma(tile)) return GemmQkv(stream, gemm, tile, prepare);
  GemmWgmma(stream, gemm);
  PrepareQkv(stream, prepare);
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

void MatMul(Stream& stream, const MatMulArgs& args) { RunGemm(stream, GemmOf(args)); }

void GatedMatMul(Stream& stream, const GatedMatMulArgs& args) {
  RunGemm(stream, {args.x, args.gate, args.up, args.gate_bias, args.up_bias, args.groups, args.out,
                   args.limit, args.form});
}

void BlockMatMul(Stream& stream, const BlockMatMulArgs& args) {
  RunGemm(stream, {.x = args.x,
                   .weight = args.weight,
                   .out = args.out,
                   .diagonal = {args.weight.groups, args.x_step, args.out_step}});
}

void ProjectQkv(Stream& stream, const ProjectQkvArgs& args) {
  const Gemm gemm = GemmOf(args.projection);
  const Gemm rest = RunLibrary(stream, gemm);
  if (rest.out.rows == 0 || rest.out.rows < gemm.out.rows || gemm.x.dtype != DType::kBf16 ||
      gemm.weight.quantization.enabled()) {
    RunOurs(stream, rest);
    return PrepareQkv(stream, args.prepare);
  }
  NameNextLaunch(stream, gemm);
  QkvByTile(stream, gemm, TileFor(stream, gemm, /*fuses=*/gemm.out.rows <= kMaxFusedRows),
            args.prepare);
}

}  // namespace lockstep::cuda
