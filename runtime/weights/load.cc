#include "runtime/weights/load.h"

#include <cmath>

#include "base/hash.h"
#include "base/log.h"
#include "runtime/weights/finite.h"
#include "runtime/weights/pair_reader.h"

namespace lockstep {
namespace {

// One pass over the reads of a plan, which checks every value on its way.
class CheckedPass {
 public:
  using Take = std::function<absl::Status(const WeightStore::Input&)>;

  // The arguments must outlive the pass.
  CheckedPass(const TensorSource& source, const LoadPlan& plan, const WeightStore& store,
              bool every_rank, const LoadProgress& progress, const Relay& relay)
      : source_(source),
        store_(store),
        every_rank_(every_rank),
        progress_(progress),
        relay_(relay),
        reader_(source, ReadsOf(plan)) {
    for (const LoadPlan::Read& read : ReadsOf(plan)) total_ += SlotOf(read).size();
  }

  bool Covers(const LoadPlan::Read& read) const { return every_rank_ || store_.Has(read.slot); }

  bool ReadsWhole(const LoadPlan::Read& read) const {
    return every_rank_ || store_.Hashes(read.slot);
  }

  // For each read that it covers, in order. Returns the checksum of the bytes that `take` has read.
  absl::StatusOr<uint64_t> Feed(const LoadPlan::Read& read, const Take& take) {
    const Slot& slot = SlotOf(read);
    LS_ASSIGN_OR_RETURN(const std::vector<float> scales, ReadScales(read));
    uint64_t checksum = Checksum(std::as_bytes(std::span(scales)), 0);
    const auto bytes = [&](int64_t offset, std::span<std::byte> out) {
      LS_RETURN_IF_ERROR(reader_.Read(read.values, offset, out));
      // A second reading is refused unless it equals the first, which was checked.
      if (!read.checksum) LS_RETURN_IF_ERROR(CheckFiniteValues(read, slot, scales, offset, out));
      if (!source_.sequential()) checksum = Checksum(out, checksum);
      if (relay_ && !read.repeats) relay_(read, scales, offset, out);
      const int64_t rows = (offset + std::ssize(out)) / slot.RowBytes(read.values.type);
      if (rows < slot.rows) progress_(done_ + rows * slot.cols, total_);
      return absl::OkStatus();
    };
    LS_RETURN_IF_ERROR(take({read.values.type, scales, bytes}));
    reader_.Done(read);
    progress_(done_ += slot.size(), total_);
    return checksum;
  }

 private:
  const Slot& SlotOf(const LoadPlan::Read& read) const { return store_.table().slots[read.slot]; }

  std::vector<LoadPlan::Read> ReadsOf(const LoadPlan& plan) const {
    std::vector<LoadPlan::Read> reads = plan.reads;
    std::erase_if(reads, [&](const LoadPlan::Read& read) { return !Covers(read); });
    return reads;
  }

  absl::StatusOr<std::vector<float>> ReadScales(const LoadPlan::Read& read) {
    if (!read.quantized()) return std::vector<float>();
    const Slot& slot = SlotOf(read);
    std::vector<std::byte> stored(read.scales.bytes);
    LS_RETURN_IF_ERROR(reader_.Read(read.scales, 0, stored));
    std::vector<float> scales(slot.scale_count());
    Convert(read.scales.type, stored.data(),
            Matrix::Dense(scales.data(), DType::kF32, slot.stored.ScaleRows(slot.rows),
                          slot.stored.ScaleCols(slot.cols)));
    LS_RETURN_IF_ERROR(CheckFiniteScales(source_.tensors(), read.scales, scales));
    return scales;
  }

  const TensorSource& source_;
  const WeightStore& store_;
  const bool every_rank_;
  const LoadProgress& progress_;
  const Relay relay_;
  PairReader reader_;
  int64_t total_ = 0;
  int64_t done_ = 0;
};

}  // namespace

void LogSkipped(const LoadPlan& plan) {
  if (plan.skipped == 0) return;
  LogInfo("skipping %d tensors past num_hidden_layers, such as multi-token prediction",
          plan.skipped);
}

absl::Status ChangedWhileRead(const LoadPlan::Read& read) {
  return absl::FailedPreconditionError(absl::StrCat(
      *read.name, ": changed while it was read; try again when its writer has finished"));
}

absl::Status DiffersFromTied(const LoadPlan::Read& read) {
  return Invalid("%s: differs from the tensor that it is tied to (tie_word_embeddings)",
                 *read.name);
}

absl::Status Scan(const TensorSource& source, LoadPlan& plan, WeightStore& store, bool will_relay,
                  const LoadProgress& progress) {
  if (source.sequential()) return absl::OkStatus();
  CheckedPass pass(source, plan, store, will_relay, progress, nullptr);
  for (LoadPlan::Read& read : plan.reads) {
    if (!pass.Covers(read)) continue;
    const auto inspect = [&](const auto& input) {
      return store.Inspect(read.slot, input, pass.ReadsWhole(read));
    };
    LS_ASSIGN_OR_RETURN(read.checksum, pass.Feed(read, inspect));
  }
  return source.Finish();
}

absl::Status Load(const TensorSource& source, const LoadPlan& plan, WeightStore& store,
                  const LoadProgress& progress, const Relay& relay) {
  LogSkipped(plan);
  CheckedPass pass(source, plan, store, relay != nullptr, progress, relay);
  bool as_scanned = !source.sequential();
  for (const LoadPlan::Read& read : plan.reads) {
    const bool whole = pass.ReadsWhole(read);
    if (!store.Has(read.slot) && !read.repeats) store.Wrote(read.slot, std::nullopt);
    if (!pass.Covers(read)) continue;
    const auto write = [&](const WeightStore::Input& input) -> absl::Status {
      // A rank that gets a whole slot by the relay hashes it itself.
      if (!store.Has(read.slot) && !store.table().slots[read.slot].is_split()) {
        return store.Inspect(read.slot, input, whole);
      }
      if (!read.repeats) return store.Write(read.slot, input, /*digests=*/whole);
      if (!whole) return absl::OkStatus();
      LS_ASSIGN_OR_RETURN(const bool same, store.Holds(read.slot, input));
      return same ? absl::OkStatus() : DiffersFromTied(read);
    };
    LS_ASSIGN_OR_RETURN(const uint64_t checksum, pass.Feed(read, write));
    if (read.checksum.value_or(checksum) != checksum) return ChangedWhileRead(read);
    as_scanned &= read.checksum.has_value();
  }
  // Those bytes were whole when Scan read them, whatever has become of their files since.
  const absl::Status end = source.Finish();
  return as_scanned && !absl::IsCancelled(end) ? absl::OkStatus() : end;
}

void LoadDummy(WeightStore& store, const LoadProgress& progress) {
  const std::vector<Slot>& slots = store.table().slots;
  int64_t total = 0, done = 0;
  for (const Slot& slot : slots) total += slot.size();
  for (int index = 0; index < std::ssize(slots); ++index) {
    const Slot& slot = slots[index];
    // With the variance that keeps a GEMM's output near its input's size.
    const float reach = slot.rows == 1 ? 0.1f : std::sqrt(3.0f / static_cast<float>(slot.cols));
    const float center = slot.role == Slot::Role::kNorm && !slot.zero_centered ? 1 : 0;
    store.Fill(index, {static_cast<uint64_t>(index), center, reach});
    progress(done += slot.size(), total);
  }
}

}  // namespace lockstep
