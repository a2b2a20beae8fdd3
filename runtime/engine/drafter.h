// Speculative decoding verifies guesses at a sample's next tokens, its drafts, in the step that
// computes its last one. A draft is accepted only if it equals the token that is then sampled, so
// a drafter decides how soon a sample ends and nothing else.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "runtime/engine/task.h"
#include "runtime/executor/model_info.h"

namespace lockstep {

// Serves the samples of one batcher, on the engine thread.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The other methods get only samples that have been added and not yet removed.
  virtual void Add(const Task& /*sample*/) {}
  virtual void Remove(const Task& /*sample*/) {}

  // A step has run, and its tokens are about to be observed.
  virtual void NextStep() {}
  // The sample's last token is new. It came from that row of the step, after `accepted` drafts.
  virtual void Observe(const Task& /*sample*/, int /*row*/, int /*accepted*/) {}

  // Appends up to `most` drafts to `drafts`, which is empty. It must be quick: a drafter that needs
  // the device gives only their chances here, and any tokens in their places.
  virtual void Propose(const Task& sample, int most, Drafts& drafts) = 0;

  // Such a drafter then gets a step for each depth from 1 on, to draft for the chunks that have
  // that many. Any other returns null.
  virtual Step* PlanStep(int /*depth*/, std::span<const Chunk> /*chunks*/,
                         const CacheManager& /*cache*/) {
    return nullptr;
  }
  // Those steps have run, if there were any. Puts their tokens in the chunks' tasks.
  virtual void TakeSteps(std::span<const Chunk> /*chunks*/) {}
};

// It returns null for a model that does not speculate.
using DrafterFactory = std::function<std::unique_ptr<Drafter>(const ModelInfo&)>;

// The one that the model's options name.
std::unique_ptr<Drafter> MakeDrafter(const ModelInfo& model);

std::unique_ptr<Drafter> MakeNgramDrafter(const SpeculationOptions& options);
std::unique_ptr<Drafter> MakeMtpDrafter(const ModelInfo& model);

}  // namespace lockstep
