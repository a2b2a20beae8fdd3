#include "tests/cuda_emulator/ipc.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <fstream>

#include "absl/strings/str_format.h"
#include "base/check.h"
#include "kernels/cuda/gpu.h"

namespace lockstep::emulator {
namespace {

struct ExportedRange {
  pid_t process;
  int file;
  off_t offset;
  ssize_t bytes;
};
static_assert(sizeof(ExportedRange) <= cuda::kIpcHandleBytes);

}  // namespace

std::string ExportCopy(const void* data, size_t bytes) {
  // CUDA has no call that ends an export, so a file for each would never be closed.
  static const int file = memfd_create("exported", MFD_CLOEXEC);
  static std::atomic<off_t> end = 0;
  const auto size = static_cast<ssize_t>(bytes);
  const ExportedRange range{getpid(), file, end.fetch_add(size), size};
  LS_CHECK(pwrite(file, data, bytes, range.offset) == size);
  std::string handle(cuda::kIpcHandleBytes, '\0');
  std::memcpy(handle.data(), &range, sizeof(range));
  return handle;
}

std::optional<std::string> ReadExportedCopy(const std::string& handle) {
  LS_CHECK(handle.size() == cuda::kIpcHandleBytes);
  ExportedRange range{};
  std::memcpy(&range, handle.data(), sizeof(range));
  std::ifstream file(absl::StrFormat("/proc/%d/fd/%d", range.process, range.file),
                     std::ios::binary);
  if (!file.seekg(range.offset)) return std::nullopt;
  std::string copy(range.bytes, '\0');
  if (!file.read(copy.data(), range.bytes)) return std::nullopt;
  return copy;
}

}  // namespace lockstep::emulator
