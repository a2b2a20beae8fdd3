#include "server/grpc/health.h"

#include <optional>

#include "base/mutex.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "server/grpc/checked_service.h"

namespace lockstep {
namespace {

using Request = grpc::health::v1::HealthCheckRequest;
using Response = grpc::health::v1::HealthCheckResponse;
using Phase = Lifecycle::Phase;

Response::ServingStatus StatusOf(const std::string& service, const Lifecycle& lifecycle) {
  if (!service.empty() && service != "lockstep.v1.Inference") return Response::SERVICE_UNKNOWN;
  return lifecycle.Health().ok() ? Response::SERVING : Response::NOT_SERVING;
}

class WatchCall final : public grpc::ServerWriteReactor<Response> {
 public:
  WatchCall(Lifecycle& lifecycle, std::string service)
      : lifecycle_(lifecycle), service_(std::move(service)) {
    lifecycle_.Watch(this, [this] { Advance(); });
    Advance();
  }

  void OnWriteDone(bool ok) override {
    MutexLock lock(mutex_);
    busy_ = false;
    gone_ |= !ok;
    lock.Unlock();
    Advance();
  }

  void OnCancel() override {
    MutexLock lock(mutex_);
    gone_ = true;
    lock.Unlock();
    Advance();
  }

  void OnDone() override {
    lifecycle_.Unwatch(this);
    delete this;
  }

 private:
  void Advance() {
    MutexLock lock(mutex_);
    const Phase phase = lifecycle_.phase();
    const Response::ServingStatus status = StatusOf(service_, lifecycle_);
    const bool news = !gone_ && status != sent_.status();
    if (busy_ || !(news || gone_ || phase == Phase::kStopped)) return;
    busy_ = true;
    sent_.set_status(status);
    lock.Unlock();
    news ? StartWrite(&sent_) : Finish({grpc::UNAVAILABLE, "the server is shutting down"});
  }

  Lifecycle& lifecycle_;
  const std::string service_;
  Mutex mutex_;
  Response sent_ ABSL_GUARDED_BY(mutex_);      // UNKNOWN at first, which is never true
  bool busy_ ABSL_GUARDED_BY(mutex_) = false;  // writing or finishing
  bool gone_ ABSL_GUARDED_BY(mutex_) = false;
};

class HealthService final : public CheckedService<HealthService> {
 public:
  explicit HealthService(Lifecycle& lifecycle)
      : CheckedService(grpc::health::v1::Health::service_full_name()), lifecycle_(lifecycle) {
    Add("Check", &HealthService::Check);
    Add("Watch", &HealthService::Watch);
  }

 private:
  grpc::ServerUnaryReactor* Check(grpc::CallbackServerContext* context, const Request* request,
                                  Response* response) {
    response->set_status(StatusOf(request->service(), lifecycle_));
    grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
    reactor->Finish(response->status() == Response::SERVICE_UNKNOWN
                        ? grpc::Status(grpc::NOT_FOUND, "no such service")
                        : grpc::Status::OK);
    return reactor;
  }

  grpc::ServerWriteReactor<Response>* Watch(grpc::CallbackServerContext*, const Request* request) {
    return new WatchCall(lifecycle_, request->service());
  }

  Lifecycle& lifecycle_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakeHealthService(Lifecycle& lifecycle) {
  return std::make_unique<HealthService>(lifecycle);
}

}  // namespace lockstep
