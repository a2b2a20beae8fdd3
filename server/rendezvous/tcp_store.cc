// The wire format is that of torch/csrc/distributed/c10d/TCPStoreBackend.hpp. A request is an
// opcode and its fields. Numbers have the host's byte order, and a string follows its 64-bit
// length. No message quotes a reply, since the caller chooses whom we ask.

#include "server/rendezvous/tcp_store.h"

#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "server/api/address.h"

namespace lockstep {
namespace {

enum class Opcode : uint8_t { kValidate = 0, kGet = 3, kAdd = 4, kWait = 6 };

constexpr uint32_t kValidationMagic = 0x3C85F7CE;
constexpr uint8_t kStopWaiting = 0;
constexpr std::string_view kWorkersKey = "init/";
constexpr std::string_view kUserKeyPrefix = "/";
constexpr int64_t kMostWorkers = 1 << 24;  // A larger count is some other protocol's text.
constexpr int kPollMilliseconds = 50;

template <typename T>
std::string Encoded(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string WithLength(std::string_view text) {
  return Encoded<uint64_t>(text.size()).append(text);
}

// While nothing listens on a local port in the ephemeral range, as TRL's 51216 is, the kernel may
// pick that very port for our end, and connect the socket to itself.
bool IsConnectedToItself(int socket) {
  sockaddr_storage own{}, peer{};
  socklen_t own_size = sizeof(own), peer_size = sizeof(peer);
  return getsockname(socket, reinterpret_cast<sockaddr*>(&own), &own_size) == 0 &&
         getpeername(socket, reinterpret_cast<sockaddr*>(&peer), &peer_size) == 0 &&
         std::memcmp(&own, &peer, own_size) == 0;
}

}  // namespace

// The time that one operation has.
class TcpStore::Wait {
 public:
  // `failure` says what has not happened when the time is up.
  Wait(const Patience& patience, std::string failure)
      : patience_(patience), failure_(std::move(failure)) {}

  absl::Status Check() const {
    if (patience_.abandoned()) return absl::CancelledError("the call was cancelled");
    if (std::chrono::steady_clock::now() - start_ < patience_.timeout) return absl::OkStatus();
    return absl::DeadlineExceededError(
        absl::StrCat(failure_, " in ", patience_.timeout.count(), " s"));
  }

  absl::Status Until(int socket, int16_t events) const {
    pollfd watched{.fd = socket, .events = events};
    while (poll(&watched, 1, kPollMilliseconds) <= 0) LS_RETURN_IF_ERROR(Check());
    return absl::OkStatus();
  }

 private:
  const Patience& patience_;
  const std::string failure_;
  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

absl::StatusOr<std::unique_ptr<TcpStore>> TcpStore::Connect(const std::string& host, int port,
                                                            const Patience& patience) {
  if (port < 1 || port > UINT16_MAX) {
    return Invalid("the TCPStore's port is %d; expected 1 to %d", port, UINT16_MAX);
  }
  if (host.find('\0') != std::string::npos) return Invalid("the TCPStore's host has a null byte");
  LS_ASSIGN_OR_RETURN(const Addresses found, Resolve(host, port, "the TCPStore's host"));
  std::unique_ptr<TcpStore> store(new TcpStore("the TCPStore at " + JoinAddress(host, port)));
  const Wait wait(patience, store->name_ + " accepted no connection");
  while (true) {
    for (const addrinfo* address = found.get(); address != nullptr; address = address->ai_next) {
      LS_RETURN_IF_ERROR(store->Dial(*address, wait));
      if (store->socket_ < 0) continue;
      LS_RETURN_IF_ERROR(store->Send(Encoded(Opcode::kValidate) + Encoded(kValidationMagic), wait));
      return store;
    }
    poll(nullptr, 0, kPollMilliseconds);
    LS_RETURN_IF_ERROR(wait.Check());
  }
}

TcpStore::~TcpStore() {
  if (socket_ >= 0) close(socket_);
}

// A refusal is no error, and leaves no socket.
absl::Status TcpStore::Dial(const addrinfo& address, const Wait& wait) {
  socket_ = socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (socket_ < 0) return absl::OkStatus();
  int error = connect(socket_, address.ai_addr, address.ai_addrlen) == 0 ? 0 : errno;
  if (error == EINPROGRESS) {
    LS_RETURN_IF_ERROR(wait.Until(socket_, POLLOUT));
    socklen_t size = sizeof(error);
    getsockopt(socket_, SOL_SOCKET, SO_ERROR, &error, &size);
  }
  if (error == 0 && !IsConnectedToItself(socket_)) return absl::OkStatus();
  const linger reset{.l_onoff = 1};  // TIME_WAIT would keep the trainer from its port.
  setsockopt(socket_, SOL_SOCKET, SO_LINGER, &reset, sizeof(reset));
  close(std::exchange(socket_, -1));
  return absl::OkStatus();
}

absl::Status TcpStore::CountWorkers(int count, const Patience& patience) {
  const Wait wait(patience, name_ + " did not answer");
  LS_RETURN_IF_ERROR(
      Send(Encoded(Opcode::kAdd) + WithLength(kWorkersKey) + Encoded<int64_t>(count), wait));
  int64_t total = 0;
  LS_RETURN_IF_ERROR(Receive(&total, sizeof(total), wait));
  return total >= count && total <= kMostWorkers ? absl::OkStatus() : Garbled("add");
}

absl::StatusOr<std::string> TcpStore::Get(const std::string& key, size_t max_bytes,
                                          const Patience& patience) {
  const Wait wait(patience, absl::StrCat(name_, " was not given the key ", Quoted(key)));
  const std::string stored = WithLength(std::string(kUserKeyPrefix) + key);
  // Asked for a key that it lacks, one server answers with nothing and the other hangs up.
  LS_RETURN_IF_ERROR(Send(Encoded(Opcode::kWait) + Encoded<uint64_t>(1) + stored, wait));
  uint8_t answer = 0;
  LS_RETURN_IF_ERROR(Receive(&answer, sizeof(answer), wait));
  if (answer != kStopWaiting) return Garbled("wait");

  LS_RETURN_IF_ERROR(Send(Encoded(Opcode::kGet) + stored, wait));
  uint64_t size = 0;
  LS_RETURN_IF_ERROR(Receive(&size, sizeof(size), wait));
  if (size > max_bytes) {
    return absl::FailedPreconditionError(
        absl::StrCat(name_, " has over ", max_bytes, " bytes under the key ", Quoted(key)));
  }
  std::string value(size, '\0');
  LS_RETURN_IF_ERROR(Receive(value.data(), value.size(), wait));
  return value;
}

absl::Status TcpStore::Send(std::string_view bytes, const Wait& wait) {
  while (!bytes.empty()) {
    LS_RETURN_IF_ERROR(wait.Until(socket_, POLLOUT));
    const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN && errno != EINTR) return Closed();
    if (sent > 0) bytes.remove_prefix(sent);
  }
  return absl::OkStatus();
}

absl::Status TcpStore::Receive(void* out, size_t bytes, const Wait& wait) {
  for (size_t done = 0; done < bytes;) {
    LS_RETURN_IF_ERROR(wait.Until(socket_, POLLIN));
    const ssize_t received = recv(socket_, static_cast<char*>(out) + done, bytes - done, 0);
    if (received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR)) return Closed();
    if (received > 0) done += received;
    if (done < bytes) LS_RETURN_IF_ERROR(wait.Check());
  }
  return absl::OkStatus();
}

absl::Status TcpStore::Closed() const {
  return absl::FailedPreconditionError(name_ + " closed the connection; has the trainer ended?");
}

absl::Status TcpStore::Garbled(const char* request) const {
  return absl::FailedPreconditionError(
      absl::StrCat(name_, " did not answer \"", request,
                   "\" as torch does; does another program have that port?"));
}

}  // namespace lockstep
