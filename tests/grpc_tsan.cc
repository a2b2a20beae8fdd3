// Shows ThreadSanitizer how the system's gRPC, which is not instrumented, orders its threads.
// Linked into a program, these definitions take the place of the libraries' own.
//
// It adds only what gRPC promises: a mutex orders its holders, an operation starts before its tag
// leaves a completion queue, a message is sent before it is read, and a server outlives its calls.

#include <dlfcn.h>
#include <grpc/grpc.h>
#include <grpcpp/support/server_callback.h>
#include <sanitizer/tsan_interface.h>

#include <span>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace {

// The next definition of the function that calls it.
template <typename Function>
[[gnu::noinline]] Function* Original() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, caller.dli_sname));
}

// For the length of a wait on a condition variable.
struct Unlocked {
  explicit Unlocked(absl::Mutex* mutex) : mutex(mutex) { __tsan_release(mutex); }
  ~Unlocked() { __tsan_acquire(mutex); }

  absl::Mutex* mutex;
};

char ended_calls;  // for its address

}  // namespace

void absl::Mutex::Lock() {
  static auto* const original = Original<void(Mutex*)>();
  original(this);
  __tsan_acquire(this);
}

void absl::Mutex::Unlock() {
  static auto* const original = Original<void(Mutex*)>();
  __tsan_release(this);
  original(this);
}

bool absl::Mutex::TryLock() {
  static auto* const original = Original<bool(Mutex*)>();
  const bool locked = original(this);
  if (locked) __tsan_acquire(this);
  return locked;
}

void absl::CondVar::Wait(Mutex* mu) {
  static auto* const original = Original<void(CondVar*, Mutex*)>();
  const Unlocked unlocked(mu);
  original(this, mu);
}

bool absl::CondVar::WaitWithTimeout(Mutex* mu, Duration timeout) {
  static auto* const original = Original<bool(CondVar*, Mutex*, Duration)>();
  const Unlocked unlocked(mu);
  return original(this, mu, timeout);
}

bool absl::CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  static auto* const original = Original<bool(CondVar*, Mutex*, Time)>();
  const Unlocked unlocked(mu);
  return original(this, mu, deadline);
}

grpc_call_error grpc_call_start_batch(grpc_call* call, const grpc_op* ops, size_t nops, void* tag,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_call_start_batch)>();
  for (const grpc_op& op : std::span(ops, nops)) {
    if (op.op != GRPC_OP_SEND_MESSAGE) continue;
    grpc_slice_buffer& message = op.data.send_message.send_message->data.raw.slice_buffer;
    for (grpc_slice& slice : std::span(message.slices, message.count)) {
      __tsan_release(GRPC_SLICE_START_PTR(slice));
    }
  }
  __tsan_release(tag);
  return original(call, ops, nops, tag, reserved);
}

// Inside a process, a message's reader gets the very bytes that were sent.
int grpc_byte_buffer_reader_peek(grpc_byte_buffer_reader* reader, grpc_slice** slice) {
  static auto* const original = Original<decltype(grpc_byte_buffer_reader_peek)>();
  const int found = original(reader, slice);
  if (found != 0) __tsan_acquire(GRPC_SLICE_START_PTR(**slice));
  return found;
}

grpc_event grpc_completion_queue_next(grpc_completion_queue* cq, gpr_timespec deadline,
                                      void* reserved) {
  static auto* const original = Original<decltype(grpc_completion_queue_next)>();
  const grpc_event event = original(cq, deadline, reserved);
  if (event.type == GRPC_OP_COMPLETE) __tsan_acquire(event.tag);
  return event;
}

void grpc_call_unref(grpc_call* call) {
  static auto* const original = Original<decltype(grpc_call_unref)>();
  __tsan_release(&ended_calls);
  original(call);
}

void grpc_server_destroy(grpc_server* server) {
  static auto* const original = Original<decltype(grpc_server_destroy)>();
  original(server);
  __tsan_acquire(&ended_calls);
}

// The libraries' versions of these two count references where the sanitizer cannot see it.
void absl::Status::UnrefNonInlined(uintptr_t rep) {
  if (RepToPointer(rep)->ref.fetch_sub(1, std::memory_order_acq_rel) == 1) delete RepToPointer(rep);
}

void grpc::internal::ServerCallbackCall::CallOnCancel(ServerReactor* reactor) {
  Ref();
  std::thread([this, reactor] {
    reactor->OnCancel();
    MaybeDone();
  }).detach();
}

// What the libraries do with their own memory reaches the sanitizer only through malloc and memcpy,
// without the atomics that make it safe. The one function copies a status that they have built.
extern "C" const char* __tsan_default_suppressions() {  // NOLINT(bugprone-reserved-identifier)
  return "race:grpc::internal::CallOpClientRecvStatus::FinishOp\n"
         "called_from_lib:libgrpc.so\n"
         "called_from_lib:libgrpc++.so\n"
         "called_from_lib:libgpr.so\n"
         "called_from_lib:libupb.so\n"
         "called_from_lib:libcrypto.so\n"
         "called_from_lib:libabsl_cord.so\n"
         "called_from_lib:libabsl_status.so\n"
         "called_from_lib:libabsl_time_zone.so\n"
         "called_from_lib:libabsl_graphcycles_internal.so\n";
}
