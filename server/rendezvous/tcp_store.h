// A client of PyTorch's TCPStore, the key-value server through which a trainer hands out its NCCL
// unique id. It speaks to both of torch's servers, libuv and legacy.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

struct addrinfo;

namespace lockstep {

// One thread at a time may use it. After a failure it can only be destroyed.
class TcpStore {
 public:
  // A wait fails with DEADLINE_EXCEEDED after `timeout`, and with CANCELLED once `abandoned` holds.
  struct Patience {
    std::chrono::seconds timeout;
    std::function<bool()> abandoned;
  };

  // Trainers ask us to join before their store listens, so this tries until it does.
  static absl::StatusOr<std::unique_ptr<TcpStore>> Connect(const std::string& host, int port,
                                                           const Patience& patience);
  TcpStore(const TcpStore&) = delete;
  TcpStore& operator=(const TcpStore&) = delete;
  ~TcpStore();

  // The store's constructor blocks its host until the whole world has been counted.
  absl::Status CountWorkers(int count, const Patience& patience);
  // Waits for a key, as torch's `store.get` spells it. A value past `max_bytes` is an error.
  absl::StatusOr<std::string> Get(const std::string& key, size_t max_bytes,
                                  const Patience& patience);

 private:
  class Wait;

  explicit TcpStore(std::string name) : name_(std::move(name)) {}

  absl::Status Dial(const addrinfo& address, const Wait& wait);
  absl::Status Send(std::string_view bytes, const Wait& wait);
  absl::Status Receive(void* out, size_t bytes, const Wait& wait);
  absl::Status Closed() const;
  absl::Status Garbled(const char* request) const;

  const std::string name_;  // for messages
  int socket_ = -1;
};

}  // namespace lockstep
