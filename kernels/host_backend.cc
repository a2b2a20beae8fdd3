#include "kernels/host_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/status.h"

namespace lockstep {

absl::StatusOr<Buffer> HostBackend::Allocate(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("cannot allocate %d bytes of host memory: %s", bytes, strerror(errno)));
  }
  // Streaming weights through small pages costs a TLB miss every 4 KB. This is only a hint.
  madvise(data, bytes, MADV_HUGEPAGE);
  return Buffer(data, [bytes](void* mapped) { munmap(mapped, bytes); });
}

void HostBackend::Upload(void* device, const void* host, size_t bytes) {
  if (bytes > 0) std::memcpy(device, host, bytes);
}

void HostBackend::Download(void* host, const void* device, size_t bytes) {
  if (bytes > 0) std::memcpy(host, device, bytes);
}

void HostBackend::FillWeight(const Weight& weight, int group, int first_row, int rows,
                             const UniformNoise& noise) {
  constexpr int kPieceRows = 64;
  std::vector<float> storage(static_cast<size_t>(kPieceRows) * weight.cols);
  for (int first = 0; first < rows; first += kPieceRows) {
    const Matrix piece = Matrix::Dense(storage.data(), weight.dtype,
                                       std::min(kPieceRows, rows - first), weight.cols);
    noise.Fill(piece, first);
    WriteWeight(weight, group, first_row + first, piece);
  }
}

void HostBackend::LookUp(const LookUpArgs& args) {
  for (int i = 0; i < args.count; ++i) args.out[i] = args.table[args.ids[i]] + i * args.step;
}

void HostBackend::Feed(const FeedArgs& args) {
  for (int32_t& id : std::span(args.token_ids, args.count)) id = std::max(args.sampled[id], 0);
}

}  // namespace lockstep
