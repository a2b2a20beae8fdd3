#include "runtime/parallel/gloo_collectives.h"

#include <gloo/rendezvous/context.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>
#include <pthread.h>

#include <algorithm>
#include <future>
#include <map>

namespace lockstep {
namespace {

// When Gloo connects, each rank sets as many keys as the others, and reads one only after setting
// its own of that kind. So a set can be an all-gather.
class GroupStore final : public gloo::rendezvous::Store {
 public:
  explicit GroupStore(Group& group) : group_(group) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    const auto all = group_.AllGather(std::pair(key, data));
    if (!all.ok()) throw std::runtime_error(std::string(all.status().message()));
    values_.insert(all->begin(), all->end());
  }
  std::vector<char> get(const std::string& key) override { return values_.at(key); }
  using Store::wait;
  void wait(const std::vector<std::string>& /*keys*/) override {}

 private:
  Group& group_;
  std::map<std::string, std::vector<char>> values_;
};

// Gloo's I/O thread spins while another thread has a connection's lock. Woken by a send, it would
// preempt the sender, which has that lock, and spin for a whole time slice. It inherits its policy
// from the thread that starts it, and a batch thread preempts no other.
std::shared_ptr<gloo::transport::Device> MakeTransport(const std::string& address) {
  const auto make = [&] {
    const sched_param no_priority{};
    pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
    return gloo::transport::tcp::CreateDevice(address.c_str());
  };
  return std::async(std::launch::async, make).get();
}

class GlooCollectives final : public Collectives {
 public:
  explicit GlooCollectives(Group& group)
      : context_(group.rank(), group.size()), timeout_(group.options().timeout) {
    context_.setTimeout(timeout_);
    auto device = MakeTransport(group.options().address);
    GroupStore store(group);
    context_.connectFullMesh(store, device);
  }

  void Exchange(std::span<const Transfer> sends, std::span<const Transfer> receives) override {
    if (!fault_.ok()) return;
    try {
      Run(sends, receives);
    } catch (const std::exception& error) {
      fault_ = absl::UnavailableError(
          absl::StrCat("an exchange with rank ", peer_, " failed: ", error.what()));
    }
  }

  absl::Status Fault() override { return fault_; }

 private:
  using Pending = std::vector<std::pair<int, std::unique_ptr<gloo::transport::UnboundBuffer>>>;

  void Run(std::span<const Transfer> sends, std::span<const Transfer> receives) {
    const auto deadline = std::chrono::steady_clock::now() + timeout_;
    std::vector<void*> to_self;
    Pending incoming, outgoing;
    // A slot pairs a send with its receive.
    std::vector<uint64_t> slots(context_.size);
    for (const auto& [peer, data, bytes] : receives) {
      if (bytes == 0) continue;
      peer_ = peer;
      if (peer == context_.rank) {
        to_self.push_back(data);
      } else {
        incoming.emplace_back(peer, context_.createUnboundBuffer(data, bytes))
            .second->recv(peer, slots[peer]++);
      }
    }
    std::ranges::fill(slots, 0);
    for (const auto& [peer, data, bytes] : sends) {
      if (bytes == 0) continue;
      peer_ = peer;
      if (peer == context_.rank) {
        std::memcpy(to_self.at(slots[peer]++), data, bytes);
      } else {
        outgoing.emplace_back(peer, context_.createUnboundBuffer(data, bytes))
            .second->send(peer, slots[peer]++);
      }
    }
    const auto left = [&] {
      using std::chrono::milliseconds;
      return std::max(milliseconds(1),
                      duration_cast<milliseconds>(deadline - std::chrono::steady_clock::now()));
    };
    for (const auto& [peer, buffer] : incoming) {
      peer_ = peer;
      buffer->waitRecv(left());
    }
    for (const auto& [peer, buffer] : outgoing) {
      peer_ = peer;
      buffer->waitSend(left());
    }
  }

  gloo::rendezvous::Context context_;
  const std::chrono::seconds timeout_;
  int peer_ = 0;  // that it is busy with
  absl::Status fault_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> ConnectGloo(Group& group) {
  try {
    return std::make_unique<GlooCollectives>(group);
  } catch (const std::exception& error) {
    return absl::UnavailableError(absl::StrCat("Gloo cannot connect the ranks: ", error.what()));
  }
}

}  // namespace lockstep
