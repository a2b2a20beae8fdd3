// vLLM's weight transfer: init, and then for each update a start, any number of parts by NCCL
// broadcast, and a finish.
//
// An update is one of Control's transactions. These routes give it no name, so all their clients
// share one, and they share the NCCL group that has no name.

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/status.h"
#include "loaders/safetensors.h"
#include "server/http/broadcast_call.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

constexpr const char* kTransferId = "http";
constexpr int64_t kPackedBytes = 1 << 30;  // vLLM's default

// This release changed how tensors are packed, and no field of the protocol with it. NCCL does not
// compare the two sides' sizes, so a wrong guess would hang them or scramble the weights.
constexpr std::pair kFirstToSplitTensors(0, 35);
constexpr const char* kUnknownPacking =
    "vLLM 0.35 changed how packed tensors are laid out, and a request does not say which layout it "
    "has; start lockstepd with --trainer-vllm-version, the vLLM that is installed beside the "
    "trainer";

Json Done(const char* message) { return {{"message", message}}; }

int64_t Capacity(int64_t packed_bytes) { return packed_bytes - packed_bytes % Packing::kAlignment; }

// Both layouts make the same single broadcast of tensors that need no padding and fit one buffer.
bool PackAlike(const std::vector<ListedTensor>& tensors, int64_t packed_bytes) {
  int64_t room = Capacity(packed_bytes);
  return std::ranges::all_of(tensors, [&](const ListedTensor& tensor) {
    const int64_t bytes = StoredBytes({.dtype = tensor.dtype, .shape = tensor.shape}).value_or(0);
    room -= bytes;
    return room >= 0 && bytes % Packing::kAlignment == 0;
  });
}

// The same for the whole model, whether it is sent in bf16 or in fp32.
bool ModelPacksAlike(const Call& call, int64_t packed_bytes) {
  std::vector<ListedTensor> tensors;
  for (const Slot& slot : call.engine().executor().worker().table().slots) {
    tensors.push_back({.dtype = "BF16", .shape = {slot.size()}});
  }
  return PackAlike(tensors, packed_bytes / 2);
}

// 0 unless `packed` is set.
int64_t ReadPackedBytes(const Fields& info) {
  const int64_t bytes = info.Get("packed_buffer_size_bytes", kPackedBytes);
  if (bytes < 1) info.Refuse("packed_buffer_size_bytes", "expected 1 or more");
  info.Ignore({"packed_num_buffers"});
  return info.Get("packed", false) ? bytes : 0;
}

v1::JoinBroadcastRequest ReadRendezvous(const Fields& info) {
  v1::JoinBroadcastRequest request;
  const auto id = info.Get<std::string>("nccl_unique_id_b64", "");
  if (id.empty()) {
    *request.mutable_vllm_store() = ReadStoreAddress(info);
  } else if (info.Get<Input>("master_address") || info.Get<Input>("master_port")) {
    info.Refuse("nccl_unique_id_b64", "give either this, or master_address and master_port");
  } else if (!absl::Base64Unescape(id, request.mutable_nccl_unique_id())) {
    info.Refuse("nccl_unique_id_b64", "it is not base64");
  }
  request.set_rank_offset(info.Require<int32_t>("rank_offset"));
  request.set_world_size(info.Require<int32_t>("world_size"));
  return request;
}

void SetGroup(Call& call, Transfer::Group group) {
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  transfer.group = std::move(group);
}

}  // namespace

absl::Status InitTransfer(Call& call) {
  const Fields info = call.body().Section("init_info");
  const v1::JoinBroadcastRequest request = ReadRendezvous(info);
  Transfer::Group group{.packed_bytes = ReadPackedBytes(info)};
  info.Ignore({"use_load_plan", "metadata"});  // They only make vLLM's own loading faster.
  LS_RETURN_IF_ERROR(RefuseAloud(call, call.body().status()));

  const auto& version = call.api().options.trainer_vllm_version;
  if (version) group.splits_tensors = *version >= kFirstToSplitTensors;
  const bool unknown =
      !version && group.packed_bytes > 0 && !ModelPacksAlike(call, group.packed_bytes);

  // The trainer reads a refusal only once the group has formed.
  const auto joined = [&call, group, unknown](v1::JoinBroadcastResponse& response) mutable {
    if (unknown) {
      LogWarning("leaving the trainer's NCCL group: %s", kUnknownPacking);
      call.Ask<v1::LeaveBroadcastResponse>("Control/LeaveBroadcast", v1::LeaveBroadcastRequest(),
                                           [](auto&) { return Invalid("%s", kUnknownPacking); });
      return absl::OkStatus();
    }
    group.nccl_id = response.nccl_unique_id();
    SetGroup(call, group);
    return call.Reply(Done("joined"));
  };
  call.Ask<v1::JoinBroadcastResponse>("Control/JoinBroadcast", request, joined);
  return absl::OkStatus();
}

absl::Status ShutDownTransfer(Call& call) {
  return call.Forward("Control/LeaveBroadcast", v1::LeaveBroadcastRequest(), Done("left"));
}

absl::Status StartTransfer(Call& call) {
  call.body().Only("is_checkpoint_format", true);
  LS_RETURN_IF_ERROR(call.body().status());
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  transfer.parts = 0;
  v1::BeginUpdateRequest request;
  request.set_update_id(kTransferId);
  return call.Forward("Control/BeginUpdate", request, Done("started"));
}

void CountTransferPart(Api& api, const Request& request) {
  if (request.path == "/update_weights") {
    const MutexLock lock(api.transfer.mutex);
    ++api.transfer.parts;
  } else if (request.path == "/update_weights_from_distributed") {
    const MutexLock lock(api.bucketed.mutex);
    ++api.bucketed.last.parts;
  }
}

absl::Status TransferPart(Call& call) {
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  Transfer::Group& group = transfer.group;
  const Fields info = call.body().Section("update_info");
  // From 0.33 on, vLLM's sender lists nothing if the part is the same as its last.
  auto listed = ReadTensors(info, "dtype_names");
  if (listed && listed->empty() && group.last_part.empty()) {
    info.Refuse("names", "it is empty, and there is no earlier part to repeat");
    listed.reset();
  }
  if (info.Get("src", 0) != 0) {
    info.Refuse("src", "only rank 0 may broadcast");
    listed.reset();
  }
  // Until 0.28, each part said how it was packed.
  const bool own_packing = info.Get<Input>("packed").has_value();
  const int64_t packed_bytes = own_packing ? ReadPackedBytes(info) : group.packed_bytes;
  const std::optional<bool> splits =
      own_packing || packed_bytes == 0 ? std::optional(false) : group.splits_tensors;
  info.Only("is_checkpoint_format", true);
  info.Only("update_kind", "dense");
  if (!listed) return RefuseAndLeave(call, "", call.body().status());
  if (!listed->empty()) group.last_part = *std::move(listed);
  if (!splits && !PackAlike(group.last_part, packed_bytes)) {
    return RefuseAndLeave(call, "", Invalid("%s", kUnknownPacking));
  }

  v1::Manifest manifest;
  manifest.set_update_id(kTransferId);
  v1::Broadcast& broadcast = *manifest.mutable_broadcast();
  broadcast.set_nccl_unique_id(group.nccl_id);
  broadcast.set_split_tensors(splits.value_or(false));
  broadcast.set_packed_bytes(broadcast.split_tensors() ? Capacity(packed_bytes) : packed_bytes);
  ReceiveBroadcast(call, std::move(manifest), group.last_part, call.body().status(),
                   Done("updated"));
  return absl::OkStatus();
}

// As in vLLM, a tensor that no part names keeps its value.
absl::Status FinishTransfer(Call& call) {
  v1::CommitUpdateRequest request;
  request.set_update_id(kTransferId);
  request.set_weight_version(call.body().Get<std::string>("weight_version", ""));
  request.set_partial(true);
  call.body().OnlyOff({"baseline"});
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  request.set_parts(transfer.parts);
  return call.Forward("Control/CommitUpdate", request, Done("finished"));
}

}  // namespace lockstep::http
