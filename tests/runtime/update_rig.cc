#include "tests/runtime/update_rig.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <thread>

#include "base/check.h"
#include "base/hash.h"
#include "kernels/cuda/device_backend.h"
#include "runtime/spec/tensor_names.h"
#include "runtime/weights/rearrange.h"
#include "runtime/weights/tensor_match.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kPatience(500);
constexpr const char* kEmbedding = "model.embed_tokens.weight";

struct Mailbox {
  Mutex mutex;
  CondVar changed;
  std::deque<std::string> messages ABSL_GUARDED_BY(mutex);
};

class ThreadLink final : public Link {
 public:
  ThreadLink(std::shared_ptr<Mailbox> in, std::shared_ptr<Mailbox> out)
      : in_(std::move(in)), out_(std::move(out)) {}

  void Send(const std::string& bytes) override {
    Mailbox& box = *out_;
    const MutexLock lock(box.mutex);
    box.messages.push_back(bytes);
    box.changed.NotifyOne();
  }
  absl::StatusOr<std::string> Receive() override {
    Mailbox& box = *in_;
    const MutexLock lock(box.mutex);
    box.changed.Wait(box.mutex, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(box.mutex) {
      return !box.messages.empty();
    });
    std::string message = std::move(box.messages.front());
    box.messages.pop_front();
    return message;
  }

 private:
  const std::shared_ptr<Mailbox> in_, out_;
};

std::vector<Group::Options> LinkedRanks(ParallelLayout layout) {
  std::vector<Group::Options> ranks(layout.size());
  for (int rank = 0; rank < layout.size(); ++rank) {
    layout.rank = rank;
    ranks[rank].layout = layout;
    ranks[rank].timeout = kPatience;
    if (layout.size() > 1) ranks[rank].watchdog = std::make_shared<Watchdog>(std::abort);
    if (rank == 0) continue;
    const auto down = std::make_shared<Mailbox>(), up = std::make_shared<Mailbox>();
    ranks[0].links.push_back(std::make_shared<ThreadLink>(up, down));
    ranks[rank].links.push_back(std::make_shared<ThreadLink>(down, up));
  }
  return ranks;
}

int64_t RoundedUp(int64_t bytes, int64_t multiple) {
  return (bytes + multiple - 1) / multiple * multiple;
}

void AddExpertIds(GivenTensors& given, const Slot& slot, const TensorTable& table, uint64_t seed) {
  given.Add(slot.name, "I64", table.entries.at(slot.name).shape, seed);
  for (int64_t i = 0; i < slot.size(); ++i) {
    const auto id = static_cast<int64_t>((seed + i) % table.experts);
    std::memcpy(&given.BytesOf(slot.name)[i * sizeof(id)], &id, sizeof(id));
  }
}

std::string DigestOfMemory(Worker& worker) {
  Device& device = worker.backend().device();
  const ParallelLayout& layout = worker.group().layout();
  std::deque<std::vector<std::byte>> pieces;
  for (const Slot& slot : worker.table().slots) {
    if (slot.rank != Slot::kEveryRank && slot.rank != layout.rank) continue;
    for (const Move& move : MovesOf(slot, layout.tp_rank())) {
      const bool matrix = slot.role == Slot::Role::kMatrix;
      auto& piece = pieces.emplace_back(matrix ? move.weight.group_stride * SizeOf(slot.rounding)
                                               : move.count * sizeof(float));
      device.Download(
          piece.data(),
          matrix ? move.weight.GroupData(move.group) : static_cast<float*>(slot.array) + move.to,
          piece.size());
    }
  }
  LS_CHECK(device.Synchronize().ok());
  Hasher hasher;
  for (const std::vector<std::byte>& piece : pieces) hasher.Add(piece);
  return HexDigest(hasher.Digest());
}

}  // namespace

// Without bit 6 in any byte, a number of any type is finite, and so is the product of two.
void GivenTensors::Add(const std::string& name, const std::string& dtype,
                       const std::vector<Extent>& shape, uint64_t seed) {
  StoredTensor& tensor = tensors[name] = {
      .dtype = dtype, .bytes = SizeOf(*ParseStoredType(dtype)), .file_offset = std::ssize(bytes)};
  for (const Extent& extent : shape) {
    tensor.shape.push_back(extent.size);
    tensor.bytes *= extent.size;
  }
  bytes.resize(tensor.file_offset + RoundedUp(tensor.bytes, 8));
  for (int64_t i = 0; i < tensor.bytes; i += 8) {
    const uint64_t word = UniformNoise::Mix((seed << 32) + i) & 0xbfbfbfbfbfbfbfbf;
    std::memcpy(&bytes[tensor.file_offset + i], &word, sizeof(word));
  }
  bytes.resize(tensor.file_offset + tensor.bytes);
}

std::span<std::byte> GivenTensors::BytesOf(const std::string& name) {
  return std::span(bytes).subspan(tensors.at(name).file_offset, tensors.at(name).bytes);
}

GivenTensors RandomTensors(const TensorTable& table, const GivenForm& form, uint64_t seed) {
  GivenTensors given;
  std::set<std::string> listed;
  std::vector<QuantizedForm> late;
  const bool tied = table.entries.at("lm_head.weight").slots == table.entries.at(kEmbedding).slots;
  for (int index = 0; const Slot& slot : table.slots) {
    const uint64_t own = 100'000 * seed + 2 * ++index;
    if (!listed.insert(slot.name).second) continue;
    const std::vector<Extent>& shape = table.entries.at(slot.name).shape;
    if (slot.role == Slot::Role::kExpertIds) {
      AddExpertIds(given, slot, table, own);
    } else if (tied && slot.name == kEmbedding) {
      for (const char* name : {kEmbedding, "lm_head.weight"}) {
        given.Add(name, form.floats, shape, own);
      }
    } else if (form.scales.empty() || !slot.stored.enabled()) {
      given.Add(slot.name, form.floats, shape, own);
    } else {
      const QuantizedForm parts = QuantizedFormOf(slot.name, table);
      if (form.scales_last) {
        late.push_back(parts);
      } else {
        given.Add(parts.scale_name, form.scales, parts.scales, own + 1);
      }
      given.Add(slot.floats_are_transposed ? slot.name + TensorNames::kBlocks : slot.name,
                slot.stored.encoding == Encoding::kE2m1 ? "U8" : "F8_E4M3", parts.codes, own);
    }
  }
  for (const QuantizedForm& parts : late) {
    given.Add(parts.scale_name, form.scales, parts.scales, seed + given.bytes.size());
  }
  return given;
}

absl::Status HostTensors::Read(const StoredTensor& tensor, int64_t offset,
                               std::span<std::byte> out) const {
  std::copy_n(&given_.bytes[tensor.file_offset + offset], out.size(), out.begin());
  return absl::OkStatus();
}

GpuTensors::GpuTensors(Device& device, const GivenTensors& given, int skew)
    : device_(device), tensors_(given.tensors) {
  int64_t end = 0;
  for (auto& [name, tensor] : tensors_) {
    tensor.file_offset = RoundedUp(end, 16) + skew;
    end = tensor.file_offset + tensor.bytes;
  }
  memory_ = device.Allocate(end).value();
  for (const auto& [name, tensor] : tensors_) {
    device.Upload(static_cast<char*>(memory_.get()) + tensor.file_offset,
                  &given.bytes[given.tensors.at(name).file_offset], tensor.bytes);
  }
  LS_CHECK(device.Synchronize().ok());
}

const std::byte* GpuTensors::DeviceAddress(const StoredTensor& tensor) const {
  return static_cast<std::byte*>(memory_.get()) + tensor.file_offset;
}

absl::Status GpuTensors::Read(const StoredTensor& tensor, int64_t offset,
                              std::span<std::byte> out) const {
  bytes_read_ += std::ssize(out);
  device_.Download(out.data(), DeviceAddress(tensor) + offset, out.size());
  return device_.Synchronize();
}

absl::Status GpuTensors::Finish() const {
  if (change_) std::exchange(change_, nullptr)();
  return absl::OkStatus();
}

void GpuTensors::ChangeAfterTheCheck(const std::string& name, std::vector<std::byte> bytes) {
  change_ = [this, name, bytes = std::move(bytes)] {
    device_.Upload(const_cast<std::byte*>(DeviceAddress(tensors_.at(name))), bytes.data(),
                   bytes.size());
  };
}

UpdateRig::UpdateRig(const ModelSpec& spec, const RigOptions& options)
    : traces_(options.layout.size()), workers_(options.layout.size()) {
  const std::vector<Group::Options> ranks = LinkedRanks(options.layout);
  ModelOptions model{.precision = options.precision,
                     .max_model_len = 16,
                     .max_num_seqs = 1,
                     .max_num_batched_tokens = 16,
                     .num_kv_blocks = 4,
                     .autotune = false};
  OnAllRanks([&](int rank) {
    emulator::Options gpu{.trace = &traces_[rank]};
    gpu.gpu.memory = options.gpu_bytes;
    if (rank == size() - 1) gpu.idle_kernels = options.idle_kernels;
    workers_[rank] =
        Worker::Load(
            {spec, options.precision}, cuda::MakeBackend(emulator::MakeDevice(gpu)).value(), model,
            [](int64_t, int64_t) {}, std::make_shared<Group>(ranks[rank]))
            .value();
    return absl::OkStatus();
  }).IgnoreError();
  JoinTrainer();
}

absl::Status UpdateRig::OnAllRanks(const std::function<absl::Status(int rank)>& work) {
  std::vector<std::jthread> others;
  for (int rank = 1; rank < size(); ++rank) {
    others.emplace_back([&, rank] { work(rank).IgnoreError(); });
  }
  return work(0);
}

void UpdateRig::ClearTraces() { std::ranges::fill(traces_, emulator::Trace()); }

absl::Status UpdateRig::Write(const TensorSource& source) {
  return OnAllRanks(
      [&](int rank) { return workers_[rank]->WriteRelayed(rank == 0 ? &source : nullptr, {}); });
}

absl::Status UpdateRig::Sleep(bool discard_weights) {
  return OnAllRanks([&](int rank) { return workers_[rank]->Sleep(discard_weights); });
}

void UpdateRig::JoinTrainer() {
  trainer_ = cuda::MakeBackend(emulator::MakeDevice({})).value();
  Interconnect& nccl = *trainer_->interconnect().value();
  const command::JoinBroadcast join{"", nccl.NewNcclId().value(), 1, 1 + size(), kPatience};
  const std::jthread trainer(
      [&] { trainer_group_ = nccl.JoinNccl({join.id, 0, join.world_size, kPatience}).value(); });
  LS_CHECK(OnAllRanks([&](int rank) { return workers_[rank]->JoinBroadcast(join, nullptr); }).ok());
}

// As Broadcast in control.proto has it.
void UpdateRig::SendBroadcasts(const GivenTensors& given, Packing packing) {
  std::vector<const StoredTensor*> ordered;
  for (const auto& [name, tensor] : given.tensors) ordered.push_back(&tensor);
  std::ranges::sort(ordered, {}, &StoredTensor::file_offset);
  Device& device = trainer_->device();
  const auto send = [&](std::span<const std::byte> bytes, Element element) {
    const Buffer buffer = device.Allocate(bytes.size()).value();
    device.Upload(buffer.get(), bytes.data(), bytes.size());
    EXPECT_EQ(trainer_group_->Broadcast(buffer.get(), bytes.size(), element), absl::OkStatus());
  };
  const std::map<std::string, Element> elements = {
      {"BF16", Element::kBf16}, {"F16", Element::kF16}, {"F32", Element::kF32}};
  std::vector<std::byte> held;
  for (const StoredTensor* tensor : ordered) {
    if (packing.splits_tensors) {
      const int64_t start = RoundedUp(std::ssize(held), Packing::kAlignment);
      if (start == packing.bytes) {
        send(std::exchange(held, {}), Element::kByte);
      } else {
        held.resize(start);
      }
    }
    const std::byte* first = &given.bytes[tensor->file_offset];
    held.insert(held.end(), first, first + tensor->bytes);
    if (packing.splits_tensors) {
      for (; std::ssize(held) >= packing.bytes;
           held.erase(held.begin(), held.begin() + packing.bytes)) {
        send(std::span(held).first(packing.bytes), Element::kByte);
      }
    } else if (std::ssize(held) > packing.bytes) {
      const bool typed = packing.bytes == 0 && elements.contains(tensor->dtype);
      send(std::exchange(held, {}), typed ? elements.at(tensor->dtype) : Element::kByte);
    }
  }
  if (!held.empty()) send(held, Element::kByte);
}

absl::Status UpdateRig::Broadcast(const GivenTensors& given, Packing packing) {
  command::UpdateByBroadcast update{.packing = packing};
  for (const auto& [name, tensor] : given.tensors) {
    update.tensors.emplace_back(name, tensor.dtype, tensor.shape, tensor.bytes, tensor.file_offset);
  }
  const std::jthread trainer([&] { SendBroadcasts(given, packing); });
  return OnAllRanks([&](int rank) { return workers_[rank]->WriteBroadcast(update, {}); });
}

std::vector<std::string> UpdateRig::Weights() {
  std::vector<std::string> weights(1 + size());
  OnAllRanks([&](int rank) {
    const std::string hash = workers_[rank]->HashWeights().value();
    if (rank == 0) weights[0] = hash;
    weights[1 + rank] = DigestOfMemory(*workers_[rank]);
    return absl::OkStatus();
  }).IgnoreError();
  return weights;
}

}  // namespace lockstep
