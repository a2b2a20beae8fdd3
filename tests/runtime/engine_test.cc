// The engine on the reference backend, where a test can hold a step or break the device.

#include "runtime/engine/engine.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <semaphore.h>

#include <future>

#include "kernels/reference/reference.h"
#include "runtime/engine/random.h"
#include "tests/runtime/dummy_model.h"

namespace lockstep {
namespace {

// POSIX's, whose waits ThreadSanitizer understands.
class Semaphore {
 public:
  explicit Semaphore(int count) { sem_init(&semaphore_, 0, count); }
  void acquire() { sem_wait(&semaphore_); }
  void release(int count = 1) {
    for (int i = 0; i < count; ++i) sem_post(&semaphore_);
  }

 private:
  sem_t semaphore_{};
};

// Each step ends only when the test allows it.
struct SteppedDevice : HostDevice {
  explicit SteppedDevice(bool queues) : queues(queues) {}
  bool Queues() const override { return queues; }
  absl::Status Synchronize() override {
    allowed.acquire();
    return broken ? absl::InternalError("an illegal address") : absl::OkStatus();
  }

  const bool queues;
  Semaphore allowed{1};  // the one that ends loading
  std::atomic<bool> broken = false;
};

struct Recorder : Sink {
  absl::Status Deliver(const Delta& delta) override {
    tokens.insert(tokens.end(), delta.token_ids.begin(), delta.token_ids.end());
    logprobs.insert(logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
    endings += delta.finish_reason != FinishReason::kNone;
    delivered.release();
    return absl::OkStatus();
  }
  // A second call throws.
  void Close(absl::Status status) override { closed.set_value(std::move(status)); }
  absl::StatusCode Wait() { return closed.get_future().get().code(); }

  std::vector<int32_t> tokens;
  std::vector<float> logprobs;
  int endings = 0;
  Semaphore delivered{0};
  std::promise<absl::Status> closed;
};

// The parameter says whether the engine overlaps its steps, as it does on a GPU.
class EngineTest : public testing::TestWithParam<bool> {
 protected:
  void SetUp() override {
    auto device = std::make_unique<SteppedDevice>(GetParam());
    device_ = device.get();
    auto backend = std::make_unique<Backend>(
        Backend::Parts{std::move(device), std::make_unique<ReferenceOps>(Arithmetic::kFma),
                       std::make_unique<ReferencePacker>()});
    engine_.emplace(DummyModel(std::move(backend), {.block_size = 4, .num_kv_blocks = 16}),
                    EngineOptions{.max_queued_seqs = 8},
                    [this](const absl::Status& status) { fault_.set_value(status); });
  }

  void RunFreely() { device_->allowed.release(1 << 16); }

  // With no max_tokens the sample needs every block of the cache.
  Ticket Submit(Recorder& recorder, std::optional<int> max_tokens = {}) {
    const SamplingParams sampling{.max_tokens = max_tokens, .seed = 7};
    return *engine_->Submit(GenerateRequest{.id = "any", .prompt = {1, 2, 3}, .sampling = sampling},
                            recorder);
  }

  static int StepsInFlight() { return GetParam() ? 2 : 1; }

  SteppedDevice* device_ = nullptr;
  std::promise<absl::Status> fault_;
  std::optional<Engine> engine_;
};

INSTANTIATE_TEST_SUITE_P(OverlapScheduling, EngineTest, testing::Bool());

TEST_P(EngineTest, ARequestJoinsOneThatIsRunning) {
  Recorder first, second;
  Submit(first);
  device_->allowed.release();
  first.delivered.acquire();
  Submit(second, 2);
  device_->allowed.release(StepsInFlight() + 2);
  EXPECT_EQ(second.Wait(), absl::StatusCode::kOk);
  RunFreely();
  EXPECT_EQ(first.Wait(), absl::StatusCode::kOk);
  EXPECT_THAT(second.tokens, testing::ElementsAre(first.tokens[0], first.tokens[1]));
}

TEST_P(EngineTest, PreemptedSamplesGiveTheSameBitsOnce) {
  Recorder recorders[4];
  for (Recorder& recorder : recorders) Submit(recorder);
  RunFreely();
  for (Recorder& recorder : recorders) {
    EXPECT_EQ(recorder.Wait(), absl::StatusCode::kOk);
    EXPECT_EQ(recorder.tokens.size(), 61);
    EXPECT_EQ(recorder.logprobs, recorders[0].logprobs);
  }
}

TEST_P(EngineTest, CancellingAtAnyMomentClosesOnceAndFreesTheBlocks) {
  RunFreely();
  for (int trial = 0; trial < 200; ++trial) {
    Recorder recorder;
    const Ticket ticket = Submit(recorder, 3);
    for (int step = 0; step < trial % 4; ++step) recorder.delivered.acquire();
    engine_->Cancel(ticket);
    EXPECT_THAT(recorder.Wait(),
                testing::AnyOf(absl::StatusCode::kOk, absl::StatusCode::kCancelled));
  }
  EXPECT_EQ(engine_->stats().held_blocks, 0);
}

TEST_P(EngineTest, AbortRacingWithCompletionGivesOneEndingAndLeaksNoBlock) {
  RunFreely();
  for (int trial = 0; trial < 500; ++trial) {
    Recorder recorder;
    Submit(recorder, 3);
    for (int step = 0; step < trial % 4; ++step) recorder.delivered.acquire();
    std::thread other([&] { engine_->Abort("any"); });
    engine_->Abort("any");
    other.join();
    EXPECT_EQ(recorder.Wait(), absl::StatusCode::kOk);
    EXPECT_EQ(recorder.endings, 1);
    EXPECT_EQ(engine_->stats().held_blocks, 0);
  }
}

TEST_P(EngineTest, ACancelledRequestTakesNoPartInTheNextStep) {
  Recorder recorder;
  const Ticket ticket = Submit(recorder);
  while (engine_->stats().held_blocks == 0) std::this_thread::yield();
  engine_->Cancel(ticket);
  device_->allowed.release(StepsInFlight());  // Another step would never end.
  EXPECT_EQ(recorder.Wait(), absl::StatusCode::kCancelled);
  EXPECT_EQ(engine_->stats().held_blocks, 0);
}

TEST_P(EngineTest, AFullQueueRefusesWithoutWaitingForTheStep) {
  Recorder recorders[8], late;
  for (Recorder& recorder : recorders) Submit(recorder, 1);
  const absl::Status refusal = engine_->Submit(ScoreRequest{{1, 2}}, late).status();
  EXPECT_THAT(refusal.ToString(), testing::HasSubstr("--max-queued-seqs is 8"));
  RunFreely();
  for (Recorder& recorder : recorders) recorder.Wait();
  Submit(late, 1);
  EXPECT_EQ(late.Wait(), absl::StatusCode::kOk);
}

TEST_P(EngineTest, DrainingRefusesNewRequestsAndFinishesTheOthers) {
  Recorder recorder, late;
  Submit(recorder, 5);
  std::promise<void> idle;
  engine_->Drain([&] { idle.set_value(); });
  EXPECT_TRUE(absl::IsUnavailable(engine_->Submit(ScoreRequest{{1, 2}}, late).status()));
  RunFreely();
  idle.get_future().wait();
  EXPECT_EQ(recorder.tokens.size(), 5);
  engine_->Stop();
}

TEST_P(EngineTest, ManyThreadsSubmitCancelAndReadTheStatisticsAtOnce) {
  RunFreely();
  std::vector<std::jthread> clients(6);
  for (std::jthread& client : clients) {
    client = std::jthread([&] {
      for (int turn = 0; turn < 30; ++turn) {
        Recorder recorder;
        const Ticket ticket = Submit(recorder, 1 + turn);
        if (turn % 3 == 0) engine_->Cancel(ticket);
        EXPECT_LE(engine_->stats().held_blocks, 16);
        if (recorder.Wait() != absl::StatusCode::kOk) continue;
        EXPECT_EQ(recorder.tokens.size(), 1 + turn);
      }
    });
  }
  clients.clear();
  EXPECT_EQ(engine_->stats().held_blocks, 0);
}

TEST_P(EngineTest, ADeviceFaultEndsEveryRequestAndRefusesMore) {
  Recorder recorder, late;
  device_->broken = true;
  Submit(recorder);
  RunFreely();
  EXPECT_EQ(recorder.Wait(), absl::StatusCode::kUnavailable);
  EXPECT_THAT(fault_.get_future().get().ToString(), testing::HasSubstr("an illegal address"));
  EXPECT_TRUE(absl::IsUnavailable(engine_->Submit(ScoreRequest{{1, 2}}, late).status()));
}

// The first block of Philox4x32-10's published test vectors. Seeds are part of the numerics.
TEST(RandomWord, IsPhiloxOfTheSeedAndPosition) {
  EXPECT_EQ(RandomWord(0, 0), 0x6627e8d5e169c58d);
  EXPECT_NE(RandomWord(0, 1), RandomWord(1, 0));
}

}  // namespace
}  // namespace lockstep
