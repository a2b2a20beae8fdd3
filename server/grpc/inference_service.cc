#include "server/grpc/inference_service.h"

#include "lockstep/v1/inference.grpc.pb.h"
#include "server/api/chats.h"
#include "server/api/translate.h"
#include "server/grpc/authenticate.h"
#include "server/grpc/calls.h"
#include "server/grpc/checked_service.h"
#include "server/grpc/replica_metadata.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTextBytes = 16 << 20;  // as much as Tokenize can be sent

// Its reply counts as waiting until the client has it.
class QuickCall final : public grpc::ServerUnaryReactor {
 public:
  explicit QuickCall(WaitingOutput& waiting) : share_(waiting) {}

  void End(absl::Status status, const google::protobuf::Message& reply) {
    if (status.ok()) {
      share_.Resize(static_cast<int64_t>(reply.SpaceUsedLong()));
      status = share_.CheckWhole();
    }
    Finish(ToGrpc(status));
  }

  void OnDone() override { delete this; }

 private:
  WaitingOutput::Share share_;
};

class InferenceService final : public CheckedService<InferenceService> {
 public:
  InferenceService(const Lifecycle& lifecycle, const ServerOptions& options,
                   std::optional<BearerKey> key, WaitingOutput& waiting)
      : CheckedService(v1::Inference::service_full_name()),
        lifecycle_(lifecycle),
        key_(key),
        resources_{int64_t{options.max_output_mb} << 20, waiting} {
    Add("Generate", &InferenceService::Generate);
    Add("GenerateStream", &InferenceService::GenerateStream);
    Add("Score", &InferenceService::Score);
    Add("Trace", &InferenceService::Trace);
    Add("Abort", &InferenceService::Abort);
    Add("Tokenize", &InferenceService::Tokenize);
    Add("Detokenize", &InferenceService::Detokenize);
    Add("GetServerInfo", &InferenceService::GetServerInfo);
  }

 private:
  using Context = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;

  Reactor* Generate(Context* context, const v1::GenerateRequest* request,
                    v1::GenerateResponse* response) {
    return StartGenerate({Admit(*context), resources_}, *request, *response);
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      Context* context, const v1::GenerateRequest* request) {
    const std::string reply = MetadataOf(*context, WaitingOutput::kReplyKey).value_or("");
    return StartGenerateStream({Admit(*context), resources_, reply}, *request);
  }

  Reactor* Score(Context* context, const v1::ScoreRequest* request, v1::ScoreResponse* response) {
    return StartScore({Admit(*context), resources_}, *request, *response);
  }

  Reactor* Trace(Context* context, const v1::TraceRequest* request, v1::TraceResponse* response) {
    return StartTrace({Admit(*context), resources_}, *request, *response);
  }

  Reactor* Abort(Context* context, const v1::AbortRequest* request, v1::AbortResponse* response) {
    return Reply(context, *response, 0, [=](Engine& engine) {
      if (!request->all() && request->request_id().empty()) return Invalid("request_id is empty");
      request->all() ? engine.AbortAll() : engine.Abort(request->request_id());
      return absl::OkStatus();
    });
  }

  Reactor* Tokenize(Context* context, const v1::TokenizeRequest* request,
                    v1::TokenizeResponse* response) {
    // A chat's size says nothing of how long its template runs, so it counts as large.
    const bool is_chat = request->has_chat();
    const size_t bytes = is_chat ? kMaxTextBytes : request->text().size();
    return Reply(context, *response, bytes, [=](Engine& engine) -> absl::Status {
      LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(engine.model()));
      if (is_chat) {
        if (!request->text().empty()) return Invalid("text and chat are both set; give one");
        LS_ASSIGN_OR_RETURN(*response->mutable_text(),
                            RenderChat(request->chat(), *engine.model().chat_template));
      }
      const bool special =
          request->has_add_special_tokens() ? request->add_special_tokens() : !is_chat;
      const auto ids = tokenizer->Encode(is_chat ? response->text() : request->text(), special);
      if (ids.ok()) response->mutable_token_ids()->Add(ids->begin(), ids->end());
      return WithContext(ids.status(), is_chat ? "chat" : "text");
    });
  }

  Reactor* Detokenize(Context* context, const v1::DetokenizeRequest* request,
                      v1::DetokenizeResponse* response) {
    return Reply(
        context, *response, request->token_ids_size(), [=](Engine& engine) -> absl::Status {
          LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(engine.model()));
          const std::span<const int32_t> ids(request->token_ids().data(),
                                             request->token_ids().size());
          const int known = std::max(engine.model().spec.vocab_size, tokenizer->size());
          LS_RETURN_IF_ERROR(ValidateTokens("token_ids", ids, known));
          size_t bytes = 0;
          for (const int32_t id : ids) {
            bytes += tokenizer->Bytes(id, request->skip_special_tokens()).size();
          }
          if (bytes > kMaxTextBytes) {
            return Invalid("token_ids stand for %d bytes; the limit is %d", bytes, kMaxTextBytes);
          }
          response->set_text(tokenizer->Decode(ids, request->skip_special_tokens()));
          return absl::OkStatus();
        });
  }

  Reactor* GetServerInfo(Context* context, const v1::GetServerInfoRequest*,
                         v1::ServerInfo* response) {
    return Reply(context, *response, 0, [=, this](Engine& engine) {
      *response = lifecycle_.info();
      const Engine::Condition condition = engine.condition();
      response->set_paused(condition.paused());
      const Controller::State control = lifecycle_.controller().state();
      for (const std::string& holder : control.pause_holders) response->add_pause_holders(holder);
      response->set_open_update_id(control.open_update.value_or(""));
      if (condition.weights != nullptr) {
        response->set_weight_version(condition.weights->version);
        response->set_weight_hash(condition.weights->hash);
      }
      const char* state = control.asleep ? "asleep" : "serving";
      if (lifecycle_.phase() != Lifecycle::Phase::kServing) state = "draining";
      context->AddTrailingMetadata(kStateKey, state);
      context->AddTrailingMetadata(kUpdateClockKey, std::to_string(condition.update_clock));
      return absl::OkStatus();
    });
  }

  // Every RPC reaches the engine through this.
  absl::StatusOr<Engine*> Admit(const Context& context) const {
    LS_RETURN_IF_ERROR(Authenticate(context, key_, "API key"));
    return EngineFor(context, lifecycle_);
  }

  // For the RPCs that do not wait for a step.
  template <typename Answer>
  Reactor* Reply(Context* context, const google::protobuf::Message& reply, size_t bytes,
                 Answer answer) {
    const absl::StatusOr<Engine*> engine = Admit(*context);
    auto* call = new QuickCall(resources_.waiting);
    resources_.workers.Run(engine.ok() ? bytes : 0, [=, &reply] {
      if (context->IsCancelled()) return call->End(absl::CancelledError(), reply);
      call->End(engine.ok() ? answer(**engine) : engine.status(), reply);
    });
    return call;
  }

  const Lifecycle& lifecycle_;
  const std::optional<BearerKey> key_;
  CallResources resources_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(const Lifecycle& lifecycle,
                                                    const ServerOptions& options,
                                                    std::optional<BearerKey> key,
                                                    WaitingOutput& waiting) {
  return std::make_unique<InferenceService>(lifecycle, options, key, waiting);
}

}  // namespace lockstep
