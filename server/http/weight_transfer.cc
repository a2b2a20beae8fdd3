// vLLM's weight transfer: start, any number of parts by NCCL broadcast, and finish.
//
// It is one of Control's transactions. These routes give it no name, so all their clients share
// one.

#include "base/status.h"
#include "lockstep/v1/control.pb.h"
#include "server/http/routes.h"

namespace lockstep::http {
namespace {

constexpr const char* kTransferId = "http";
constexpr int64_t kPackedBytes = 1 << 30;  // vLLM's default

Json Done(const char* message) { return {{"message", message}}; }

std::string StoredName(const std::string& torch_name) {
  static const std::map<std::string, std::string> kNames = {
      {"bfloat16", "BF16"}, {"float16", "F16"},
      {"float32", "F32"},   {"float64", "F64"},
      {"int32", "I32"},     {"int64", "I64"},
      {"int8", "I8"},       {"float8_e4m3fn", "F8_E4M3"},
      {"uint8", "U8"},      {"float8_e8m0fnu", "F8_E8M0"}};
  const auto found = kNames.find(torch_name);
  return found != kNames.end() ? found->second : torch_name;  // The update refuses it by name.
}

}  // namespace

absl::Status InitTransfer(Call& call) {
  const Fields info = call.body().Section("init_info");
  if (info.Get<Input>("master_address")) {
    return Invalid(
        "init_info.master_address: this server does not join through a TCPStore; give "
        "nccl_unique_id_b64, or update from disk or through the lockstep package");
  }
  v1::JoinBroadcastRequest request;
  if (!absl::Base64Unescape(info.Require<std::string>("nccl_unique_id_b64"),
                            request.mutable_nccl_unique_id())) {
    info.Refuse("nccl_unique_id_b64", "it is not base64");
  }
  request.set_rank_offset(info.Require<int32_t>("rank_offset"));
  request.set_world_size(info.Require<int32_t>("world_size"));
  const bool packed = info.Get("packed", false);
  const int64_t bytes = info.Get("packed_buffer_size_bytes", kPackedBytes);
  if (bytes < 1) info.Refuse("packed_buffer_size_bytes", "expected 1 or more");
  info.Ignore({"packed_num_buffers"});
  LS_RETURN_IF_ERROR(call.body().status());
  call.Ask<v1::JoinBroadcastResponse>("Control/JoinBroadcast", request, [=, &call](auto&) {
    Transfer& transfer = call.api().transfer;
    const MutexLock lock(transfer.mutex);
    transfer.nccl_id = request.nccl_unique_id();
    transfer.packed_bytes = packed ? bytes : 0;
    return call.Reply(Done("joined"));
  });
  return absl::OkStatus();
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
  if (request.path != "/update_weights") return;
  const MutexLock lock(api.transfer.mutex);
  ++api.transfer.parts;
}

absl::Status TransferPart(Call& call) {
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  const Fields info = call.body().Section("update_info");
  const auto names = info.Require<std::vector<std::string>>("names");
  const auto types = info.Require<std::vector<std::string>>("dtype_names");
  const auto shapes = info.Require<std::vector<std::vector<int64_t>>>("shapes");
  if (types.size() != names.size() || shapes.size() != names.size()) {
    info.Refuse("names", "dtype_names and shapes must be as long");
  }
  info.Only("is_checkpoint_format", true);
  LS_RETURN_IF_ERROR(call.body().status());

  v1::UpdateWeightsRequest request;
  v1::Manifest& manifest = *request.mutable_manifest();
  manifest.set_update_id(kTransferId);
  manifest.mutable_broadcast()->set_packed_bytes(transfer.packed_bytes);
  manifest.mutable_broadcast()->set_nccl_unique_id(transfer.nccl_id);
  for (size_t i = 0; i < names.size(); ++i) {
    v1::TensorInfo& tensor = *manifest.add_tensors();
    tensor.set_name(names[i]);
    tensor.set_dtype(StoredName(types[i]));
    tensor.mutable_shape()->Add(shapes[i].begin(), shapes[i].end());
  }
  return call.Forward("Control/UpdateWeights", request, Done("updated"));
}

// As in vLLM, a tensor that no part names keeps its value.
absl::Status FinishTransfer(Call& call) {
  v1::CommitUpdateRequest request;
  request.set_update_id(kTransferId);
  request.set_weight_version(call.body().Get<std::string>("weight_version", ""));
  request.set_partial(true);
  Transfer& transfer = call.api().transfer;
  const MutexLock lock(transfer.mutex);
  request.set_parts(transfer.parts);
  return call.Forward("Control/CommitUpdate", request, Done("finished"));
}

}  // namespace lockstep::http
