#include "server/http/call.h"

#include <google/protobuf/empty.pb.h>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/http/errors.h"

namespace lockstep::http {
namespace {

// A float is upcast exactly, and printed with the digits that give that double back.
std::string Dump(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

// No limit on waiting output refuses such a message, which would lose the sample's tokens.
bool EndsInAbort(const v1::GenerateResponse& message) {
  return std::ranges::any_of(message.completions(),
                             [](const auto& each) { return each.finish_reason() == "abort"; });
}

}  // namespace

absl::Status UnknownModel(const std::string& message) { return absl::UnimplementedError(message); }

void Call::Start(const Route& route) {
  exchange_->OnGone([&workers = api_.workers, weak = weak_from_this()] {
    workers.HandOff(SIZE_MAX, [weak] {
      if (const auto self = weak.lock()) {
        self->Run([] { return absl::CancelledError("the client has gone"); });
      }
    });
  });
  const size_t work = route.renders ? SIZE_MAX : request().body.size();
  api_.workers.HandOff(work, [self = shared_from_this(), run = route.run] {
    self->Run([&]() -> absl::Status {
      if (std::string& text = self->exchange_->request.body; !text.empty()) {
        absl::StatusOr<Fields> fields = Fields::Parse(std::move(text));
        LS_RETURN_IF_ERROR(WithContext(fields.status(), "the body"));
        self->body_ = *std::move(fields);
      }
      absl::Status status = run(*self);
      for (const std::string& key : self->body_.KnownKeys()) self->names_.Add(key);
      for (const auto& [key, value] : self->request().query) self->names_.Add(key);
      self->body_ = Fields();  // The call may last for minutes.
      return status;
    });
  });
}

std::string Call::Query(const std::string& key, const std::string& fallback) const {
  const auto found = request().query.find(key);
  return found != request().query.end() ? found->second : fallback;
}

std::string Call::ModelName() const {
  const ServerOptions& options = api_.options;
  return options.served_model_name.empty() ? options.model : options.served_model_name;
}

std::string Call::WeightVersion() const {
  const std::shared_ptr<const WeightIdentity> weights = engine().condition().weights;
  return weights != nullptr ? weights->version : "";
}

void Call::Begin(Rpc rpc, Step then) {
  mutex_.AssumeHeld();
  // Where there are keys it has matched one. Otherwise it may hold bytes that gRPC would abort on.
  if (std::ranges::all_of(request().authorization, absl::ascii_isprint)) {
    rpc.authorization = request().authorization;
  }
  rpc.on_done = [self = shared_from_this(), response = rpc.response,
                 then = std::move(then)](const absl::Status& status) mutable {
    Workers& workers = self->api_.workers;
    workers.HandOff(response->ByteSizeLong(),
                    [self = std::move(self), then = std::move(then), status] {
                      self->Run([&] { return status.ok() ? then() : status; });
                    });
  };
  cancels_.push_back(StartRpc(api_.channel, std::move(rpc)));
}

absl::Status Call::Forward(const char* method, const google::protobuf::Message& request,
                           Json reply) {
  LS_RETURN_IF_ERROR(body_.status());
  const std::shared_ptr<google::protobuf::Message> copy(request.New());
  copy->CopyFrom(request);
  Begin({method, "", copy, std::make_shared<google::protobuf::Empty>()},
        [this, reply = std::move(reply)] { return Reply(reply); });
  return absl::OkStatus();
}

void Call::Stream(v1::GenerateRequest request, Translate translate, Step then) {
  mutex_.AssumeHeld();
  const auto response = std::make_shared<v1::GenerateResponse>();
  const auto forward = [this, response, translate = std::move(translate)](const auto& go_on) {
    const MutexLock lock(mutex_);
    if (over_) return go_on();
    absl::StatusOr<std::string> events = translate(*response);
    const auto share = std::make_shared<WaitingOutput::Share>(api_.waiting);
    if (events.ok()) share->Resize(std::ssize(*events));
    absl::Status status = events.status();
    if (!EndsInAbort(*response)) {
      status.Update(reply_share_->Check());
      status.Update(share->Check());
    }
    if (!status.ok()) Fail(status);
    if (!status.ok() || events->empty()) return go_on();
    streaming_ = true;
    exchange_->Send(*std::move(events), [share, go_on] {
      share->Resize(0);
      go_on();
    });
  };
  // The RPC keeps this call, and cannot end until it goes on.
  const auto on_response = [this, response, forward](const std::function<void()>& go_on) {
    api_.workers.HandOff(response->ByteSizeLong(),
                         [self = shared_from_this(), forward, go_on] { forward(go_on); });
  };
  const bool gathers = request.min_message_bytes() > 0;
  Begin({.method = "Inference/GenerateStream",
         .request = std::make_shared<v1::GenerateRequest>(std::move(request)),
         .response = response,
         .on_response = on_response,
         .reply = gathers ? reply_share_->reply() : ""},
        std::move(then));
}

void Call::Later(size_t bytes, Step step) {
  api_.workers.HandOff(bytes,
                       [self = shared_from_this(), step = std::move(step)] { self->Run(step); });
}

absl::Status Call::Reply(const Json& value) { return ReplyText(Dump(value)); }

absl::Status Call::ReplyText(std::string json) {
  mutex_.AssumeHeld();
  const bool gathered = reply_share_->bytes() > 0;  // and so checked as it grew
  Hold(std::ssize(json));
  if (!gathered) LS_RETURN_IF_ERROR(reply_share_->CheckWhole());
  over_ = true;
  exchange_->Reply({.body = std::move(json),
                    .content_type = "application/json",
                    .share = std::move(reply_share_)});
  return absl::OkStatus();
}

absl::Status Call::EndStream(const std::string& events) {
  mutex_.AssumeHeld();
  over_ = true;
  exchange_->End(events + "data: [DONE]\n\n");
  return absl::OkStatus();
}

void Call::Run(const Step& step) {
  const MutexLock lock(mutex_);
  if (over_) return;
  if (const absl::Status status = step(); !status.ok()) Fail(status);
}

void Call::Fail(const absl::Status& status) {
  for (const std::function<void()>& cancel : cancels_) cancel();
  Hold(0);
  Response error = ErrorResponse(names_.Restate(status));
  if (streaming_) return EndStream("data: " + error.body + "\n\n").IgnoreError();
  over_ = true;
  exchange_->Reply(std::move(error));
}

}  // namespace lockstep::http
