// These calls are few and long, so unlike Inference's they each take a thread, and block.

#include "server/control_service.h"

#include <chrono>

#include "base/log.h"
#include "loaders/local_checkpoint.h"
#include "loaders/model_folder.h"
#include "lockstep/v1/control.grpc.pb.h"
#include "runtime/maintenance.h"
#include "server/authenticate.h"
#include "server/translate.h"
#include "server/update_sources.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kMaxVersionBytes = 256;
constexpr int kMostBroadcastRanks = 1 << 16;

absl::Status CheckPull(const v1::PullWeightsRequest& request, const std::string& own_folder) {
  if (own_folder.empty()) {
    return absl::FailedPreconditionError("a pull needs lockstepd's --local-checkpoint-dir");
  }
  const auto plain = [](const std::string& folder) {
    std::error_code ignored;
    const auto resolved =
        std::filesystem::weakly_canonical(std::filesystem::absolute(folder, ignored), ignored);
    return resolved / "";
  };
  if (const std::string& asked = request.local_checkpoint_dir();
      !asked.empty() && plain(asked) != plain(own_folder)) {
    return Invalid("local_checkpoint_dir is %s, and --local-checkpoint-dir is %s", Quoted(asked),
                   Quoted(own_folder));
  }
  if (request.source_dir().empty()) return Invalid("source_dir is empty");
  if (request.target_version() < 0) return Invalid("target_version is negative");
  return absl::OkStatus();
}

GoOn UntilCancelled(const grpc::ServerContext& context) {
  return [&context] { return context.IsCancelled() ? absl::CancelledError() : absl::OkStatus(); };
}

class ControlService final : public v1::Control::Service {
 public:
  ControlService(Lifecycle& lifecycle, const ServerOptions& options, const Credentials& credentials)
      : lifecycle_(lifecycle),
        options_(options),
        permission_(ControlPermission(options)),
        key_(credentials.admin_key ? credentials.admin_key : credentials.api_key),
        key_name_(credentials.admin_key ? "admin key" : "API key"),
        patience_(options.update_idle_seconds) {
    if (absl::IsPermissionDenied(permission_)) LogWarning("%s", permission_.message());
  }

 private:
  using Context = grpc::ServerContext;

  grpc::Status UpdateWeights(Context* context, grpc::ServerReader<v1::UpdateWeightsRequest>* reader,
                             v1::UpdateWeightsResponse* response) override {
    return Reply(*context, [&](Engine& engine) -> absl::Status {
      UpdateStream stream(*context, *reader, patience_);
      LS_ASSIGN_OR_RETURN(const v1::Manifest manifest, stream.ReadManifest());
      WeightUpdate update{.version = manifest.weight_version(), .partial = manifest.partial()};
      return Maintain(*context, engine, [&](Model& model) -> absl::Status {
        LS_ASSIGN_OR_RETURN(const auto source,
                            OpenManifest(manifest, stream, *model.backend, update.problems));
        return Apply(update, *response, [&]() -> absl::StatusOr<WeightIdentity> {
          if (!manifest.has_broadcast()) return lockstep::UpdateWeights(model, *source, update);
          const v1::Broadcast& broadcast = manifest.broadcast();
          LS_RETURN_IF_ERROR(update.problems.status());  // The broadcasts' sizes are not known.
          if (!broadcast.nccl_unique_id().empty() &&
              broadcast.nccl_unique_id() != model.trainer_id) {
            return absl::FailedPreconditionError(
                "the daemon is not in this broadcast's group; call JoinBroadcast");
          }
          return UpdateWeightsByBroadcast(model, source->tensors(), broadcast.packed_bytes(),
                                          update);
        });
      });
    });
  }

  grpc::Status UpdateWeightsFromDisk(Context* context,
                                     const v1::UpdateWeightsFromDiskRequest* request,
                                     v1::UpdateWeightsResponse* response) override {
    return Reply(*context, [&](Engine& engine) -> absl::Status {
      if (request->path().empty()) return Invalid("path is empty");
      const WeightUpdate update{.version = request->weight_version(),
                                .partial = request->partial()};
      const auto load = [&](Model& model) {
        return Apply(update, *response, [&] {
          return lockstep::UpdateWeightsFromDisk(model, request->path(), update);
        });
      };
      return BetweenPulls(request->path(), UntilCancelled(*context),
                          [&] { return Maintain(*context, engine, load); });
    });
  }

  grpc::Status PullWeights(Context* context, const v1::PullWeightsRequest* request,
                           v1::PullWeightsResponse*) override {
    return Reply(*context, [&](Engine&) -> absl::Status {
      LS_RETURN_IF_ERROR(CheckPull(*request, options_.local_checkpoint_dir));
      LS_ASSIGN_OR_RETURN(const auto base, FindModelFolder(options_.model, options_.hub_cache));
      return PullCheckpoint({base, request->source_dir(), request->target_version()},
                            options_.local_checkpoint_dir, UntilCancelled(*context));
    });
  }

  grpc::Status JoinBroadcast(Context* context, const v1::JoinBroadcastRequest* request,
                             v1::JoinBroadcastResponse*) override {
    return Reply(*context, [&](Engine& engine) {
      const int first = request->rank_offset(), size = request->world_size();
      const int ranks = engine.model().group->size();
      if (first < 1 || size > kMostBroadcastRanks || int64_t{first} + ranks > size) {
        return Invalid(
            "rank_offset is %d and world_size %d; the trainer is rank 0, this daemon has %d, and "
            "the limit is %d",
            first, size, ranks, kMostBroadcastRanks);
      }
      return Maintain(*context, engine, [&](Model& model) {
        return lockstep::JoinBroadcast(model, request->nccl_unique_id(), first, size, patience_);
      });
    });
  }

  grpc::Status SetWeightVersion(Context* context, const v1::SetWeightVersionRequest* request,
                                v1::UpdateWeightsResponse* response) override {
    return Reply(*context, [&](Engine& engine) {
      const WeightUpdate update{.version = request->weight_version()};
      return Maintain(*context, engine, [&](Model& model) {
        return Apply(update, *response, [&] { return RenameWeights(model, update.version); });
      });
    });
  }

  grpc::Status ResetPrefixCache(Context* context, const v1::ResetPrefixCacheRequest*,
                                v1::ResetPrefixCacheResponse*) override {
    return Reply(*context, [&](Engine& engine) { return engine.ForgetCache(); });
  }

  grpc::Status Pause(Context* context, const v1::PauseRequest* request,
                     v1::PauseResponse*) override {
    return Reply(*context, [&](Engine& engine) {
      constexpr PauseMode kModes[] = {PauseMode::kWait, PauseMode::kAbort, PauseMode::kKeep};
      if (v1::PauseMode_IsValid(request->mode())) return engine.Pause(kModes[request->mode()]);
      return Invalid("mode is %d, which this server does not know",
                     static_cast<int>(request->mode()));
    });
  }

  grpc::Status Resume(Context* context, const v1::ResumeRequest*, v1::ResumeResponse*) override {
    return Reply(*context, [&](Engine& engine) { return engine.Resume(); });
  }

  grpc::Status Sleep(Context* context, const v1::SleepRequest* request,
                     v1::SleepResponse*) override {
    return Reply(*context, [&](Engine& engine) {
      const int level = request->has_level() ? request->level() : 1;
      if (level != 1 && level != 2) return Invalid("level is %d; expected 1 or 2", level);
      return Maintain(*context, engine,
                      [&](Model& model) { return lockstep::Sleep(model, level == 2); });
    });
  }

  grpc::Status Wake(Context* context, const v1::WakeRequest*, v1::WakeResponse*) override {
    return Reply(*context,
                 [&](Engine& engine) { return Maintain(*context, engine, lockstep::Wake); });
  }

  static absl::Status Apply(const WeightUpdate& update, v1::UpdateWeightsResponse& response,
                            const std::function<absl::StatusOr<WeightIdentity>()>& write) {
    if (update.version.size() > kMaxVersionBytes) {
      return Invalid("weight_version has %d bytes; the limit is %d", update.version.size(),
                     kMaxVersionBytes);
    }
    const Clock::time_point start = Clock::now();
    const absl::StatusOr<WeightIdentity> weights = write();
    if (!weights.ok()) {
      LogWarning("update %s failed: %s", Quoted(update.version), weights.status().message());
      return weights.status();
    }
    LogInfo("updated to %s, hash %s, in %.2f s", Quoted(weights->version), weights->hash,
            std::chrono::duration<double>(Clock::now() - start).count());
    response.set_weight_version(weights->version);
    response.set_weight_hash(weights->hash);
    return absl::OkStatus();
  }

  // A call that was given up while it waited for its turn must not overtake its successor.
  absl::Status Maintain(const Context& context, Engine& engine,
                        const std::function<absl::Status(Model&)>& work) {
    absl::Status status = engine.Maintain([&](Model& model) {
      model.abandoned = [&] { return context.IsCancelled(); };
      absl::Status outcome = context.IsCancelled() ? absl::CancelledError() : work(model);
      model.abandoned = nullptr;
      return outcome;
    });
    lifecycle_.Announce();
    return status;
  }

  grpc::Status Reply(const Context& context, const std::function<absl::Status(Engine&)>& answer) {
    return ToGrpc([&]() -> absl::Status {
      LS_RETURN_IF_ERROR(Authenticate(context, key_, key_name_));
      LS_RETURN_IF_ERROR(permission_);
      LS_ASSIGN_OR_RETURN(Engine * engine, lifecycle_.engine());
      return answer(*engine);
    }());
  }

  Lifecycle& lifecycle_;
  const ServerOptions options_;
  const absl::Status permission_;
  const std::optional<BearerKey> key_;
  const char* const key_name_;
  const std::chrono::seconds patience_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeControlService(Lifecycle& lifecycle,
                                                  const ServerOptions& options,
                                                  const Credentials& credentials) {
  return std::make_unique<ControlService>(lifecycle, options, credentials);
}

}  // namespace lockstep
