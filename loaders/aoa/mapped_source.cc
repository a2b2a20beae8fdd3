#include "loaders/aoa/mapped_source.h"

#include <algorithm>

#include "base/check.h"
#include "base/hash.h"
#include "base/mutex.h"
#include "loaders/aoa/spool.h"
#include "loaders/safetensors.h"

namespace lockstep::aoa {
namespace {

// A view that is not made of runs is gathered about this much at a time.
constexpr int64_t kWindowBytes = 16 << 20;
constexpr int64_t kDigestStepBytes = 1 << 20;

class MappedSource final : public TensorSource {
 public:
  explicit MappedSource(const TensorSource& source) : source_(source) {}

  absl::Status Open(Plan plan, int64_t most_held) {
    const MutexLock lock(mutex_);
    for (auto& [name, output] : plan.outputs) {
      LS_RETURN_IF_ERROR(AddJob(name, std::move(output.view), kOutput));
    }
    for (Plan::Copies& copies : plan.copies) {
      for (View* view : {&copies.first, &copies.second}) {
        const std::string& name = view->pieces[0].source->first;
        LS_RETURN_IF_ERROR(AddJob(name, std::move(*view), static_cast<int>(first_copies_.size())));
      }
      first_copies_.emplace_back();
    }
    std::ranges::stable_sort(jobs_, {}, &Job::ready);

    std::vector<Spool::Job> needs;
    for (int index = 0; index < std::ssize(jobs_); ++index) {
      const Job& job = jobs_[index];
      if (job.pair == kOutput) {
        tensors_[job.name] = {job.view.dtype, job.view.shape, job.bytes, /*shard=*/index};
      }
      if (!sequential()) continue;
      Spool::Job& need = needs.emplace_back(Spool::Job{.name = job.name, .in_order = job.runs});
      for (const Piece& piece : job.view.pieces) need.spans.push_back(SpanOf(piece));
    }
    if (!sequential()) return CompareCopiesBefore(std::ssize(jobs_));
    LS_ASSIGN_OR_RETURN(spool_, Spool::Make(source_, needs, most_held));
    return absl::OkStatus();
  }

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return source_.sequential(); }

  absl::Status Read(const StoredTensor& tensor, int64_t offset,
                    std::span<std::byte> out) const override {
    LS_CHECK(offset >= 0 && std::ssize(out) <= tensor.bytes - offset);
    if (const Job& job = jobs_[tensor.shard]; job.runs && !sequential()) {
      return ReadRuns(job.view, offset, out, FetchFrom(nullptr));  // Threads share nothing here.
    }
    const MutexLock lock(mutex_);
    if (sequential()) LS_RETURN_IF_ERROR(CompareCopiesBefore(tensor.shard));
    return ReadJob(tensor.shard, offset, out);
  }

  absl::Status Finish() const override {
    const MutexLock lock(mutex_);
    LS_RETURN_IF_ERROR(CompareCopiesBefore(std::ssize(jobs_)));
    return source_.Finish();
  }

 private:
  static constexpr int kOutput = -1;
  using Digest = decltype(Hasher().Digest());

  struct Job {
    std::string name;
    View view;
    int pair = kOutput;  // or which pair of copies it is one of
    int64_t bytes = 0;
    bool runs = false;
    std::pair<int, int64_t> ready;  // the shard and the offset of its last input's end
  };
  struct FirstCopy {
    const Job* job = nullptr;
    Digest digest{};
  };
  struct Window {
    int job = -1;
    int64_t begin = 0;
    std::vector<std::byte> bytes;
  };

  absl::Status AddJob(const std::string& name, View view, int pair) {
    Job job{name, std::move(view), pair};
    LS_ASSIGN_OR_RETURN(job.bytes, StoredBytes({job.view.dtype, job.view.shape}));
    job.runs = SortIntoRuns(job.view);
    for (const Piece& piece : job.view.pieces) {
      const StoredTensor& stored = piece.source->second;
      job.ready = std::max(job.ready, {stored.shard, stored.file_offset + SpanOf(piece).end});
    }
    jobs_.push_back(std::move(job));
    return absl::OkStatus();
  }

  Fetch FetchFrom(Spool* spool) const {
    return [this, spool](const Entry& entry, int64_t at, std::span<std::byte> into) {
      return spool != nullptr ? spool->Read(entry, at, into) : source_.Read(entry.second, at, into);
    };
  }

  absl::Status ReadJob(int index, int64_t offset, std::span<std::byte> out) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const Job& job = jobs_[index];
    if (spool_ != nullptr) spool_->Start(index);
    const Fetch fetch = FetchFrom(spool_.get());
    if (job.runs) return ReadRuns(job.view, offset, out, fetch);

    while (!out.empty()) {
      if (window_.job != index || offset < window_.begin ||
          offset >= window_.begin + std::ssize(window_.bytes)) {
        const int64_t row_bytes = job.bytes / job.view.shape[0];
        const int64_t first = offset / row_bytes;
        const int64_t count =
            std::clamp<int64_t>(kWindowBytes / row_bytes, 1, job.view.shape[0] - first);
        window_.job = -1;
        window_.bytes.resize(count * row_bytes);
        LS_RETURN_IF_ERROR(GatherRows(job.view, first, count, window_.bytes, fetch));
        window_.job = index;
        window_.begin = first * row_bytes;
      }
      const auto ready = std::span(window_.bytes).subspan(offset - window_.begin);
      const int64_t count = std::min(std::ssize(ready), std::ssize(out));
      std::copy_n(ready.begin(), count, out.begin());
      offset += count;
      out = out.subspan(count);
    }
    return absl::OkStatus();
  }

  // By digest, so that neither copy of a tied embedding has to be held.
  absl::Status CompareCopiesBefore(int64_t end) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    for (; compared_ < end; ++compared_) {
      const Job& job = jobs_[compared_];
      if (job.pair == kOutput) continue;
      Hasher hasher;
      std::vector<std::byte> bytes;
      for (int64_t at = 0; at < job.bytes; at += kDigestStepBytes) {
        bytes.resize(std::min(kDigestStepBytes, job.bytes - at));
        LS_RETURN_IF_ERROR(ReadJob(compared_, at, bytes));
        hasher.Add(bytes);
      }
      FirstCopy& first = first_copies_[job.pair];
      if (first.job == nullptr) {
        first = {&job, hasher.Digest()};
      } else if (first.digest != hasher.Digest()) {
        return Invalid("%s and %s differ, though the mapping makes both from one tensor",
                       Quoted(first.job->name), Quoted(job.name));
      }
    }
    return absl::OkStatus();
  }

  const TensorSource& source_;
  std::vector<Job> jobs_;
  TensorMap tensors_;

  mutable Mutex mutex_;
  std::unique_ptr<Spool> spool_ ABSL_GUARDED_BY(mutex_);  // null unless the source is sequential
  mutable Window window_ ABSL_GUARDED_BY(mutex_);
  mutable std::vector<FirstCopy> first_copies_ ABSL_GUARDED_BY(mutex_);
  mutable int compared_ ABSL_GUARDED_BY(mutex_) = 0;  // jobs
};

}  // namespace

absl::StatusOr<std::unique_ptr<TensorSource>> OpenMapped(const TensorSource& source, Plan plan,
                                                         int64_t most_held) {
  auto mapped = std::make_unique<MappedSource>(source);
  LS_RETURN_IF_ERROR(mapped->Open(std::move(plan), most_held));
  return mapped;
}

}  // namespace lockstep::aoa
