// These calls are few and long, so unlike Inference's they each take a thread, and block.

#include "server/grpc/control_service.h"

#include <chrono>

#include "base/log.h"
#include "loaders/input_file.h"
#include "loaders/local_checkpoint.h"
#include "loaders/model_folder.h"
#include "lockstep/v1/control.grpc.pb.h"
#include "runtime/control/controller.h"
#include "server/api/translate.h"
#include "server/grpc/authenticate.h"
#include "server/grpc/checked_service.h"
#include "server/grpc/replica_metadata.h"
#include "server/grpc/update_sources.h"
#include "server/rendezvous/trainer_groups.h"

namespace lockstep {
namespace {

absl::Status CheckPull(const v1::PullWeightsRequest& request, const std::string& own_folder) {
  if (own_folder.empty()) {
    return absl::FailedPreconditionError("a pull needs lockstepd's --local-checkpoint-dir");
  }
  LS_RETURN_IF_ERROR(CheckPath(request.local_checkpoint_dir()));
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

Controller::Abandoned Gone(const grpc::ServerContext& context) {
  return [&context] { return context.IsCancelled(); };
}

// `request` is a Manifest or an UpdateWeightsFromDiskRequest.
template <typename Request>
WriteRules RulesOf(const Request& request, const AdmitPlan& admit) {
  return {.partial = request.partial() || !request.update_id().empty(), .admit = admit};
}

GroupInvitation InvitationOf(const v1::JoinBroadcastRequest& request) {
  using enum GroupInvitation::Rendezvous;
  const bool vllm = request.has_vllm_store();
  const v1::TcpStoreAddress& store = vllm ? request.vllm_store() : request.torch_store();
  return {.name = request.group_name(),
          .rendezvous = vllm                        ? kVllmStore
                        : request.has_torch_store() ? kTorchStore
                                                    : kUniqueId,
          .id = request.nccl_unique_id(),
          .host = store.host(),
          .port = store.port(),
          .first_rank = request.rank_offset(),
          .world_size = request.world_size()};
}

void Fill(const WeightIdentity& weights, v1::UpdateWeightsResponse& response) {
  response.set_weight_version(weights.version);
  response.set_weight_hash(weights.hash);
}

class ControlService final : public CheckedService<ControlService> {
 public:
  ControlService(Lifecycle& lifecycle, const ServerOptions& options, const Credentials& credentials)
      : CheckedService(v1::Control::service_full_name()),
        lifecycle_(lifecycle),
        options_(options),
        permission_(ControlPermission(options)),
        key_(credentials.admin_key ? credentials.admin_key : credentials.api_key),
        key_name_(credentials.admin_key ? "admin key" : "API key"),
        timeout_(options.update_idle_seconds),
        groups_(timeout_) {
    Add("UpdateWeights", &ControlService::UpdateWeights);
    Add("UpdateWeightsFromDisk", &ControlService::UpdateWeightsFromDisk);
    Add("BeginUpdate", &ControlService::BeginUpdate);
    Add("CommitUpdate", &ControlService::CommitUpdate);
    Add("AbortUpdate", &ControlService::AbortUpdate);
    Add("PullWeights", &ControlService::PullWeights);
    Add("JoinBroadcast", &ControlService::JoinBroadcast);
    Add("LeaveBroadcast", &ControlService::LeaveBroadcast);
    Add("SetWeightVersion", &ControlService::SetWeightVersion);
    Add("ResetPrefixCache", &ControlService::ResetPrefixCache);
    Add("Pause", &ControlService::Pause);
    Add("Resume", &ControlService::Resume);
    Add("Sleep", &ControlService::Sleep);
    Add("Wake", &ControlService::Wake);
    if (absl::IsPermissionDenied(permission_)) LogWarning("%s", permission_.message());
  }

 private:
  using Context = grpc::ServerContext;

  grpc::Status UpdateWeights(Context* context, UpdateStream::Reader* reader,
                             v1::UpdateWeightsResponse* response) {
    return Reply(*context, [&](Controller& controller) -> absl::Status {
      LS_ASSIGN_OR_RETURN(const auto clock, UpdateClockOf(*context));
      UpdateStream stream(*context, *reader, timeout_);
      LS_ASSIGN_OR_RETURN(const v1::Manifest manifest, stream.ReadManifest());
      const auto write = [&](Executor& executor, const AdmitPlan& admit) {
        stream.ReportWaits(std::bind_front(&Controller::AwaitClient, &controller));
        if (manifest.has_broadcast()) {
          LS_RETURN_IF_ERROR(
              groups_.Complete(manifest.broadcast().group_name(), executor, Gone(*context)));
        }
        return WriteManifest(executor, manifest, stream, RulesOf(manifest, admit));
      };
      const WeightUpdate update{.transaction = manifest.update_id(),
                                .version = manifest.weight_version(),
                                .base_hash = manifest.base_weight_hash(),
                                .clock = clock};
      LS_ASSIGN_OR_RETURN(const auto weights, controller.Write(update, write, Gone(*context)));
      if (weights) Fill(*weights, *response);
      return absl::OkStatus();
    });
  }

  grpc::Status UpdateWeightsFromDisk(Context* context,
                                     const v1::UpdateWeightsFromDiskRequest* request,
                                     v1::UpdateWeightsResponse* response) {
    return Reply(*context, [&](Controller& controller) -> absl::Status {
      const auto write = [&](Executor& executor, const AdmitPlan& admit) {
        if (request->path().empty()) return Invalid("path is empty");
        return executor.WriteWeightsFromDisk(request->path(), RulesOf(*request, admit));
      };
      LS_ASSIGN_OR_RETURN(const auto clock, UpdateClockOf(*context));
      const WeightUpdate update{.transaction = request->update_id(),
                                .version = request->weight_version(),
                                .keep_version = request->keep_weight_version(),
                                .clock = clock};
      absl::StatusOr<std::optional<WeightIdentity>> weights;
      absl::Status opened = BetweenPulls(request->path(), UntilCancelled(*context), [&] {
        weights = controller.Write(update, write, Gone(*context));
        return absl::OkStatus();
      });
      if (!opened.ok()) {  // It is a failed update like any other, and ends its transaction.
        weights = controller.Write(update, [&](auto&&...) { return opened; }, Gone(*context));
      }
      LS_RETURN_IF_ERROR(weights.status());
      if (const std::optional<WeightIdentity>& named = *weights) Fill(*named, *response);
      return absl::OkStatus();
    });
  }

  grpc::Status BeginUpdate(Context* context, const v1::BeginUpdateRequest* request,
                           v1::BeginUpdateResponse*) {
    return Reply(*context, [&](Controller& controller) {
      return controller.BeginUpdate(request->update_id(), Gone(*context));
    });
  }

  grpc::Status CommitUpdate(Context* context, const v1::CommitUpdateRequest* request,
                            v1::UpdateWeightsResponse* response) {
    return Reply(*context, [&](Controller& controller) -> absl::Status {
      UpdateCommit commit{request->weight_version(), request->partial()};
      LS_ASSIGN_OR_RETURN(commit.clock, UpdateClockOf(*context));
      if (request->has_parts()) commit.parts = request->parts();
      LS_ASSIGN_OR_RETURN(const WeightIdentity weights,
                          controller.CommitUpdate(request->update_id(), commit, Gone(*context)));
      Fill(weights, *response);
      return absl::OkStatus();
    });
  }

  grpc::Status AbortUpdate(Context* context, const v1::AbortUpdateRequest* request,
                           v1::AbortUpdateResponse*) {
    return Reply(*context, [&](Controller& controller) {
      return controller.AbortUpdate(request->update_id(), Gone(*context));
    });
  }

  grpc::Status PullWeights(Context* context, const v1::PullWeightsRequest* request,
                           v1::PullWeightsResponse*) {
    return Reply(*context, [&](Controller&) -> absl::Status {
      LS_RETURN_IF_ERROR(CheckPull(*request, options_.local_checkpoint_dir));
      LS_ASSIGN_OR_RETURN(const auto base, FindModelFolder(options_.model, options_.hub_cache));
      const auto check = std::bind_front(CheckFolderConfig, std::cref(engine().model()));
      return PullCheckpoint({base, request->source_dir(), request->target_version(), check},
                            options_.local_checkpoint_dir, UntilCancelled(*context));
    });
  }

  grpc::Status JoinBroadcast(Context* context, const v1::JoinBroadcastRequest* request,
                             v1::JoinBroadcastResponse* response) {
    return Reply(*context, [&](Controller& controller) {
      const absl::StatusOr<std::string> id = groups_.Join(
          InvitationOf(*request), engine().executor().worker(), controller, Gone(*context));
      if (id.ok()) {
        response->set_nccl_unique_id(*id);
      } else {  // A trainer that is waiting for the rendezvous may never read the status.
        LogWarning("cannot join the trainer's NCCL group: %s", id.status().message());
      }
      return id.status();
    });
  }

  grpc::Status LeaveBroadcast(Context* context, const v1::LeaveBroadcastRequest* request,
                              v1::LeaveBroadcastResponse*) {
    return Reply(*context, [&](Controller& controller) {
      return groups_.Leave(request->group_name(), controller, Gone(*context));
    });
  }

  grpc::Status SetWeightVersion(Context* context, const v1::SetWeightVersionRequest* request,
                                v1::UpdateWeightsResponse* response) {
    return Reply(*context, [&](Controller& controller) -> absl::Status {
      LS_ASSIGN_OR_RETURN(const auto clock, UpdateClockOf(*context));
      LS_ASSIGN_OR_RETURN(const WeightIdentity weights,
                          controller.Relabel(request->weight_version(), Gone(*context), clock));
      Fill(weights, *response);
      return absl::OkStatus();
    });
  }

  grpc::Status ResetPrefixCache(Context* context, const v1::ResetPrefixCacheRequest*,
                                v1::ResetPrefixCacheResponse*) {
    return Reply(*context, [&](Controller&) { return engine().ForgetCache(); });
  }

  grpc::Status Pause(Context* context, const v1::PauseRequest* request, v1::PauseResponse*) {
    return Reply(*context, [&](Controller& controller) {
      if (!v1::PauseMode_IsValid(request->mode())) {
        return Invalid("mode is %d, which this server does not know",
                       static_cast<int>(request->mode()));
      }
      constexpr PauseMode kModes[] = {PauseMode::kWait, PauseMode::kAbort, PauseMode::kKeep};
      return controller.Pause(request->holder(), kModes[request->mode()], Gone(*context));
    });
  }

  grpc::Status Resume(Context* context, const v1::ResumeRequest* request, v1::ResumeResponse*) {
    return Reply(*context,
                 [&](Controller& controller) { return controller.Resume(request->holder()); });
  }

  grpc::Status Sleep(Context* context, const v1::SleepRequest* request, v1::SleepResponse*) {
    return Reply(*context, [&](Controller& controller) {
      const int level = request->has_level() ? request->level() : 1;
      if (level != 1 && level != 2) return Invalid("level is %d; expected 1 or 2", level);
      return controller.Sleep(/*discard_weights=*/level == 2, Gone(*context));
    });
  }

  grpc::Status Wake(Context* context, const v1::WakeRequest*, v1::WakeResponse*) {
    return Reply(*context, [&](Controller& controller) {
      return controller.Maintain(&Executor::Wake, Gone(*context));
    });
  }

  grpc::Status Reply(const Context& context,
                     const std::function<absl::Status(Controller&)>& answer) {
    return ToGrpc([&]() -> absl::Status {
      LS_RETURN_IF_ERROR(Authenticate(context, key_, key_name_));
      LS_RETURN_IF_ERROR(permission_);
      LS_RETURN_IF_ERROR(EngineFor(context, lifecycle_).status());
      return answer(lifecycle_.controller());
    }());
  }

  // For use inside Reply.
  Engine& engine() const { return **lifecycle_.engine(); }

  Lifecycle& lifecycle_;
  const ServerOptions options_;
  const absl::Status permission_;
  const std::optional<BearerKey> key_;
  const char* const key_name_;
  const std::chrono::seconds timeout_;
  TrainerGroups groups_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeControlService(Lifecycle& lifecycle,
                                                  const ServerOptions& options,
                                                  const Credentials& credentials) {
  return std::make_unique<ControlService>(lifecycle, options, credentials);
}

}  // namespace lockstep
