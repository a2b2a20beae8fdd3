// HTTP/1.1 on one thread. It knows no routes.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "server/api/credentials.h"
#include "server/api/waiting_output.h"
#include "server/http/target.h"

namespace lockstep::http {

struct Request {
  std::string method;  // HEAD arrives as GET
  std::string path;    // decoded, as is the query
  QueryPairs query;
  std::string host;  // as the client named this server, with any port
  std::string authorization;
  bool from_a_web_page = false;  // This server has none, so it is of another origin.
  std::string body;
};

struct Response {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
  std::string allow;                            // with 405, the methods that would do
  std::shared_ptr<WaitingOutput::Share> share;  // kept until the body has left; may be null
};

// One request and the way to answer it, from any thread. An answer is one Reply, or any number of
// Send and then End, which make a stream of server-sent events. Nothing here waits.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual void Reply(Response response) = 0;
  // `sent` is called once the events have left, or never will.
  virtual void Send(std::string events, std::function<void()> sent) = 0;
  virtual void End(std::string events) = 0;
  // It is called if the client goes before the answer is complete.
  virtual void OnGone(std::function<void()> gone) = 0;

  Request request;
};

// It runs on the server's thread, as do the functions that an Exchange is given.
using Handler = std::function<void(std::unique_ptr<Exchange>)>;

class Server {
 public:
  static absl::StatusOr<std::unique_ptr<Server>> Start(const std::string& host, int port,
                                                       const std::optional<TlsIdentity>& tls,
                                                       Handler handler);
  virtual ~Server() = default;

  virtual int port() const = 0;
  // Gives answers a few seconds, drops every connection, and waits until no Exchange is left.
  virtual void Stop() = 0;
};

}  // namespace lockstep::http
