#include "server/api/workers.h"

// clang-format off
#include <utility>  // Boost 1.74 forgets it.
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
// clang-format on

#include "base/mutex.h"

namespace lockstep {
namespace {

constexpr int kThreads = 4;
constexpr size_t kSmallBytes = 16 << 10;  // Tokenising it takes about a millisecond.

}  // namespace

struct Workers::Pools {
  // Work can end, and let the pools be destroyed, before the call that posted it has returned.
  Mutex posting;
  boost::asio::thread_pool small{1};
  boost::asio::thread_pool large{kThreads};
};

Workers::Workers() : pools_(std::make_unique<Pools>()) {}

Workers::~Workers() {
  pools_->large.join();  // First, as it may hand work to the other.
  pools_->small.join();
  const MutexLock last_post(pools_->posting);
}

void Workers::Run(size_t bytes, std::function<void()> work) {
  bytes <= kSmallBytes ? work() : HandOff(bytes, std::move(work));
}

void Workers::HandOff(size_t bytes, std::function<void()> work) {
  const MutexLock posting(pools_->posting);
  boost::asio::post(bytes <= kSmallBytes ? pools_->small : pools_->large, std::move(work));
}

}  // namespace lockstep
