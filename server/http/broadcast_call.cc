#include "server/http/broadcast_call.h"

#include <map>
#include <string>
#include <utility>

#include "base/log.h"

namespace lockstep::http {
namespace {

// With types that no weight has, so that such a tensor can be received before it is refused.
std::string StoredName(const std::string& torch_name) {
  static const std::map<std::string, std::string> kNames = {{"bfloat16", "BF16"},
                                                            {"float16", "F16"},
                                                            {"float32", "F32"},
                                                            {"float64", "F64"},
                                                            {"int8", "I8"},
                                                            {"int16", "I16"},
                                                            {"int32", "I32"},
                                                            {"int64", "I64"},
                                                            {"uint8", "U8"},
                                                            {"uint16", "U16"},
                                                            {"uint32", "U32"},
                                                            {"uint64", "U64"},
                                                            {"bool", "BOOL"},
                                                            {"float8_e4m3fn", "F8_E4M3"},
                                                            {"float8_e5m2", "F8_E5M2"},
                                                            {"float8_e8m0fnu", "F8_E8M0"}};
  const auto found = kNames.find(torch_name);
  return found != kNames.end() ? found->second : torch_name;  // The update refuses it by name.
}

}  // namespace

v1::TcpStoreAddress ReadStoreAddress(const Fields& fields) {
  v1::TcpStoreAddress store;
  store.set_host(fields.Require<std::string>("master_address"));
  store.set_port(fields.Require<int32_t>("master_port"));
  return store;
}

std::optional<std::vector<ListedTensor>> ReadTensors(const Fields& fields, const char* types_key) {
  auto names = fields.Get("names", std::vector<std::string>());
  const auto types = fields.Get(types_key, std::vector<std::string>());
  auto shapes = fields.Get("shapes", std::vector<std::vector<int64_t>>());
  if (types.size() != names.size() || shapes.size() != names.size()) {
    fields.Refuse("names", std::string(types_key) + " and shapes must be as long");
    return std::nullopt;
  }
  std::vector<ListedTensor> tensors;
  tensors.reserve(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    tensors.push_back({std::move(names[i]), StoredName(types[i]), std::move(shapes[i])});
  }
  return tensors;
}

void ReceiveBroadcast(Call& call, v1::Manifest manifest, const std::vector<ListedTensor>& tensors,
                      const absl::Status& verdict, Json reply) {
  manifest.mutable_broadcast()->set_refusal(std::string(verdict.message()));
  for (const auto& [name, dtype, shape] : tensors) {
    v1::TensorInfo& tensor = *manifest.add_tensors();
    tensor.set_name(name);
    tensor.set_dtype(dtype);
    tensor.mutable_shape()->Add(shape.begin(), shape.end());
  }
  v1::UpdateWeightsRequest request;
  *request.mutable_manifest() = std::move(manifest);
  call.Ask<v1::UpdateWeightsResponse>(
      "Control/UpdateWeights", std::move(request),
      [&call, reply = std::move(reply)](auto&) { return call.Reply(reply); });
}

absl::Status RefuseAndLeave(Call& call, const std::string& group, const absl::Status& refusal) {
  v1::LeaveBroadcastRequest request;
  request.set_group_name(group);
  call.Ask<v1::LeaveBroadcastResponse>("Control/LeaveBroadcast", request, [&call, refusal](auto&) {
    return RefuseAloud(call, refusal);
  });
  return absl::OkStatus();
}

absl::Status RefuseAloud(const Call& call, absl::Status refusal) {
  if (!refusal.ok()) {
    LogWarning("%s was refused, and its trainer may be left waiting: %s", call.request().path,
               refusal.message());
  }
  return refusal;
}

}  // namespace lockstep::http
