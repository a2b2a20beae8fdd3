// Filling a WeightStore.
#pragma once

#include <functional>

#include "runtime/weights/load_plan.h"

namespace lockstep {

// Called again and again, with counts of parameters.
using LoadProgress = std::function<void(int64_t done, int64_t total)>;

// Sees each piece of a slot as it is read, from `offset` on, with all of the slot's scales.
using Relay = std::function<void(const LoadPlan::Read&, std::span<const float> scales,
                                 int64_t offset, std::span<const std::byte>)>;

// Reads what Load will and writes nothing, so that a source with a bad value is refused while the
// old weights are whole. It leaves checksums in the plan, by which Load notices a source that has
// changed since. A sequential source cannot be read twice, and is left alone.
absl::Status Scan(const TensorSource& source, LoadPlan& plan, WeightStore& store, bool will_relay,
                  const LoadProgress& progress);

// Refuses NaN and infinity. Without a relay, it reads only what this rank holds or hashes.
absl::Status Load(const TensorSource& source, const LoadPlan& plan, WeightStore& store,
                  const LoadProgress& progress, const Relay& relay = nullptr);

// What Load says, for other ways to load.
void LogSkipped(const LoadPlan& plan);
absl::Status ChangedWhileRead(const LoadPlan::Read& read);
absl::Status DiffersFromTied(const LoadPlan::Read& read);

// Random weights of a plausible scale. They depend on the config alone.
void LoadDummy(WeightStore& store, const LoadProgress& progress);

}  // namespace lockstep
