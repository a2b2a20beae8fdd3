// Collectives on NCCL, after its user guide: "Point-to-point communication" for the exchange, and
// "Fault Tolerance" for the waits. Only a nonblocking communicator may be aborted at any time, and
// each of its calls has to be polled to its end before the stream is used again.

#include "kernels/cuda/nccl_group.h"

#include <algorithm>
#include <thread>

#include "base/check.h"
#include "base/status.h"

namespace lockstep::cuda {
namespace {

using nccl::Result;
using nccl::Type;

static_assert(sizeof(nccl::UniqueId) == kNcclIdBytes);

absl::StatusOr<nccl::Api> ApiOf(Gpu& gpu) {
  const nccl::Library& library = gpu.Nccl();
  if (library.error.empty()) return library.api;
  return absl::FailedPreconditionError("NCCL cannot be loaded: " + library.error);
}

class Group final : public NcclGroup {
 public:
  Group(Gpu& gpu, const nccl::Api& api, NcclOptions options)
      : gpu_(gpu), api_(api), options_(std::move(options)) {}
  // Unlike ncclCommDestroy, this waits for no peer.
  ~Group() override { Abort(); }

  absl::Status Join(Device& device) {
    LS_ASSIGN_OR_RETURN(word_, device.Allocate(sizeof(float)));
    const float zero = 0;
    device.Upload(word_.get(), &zero, sizeof(zero));
    nccl::UniqueId id{};
    std::ranges::copy(options_.id, id.bytes);
    nccl::Config config{.blocking = options_.for_graphs ? 1 : 0};
    gpu_.Stream();  // NCCL takes the current GPU.
    Settle(api_.comm_init_rank_config(&comm_, options_.size, id, options_.rank, &config),
           "joining");
    if (!fault_.ok() || !options_.warm_up) return fault_;
    Settle(api_.all_reduce(word_.get(), word_.get(), 1, Type::kFloat32, nccl::Reduction::kSum,
                           comm_, gpu_.Stream()),
           "warming up");
    return Finish("warming up");
  }

  void Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    if (!fault_.ok()) return;
    void* stream = gpu_.Stream();
    // A call that fails inside a group also fails its end.
    api_.group_start();
    for (const auto& [peer, data, bytes] : sends) {
      if (bytes > 0) api_.send(data, bytes, Type::kUint8, peer, comm_, stream);
    }
    for (const auto& [peer, data, bytes] : receives) {
      if (bytes > 0) api_.recv(data, bytes, Type::kUint8, peer, comm_, stream);
    }
    Settle(api_.group_end(), "exchanging");
  }

  absl::Status BroadcastEach(std::span<const BroadcastBuffer> buffers) override {
    LS_CHECK(buffers.size() <= kMostBroadcasts);
    constexpr std::pair<Type, size_t> kTypes[] = {
        {Type::kUint8, 1}, {Type::kBfloat16, 2}, {Type::kFloat16, 2}, {Type::kFloat32, 4}};
    // They are not one NCCL group, which every rank would have to form alike.
    for (const auto& [data, bytes, element] : buffers) {
      LS_RETURN_IF_ERROR(fault_);
      const auto [type, size] = kTypes[static_cast<int>(element)];
      Settle(api_.broadcast(data, data, bytes / size, type, 0, comm_, gpu_.Stream()),
             "broadcasting");
    }
    return Finish("broadcasting");
  }

  absl::Status Fault() override {
    if (fault_.ok()) Settle(State(), "exchanging");
    return fault_;
  }

 private:
  Result State() const {
    Result state = Result::kSuccess;
    const Result asked = api_.comm_get_async_error(comm_, &state);
    return asked != Result::kSuccess ? asked : state;
  }

  // Waits until a call has queued its work.
  void Settle(Result result, const char* action) {
    Poll(action, result, [&] { return State(); });
  }

  // Waits until all queued work has run.
  absl::Status Finish(const char* action) {
    LS_RETURN_IF_ERROR(fault_);
    Poll(action, Result::kInProgress, [&] {
      const bool idle = gpu_.Idle();
      const Result state = State();
      return state == Result::kSuccess && !idle ? Result::kInProgress : state;
    });
    return fault_;
  }

  void Poll(const char* action, Result result, const std::function<Result()>& ask) {
    const auto deadline = std::chrono::steady_clock::now() + options_.timeout;
    while (result == Result::kInProgress && (result = ask()) == Result::kInProgress) {
      if (options_.give_up && options_.give_up()) return Fail(action, "it was given up");
      if (std::chrono::steady_clock::now() > deadline) {
        return Fail(action, absl::StrCat("no answer in ", options_.timeout.count(), " s"));
      }
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
    if (result == Result::kSuccess) return;
    Fail(action, absl::StrCat(api_.get_error_string(result), ": ", api_.get_last_error(comm_)));
  }

  void Fail(const char* action, const std::string& why) {
    fault_ = absl::UnavailableError(absl::StrCat("NCCL failed while ", action, ": ", why));
    // An abort waits for the graphs that use the communicator to be destroyed.
    if (!options_.for_graphs) Abort();
  }

  // It also ends the kernels that are waiting for a peer.
  void Abort() {
    gpu_.Stream();
    if (comm_ != nullptr) api_.comm_abort(std::exchange(comm_, nullptr));
  }

  Gpu& gpu_;
  const nccl::Api api_;
  const NcclOptions options_;
  Buffer word_;
  nccl::Comm* comm_ = nullptr;
  absl::Status fault_;
};

}  // namespace

absl::Status CheckNccl(Gpu& gpu) { return ApiOf(gpu).status(); }

absl::StatusOr<std::string> NewNcclId(Gpu& gpu) {
  LS_ASSIGN_OR_RETURN(const nccl::Api api, ApiOf(gpu));
  nccl::UniqueId id{};
  const Result result = api.get_unique_id(&id);
  if (result == Result::kSuccess) return std::string(id.bytes, sizeof(id));
  return absl::UnavailableError(absl::StrCat("NCCL made no id: ", api.get_error_string(result)));
}

absl::StatusOr<std::unique_ptr<NcclGroup>> JoinNccl(Gpu& gpu, Device& device,
                                                    const NcclOptions& options) {
  if (options.id.size() != kNcclIdBytes) {
    return Invalid("an NCCL unique id has %d bytes, not %d", kNcclIdBytes, options.id.size());
  }
  LS_ASSIGN_OR_RETURN(const nccl::Api api, ApiOf(gpu));
  auto group = std::make_unique<Group>(gpu, api, options);
  LS_RETURN_IF_ERROR(group->Join(device));
  return group;
}

}  // namespace lockstep::cuda
