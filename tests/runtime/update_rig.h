// Workers on emulated GPUs, and the three ways in which an update reaches them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "runtime/executor/worker.h"
#include "tests/cuda_emulator/emulator.h"

namespace lockstep {

// Tensors that follow one another with no gaps.
struct GivenTensors {
  TensorMap tensors;
  std::vector<std::byte> bytes;

  void Add(const std::string& name, const std::string& dtype, const std::vector<Extent>& shape,
           uint64_t seed);
  std::span<std::byte> BytesOf(const std::string& name);
};

struct GivenForm {
  std::string floats = "BF16";
  std::string scales;        // If it is not empty, all that may be quantised is.
  bool scales_last = false;  // after all other tensors, and not before their own
};

// Random finite values for a whole model, with tied embeddings under both names.
GivenTensors RandomTensors(const TensorTable& table, const GivenForm& form, uint64_t seed);

// Tensors that the host reads.
class HostTensors : public TensorSource {
 public:
  explicit HostTensors(const GivenTensors& given) : given_(given) {}

  const TensorMap& tensors() const override { return given_.tensors; }
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override;

 private:
  const GivenTensors& given_;
};

// A copy in a GPU's memory, as CUDA IPC shows a trainer's. Each tensor starts `skew` bytes after an
// aligned address.
class GpuTensors : public TensorSource {
 public:
  GpuTensors(Device& device, const GivenTensors& given, int skew = 0);

  const TensorMap& tensors() const override { return tensors_; }
  const std::byte* DeviceAddress(const StoredTensor& tensor) const override;
  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override;
  absl::Status Finish() const override;

  int64_t bytes_read() const { return bytes_read_; }  // by the host
  // Overwrites the first bytes of a tensor once the update has checked it.
  void ChangeAfterTheCheck(const std::string& name, std::vector<std::byte> bytes);

 private:
  Device& device_;
  TensorMap tensors_;
  Buffer memory_;
  mutable int64_t bytes_read_ = 0;
  mutable std::function<void()> change_;
};

struct RigOptions {
  ParallelLayout layout;
  Precision precision;
  size_t gpu_bytes = 16 << 20;  // which makes the window 32 KiB
  std::string idle_kernels;     // as the emulator's, on the last rank
};

// Each call runs on all ranks at once, and returns rank 0's outcome.
class UpdateRig {
 public:
  UpdateRig(const ModelSpec& spec, const RigOptions& options);

  int size() const { return static_cast<int>(workers_.size()); }
  const TensorTable& table() const { return workers_[0]->table(); }
  Device& device(int rank = 0) { return workers_[rank]->backend().device(); }
  emulator::Trace& trace(int rank = 0) { return traces_[rank]; }
  void ClearTraces();

  absl::Status Write(const TensorSource& source);
  // From a trainer on another emulated GPU.
  absl::Status Broadcast(const GivenTensors& given, Packing packing);
  absl::Status Sleep(bool discard_weights);

  // The weights' hash, and then a digest of each rank's weights as they lie in its memory.
  std::vector<std::string> Weights();

 private:
  absl::Status OnAllRanks(const std::function<absl::Status(int rank)>& work);
  void JoinTrainer();
  void SendBroadcasts(const GivenTensors& given, Packing packing);

  std::vector<emulator::Trace> traces_;
  std::vector<std::unique_ptr<Worker>> workers_;
  std::unique_ptr<Backend> trainer_;
  std::unique_ptr<NcclGroup> trainer_group_;
};

}  // namespace lockstep
