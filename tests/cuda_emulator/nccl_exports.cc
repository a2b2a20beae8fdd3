// The NCCL double under NCCL's own names, for a trainer in Python whose tensors are in host memory.
// Every call returns when its work is done.

#include <chrono>
#include <functional>
#include <thread>

#include "tests/cuda_emulator/nccl_double.h"

namespace {

using lockstep::cuda::nccl::Comm;
using lockstep::cuda::nccl::Reduction;
using lockstep::cuda::nccl::Result;
using lockstep::cuda::nccl::Type;
using lockstep::cuda::nccl::UniqueId;

const lockstep::cuda::nccl::Api& Double() { return lockstep::emulator::NcclDouble().api; }

// Where NCCL would wait for ever, a test fails.
bool Await(const std::function<bool()>& stalled) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::minutes(5);
  while (stalled()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  return true;
}

Result StateOf(Comm* comm) {
  Result state = Result::kSuccess;
  Double().comm_get_async_error(comm, &state);
  return state;
}

class HostStream final : public lockstep::emulator::NcclStream {
 public:
  void Communicate(std::function<void()> work, std::function<bool()> stalled) override {
    ran_ = Await(stalled);
    if (ran_) work();
  }
  bool Owns(const void*, size_t) const override { return true; }
  int capture() const override { return 0; }

  Result Outcome(Comm* comm) const { return ran_ ? StateOf(comm) : Result::kInProgress; }

 private:
  bool ran_ = false;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {

Result ncclGetUniqueId(UniqueId* id) { return Double().get_unique_id(id); }

Result ncclCommInitRank(Comm** comm, int size, UniqueId id, int rank) {
  lockstep::cuda::nccl::Config config{.blocking = 0};
  Double().comm_init_rank_config(comm, size, id, rank, &config);
  Await([&] { return StateOf(*comm) == Result::kInProgress; });
  return StateOf(*comm);
}

Result ncclCommAbort(Comm* comm) { return Double().comm_abort(comm); }

Result ncclBroadcast(const void* from, void* to, size_t count, Type type, int root, Comm* comm,
                     void* /*stream*/) {
  HostStream stream;
  Double().broadcast(from, to, count, type, root, comm, &stream);
  return stream.Outcome(comm);
}

Result ncclAllReduce(const void* from, void* to, size_t count, Type type, Reduction reduction,
                     Comm* comm, void* /*stream*/) {
  HostStream stream;
  Double().all_reduce(from, to, count, type, reduction, comm, &stream);
  return stream.Outcome(comm);
}

const char* ncclGetLastError(Comm* comm) { return Double().get_last_error(comm); }

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
