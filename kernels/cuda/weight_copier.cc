// A launch's jobs and results lie in the workspace, which no op uses meanwhile.

#include "kernels/weight_copier.h"

#include <algorithm>
#include <vector>

#include "base/check.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/parts.h"
#include "kernels/cuda/quantized_layout.h"
#include "kernels/cuda/weight_kernels.h"

namespace lockstep::cuda {
namespace {

constexpr int kItemChunkBytes = 16;

void AddQuantizedJobs(const RowCopy& copy, CopyJob job, std::vector<CopyJob>& jobs) {
  const QuantizedLayout layout = QuantizedLayout::Of(copy.to);
  auto* const matrix = static_cast<std::byte*>(copy.to.GroupData(copy.group));
  job.item = CopyJob::Item::kCodeChunk;
  job.to = matrix + layout.CodeRow(copy.first_row);
  job.width = layout.blocks.CodeBytes(layout.cols) / kItemChunkBytes;
  jobs.push_back(job);

  const int first = layout.blocks.ScaleRows(copy.first_row);
  job.item = CopyJob::Item::kScale;
  job.to = matrix + layout.ScaleRow(first);
  job.rows = layout.blocks.ScaleRows(copy.first_row + copy.rows.count) - first;
  job.width = layout.blocks.encoding == Encoding::kE4m3 ? layout.blocks.ScaleCols(layout.cols)
                                                        : layout.ScaleRowBytes();
  job.unit_step = layout.blocks.block_rows;
  job.first_unit = first * job.unit_step - copy.first_row;
  jobs.push_back(job);
}

void AddJobs(const RowCopy& copy, std::vector<CopyJob>& jobs) {
  LS_CHECK(copy.from.cols % kWidthMultiple == 0);
  CopyJob job{.from = copy.from, .units = copy.rows, .rows = copy.rows.count};
  if (copy.to.quantization.enabled()) return AddQuantizedJobs(copy, job, jobs);
  job.to = copy.to.Group(copy.group).Address(copy.first_row);
  job.width = copy.from.cols * SizeOf(copy.to.dtype) / kItemChunkBytes;
  if (copy.transposes) {
    LS_CHECK(copy.rows.count == copy.to.cols && copy.first_row == 0);
    job.item = CopyJob::Item::kTransposedValue;
    job.rows = copy.to.rows;
    job.width = copy.to.cols;
  }
  jobs.push_back(job);
}

void AddJobs(const ElementCopy& copy, std::vector<CopyJob>& jobs) {
  jobs.push_back({.item = copy.adds_one ? CopyJob::Item::kFloatPlusOne : CopyJob::Item::kFloat,
                  .from = copy.from,
                  .units = copy.elements,
                  .to = copy.to,
                  .rows = 1,
                  .width = copy.elements.count});
}

void AddJobs(const ByteCopy& copy, std::vector<CopyJob>& jobs) {
  constexpr int64_t kMostItems = 1 << 30;
  const uintptr_t addresses =
      reinterpret_cast<uintptr_t>(copy.from) | reinterpret_cast<uintptr_t>(copy.to);
  for (int64_t done = 0; done < copy.bytes;) {
    const bool chunks = addresses % kItemChunkBytes == 0 && copy.bytes - done >= kItemChunkBytes;
    const int item_bytes = chunks ? kItemChunkBytes : 1;
    const int64_t items = std::min((copy.bytes - done) / item_bytes, kMostItems);
    jobs.push_back({.item = chunks ? CopyJob::Item::kRawChunk : CopyJob::Item::kRawByte,
                    .from = {.data = copy.from + done},
                    .to = copy.to + done,
                    .rows = 1,
                    .width = static_cast<int>(items)});
    done += items * item_bytes;
  }
}

class CudaCopier final : public WeightCopier {
 public:
  CudaCopier(Device& device, Stream& stream) : device_(device), stream_(stream) {}

  void Copy(const WeightCopies& copies) override {
    std::vector<CopyJob> jobs;
    for (const RowCopy& copy : copies.rows) AddJobs(copy, jobs);
    for (const ElementCopy& copy : copies.elements) AddJobs(copy, jobs);
    for (const ByteCopy& copy : copies.bytes) AddJobs(copy, jobs);
    std::erase_if(jobs, [](const CopyJob& job) { return job.items() == 0; });

    auto* const uploaded = static_cast<CopyJob*>(stream_.workspace().data);
    const size_t most = room() / sizeof(CopyJob);
    for (size_t first = 0; first < jobs.size(); first += most) {
      const auto some = std::span(jobs).subspan(first, std::min(most, jobs.size() - first));
      int blocks = 0;
      for (CopyJob& job : some) {
        job.first_block = blocks;
        blocks += job.blocks();
      }
      device_.Upload(uploaded, some.data(), some.size_bytes());
      CopyWeights(stream_, {uploaded, static_cast<int>(some.size())}, blocks);
    }
  }

  void Accumulate(const xxh3::Keys& keys, std::span<const StoredMatrix> matrices,
                  std::span<xxh3::State> states) override {
    const size_t most = (room() - sizeof(keys)) / (sizeof(HashJob) + sizeof(xxh3::State));
    for (size_t first = 0; first < matrices.size(); first += most) {
      const size_t count = std::min(most, matrices.size() - first);
      auto* const device_keys = static_cast<xxh3::Keys*>(stream_.workspace().data);
      auto* const device_states = reinterpret_cast<xxh3::State*>(device_keys + 1);
      auto* const device_jobs = reinterpret_cast<HashJob*>(device_states + count);
      std::vector<HashJob> jobs(count);
      for (size_t i = 0; i < count; ++i) jobs[i] = {matrices[first + i], device_states + i};
      // An embedding takes as long as hundreds of experts, so it must start first.
      std::ranges::stable_sort(jobs, std::greater(),
                               [](const HashJob& job) { return job.matrix.ServedBytes(); });
      device_.Upload(device_keys, &keys, sizeof(keys));
      device_.Upload(device_jobs, jobs.data(), count * sizeof(HashJob));
      HashWeights(stream_, {device_keys, device_jobs}, static_cast<int>(count));
      device_.Download(&states[first], device_states, count * sizeof(xxh3::State));
    }
  }

 private:
  size_t room() const { return std::max(stream_.workspace().bytes, kFewestWorkspaceBytes); }

  Device& device_;
  Stream& stream_;
};

}  // namespace

std::unique_ptr<WeightCopier> MakeWeightCopier(Device& device, Stream& stream) {
  return std::make_unique<CudaCopier>(device, stream);
}

}  // namespace lockstep::cuda
