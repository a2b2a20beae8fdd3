// The parts of the CUDA backend besides its device. The arguments must outlive the results.
#pragma once

#include <memory>

#include "kernels/backend.h"
#include "kernels/cuda/stream.h"

namespace lockstep::cuda {

std::unique_ptr<Ops> MakeOps(Stream& stream);
std::unique_ptr<WeightPacker> MakeWeightPacker(Device& device, Stream& stream);
std::unique_ptr<WeightCopier> MakeWeightCopier(Device& device, Stream& stream);
std::unique_ptr<Interconnect> MakeInterconnect(Device& device, Stream& stream);

}  // namespace lockstep::cuda
