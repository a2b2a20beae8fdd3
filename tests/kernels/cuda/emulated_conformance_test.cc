// The CUDA kernels on the emulator, under schedules that expose different races.

#include "kernels/cuda/device_backend.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/kernels/conformance.h"
#include "tests/kernels/cuda/real_sizes.h"

namespace lockstep {
namespace {

using emulator::CopyTiming;
using emulator::Order;

Subject Emulated(const char* name, Arithmetic arithmetic, const emulator::Options& options) {
  return {name, [=] { return cuda::MakeBackend(emulator::MakeDevice(options)); }, arithmetic};
}

TEST_P(Conformance, RealSizesScaledDownEqualTheReference) {
  for (const std::string& line :
       check::WrongGemms(*backend_, arithmetic_, check::kSmallMoeShape, {1, 70})) {
    ADD_FAILURE() << line;
  }
}

// The number of SMs decides the tiles, so the two GPUs also differ in those.
INSTANTIATE_TEST_SUITE_P(Emulated, Conformance,
                         testing::Values(Emulated("HopperRandomLate", Arithmetic::kHopper, {}),
                                         Emulated("AmpereBackwardEager", Arithmetic::kAmpere,
                                                  {.order = Order::kBackward,
                                                   .copies = CopyTiming::kEager,
                                                   .tensor_core = reference::kAmpereTensorCore,
                                                   .gpu = {"emulated A100", 8, 0, 108, 1 << 30}})),
                         SubjectName);

}  // namespace
}  // namespace lockstep
