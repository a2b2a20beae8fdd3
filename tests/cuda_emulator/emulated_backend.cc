// MakeCudaBackend for the programs that link the emulator. docs/cuda.md has its variables.

#include <cstdlib>
#include <string_view>

#include "absl/strings/numbers.h"
#include "base/status.h"
#include "kernels/cuda/cuda_backend.h"
#include "kernels/cuda/device_backend.h"
#include "kernels/reference/tensor_core.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {
namespace {

absl::StatusOr<std::optional<uint32_t>> NumberIn(const char* variable) {
  const char* text = std::getenv(variable);
  if (text == nullptr) return std::nullopt;
  if (uint32_t number = 0; absl::SimpleAtoi(text, &number)) return number;
  return Invalid("%s is %s; expected a whole number", variable, Quoted(text));
}

// Between one and two microseconds, by the kernel and its grid.
double SeededTime(uint64_t seed, std::string_view kernel, const cuda::LaunchShape& shape) {
  uint64_t bits = UniformNoise::Mix(seed << 32 | shape.blocks) + shape.blocks_y;
  for (const char letter : kernel) bits = UniformNoise::Mix(bits + letter);
  return 1e-6 + 1e-9 * static_cast<double>(bits % 1000);
}

}  // namespace

absl::Status FindGpu() { return absl::OkStatus(); }

absl::StatusOr<std::unique_ptr<Backend>> MakeCudaBackend(int device, std::optional<void*> stream) {
  if (device < 0 || device >= 8) {
    return Invalid("no CUDA device %d: the emulator has eight", device);
  }
  emulator::Options options{.lent = stream.has_value(),
                            .library = {emulator::SplitKDot, emulator::OrderedDot}};
  LS_ASSIGN_OR_RETURN(const auto mebibytes, NumberIn("CUDA_EMULATOR_MEMORY_MB"));
  if (mebibytes) options.gpu.memory = size_t{*mebibytes} << 20;
  LS_ASSIGN_OR_RETURN(const auto crowded, NumberIn("CUDA_EMULATOR_NO_GRAPHS_ON"));
  options.room_for_graphs = !crowded || std::cmp_not_equal(*crowded, device);
  LS_ASSIGN_OR_RETURN(const auto seed, NumberIn("CUDA_EMULATOR_CLOCK_SEED"));
  if (seed) options.clock = std::bind_front(SeededTime, *seed);
  if (const char* arithmetic = std::getenv("CUDA_EMULATOR_ARITHMETIC")) {
    if (std::string_view(arithmetic) == NameOf(Arithmetic::kAmpere)) {
      options.tensor_core = reference::kAmpereTensorCore;
    } else if (std::string_view(arithmetic) != NameOf(Arithmetic::kHopper)) {
      return Invalid("CUDA_EMULATOR_ARITHMETIC is %s; expected hopper or ampere",
                     Quoted(arithmetic));
    }
  }
  return cuda::MakeBackend(emulator::MakeDevice(options));
}

}  // namespace lockstep
