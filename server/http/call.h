// One request to a JSON route, from its arrival to its answer.
#pragma once

#include <atomic>
#include <memory>
#include <span>

#include "base/mutex.h"
#include "lockstep/v1/inference.pb.h"
#include "server/api/lifecycle.h"
#include "server/api/workers.h"
#include "server/http/errors.h"
#include "server/http/fields.h"
#include "server/http/loopback.h"
#include "server/http/transfer_state.h"
#include "server/http/transport.h"

namespace lockstep::http {

// Of replies, whose keys stay in order: some clients take a map's first entry.
using Json = nlohmann::ordered_json;

// What all calls share.
struct Api {
  Api(const Lifecycle& lifecycle, const ServerOptions& options,
      std::shared_ptr<grpc::Channel> channel, WaitingOutput& waiting)
      : lifecycle(lifecycle),
        options(options),
        channel(std::move(channel)),
        waiting(waiting),
        control(ControlPermission(options)) {}

  const Lifecycle& lifecycle;
  const ServerOptions& options;
  std::shared_ptr<grpc::Channel> channel;
  WaitingOutput& waiting;
  absl::Status control;  // why those routes are off, if they are
  Transfer transfer;
  BucketedUpdate bucketed;
  std::atomic<uint64_t> calls = 0;
  Workers workers;
};

struct Route;

// A route and the functions that it passes on run one at a time, off gRPC's threads. If one returns
// an error, that is the answer, and the others no longer run.
class Call : public std::enable_shared_from_this<Call> {
 public:
  using Step = std::function<absl::Status()>;

  Call(Api& api, std::unique_ptr<Exchange> exchange) : exchange_(std::move(exchange)), api_(api) {}

  // Parses the body, and then runs the route.
  void Start(const Route& route);

  Api& api() const { return api_; }
  Engine& engine() const { return **api_.lifecycle.engine(); }
  const v1::ServerInfo& info() const { return api_.lifecycle.info(); }
  const Fields& body() const { return body_; }
  // Errors are answered in these names. The body's and the query's keys need not be added.
  FieldNames& names() { return names_; }
  const FieldNames& names() const { return names_; }
  const Request& request() const { return exchange_->request; }
  std::string Query(const std::string& key, const std::string& fallback) const;
  std::string ModelName() const;
  // Empty while the weights are not whole.
  std::string WeightVersion() const;

  // Calls a method of the daemon.
  template <typename Response, typename Message>
  void Ask(const char* method, Message request, std::function<absl::Status(Response&)> then) {
    const auto response = std::make_shared<Response>();
    Begin({method, "", std::make_shared<Message>(std::move(request)), response},
          [response, then = std::move(then)] { return then(*response); });
  }
  // The same for a method whose response does not matter. Then it replies with `reply`.
  absl::Status Forward(const char* method, const google::protobuf::Message& request, Json reply);
  // Sends the events, if any, that `translate` makes of each response, as fast as they are read.
  using Translate = std::function<absl::StatusOr<std::string>(const v1::GenerateResponse&)>;
  void Stream(v1::GenerateRequest request, Translate translate, Step then);
  // For `translate`: so much of a whole reply has been gathered, and counts as waiting output.
  void Hold(int64_t bytes) {
    mutex_.AssumeHeld();
    reply_share_->Resize(bytes);
  }

  // Runs a step on a thread that suits work on so many bytes.
  void Later(size_t bytes, Step step);

  // These end the call and return OK, unless the reply passes --max-total-output-mb.
  absl::Status Reply(const Json& value);
  absl::Status ReplyText(std::string json);
  absl::Status EndStream(const std::string& events);

 private:
  void Begin(Rpc rpc, Step then);
  void Run(const Step& step);
  void Fail(const absl::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::unique_ptr<Exchange> exchange_;
  Api& api_;
  Fields body_;
  FieldNames names_;

  Mutex mutex_;  // held by each step
  std::shared_ptr<WaitingOutput::Share> reply_share_ ABSL_GUARDED_BY(mutex_) =
      std::make_shared<WaitingOutput::Share>(api_.waiting, std::to_string(++api_.calls));
  bool streaming_ ABSL_GUARDED_BY(mutex_) = false;
  bool over_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::function<void()>> cancels_ ABSL_GUARDED_BY(mutex_);
};

struct Route {
  enum class Access : uint8_t { kInference, kControl };

  std::string_view path;
  std::string_view methods;
  Access access;
  absl::Status (*run)(Call&);
  std::string_view query_keys;  // as CheckQuery takes them
  bool renders = false;         // A chat template may run long, however short the body.
};

// An error that is answered with 404.
absl::Status UnknownModel(const std::string& message);

}  // namespace lockstep::http
