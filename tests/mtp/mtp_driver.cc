// Lets tests in Python see an MTP head's logits: mtp_driver FOLDER DEVICE DTYPE CHUNK DEPTH.
//
// DEVICE is cpu, hopper (the CPU with that GPU's arithmetic) or cuda (the emulator). Each line of
// standard input is a sequence of token ids, and all but its last DEPTH are run in chunks. For each
// chunk, standard output gets these rows of fp32 logits:
//
//   the head's, for each token of the chunk
//   the head's for DEPTH - 1 further tokens, each of which takes the head's output before it
//   the model's, for the chunk's last token

#include <iostream>
#include <iterator>
#include <numeric>
#include <span>
#include <sstream>
#include <string>
#include <vector>

#include "kernels/cpu/cpu_backend.h"
#include "kernels/cuda/cuda_backend.h"
#include "runtime/executor/model_files.h"
#include "runtime/executor/transfers.h"
#include "runtime/models/decoder.h"
#include "runtime/weights/load.h"

namespace lockstep {
namespace {

constexpr int kPositions = 256;
// One block holds the whole sequence, so a token's slot is its position.
constexpr SchedulingLimits kLimits{
    .max_sequences = 1, .max_tokens = kPositions, .block_size = kPositions, .blocks = 1};

std::vector<int32_t> Range(int first, int count) {
  std::vector<int32_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

class Driver {
 public:
  Driver(const ModelFiles& files, Backend& backend)
      : files_(files), rounding_(files.rounding()), backend_(backend) {}

  absl::Status Load() {
    LS_RETURN_IF_ERROR(files_.planned.status());
    WeightPacker& packer = backend_.packer();
    const auto table = [this, &packer](Arena& arena) {
      return DeclareModel(files_.spec, rounding_, {}, packer, arena).tensors;
    };
    LS_ASSIGN_OR_RETURN(weights_, WeightStore::Make(device_, packer, {}, table));
    LS_RETURN_IF_ERROR(lockstep::Load(*files_.planned->source, files_.planned->plan, *weights_,
                                      [](int64_t, int64_t) {}));

    const auto declare = [&](Arena& activations, Arena& scratch) {
      Arena weights(weights_->data());
      cache_spec_ = decoder_
                        .Declare(packer, {kPositions, kPositions, kPositions},
                                 {weights, activations, scratch})
                        .cache;
    };
    Arena measured, measured_scratch;
    declare(measured, measured_scratch);
    batch_.groups.resize(cache_spec_.groups.size());
    const auto lay_out = [&](Arena& arena) {
      Arena scratch(arena.Bytes(measured_scratch.size()));
      declare(arena, scratch);
      ForEachArray([&](Per, auto& array) { LayOut(arena, kPositions, array); }, batch_);
      LayOut(arena, kPositions, next_ids_);
      LayOut(arena, kPositions, rows_);
    };
    LS_ASSIGN_OR_RETURN(memory_, Arena::Make(device_, "activations", lay_out));
    decoder_.UploadTables(device_);
    LS_ASSIGN_OR_RETURN(cache_, KvCache::Make(device_, cache_spec_, kLimits));
    return absl::OkStatus();
  }

  absl::Status RunChunk(const std::vector<int32_t>& ids, int first, int count, int depth) {
    Ops& ops = backend_.ops();
    UploadBatch(ids, first, count);
    decoder_.Run({ops, batch_, cache_});
    for (int draft = 0; draft < depth; ++draft) {
      const int rows = draft == 0 ? count : 1;
      const int position = draft == 0 ? first : first + count + draft - 1;
      const int32_t* earlier = draft == 0 ? nullptr : Rows(batch_.tokens() - 1, 1);
      UploadBatch(ids, position, rows);
      DeviceBatch own = batch_;
      own.groups.resize(1);
      decoder_.RunMtp({ops, own, cache_}, Upload(device_, next_ids_, ids, position + 1, rows),
                      earlier);
      decoder_.Logits(ops, Rows(count - 1, 1), 1);  // The head's output must outlast this.
      LS_RETURN_IF_ERROR(Print(decoder_.MtpLogits(ops, Rows(0, rows), rows)));
    }
    return Print(decoder_.Logits(ops, Rows(count - 1, 1), 1));
  }

 private:
  const int32_t* Rows(int first, int count) {
    return Upload(device_, rows_, Range(first, count), 0, count);
  }

  // The families that have a head have no other cache group but a recurrent one.
  void UploadBatch(const std::vector<int32_t>& ids, int first, int count) {
    Batch batch;
    batch.token_ids.assign(ids.begin() + first, ids.begin() + first + count);
    batch.positions = Range(first, count);
    batch.first_blocks.assign(count, 0);
    batch.sequences = {{.num_queries = count, .num_keys = first + count}};
    batch.groups.resize(batch_.groups.size());
    batch.groups[0] = {.slots = batch.positions, .block_table = {0}};
    for (Batch::Group& recurrent : std::span(batch.groups).subspan(1)) {
      recurrent.recurrences = {{.tokens = count, .start = first == 0 ? kNoRow : 0}};
      recurrent.slots.assign(count - 1, kNoRow);
      recurrent.slots.push_back(0);
    }
    const auto upload = [&](Per, auto& array, const auto& host) {
      Upload(device_, array, host, 0, host.size());
    };
    ForEachArray(upload, batch_, batch);
    batch_.block_size = kLimits.block_size;
    batch_.max_queries = batch_.max_recurrent_tokens = count;
    batch_.max_keys = first + count;
  }

  absl::Status Print(const Matrix& logits) {
    std::vector<float> room(logits.cols);
    const Matrix host = Matrix::Dense(room.data(), logits.dtype, 1, logits.cols);
    for (int row = 0; row < logits.rows; ++row) {
      device_.Download(host.data, logits.Address(row), room.size() * SizeOf(logits.dtype));
      LS_RETURN_IF_ERROR(device_.Synchronize());
      for (int col = 0; col < host.cols; ++col) {
        const float value = host.Get(0, col);
        std::cout.write(reinterpret_cast<const char*>(&value), sizeof(value));
      }
    }
    return absl::OkStatus();
  }

  const ModelFiles& files_;
  const RoundingPlan rounding_;
  Backend& backend_;
  Device& device_ = backend_.device();
  Decoder decoder_{files_.spec, rounding_, {}};
  std::unique_ptr<WeightStore> weights_;
  CacheSpec cache_spec_;
  Arena memory_;
  KvCache cache_;
  DeviceBatch batch_;
  DeviceArray<int32_t> next_ids_, rows_;
};

absl::Status Drive(const std::vector<std::string>& words) {
  if (words.size() != 5) return Invalid("usage: mtp_driver FOLDER DEVICE DTYPE CHUNK DEPTH");
  const std::string& device = words[1];
  const int chunk = std::stoi(words[3]), depth = std::stoi(words[4]);
  ModelOptions options;
  options.precision.dtype = words[2] == DTypeName(DType::kF32) ? DType::kF32 : DType::kBf16;
  options.speculation = {.method = SpeculationOptions::Method::kMtp, .tokens = depth};
  LS_ASSIGN_OR_RETURN(const ModelFiles files, ModelFiles::Open(words[0], options));
  const Arithmetic arithmetic = device == "hopper" ? Arithmetic::kHopper : Arithmetic::kFma;
  LS_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> backend,
                      device == "cuda" ? MakeCudaBackend(0)
                                       : MakeCpuBackend({.threads = 1, .arithmetic = arithmetic}));
  Driver driver(files, *backend);
  LS_RETURN_IF_ERROR(driver.Load());
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream numbers(line);
    const std::vector<int32_t> ids(std::istream_iterator<int32_t>(numbers), {});
    if (ids.size() > kPositions) return Invalid("a sequence may have %d tokens", kPositions);
    const int end = static_cast<int>(ids.size()) - depth;
    for (int first = 0; first < end; first += chunk) {
      LS_RETURN_IF_ERROR(driver.RunChunk(ids, first, std::min(chunk, end - first), depth));
    }
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  std::ios::sync_with_stdio(false);
  const absl::Status status = lockstep::Drive({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
