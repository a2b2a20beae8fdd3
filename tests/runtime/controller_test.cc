// The controller over a real engine, on the reference backend.

#include "runtime/control/controller.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <deque>
#include <future>
#include <random>
#include <set>

#include "base/log.h"
#include "kernels/reference/reference.h"
#include "tests/runtime/dummy_model.h"

namespace lockstep {
namespace {

using testing::HasSubstr;

// The model's tensors are dealt into groups, and each group takes its values from a number.
constexpr int kGroups = 3;
using Groups = std::set<int>;
using GroupValues = std::array<int, kGroups>;
constexpr std::chrono::hours kIdleLimit(1);

Groups AllGroups() { return {0, 1, 2}; }

enum class Mishap : uint8_t { kNone, kRefused, kTorn };

class GroupSource final : public TensorSource {
 public:
  GroupSource(const TensorTable& table, const Groups& groups, const GroupValues& values,
              Mishap mishap)
      : torn_(mishap == Mishap::kTorn) {
    int64_t offset = 0;
    for (int i = 0; i < std::ssize(table.slots); ++i) {
      if (!groups.contains(i % kGroups)) continue;
      const Slot& slot = table.slots[i];
      StoredTensor& tensor = tensors_[slot.name];
      tensor = {.dtype = "F32", .bytes = 4 * slot.size(), .file_offset = offset};
      for (const Extent& extent : table.entries.at(slot.name).shape) {
        tensor.shape.push_back(extent.size);
      }
      seeds_[offset] = 1000 * values[i % kGroups] + i;
      offset += tensor.bytes;
    }
    if (mishap == Mishap::kRefused) tensors_["stranger"] = {"F32", {1}, 4, 0, offset};
  }

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return true; }

  absl::Status Read(const StoredTensor& tensor, int64_t, std::span<std::byte> out) const override {
    if (torn_ && tensor.file_offset > 0) return absl::DataLossError("the client has died");
    std::mt19937 random(seeds_.at(tensor.file_offset));
    std::vector<float> values(out.size() / 4);
    for (float& value : values) value = std::uniform_real_distribution(-1.0f, 1.0f)(random);
    std::ranges::copy(std::as_bytes(std::span(values)), out.begin());
    return absl::OkStatus();
  }

 private:
  const bool torn_;
  TensorMap tensors_;
  std::map<int64_t, int> seeds_;  // by offset
};

struct Probe : Sink {
  absl::Status Deliver(const Delta& delta) override {
    logprobs.insert(logprobs.end(), delta.logprobs.begin(), delta.logprobs.end());
    if (delta.weights != nullptr && !delta.logprobs.empty()) labels.push_back(*delta.weights);
    cached_tokens = delta.cached_tokens;
    finish_reason = delta.finish_reason;
    if (on_delta) std::exchange(on_delta, nullptr)();
    return absl::OkStatus();
  }
  void Close(absl::Status) override { closing.set_value(); }
  bool closed() const { return end.wait_for(std::chrono::seconds(0)) == std::future_status::ready; }

  std::function<void()> on_delta;  // for the first
  std::vector<float> logprobs;
  std::vector<WeightIdentity> labels;
  int cached_tokens = 0;
  FinishReason finish_reason = FinishReason::kNone;
  std::promise<void> closing;
  std::future<void> end = closing.get_future();
};

bool Stays() { return false; }

struct Controlled {
  Controlled()
      : engine(DummyModel(std::make_unique<ReferenceBackend>(Arithmetic::kFma),
                          {.block_size = 4, .num_kv_blocks = 64}),
               {}, [](const absl::Status& fault) { ADD_FAILURE() << fault; }),
        controller(engine, {.idle_limit = kIdleLimit, .now = [this] { return now.load(); }}) {}

  absl::StatusOr<std::optional<WeightIdentity>> Write(const WeightUpdate& update,
                                                      const Groups& groups,
                                                      const GroupValues& values = {},
                                                      Mishap mishap = Mishap::kNone) {
    const auto write = [&](Executor& executor, const AdmitPlan& admit) {
      const GroupSource source(executor.worker().table(), groups, values, mishap);
      return executor.WriteWeights(source, {.partial = true, .admit = admit});
    };
    return controller.Write(update, write, Stays);
  }

  absl::Status Submit(Probe& probe, int max_tokens = 2) {
    const SamplingParams sampling{.max_tokens = max_tokens, .seed = 7, .ignore_eos = true};
    return engine.Submit(GenerateRequest{.prompt = {1, 2, 3, 4, 5, 6}, .sampling = sampling}, probe)
        .status();
  }

  // Leaves the sample unfinished, under that holder's pause.
  void KeepInFlight(Probe& probe, const std::string& holder) {
    ASSERT_EQ(controller.Pause(holder, PauseMode::kKeep, Stays), absl::OkStatus());
    probe.on_delta = [this] {
      engine.Set({.flow = Regime::Flow::kStop, .weights = engine.model().identity});
    };
    ASSERT_EQ(Submit(probe, 50), absl::OkStatus());
    ASSERT_EQ(controller.Resume(holder), absl::OkStatus());
    while (engine.condition().flow != Regime::Flow::kStop) std::this_thread::yield();
    ASSERT_EQ(controller.Pause(holder, PauseMode::kKeep, Stays), absl::OkStatus());
  }

  // Returns once the wait has looked at the engine and gone on.
  std::future<absl::Status> StartWait(const std::string& holder) {
    const auto looks = std::make_shared<std::atomic<int>>(0);
    std::future<absl::Status> wait = std::async(std::launch::async, [=, this] {
      return controller.Pause(holder, PauseMode::kWait, [looks] { return ++*looks < 0; });
    });
    while (*looks < 2 && wait.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready) {
    }
    return wait;
  }

  void Elapse(Controller::Clock::duration time) {
    now = now.load() + time;
    controller.CheckSilence();
  }

  std::atomic<Controller::Clock::time_point> now{};
  Engine engine;
  Controller controller;
};

// What the controller should do, with no engine, no threads and no bytes.
struct SimpleController {
  bool ready() const { return !asleep && owed.empty(); }
  bool runs() const { return ready() && holders.empty() && !open; }

  void Fail() {
    owed.merge(written);
    written.clear();
    open.reset();
  }

  void Commit(const std::string& name) {
    version = name;
    open.reset();
    written.clear();
    partly_updated = false;
  }

  bool Write(const WeightUpdate& update, const Groups& groups, const GroupValues& sent,
             Mishap mishap) {
    const bool lone = update.transaction.empty();
    const bool admitted =
        lone ? groups == AllGroups() || (!open && std::ranges::includes(groups, owed))
             : open == update.transaction;
    if (!admitted) return false;
    if (lone ? mishap != Mishap::kRefused : mishap != Mishap::kNone) Fail();
    if (mishap == Mishap::kTorn) owed.insert(groups.begin(), groups.end());
    if (mishap != Mishap::kNone) return false;
    for (const int group : groups) {
      values[group] = sent[group];
      owed.erase(group);
      written.insert(group);
    }
    partly_updated = true;
    if (lone) Commit(update.version);
    return true;
  }

  std::set<std::string> holders;
  std::optional<std::string> open;
  Groups written, owed;
  GroupValues values{};
  std::string version;
  bool partly_updated = false;
  bool asleep = false;
};

// Makes one random call on both, and says what it was.
std::string CallBoth(Controlled& real, SimpleController& simple, const std::string& version,
                     std::mt19937& random) {
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  Controller& controller = real.controller;
  const std::string holder = below(2) == 0 ? "" : "other";
  const std::string id =
      simple.open && below(5) > 0 ? *simple.open : std::string(1, "xy"[below(2)]);
  const auto agree = [](const char* call, const absl::Status& status, bool expected) {
    EXPECT_EQ(status.ok(), expected) << call << ": " << status;
    return absl::StrCat(call, expected ? "" : " fails");
  };

  const int choice = below(24);
  if (choice < 9) {
    Groups groups = below(3) == 0 ? AllGroups() : Groups{below(kGroups), below(kGroups)};
    const GroupValues values = {below(2), below(2), below(2)};
    const Mishap mishap = below(5) > 0 ? Mishap::kNone : static_cast<Mishap>(1 + below(2));
    const bool part = below(8) < (simple.open ? 7 : 1);
    const WeightUpdate update{part ? id : "", part ? "" : version};
    return agree(part ? "part" : "lone update", real.Write(update, groups, values, mishap).status(),
                 simple.Write(update, groups, values, mishap));
  }
  if (choice < 11) {
    simple.Fail();
    simple.open = id;
    return agree("begin", controller.BeginUpdate(id, Stays), true);
  }
  if (choice < 14) {
    const bool partial = below(2) == 0;
    const bool ok =
        simple.open == id && simple.owed.empty() && (partial || simple.written == AllGroups());
    if (ok) simple.Commit(version);
    return agree("commit", controller.CommitUpdate(id, {version, partial}, Stays).status(), ok);
  }
  if (choice == 14 && below(2) == 0) {
    if (simple.open == id) simple.Fail();
    return agree("abort", controller.AbortUpdate(id, Stays), true);
  }
  if (choice == 14) {
    real.Elapse(kIdleLimit);
    // The watchdog's thread may have taken the turn from that check.
    while (controller.state().open_update) controller.CheckSilence();
    const bool expires = simple.open.has_value();
    simple.Fail();
    return expires ? "timeout" : "silence";
  }
  if (choice == 15) {
    simple.holders.insert(holder);
    return agree("pause", controller.Pause(holder, PauseMode::kKeep, Stays), true);
  }
  if (choice < 20) {
    const bool ok = !holder.empty() || !simple.partly_updated;
    if (ok) simple.holders.erase(holder);
    return agree("resume", controller.Resume(holder), ok);
  }
  if (choice == 20) {
    const bool ok = !simple.open && simple.owed.empty();
    if (ok) simple.version = version;
    return agree("relabel", controller.Relabel(version, Stays).status(), ok);
  }
  if (choice == 21 && below(2) == 0) {
    const bool discard = below(3) == 0;
    if (discard) {
      simple.Fail();
      simple.owed = AllGroups();
      simple.partly_updated = false;
    }
    simple.asleep = true;
    return agree(discard ? "discard" : "sleep", controller.Sleep(discard, Stays), true);
  }
  simple.asleep = false;
  return agree("wake", controller.Maintain(&Executor::Wake, Stays), true);
}

class ControllerTest : public testing::Test {
 protected:
  static void SetUpTestSuite() { SetLogSource("", /*quiet=*/true); }

  std::deque<Probe> probes;  // outlive the engine
  Controlled real;
  Controller& controller = real.controller;
};

// The hash and the log-probs of an engine that has only ever had those weights.
std::pair<std::string, std::vector<float>> ColdStart(const GroupValues& values) {
  Probe probe;
  Controlled cold;
  const std::string hash = cold.Write({}, AllGroups(), values).value()->hash;
  EXPECT_EQ(cold.Submit(probe), absl::OkStatus());
  probe.end.wait();
  return {hash, probe.logprobs};
}

TEST_F(ControllerTest, RandomCallsAgreeWithASimpleModelAndNoStepRunsOnUncommittedWeights) {
  std::mt19937 random(1);
  std::map<GroupValues, std::pair<std::string, std::vector<float>>> cold;
  std::map<std::string, int> seen;
  SimpleController simple{.version = "start"};
  ASSERT_TRUE(real.Write({.version = "start"}, AllGroups()).ok());

  for (int turn = 0; turn < 4000 && !HasFailure(); ++turn) {
    const double steps = real.engine.stats().step_tokens.sum;
    const std::string call = CallBoth(real, simple, absl::StrCat("v", turn), random);
    SCOPED_TRACE(absl::StrCat("turn ", turn, ": ", call));
    ++seen[call];
    ASSERT_EQ(real.engine.Sync(), absl::OkStatus());
    const Controller::State state = controller.state();
    EXPECT_THAT(state.pause_holders, testing::ElementsAreArray(simple.holders));
    EXPECT_EQ(state.open_update, simple.open);
    EXPECT_EQ(state.weights != nullptr ? state.weights->version : "",
              simple.owed.empty() ? simple.version : "");
    EXPECT_EQ(controller.Health().ok(), simple.ready());

    ASSERT_EQ(real.Submit(probes.emplace_back()).ok(), simple.ready());
    if (!simple.ready()) probes.pop_back();
    if (!simple.runs()) {
      // A step would have run between these.
      ASSERT_TRUE(real.engine.Sync().ok() && real.engine.Sync().ok());
      EXPECT_EQ(real.engine.stats().step_tokens.sum, steps);
      continue;
    }
    if (!cold.contains(simple.values)) cold[simple.values] = ColdStart(simple.values);
    const auto& [hash, logprobs] = cold[simple.values];
    for (Probe& probe : probes) {
      probe.end.wait();
      EXPECT_THAT(probe.labels, testing::ElementsAre(WeightIdentity{simple.version, hash}));
      EXPECT_EQ(probe.logprobs, logprobs);
    }
    ASSERT_EQ(real.engine.Sync(), absl::OkStatus());
    probes.clear();
  }
  EXPECT_EQ(cold.size(), 8);
  for (const char* call : {"part", "lone update", "commit", "resume", "relabel"}) {
    EXPECT_GT(std::min(seen[call], seen[absl::StrCat(call, " fails")]), 10) << call;
  }
  for (const char* call : {"abort", "timeout", "sleep", "discard"}) {
    EXPECT_GT(seen[call], 10) << call;
  }
}

TEST_F(ControllerTest, AWaitOutlastsAnotherHoldersPauseAndATransaction) {
  Probe& probe = probes.emplace_back();
  real.KeepInFlight(probe, "other");
  std::future<absl::Status> wait = real.StartWait("trainer");
  ASSERT_EQ(controller.BeginUpdate("x", Stays), absl::OkStatus());
  ASSERT_EQ(controller.Resume("other"), absl::OkStatus());
  EXPECT_FALSE(probe.closed());
  ASSERT_TRUE(controller.CommitUpdate("x", {.partial = true}, Stays).ok());
  EXPECT_EQ(wait.get(), absl::OkStatus());
  EXPECT_TRUE(probe.closed());
  EXPECT_EQ(probe.finish_reason, FinishReason::kLength);
  EXPECT_TRUE(real.engine.condition().paused());
}

TEST_F(ControllerTest, AWaitFailsIfTheRequestsCannotFinish) {
  real.KeepInFlight(probes.emplace_back(), "other");
  EXPECT_THAT(controller.Pause("other", PauseMode::kWait, Stays).ToString(),
              HasSubstr(R"("other" has paused in the mode keep)"));

  std::future<absl::Status> wait = real.StartWait("");
  ASSERT_EQ(controller.Pause("", PauseMode::kKeep, Stays), absl::OkStatus());
  EXPECT_THAT(wait.get().ToString(), HasSubstr("the unnamed holder has paused in the mode keep"));

  wait = real.StartWait("withdrawn");
  ASSERT_EQ(controller.Resume("withdrawn"), absl::OkStatus());
  EXPECT_TRUE(absl::IsAborted(wait.get()));

  wait = real.StartWait("overtaken");
  ASSERT_EQ(controller.Sleep(/*discard_weights=*/false, Stays), absl::OkStatus());
  EXPECT_THAT(wait.get().ToString(), HasSubstr("cannot finish: asleep"));
}

TEST_F(ControllerTest, AWaitEndsWhenTheEngineStops) {
  real.KeepInFlight(probes.emplace_back(), "other");
  std::future<absl::Status> wait = real.StartWait("");
  real.engine.Stop();
  EXPECT_THAT(wait.get().ToString(), HasSubstr("shutting down"));
}

TEST_F(ControllerTest, ANewNameKeepsTheCacheAndStartsASpan) {
  Probe& running = probes.emplace_back();
  real.KeepInFlight(running, "");
  ASSERT_TRUE(controller.Relabel("new", Stays).ok());
  ASSERT_EQ(controller.Resume(""), absl::OkStatus());
  running.end.wait();
  const std::string& hash = real.engine.model().identity->hash;
  EXPECT_THAT(running.labels,
              testing::ElementsAre(WeightIdentity{"initial", hash}, WeightIdentity{"new", hash}));
  EXPECT_EQ(real.engine.stats().step_tokens.sum, 6 + 49);  // Nothing was computed twice.

  ASSERT_TRUE(controller.Relabel("newer", Stays).ok());
  Probe& later = probes.emplace_back();
  ASSERT_EQ(real.Submit(later), absl::OkStatus());
  later.end.wait();
  EXPECT_GE(later.cached_tokens, 4);
}

TEST_F(ControllerTest, OneNameIsNotServedForTwoStagesOfAnUpdate) {
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_TRUE(real.Write({.version = "7"}, {0}).ok());
  EXPECT_THAT(real.Write({.version = "7"}, {1}).status().ToString(), HasSubstr("BeginUpdate"));
  EXPECT_THAT(real.Write({.keep_version = true}, {1}).status().ToString(),
              HasSubstr("BeginUpdate"));
  ASSERT_EQ(controller.Pause("", PauseMode::kWait, Stays), absl::OkStatus());
  for (const int group : AllGroups()) EXPECT_TRUE(real.Write({.version = "8"}, {group}).ok());
}

TEST_F(ControllerTest, OnlyANameThatAClientGaveIsKept) {
  const auto kept = [&](int value) {
    return *real.Write({.keep_version = true}, AllGroups(), {value}).value();
  };
  for (const int value : {0, 1}) {
    const WeightIdentity weights = kept(value);
    EXPECT_EQ(weights.version, weights.hash);
  }
  ASSERT_TRUE(controller.Relabel("7", Stays).ok());
  EXPECT_EQ(kept(2).version, "7");
}

TEST_F(ControllerTest, ACommitMayBeRepeatedUntilOtherWeightsAreServed) {
  ASSERT_EQ(controller.BeginUpdate("x", Stays), absl::OkStatus());
  ASSERT_TRUE(real.Write({"x"}, AllGroups()).ok());
  const WeightIdentity first = controller.CommitUpdate("x", {"7"}, Stays).value();
  EXPECT_EQ(controller.CommitUpdate("x", {"7"}, Stays).value(), first);
  EXPECT_FALSE(controller.CommitUpdate("x", {"8"}, Stays).ok());
  ASSERT_TRUE(real.Write({.version = "9"}, AllGroups(), {1}).ok());
  EXPECT_FALSE(controller.CommitUpdate("x", {"7"}, Stays).ok());
}

TEST_F(ControllerTest, EachPartRestartsTheIdleLimitAndSilenceShowsInTheHealthFirst) {
  ASSERT_EQ(controller.BeginUpdate("x", Stays), absl::OkStatus());
  for (const int group : AllGroups()) {
    EXPECT_EQ(controller.Health(), absl::OkStatus());
    real.Elapse(std::chrono::minutes(40));
    EXPECT_THAT(controller.Health().ToString(), HasSubstr("silent client"));
    ASSERT_TRUE(real.Write({"x"}, {group}).ok());
  }
  EXPECT_TRUE(controller.CommitUpdate("x", {}, Stays).ok());
}

TEST_F(ControllerTest, ACallThatWasGivenUpDoesNothing) {
  EXPECT_TRUE(absl::IsCancelled(controller.BeginUpdate("x", [] { return true; })));
  EXPECT_EQ(controller.state().open_update, std::nullopt);
}

}  // namespace
}  // namespace lockstep
