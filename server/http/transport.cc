#include "server/http/transport.h"

#include <future>
#include <list>
#include <thread>

#include "base/status.h"
#include "server/api/address.h"
#include "server/http/connection.h"

namespace lockstep::http {
namespace {

constexpr std::chrono::seconds kShutdownGrace(5);

// Takes every call to the server's thread.
class PostingExchange final : public Exchange {
 public:
  PostingExchange(asio::io_context& io, std::shared_ptr<Connection> connection)
      : io_(io), connection_(std::move(connection)) {}
  ~PostingExchange() override {
    asio::post(io_, [last = std::move(connection_)] {});
  }

  void Reply(Response response) override {
    Post([response = std::move(response)](Connection& to) mutable {
      to.Reply(std::move(response));
    });
  }
  void Send(std::string events, std::function<void()> sent) override {
    Post([events = std::move(events), sent](Connection& to) mutable {
      to.Send(std::move(events), sent, false);
    });
  }
  void End(std::string events) override {
    Post([events = std::move(events)](Connection& to) mutable {
      to.Send(std::move(events), nullptr, true);
    });
  }
  void OnGone(std::function<void()> gone) override {
    Post([gone](Connection& to) { to.OnGone(gone); });
  }

 private:
  void Post(std::function<void(Connection&)> work) {
    asio::post(io_, [to = connection_, work = std::move(work)] { work(*to); });
  }

  asio::io_context& io_;
  std::shared_ptr<Connection> connection_;
};

class BeastServer final : public Server {
 public:
  BeastServer(const std::optional<TlsIdentity>& tls, Handler handler)
      : dispatcher_([this, handler = std::move(handler)](auto connection, Request request) {
          auto exchange = std::make_unique<PostingExchange>(io_, std::move(connection));
          exchange->request = std::move(request);
          handler(std::move(exchange));
        }) {
    if (!tls) return;
    SSL_CTX_up_ref(tls->context.get());
    tls_.emplace(tls->context.get());
  }

  ~BeastServer() override { Stop(); }

  // Listens on every address of the name that this machine has.
  Error Listen(const std::string& host, int port) {
    Error error;
    for (const auto& entry : tcp::resolver(io_).resolve(WithoutBrackets(host), "0", error)) {
      const tcp::endpoint endpoint(entry.endpoint().address(), acceptors_.empty() ? port : port_);
      try {
        Accept(acceptors_.emplace_back(io_, endpoint));
        port_ = acceptors_.back().local_endpoint().port();
      } catch (const boost::system::system_error& failure) {
        error = failure.code();
      }
    }
    if (acceptors_.empty()) return error;
    thread_ = std::thread([this] { io_.run(); });
    return {};
  }

  int port() const override { return port_; }

  void Stop() override {
    if (!thread_.joinable()) return;
    const std::future<void> empty = emptied_.get_future();
    asio::post(io_, [this] {
      for (tcp::acceptor& acceptor : acceptors_) acceptor.close();
      stopping_ = true;
      if (connections_.empty()) emptied_.set_value();
      for (Connection* connection : connections_) connection->CloseWhenIdle();
    });
    empty.wait_for(kShutdownGrace);
    asio::post(io_, [this] {
      for (Connection* connection : connections_) connection->Close();
    });
    empty.wait();
    io_.stop();
    thread_.join();
  }

 private:
  void Accept(tcp::acceptor& acceptor) {
    acceptor.async_accept([this, &acceptor](Error error, tcp::socket socket) {
      if (stopping_) return;
      if (error) {  // Out of descriptors, most likely, so trying at once would spin.
        const auto pause =
            std::make_shared<asio::steady_timer>(io_, std::chrono::milliseconds(100));
        return pause->async_wait([this, &acceptor, pause](Error) { Accept(acceptor); });
      }
      auto* connection = new Connection(std::move(socket), tls_ ? &*tls_ : nullptr, dispatcher_);
      const auto place = connections_.insert(connections_.end(), connection);
      std::shared_ptr<Connection>(connection, [this, place](Connection* ended) {
        delete ended;
        connections_.erase(place);
        if (stopping_ && connections_.empty()) emptied_.set_value();
      })->Start();
      Accept(acceptor);
    });
  }

  const Connection::Dispatcher dispatcher_;
  std::optional<asio::ssl::context> tls_;
  std::list<Connection*> connections_;
  bool stopping_ = false;
  std::promise<void> emptied_;
  asio::io_context io_{/*concurrency_hint=*/1};
  // An Exchange may be all that keeps a connection.
  asio::executor_work_guard<asio::io_context::executor_type> running_{io_.get_executor()};
  std::list<tcp::acceptor> acceptors_;
  int port_ = 0;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const std::string& host, int port,
                                                      const std::optional<TlsIdentity>& tls,
                                                      Handler handler) {
  LS_RETURN_IF_ERROR(CheckCanListen(host, port, "--host", "--http-port"));
  auto server = std::make_unique<BeastServer>(tls, std::move(handler));
  if (const Error error = server->Listen(host, port)) {
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", JoinAddress(host, port), ": ", error.message()));
  }
  return server;
}

}  // namespace lockstep::http
