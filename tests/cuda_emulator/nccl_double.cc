#include "tests/cuda_emulator/nccl_double.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace lockstep::emulator {
namespace {

using cuda::nccl::Comm;
using cuda::nccl::Result;
using cuda::nccl::Type;
using cuda::nccl::UniqueId;

enum class Kind : uint8_t { kPointToPoint, kBroadcast, kAllReduce };

// What the two ends of a transfer must agree on.
struct Header {
  Kind kind;
  Type type;
  size_t count;
  int capture;

  bool operator==(const Header&) const = default;
  size_t bytes() const {
    return count * (type == Type::kUint8 ? 1 : type == Type::kFloat32 ? 4 : 2);
  }
  std::string Text() const {
    return absl::StrFormat("kind %d, type %d, count %d, capture %d", kind, type, count, capture);
  }
};

struct Op {
  bool sends;
  int peer;
  void* data;
  Header header;
};

bool Write(int socket, const void* data, size_t bytes) {
  return std::cmp_equal(send(socket, data, bytes, MSG_NOSIGNAL), bytes);
}

bool Read(int socket, void* data, size_t bytes) {
  return bytes == 0 || std::cmp_equal(recv(socket, data, bytes, MSG_WAITALL), bytes);
}

// Each rank listens on an abstract socket that the id names, and connects to all, itself included.
class Mesh {
 public:
  Mesh(const UniqueId& id, int rank, int size, bool blocking)
      : name_(id.bytes, 32), rank_(rank), blocking_(blocking), to_(size, -1), from_(size, -1) {
    const sockaddr_un address = AddressOf(rank);
    if (bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
        listen(listener_, size) != 0) {
      Fail(Result::kInvalidUsage, "two processes have one rank");
    }
  }

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(to_.size()); }

  Result State() {
    if (state_ == Result::kInProgress) Connect();
    unsettled_ = state_ == Result::kInProgress;
    return state_;
  }

  // What a call returns. A nonblocking one is in progress until it has been polled.
  Result Returned() {
    while (blocking_ && State() == Result::kInProgress) usleep(1000);
    unsettled_ = !blocking_;
    return blocking_ ? state_ : Result::kInProgress;
  }

  void Check(const Op& op, const NcclStream& stream) {
    if (unsettled_) Fail(Result::kInvalidUsage, "the last call is still in progress");
    if (op.peer < 0 || op.peer >= size()) Fail(Result::kInvalidUsage, "there is no such rank");
    if (!stream.Owns(op.data, op.header.bytes())) Fail(Result::kInvalidUsage, "a stray buffer");
  }

  bool Silent(int peer) const {
    pollfd socket{from_[peer], POLLIN, 0};
    return state_ == Result::kSuccess && poll(&socket, 1, 0) == 0;
  }

  void Run(const std::vector<Op>& ops) {
    if (state_ != Result::kSuccess) return;
    std::map<int, std::jthread> senders;
    for (const Op& first : ops) {
      if (!first.sends || senders.contains(first.peer)) continue;
      // The first header leaves before a receive can fail and shut the sockets, so that both ends
      // of a mismatched swap name the mismatch.
      Write(to_[first.peer], &first.header, sizeof(Header));
      senders[first.peer] = std::jthread([&, first = &first] {
        for (const Op& op : ops) {
          if (!op.sends || op.peer != first->peer) continue;
          if (&op == first || Write(to_[op.peer], &op.header, sizeof(Header))) {
            Write(to_[op.peer], op.data, op.header.bytes());
          }
        }
      });
    }
    for (const Op& op : ops) {
      if (!op.sends && state_ == Result::kSuccess) Receive(op);
    }
  }

  void Close() {
    Fail(Result::kInvalidUsage, "the communicator was aborted");
    for (const std::vector<int>& sockets : {to_, from_, {listener_}}) {
      std::ranges::for_each(sockets, close);
    }
  }

  static thread_local std::string last_error;

 private:
  sockaddr_un AddressOf(int rank) const {
    sockaddr_un address{.sun_family = AF_UNIX};
    std::ranges::copy(absl::StrFormat("nccl-double-%s-%d", name_, rank), address.sun_path + 1);
    return address;
  }

  void Connect() {
    for (int peer = 0; peer < size(); ++peer) {
      if (to_[peer] >= 0) continue;
      const sockaddr_un address = AddressOf(peer);
      to_[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      const int hello[] = {rank_, size()};
      if (connect(to_[peer], reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
          !Write(to_[peer], hello, sizeof(hello))) {
        close(std::exchange(to_[peer], -1));
      }
    }
    for (int peer = 0; (peer = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      int hello[2] = {};
      if (!Read(peer, hello, sizeof(hello)) || hello[1] != size()) {
        close(peer);
        return Fail(Result::kInvalidUsage, "the ranks differ in their number");
      }
      from_.at(hello[0]) = peer;
    }
    if (std::ranges::min(to_) >= 0 && std::ranges::min(from_) >= 0) state_ = Result::kSuccess;
  }

  void Receive(const Op& op) {
    Header theirs = op.header;
    const bool heard = Read(from_[op.peer], &theirs, sizeof(theirs));
    if (heard && theirs != op.header) {
      return Fail(Result::kInvalidUsage,
                  absl::StrFormat("rank %d sent %s, and rank %d expected %s", op.peer,
                                  theirs.Text(), rank_, op.header.Text()));
    }
    if (!heard || !Read(from_[op.peer], op.data, op.header.bytes())) {
      Fail(Result::kRemoteError, absl::StrFormat("rank %d has gone", op.peer));
    }
  }

  void Fail(Result result, const std::string& why) {
    if (state_ != Result::kSuccess && state_ != Result::kInProgress) return;
    state_ = result;
    last_error = why;
    for (const int socket : to_) shutdown(socket, SHUT_RDWR);
  }

  const std::string name_;
  const int rank_;
  const bool blocking_;
  const int listener_ = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  std::vector<int> to_, from_;
  Result state_ = Result::kInProgress;
  bool unsettled_ = false;
};

thread_local std::string Mesh::last_error;

// Queued work keeps it alive after an abort.
std::shared_ptr<Mesh>& MeshOf(Comm* comm) {
  return *reinterpret_cast<std::shared_ptr<Mesh>*>(comm);
}

struct OpenGroup {
  bool open = false;
  std::shared_ptr<Mesh> mesh;
  NcclStream* stream = nullptr;
  std::vector<Op> ops;
};
thread_local OpenGroup group;

Result GetUniqueId(UniqueId* id) {
  std::random_device random;
  std::ranges::generate(id->bytes, [&] { return static_cast<char>('a' + random() % 26); });
  return Result::kSuccess;
}

Result Init(Comm** comm, int size, UniqueId id, int rank, cuda::nccl::Config* config) {
  const auto mesh = std::make_shared<Mesh>(id, rank, size, config->blocking != 0);
  *comm = reinterpret_cast<Comm*>(new std::shared_ptr<Mesh>(mesh));
  return mesh->Returned();
}

Result GetAsyncError(Comm* comm, Result* error) {
  *error = MeshOf(comm)->State();
  return Result::kSuccess;
}

Result Abort(Comm* comm) {
  MeshOf(comm)->Close();
  delete &MeshOf(comm);
  return Result::kSuccess;
}

Result GroupStart() {
  group = {.open = true};
  return Result::kSuccess;
}

Result GroupEnd() {
  const OpenGroup ended = std::exchange(group, {});
  if (ended.ops.empty()) return ended.open ? Result::kSuccess : Result::kInvalidUsage;
  ended.stream->Communicate([ended] { ended.mesh->Run(ended.ops); }, nullptr);
  return ended.mesh->Returned();
}

// Outside a group, two ranks that send to each other would wait for ever.
template <bool kSends, typename Pointer>
Result PointToPoint(Pointer data, size_t count, Type type, int peer, Comm* comm, void* stream) {
  if (!group.open) return Result::kInvalidUsage;
  group.mesh = MeshOf(comm);
  group.stream = static_cast<NcclStream*>(stream);
  const Header header{Kind::kPointToPoint, type, count, group.stream->capture()};
  group.mesh->Check(group.ops.emplace_back(Op{kSends, peer, const_cast<void*>(data), header}),
                    *group.stream);
  return Result::kSuccess;
}

// The root's data goes to the others. Ours are all in place, and the one sum is of zeros.
Result FromRoot(Kind kind, void* data, size_t count, Type type, int root, Comm* comm,
                void* opaque) {
  const std::shared_ptr<Mesh> mesh = MeshOf(comm);
  auto& stream = *static_cast<NcclStream*>(opaque);
  const bool is_root = mesh->rank() == root;
  std::vector<Op> calls, answers;
  for (int peer = 0; peer < mesh->size(); ++peer) {
    if (is_root == (peer == root)) continue;
    const Header header{kind, type, count, stream.capture()};
    // The others speak first, so that the root waits for them, as on a GPU.
    calls.push_back({!is_root, peer, data, {kind, type, 0, stream.capture()}});
    mesh->Check(answers.emplace_back(Op{is_root, peer, data, header}), stream);
  }
  if (!is_root) mesh->Run(std::exchange(calls, {}));
  const auto work = [=] {
    mesh->Run(calls);
    mesh->Run(answers);
  };
  stream.Communicate(work, [=] {
    return std::ranges::any_of(answers, [&](const Op& op) { return mesh->Silent(op.peer); });
  });
  return mesh->Returned();
}

Result Broadcast(const void*, void* data, size_t count, Type type, int root, Comm* comm,
                 void* stream) {
  return FromRoot(Kind::kBroadcast, data, count, type, root, comm, stream);
}

Result AllReduce(const void*, void* data, size_t count, Type type, cuda::nccl::Reduction,
                 Comm* comm, void* stream) {
  return FromRoot(Kind::kAllReduce, data, count, type, 0, comm, stream);
}

}  // namespace

const cuda::nccl::Library& NcclDouble() {
  static const cuda::nccl::Library library{
      .api = {GetUniqueId, Init, GetAsyncError, Abort, GroupStart, GroupEnd,
              PointToPoint<true, const void*>, PointToPoint<false, void*>, Broadcast, AllReduce,
              [](Result) { return "the double refuses"; },
              [](Comm*) { return Mesh::last_error.c_str(); }}};
  return library;
}

}  // namespace lockstep::emulator
