// Random requests, and an engine that serves them on a dummy model.
#pragma once

#include <gtest/gtest.h>

#include <deque>
#include <future>
#include <random>

#include "kernels/cuda/device_backend.h"
#include "runtime/engine/engine.h"
#include "tests/cuda_emulator/emulator.h"
#include "tests/kernels/fake_backend.h"
#include "tests/runtime/dummy_model.h"

namespace lockstep {

struct SampleOutcome {
  std::vector<int32_t> tokens;
  std::vector<uint32_t> bits;  // of all its results

  bool operator==(const SampleOutcome&) const = default;
};
using Outcome = std::map<int, SampleOutcome>;

struct Recorder : Sink {
  absl::Status Deliver(const Delta& delta) override {
    auto& [tokens, out] = samples[delta.index];
    tokens.insert(tokens.end(), delta.token_ids.begin(), delta.token_ids.end());
    for (const auto* ids :
         {&delta.token_ids, &delta.top_token_ids, &delta.kept_token_ids, &delta.routes}) {
      out.insert(out.end(), ids->begin(), ids->end());
    }
    for (const auto* values : {&delta.logprobs, &delta.top_logprobs}) {
      std::ranges::transform(*values, std::back_inserter(out), BitsOf);
    }
    if (delta.scores) {
      std::ranges::transform(delta.scores->logprobs, std::back_inserter(out), BitsOf);
    }
    out.push_back(static_cast<uint32_t>(delta.finish_reason));
    return absl::OkStatus();
  }
  void Close(absl::Status status) override {
    if (!status.ok()) samples.clear();
    closed.set_value();
  }

  Outcome samples;  // none if it failed
  std::promise<void> closed;
};

// All the requests arrive before the first step, and so have the tickets 1, 2 and so on.
inline std::vector<Outcome> Serve(std::unique_ptr<Backend> backend, const ModelOptions& options,
                                  const std::vector<GenerateRequest>& requests,
                                  const ModelSpec& spec = SpecOf(kTinyConfig),
                                  const DrafterFactory& make_drafter = MakeDrafter,
                                  EngineStats* stats = nullptr) {
  std::deque<Recorder> recorders;
  Engine engine(
      DummyModel(std::move(backend), options, spec), {},
      [](const absl::Status& fault) { ADD_FAILURE() << fault; }, make_drafter);
  engine.Set({.flow = Regime::Flow::kStop});
  for (const GenerateRequest& request : requests) {
    engine.Submit(request, recorders.emplace_back()).value();
  }
  engine.Set({.weights = engine.model().identity});
  std::vector<Outcome> outcomes;
  for (Recorder& recorder : recorders) {
    recorder.closed.get_future().wait();
    outcomes.push_back(recorder.samples);
  }
  EXPECT_EQ(engine.stats().held_bytes, 0);
  if (stats != nullptr) *stats = engine.stats();
  return outcomes;
}

// Samples end in every way, and later prompts find what earlier ones left in the cache.
inline std::vector<GenerateRequest> Traffic(uint32_t seed, int count, int longest) {
  std::mt19937 random(seed);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  std::vector<GenerateRequest> requests(count);
  for (GenerateRequest& request : requests) {
    request.prompt.resize(1 + below(9));
    request.sampling = {.max_tokens = 1 + below(longest),
                        .temperature = below(3) == 0 ? 0.0f : 1.0f,
                        .top_k = below(2) * 20,
                        .repetition_penalty = below(15) == 0 ? 1.3f : 1,
                        .seed = random(),
                        .n = 1 + below(3)};
    if (below(15) == 0) request.sampling.frequency_penalty = 0.5f;
    if (below(3) == 0) request.sampling.logit_bias = {{below(50), 2.0f}};
    request.sampling.min_tokens = below(*request.sampling.max_tokens);
    for (int token = below(8); token < 50; token += 8) {
      request.sampling.stop_token_ids.push_back(token);
    }
    request.logprobs_mode = static_cast<LogProbsMode>(below(3));
    request.top_logprobs = below(3);
    request.return_routes = true;
    if (request.prompt.size() % 4 == 0) request.prompt_logprobs = 0;
  }
  return requests;
}

// Now and then sampling fails, as it would on NaN logits.
struct FlakyOps : FakeOps {
  explicit FlakyOps(int* overlapped_steps)
      : FakeOps(Arithmetic::kFma), overlapped_steps(overlapped_steps) {}
  void Feed(const FeedArgs& args) override {
    if (overlapped_steps != nullptr) ++*overlapped_steps;
    ReferenceOps::Feed(args);
  }
  void Sample(const SampleArgs& args) override {
    ReferenceOps::Sample(args);
    for (int row = 0; row < args.logits.rows; ++row) {
      if (args.rows[row].random % 200 == 0) args.token_ids[row] = kNoToken;
    }
  }

  int* overlapped_steps;
};

inline std::unique_ptr<Backend> FlakyBackend(int* overlapped_steps) {
  auto backend = std::make_unique<FakeBackend>(FlakyOps(overlapped_steps));
  backend->fake_device().queues = overlapped_steps != nullptr;
  return backend;
}

inline std::unique_ptr<Backend> Emulated(emulator::Trace& trace) {
  return cuda::MakeBackend(emulator::MakeDevice({.trace = &trace})).value();
}

}  // namespace lockstep
