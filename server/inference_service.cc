#include "server/inference_service.h"

#include "lockstep/v1/inference.grpc.pb.h"
#include "server/authenticate.h"
#include "server/calls.h"
#include "server/translate.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTextBytes = 16 << 20;  // as much as Tokenize can be sent

absl::StatusOr<const Tokenizer*> TokenizerOf(const Engine& engine) {
  if (engine.model().tokenizer != nullptr) return engine.model().tokenizer.get();
  return absl::FailedPreconditionError(
      "this model has no tokenizer.json, and is served in token ids");
}

class InferenceService final : public v1::Inference::CallbackService {
 public:
  InferenceService(const Lifecycle& lifecycle, const ServerOptions& options,
                   std::optional<BearerKey> key)
      : lifecycle_(lifecycle),
        key_(key),
        resources_{int64_t{options.max_output_mb} << 20,
                   int64_t{options.max_total_output_mb} << 20} {}

 private:
  using Context = grpc::CallbackServerContext;
  using Reactor = grpc::ServerUnaryReactor;

  Reactor* Generate(Context* context, const v1::GenerateRequest* request,
                    v1::GenerateResponse* response) override {
    return StartGenerate({Admit(*context), resources_}, *request, *response);
  }

  grpc::ServerWriteReactor<v1::GenerateResponse>* GenerateStream(
      Context* context, const v1::GenerateRequest* request) override {
    return StartGenerateStream({Admit(*context), resources_}, *request);
  }

  Reactor* Score(Context* context, const v1::ScoreRequest* request,
                 v1::ScoreResponse* response) override {
    return StartScore({Admit(*context), resources_}, *request, *response);
  }

  Reactor* Abort(Context* context, const v1::AbortRequest* request, v1::AbortResponse*) override {
    return Reply(context, 0, [=](Engine& engine) {
      if (!request->all() && request->request_id().empty()) return Invalid("request_id is empty");
      request->all() ? engine.AbortAll() : engine.Abort(request->request_id());
      return absl::OkStatus();
    });
  }

  Reactor* Tokenize(Context* context, const v1::TokenizeRequest* request,
                    v1::TokenizeResponse* response) override {
    return Reply(context, request->text().size(), [=](Engine& engine) -> absl::Status {
      LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(engine));
      const bool special = !request->has_add_special_tokens() || request->add_special_tokens();
      const auto ids = tokenizer->Encode(request->text(), special);
      if (ids.ok()) response->mutable_token_ids()->Add(ids->begin(), ids->end());
      return WithContext(ids.status(), "text");
    });
  }

  Reactor* Detokenize(Context* context, const v1::DetokenizeRequest* request,
                      v1::DetokenizeResponse* response) override {
    return Reply(context, request->token_ids_size(), [=](Engine& engine) -> absl::Status {
      LS_ASSIGN_OR_RETURN(const Tokenizer* tokenizer, TokenizerOf(engine));
      const std::span<const int32_t> ids(request->token_ids().data(), request->token_ids().size());
      const int known = std::max(engine.model().config.vocab_size, tokenizer->size());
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
                         v1::ServerInfo* response) override {
    return Reply(context, 0, [=, this](Engine& engine) {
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
      return absl::OkStatus();
    });
  }

  // Every RPC reaches the engine through this.
  absl::StatusOr<Engine*> Admit(const Context& context) const {
    LS_RETURN_IF_ERROR(Authenticate(context, key_, "API key"));
    return lifecycle_.engine();
  }

  // For the RPCs that do not wait for a step.
  template <typename Answer>
  Reactor* Reply(Context* context, size_t bytes, Answer answer) {
    const absl::StatusOr<Engine*> engine = Admit(*context);
    Reactor* reactor = context->DefaultReactor();
    resources_.workers.Run(engine.ok() ? bytes : 0, [=] {
      if (context->IsCancelled()) return reactor->Finish(grpc::Status::CANCELLED);
      reactor->Finish(ToGrpc(engine.ok() ? answer(**engine) : engine.status()));
    });
    return reactor;
  }

  const Lifecycle& lifecycle_;
  const std::optional<BearerKey> key_;
  CallResources resources_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeInferenceService(const Lifecycle& lifecycle,
                                                    const ServerOptions& options,
                                                    std::optional<BearerKey> key) {
  return std::make_unique<InferenceService>(lifecycle, options, key);
}

}  // namespace lockstep
