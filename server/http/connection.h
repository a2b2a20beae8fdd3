// One client of the HTTP server. All of it runs on the server's thread.
#pragma once

#include <poll.h>

#include <array>
#include <deque>
#include <sstream>
#include <utility>  // which Boost 1.74's Asio forgets

// clang-format off
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http.hpp>
// clang-format on

#include "absl/strings/str_cat.h"
#include "server/http/errors.h"
#include "server/http/transport.h"

namespace lockstep::http {

namespace asio = boost::asio;
namespace wire = boost::beast::http;
using asio::ip::tcp;
using Error = boost::beast::error_code;

// It lives as long as one of its operations or its Exchange does. It reads the next request while
// it answers one, which is how it learns that a client has gone.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  using Dispatcher = std::function<void(std::shared_ptr<Connection>, Request)>;

  Connection(tcp::socket socket, asio::ssl::context* tls, const Dispatcher& dispatcher)
      : socket_(std::move(socket)), dispatcher_(dispatcher) {
    if (tls != nullptr) tls_.emplace(socket_, *tls);
  }

  void Start() {
    Error ignored;
    socket_.set_option(tcp::no_delay(true), ignored);  // NOLINT(*-unused-return-value)
    if (!tls_) return AwaitRequest();
    CloseAfter(read_timer_, kRequestTime);
    tls_->async_handshake(asio::ssl::stream_base::server, [self = shared_from_this()](Error error) {
      if (!error) self->AwaitRequest();
    });
  }

  void CloseWhenIdle() {
    keep_alive_ = false;
    if (!answering_) Close();
  }

  void Close() {
    Error ignored;
    socket_.close(ignored);  // NOLINT(*-unused-return-value)
    Gone();
  }

  // These are Exchange's.
  void Reply(Response response) {
    std::string header = Header(response, response.body.size());
    if (head_) response.body.clear();
    Write({std::move(header), std::move(response.body)},
          [this, share = std::move(response.share)] { Answered(); });
  }

  void Send(std::string events, std::function<void()> sent, bool last) {
    keep_alive_ &= chunked_;
    std::string before, after;
    if (!std::exchange(streaming_, true)) {
      before = Header({.content_type = "text/event-stream"}, {});
    }
    if (chunked_ && !events.empty()) {
      absl::StrAppend(&before, absl::Hex(events.size()), "\r\n");
      after = "\r\n";
    }
    if (chunked_ && last) after += "0\r\n\r\n";
    Write({std::move(before), std::move(events), std::move(after)},
          last ? [this] { Answered(); } : std::move(sent));
  }

  void OnGone(std::function<void()> gone) { gone_ ? gone() : void(on_gone_ = std::move(gone)); }

 private:
  static constexpr std::chrono::seconds kIdleTime{75};     // longer than clients' pools keep one
  static constexpr std::chrono::seconds kRequestTime{10};  // from its first byte
  static constexpr std::chrono::seconds kWriteTime{60};
  static constexpr std::chrono::milliseconds kWatchTime{200};
  static constexpr uint64_t kSlowestBytesPerSecond = 256'000;  // A body adds time at this rate.
  static constexpr uint32_t kMaxHeaderBytes = 16 << 10;
  static constexpr uint64_t kMaxBodyBytes = 16 << 20;

  // A body, and the framing before and after it. Joining them would copy the body.
  using Pieces = std::array<std::string, 3>;

  template <typename Operation>
  void WithStream(const Operation& operation) {
    tls_ ? operation(*tls_) : operation(socket_);
  }

  void CloseAfter(asio::steady_timer& timer, std::chrono::seconds time, uint64_t bytes = 0) {
    timer.expires_after(time + std::chrono::seconds(bytes / kSlowestBytesPerSecond));
    timer.async_wait([weak = weak_from_this()](Error error) {
      if (const auto self = weak.lock(); self && !error) self->Close();
    });
  }

  void AwaitRequest() {
    if (buffer_.size() > 0) return ReadHeader();
    idle_ = true;
    if (!answering_) CloseAfter(read_timer_, kIdleTime);
    WithStream([&](auto& stream) {
      stream.async_read_some(buffer_.prepare(kMaxHeaderBytes),
                             [self = shared_from_this()](Error error, size_t bytes) {
                               self->idle_ = false;
                               self->buffer_.commit(bytes);
                               error ? self->Gone() : self->ReadHeader();
                             });
    });
  }

  void ReadHeader() {
    parser_.emplace();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    CloseAfter(read_timer_, kRequestTime);
    WithStream([&](auto& stream) {
      wire::async_read_header(stream, buffer_, *parser_,
                              [self = shared_from_this()](Error error, size_t) {
                                error ? self->Arrived(error) : self->ReadBody();
                              });
    });
  }

  void ReadBody() {
    const auto left = read_timer_.expiry() - std::chrono::steady_clock::now();
    CloseAfter(read_timer_, std::chrono::ceil<std::chrono::seconds>(left),
               parser_->content_length().value_or(0));
    if (!answering_ && boost::beast::iequals(parser_->get()[wire::field::expect], "100-continue")) {
      Write({"HTTP/1.1 100 Continue\r\n\r\n"}, [] {});
    }
    WithStream([&](auto& stream) {
      wire::async_read(stream, buffer_, *parser_,
                       [self = shared_from_this()](Error error, size_t) { self->Arrived(error); });
    });
  }

  void Arrived(Error error) {
    read_timer_.cancel();
    const bool malformed =
        error.category() == make_error_code(wire::error::bad_method).category() &&
        error != wire::error::partial_message;
    if (error && !malformed) return Gone();
    arrived_ = error;
    answering_ ? WatchForHangUp() : Dispatch();
  }

  // Nothing is read behind a request that waits its turn, so no read would fail.
  void WatchForHangUp() {
    read_timer_.expires_after(kWatchTime);
    read_timer_.async_wait([self = shared_from_this()](Error error) {
      if (error || !self->arrived_ || self->gone_) return;
      pollfd peer{.fd = self->socket_.native_handle(), .events = POLLRDHUP};
      ::poll(&peer, 1, 0) > 0 ? self->Close() : self->WatchForHangUp();
    });
  }

  void Dispatch() {
    const Error error = std::exchange(arrived_, {}).value_or(Error());
    wire::request<wire::string_body> message = parser_->release();  // NOLINT(*-optional-access)
    answering_ = true;
    streaming_ = false;
    head_ = message.method() == wire::verb::head;
    chunked_ = message.version() == 11;
    keep_alive_ &= !error && chunked_ && message.keep_alive();
    if (error == wire::error::header_limit) {
      return Reply(
          ErrorResponse(431, absl::StrCat("the limit on headers is ", kMaxHeaderBytes, " bytes")));
    }
    if (error == wire::error::body_limit) {
      return Reply(
          ErrorResponse(413, absl::StrCat("the limit on a body is ", kMaxBodyBytes, " bytes")));
    }
    if (error) return Reply(ErrorResponse(400, error.message()));

    absl::StatusOr<Target> target = ParseTarget(std::string(message.target()));
    if (!target.ok()) {
      keep_alive_ = false;
      return Reply(ErrorResponse(target.status()));
    }
    const auto site = message["sec-fetch-site"];
    Request request{
        .method = head_ ? "GET" : std::string(message.method_string()),
        .path = std::move(target->path),
        .query = std::move(target->query),
        .host = std::string(message[wire::field::host]),
        .authorization = std::string(message[wire::field::authorization]),
        .from_a_web_page =
            message.count(wire::field::origin) + message.count(wire::field::referer) > 0 ||
            (!site.empty() && site != "none"),
        .body = std::move(message.body())};
    dispatcher_(shared_from_this(), std::move(request));
    AwaitRequest();
  }

  std::string Header(const Response& response, std::optional<size_t> length) const {
    wire::response<wire::empty_body> header;
    header.result(response.status);
    header.set(wire::field::content_type, response.content_type);
    if (!response.allow.empty()) header.set(wire::field::allow, response.allow);
    header.keep_alive(keep_alive_);
    length ? header.content_length(*length) : header.chunked(chunked_);
    return (std::ostringstream() << header.base()).str();
  }

  void Write(Pieces bytes, std::function<void()> done) {
    outbox_.emplace_back(std::move(bytes), std::move(done));
    if (outbox_.size() == 1) WriteNext();
  }

  void WriteNext() {
    const auto& [before, body, after] = outbox_.front().first;
    const std::array buffers = {asio::buffer(before), asio::buffer(body), asio::buffer(after)};
    CloseAfter(write_timer_, kWriteTime, asio::buffer_size(buffers));
    const auto written = [self = shared_from_this()](Error error, size_t) {
      self->write_timer_.cancel();
      if (error) self->Close();
      const std::function<void()> done = std::move(self->outbox_.front().second);
      self->outbox_.pop_front();
      if (!self->outbox_.empty()) self->WriteNext();
      done();
    };
    WithStream([&](auto& stream) { asio::async_write(stream, buffers, written); });
  }

  void Answered() {
    answering_ = false;
    on_gone_ = nullptr;
    if (!keep_alive_) return Close();
    if (arrived_) return Dispatch();
    if (idle_) CloseAfter(read_timer_, kIdleTime);
  }

  void Gone() {
    gone_ = true;
    if (on_gone_) std::exchange(on_gone_, nullptr)();
  }

  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  const Dispatcher& dispatcher_;
  asio::steady_timer read_timer_{socket_.get_executor()}, write_timer_{socket_.get_executor()};

  boost::beast::flat_buffer buffer_{4 *
                                    kMaxHeaderBytes};  // The limit also bounds a chunk's header.
  std::optional<wire::request_parser<wire::string_body>> parser_;
  std::optional<Error> arrived_;  // a request that waits for the last one's answer
  bool idle_ = false;             // no byte of the next has come

  bool answering_ = false, streaming_ = false;
  bool head_ = false, chunked_ = false, keep_alive_ = true;
  std::deque<std::pair<Pieces, std::function<void()>>> outbox_;
  bool gone_ = false;
  std::function<void()> on_gone_;
};

}  // namespace lockstep::http
