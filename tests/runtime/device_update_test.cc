// Updates by CUDA IPC and NCCL, against the same tensors as the host loads them.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>

#include "base/check.h"
#include "runtime/spec/mtp.h"
#include "runtime/spec/read_spec.h"
#include "runtime/weights/kept_experts.h"
#include "tests/runtime/update_rig.h"

namespace lockstep {
namespace {

using testing::Contains;
using testing::HasSubstr;

constexpr const char* kCommon = R"("vocab_size": 301, "hidden_size": 96, "num_hidden_layers": 2,
  "intermediate_size": 96, "num_experts_per_tok": 2,
  "num_attention_heads": 6, "max_position_embeddings": 64)";
constexpr const char* kQwen3 = R"("model_type": "qwen3_moe", "num_key_value_heads": 2,
  "head_dim": 16, "num_experts": 5, "tie_word_embeddings": true)";
constexpr const char* kGptOss = R"("model_type": "gpt_oss", "num_key_value_heads": 2,
  "head_dim": 16, "num_local_experts": 5, "rope_parameters": {"rope_type": "default"})";
constexpr const char* kDeepSeekV3 = R"("model_type": "deepseek_v3", "num_key_value_heads": 6,
  "kv_lora_rank": 64, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
  "v_head_dim": 32, "first_k_dense_replace": 1, "n_routed_experts": 6, "n_shared_experts": 1,
  "n_group": 1, "topk_group": 1, "num_nextn_predict_layers": 1)";
constexpr const char* kQwen3Next = R"("model_type": "qwen3_next", "num_key_value_heads": 2,
  "head_dim": 64, "layer_types": ["linear_attention", "full_attention"], "num_experts": 5,
  "linear_key_head_dim": 16, "linear_num_key_heads": 3, "linear_value_head_dim": 16,
  "linear_num_value_heads": 6, "shared_expert_intermediate_size": 48)";
constexpr const char* kDeepSeekV4 = R"("model_type": "deepseek_v4", "num_key_value_heads": 1,
  "head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 16, "o_groups": 3, "o_lora_rank": 16,
  "layer_types": ["sliding_attention", "compressed_sparse_attention"], "sliding_window": 7,
  "mlp_layer_types": ["hash_moe", "moe"], "n_routed_experts": 5, "n_shared_experts": 1,
  "index_head_dim": 16, "index_n_heads": 16, "index_topk": 3, "expert_dtype": "fp4")";
constexpr const char* kFp8 =
    R"(, "quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 64]})";
constexpr const char* kMxfp4 = R"(, "quantization_config": {"quant_method": "mxfp4"})";

ModelSpec SpecFrom(const std::string& keys, bool keeps_quantized = false) {
  ModelSpec spec = ParseModelSpec(Config::Parse("{" + keys + "}", "config.json").value()).value();
  if (spec.mtp_layers > 0) LS_CHECK(AddMtpHead(spec).ok());
  if (keeps_quantized) LS_CHECK(KeepExpertsQuantized(spec).ok());
  return spec;
}

ModelSpec SmallSpec(const char* family, const char* quantization = "", bool kept = false,
                    int expert_width = 32) {
  return SpecFrom(absl::StrFormat(R"(%s, "moe_intermediate_size": %d, %s%s)", kCommon, expert_width,
                                  family, quantization),
                  kept);
}

struct ModelCase {
  const char* name;
  const char* family;
  GivenForm form;
  const char* quantization = "";
  bool kept = false;
  Precision precision;
  int expert_width = 32;

  friend void PrintTo(const ModelCase& model, std::ostream* out) { *out << model.name; }
};

const std::vector<ModelCase>& ModelCases() {
  static const std::vector<ModelCase> cases = {
      {"TiedBf16", kQwen3},
      {"F32AndAnFp32Router", kQwen3, {"F32"}, "", false, {.moe_gate_fp32 = true}},
      {"F16ServedInFp32", kDeepSeekV3, {"F16"}, "", false, {.dtype = DType::kF32}},
      {"MlaAndAnMtpHead", kDeepSeekV3},
      {"RunsAndZeroCenteredNorms", kQwen3Next, {"F32"}},
      {"TransposedExperts", kGptOss},
      {"TransposedExpertsInF32", kGptOss, {"F32"}},
      {"Fp8Kept", kDeepSeekV3, {"BF16", "F32"}, kFp8, true},
      {"Fp8KeptAndLargerThanTheWindow", kQwen3, {"BF16", "F32"}, kFp8, true, {}, 400},
      {"Fp8Dequantized", kQwen3Next, {"F16", "BF16", true}, kFp8},
      {"Fp8ServedInFp32", kQwen3, {"F32", "F16"}, kFp8, false, {.dtype = DType::kF32}},
      {"Mxfp4Kept", kGptOss, {"BF16", "U8", true}, kMxfp4, true},
      {"Mxfp4Dequantized", kGptOss, {"BF16", "U8"}, kMxfp4},
      {"ExpertIdsAndBothEncodings", kDeepSeekV4, {"BF16", "F8_E8M0"}, kFp8, true}};
  return cases;
}

std::string NameOf(const ParallelLayout& layout) {
  return absl::StrCat("Tp", layout.tp, "Ep", layout.ep);
}

class EveryForm : public testing::TestWithParam<std::tuple<ModelCase, ParallelLayout>> {};

TEST_P(EveryForm, GivesTheHostsHashAndBits) {
  const auto& [model, layout] = GetParam();
  UpdateRig rig(SmallSpec(model.family, model.quantization, model.kept, model.expert_width),
                {layout, model.precision});
  const GivenTensors given[] = {RandomTensors(rig.table(), model.form, 1),
                                RandomTensors(rig.table(), model.form, 2)};
  std::vector<std::vector<std::string>> expected;
  for (const GivenTensors& each : given) {
    ASSERT_EQ(rig.Write(HostTensors(each)), absl::OkStatus());
    expected.push_back(rig.Weights());
  }
  for (int i = 0; i <= rig.size(); ++i) ASSERT_NE(expected[0][i], expected[1][i]);

  // Each update must undo the one before it.
  int turn = 0;
  const auto expect_hosts = [&](const absl::Status& status, const char* how) {
    ASSERT_EQ(status, absl::OkStatus()) << how;
    for (int rank = 0; rank < rig.size(); ++rank) {
      EXPECT_THAT(rig.trace(rank).kernels, Contains("CopyWeights")) << how;
    }
    EXPECT_EQ(rig.Weights(), expected[turn]) << how;
    rig.ClearTraces();
    turn ^= 1;
  };
  int64_t id_bytes = 0;
  for (const auto& [name, tensor] : given[0].tensors) {
    if (tensor.dtype == "I64") id_bytes += tensor.bytes;
  }
  for (const int skew : {0, 1}) {
    const GpuTensors shared(rig.device(), given[turn], skew);
    expect_hosts(rig.Write(shared), skew == 0 ? "IPC" : "misaligned IPC");
    EXPECT_EQ(shared.bytes_read(), 2 * id_bytes);
  }
  expect_hosts(rig.Broadcast(given[turn], {}), "a broadcast for each tensor");
  expect_hosts(rig.Broadcast(given[turn], {20'000}), "packed broadcasts");
  expect_hosts(rig.Broadcast(given[turn], {5'008, true}), "split tensors");
  ASSERT_EQ(rig.Write(HostTensors(given[turn])), absl::OkStatus());
  EXPECT_EQ(rig.Weights(), expected[turn]);
}

INSTANTIATE_TEST_SUITE_P(DeviceUpdate, EveryForm,
                         testing::Combine(testing::ValuesIn(ModelCases()),
                                          testing::Values(ParallelLayout(), ParallelLayout{.tp = 3},
                                                          ParallelLayout{.tp = 2, .ep = 2})),
                         [](const auto& info) {
                           return std::get<0>(info.param).name + NameOf(std::get<1>(info.param));
                         });

class EveryLayout : public testing::TestWithParam<ParallelLayout> {
 protected:
  static constexpr const char* kExpert = "model.layers.1.mlp.experts.4.down_proj.weight";
  static constexpr const char* kNorm = "model.layers.1.self_attn.q_norm.weight";

  // Of `given`, which it replaces with other weights.
  std::vector<std::string> HostsWeights(UpdateRig& rig, const GivenTensors& given) {
    EXPECT_EQ(rig.Write(HostTensors(given)), absl::OkStatus());
    std::vector<std::string> weights = rig.Weights();
    EXPECT_EQ(rig.Write(HostTensors(RandomTensors(rig.table(), {}, 99))), absl::OkStatus());
    return weights;
  }
};

template <typename Bits>
void Plant(GivenTensors& given, const std::string& name, int64_t element, Bits bits) {
  std::memcpy(&given.BytesOf(name)[element * sizeof(bits)], &bits, sizeof(bits));
}

TEST_P(EveryLayout, RefusesWhatIsNotFiniteInTheHostsWords) {
  UpdateRig rig(SmallSpec(kQwen3, kFp8), {GetParam()});
  const std::string scales = absl::StrCat(kExpert, "_scale_inv");
  const std::pair<GivenForm, std::function<void(GivenTensors&)>> faults[] = {
      {{}, [](auto& given) { Plant<uint16_t>(given, kExpert, 96 * 32 - 1, 0x7fc1); }},
      {{}, [](auto& given) { Plant<uint16_t>(given, kNorm, 3, 0xff80); }},
      {{"F16"}, [](auto& given) { Plant<uint16_t>(given, kExpert, 40, 0x7c00); }},
      {{"F32"}, [](auto& given) { Plant<uint32_t>(given, kExpert, 777, 0x7f7f8000); }},
      {{"BF16", "F32"}, [](auto& given) { Plant<uint8_t>(given, kExpert, 1000, 0xff); }},
      {{"BF16", "U8", true}, [&](auto& given) { Plant<uint8_t>(given, scales, 2, 255); }},
      {{"BF16", "F32"}, [&](auto& given) {
         Plant<uint8_t>(given, kExpert, 0, 0x7e);
         Plant(given, scales, 0, 1e37f);
       }}};
  for (const auto& [form, plant] : faults) {
    GivenTensors given = RandomTensors(rig.table(), form, 1);
    ASSERT_EQ(rig.Write(HostTensors(RandomTensors(rig.table(), form, 2))), absl::OkStatus());
    const std::vector<std::string> old = rig.Weights();
    plant(given);
    const absl::Status refusal = rig.Write(HostTensors(given));
    ASSERT_THAT(refusal.ToString(), HasSubstr("weights must be finite"));
    EXPECT_EQ(rig.Write(GpuTensors(rig.device(), given)), refusal);
    EXPECT_EQ(rig.Weights(), old);
    const absl::Status broadcast = rig.Broadcast(given, {4'096, true});
    EXPECT_EQ(broadcast.code(), refusal.code());
    EXPECT_THAT(broadcast.ToString(), testing::EndsWith(std::string(refusal.message())));
  }
}

TEST_P(EveryLayout, NoticesSharedMemoryThatChangesAfterItsCheck) {
  UpdateRig rig(SmallSpec(kQwen3, kFp8), {GetParam()});
  const GivenTensors given = RandomTensors(rig.table(), {"BF16", "F32"}, 1);
  for (const std::string& suffix : {std::string(), std::string("_scale_inv")}) {
    GpuTensors shared(rig.device(), given);
    shared.ChangeAfterTheCheck(kExpert + suffix, std::vector(4, std::byte{0x3c}));
    EXPECT_THAT(rig.Write(shared).ToString(),
                HasSubstr(absl::StrCat(kExpert, ": changed while it was read")));
  }
}

TEST_P(EveryLayout, RefusesTiedTensorsThatDiffer) {
  UpdateRig rig(SmallSpec(kQwen3), {GetParam()});
  GivenTensors given = RandomTensors(rig.table(), {}, 1);
  given.BytesOf("lm_head.weight").back() ^= std::byte{1};
  const absl::Status refusal = rig.Write(HostTensors(given));
  ASSERT_THAT(refusal.ToString(), HasSubstr("tie_word_embeddings"));
  EXPECT_EQ(rig.Write(GpuTensors(rig.device(), given)), refusal);
  EXPECT_THAT(rig.Broadcast(given, {}).ToString(),
              HasSubstr("lm_head.weight: differs from the tensor that it is tied to"));
}

TEST_P(EveryLayout, WritesWeightsThatWereDiscarded) {
  UpdateRig rig(SmallSpec(kQwen3), {GetParam()});
  const GivenTensors given = RandomTensors(rig.table(), {}, 1);
  const std::vector<std::string> expected = HostsWeights(rig, given);
  ASSERT_EQ(rig.Sleep(/*discard_weights=*/true), absl::OkStatus());
  ASSERT_EQ(rig.Write(GpuTensors(rig.device(), given)), absl::OkStatus());
  EXPECT_EQ(rig.Weights(), expected);
  ASSERT_EQ(rig.Sleep(/*discard_weights=*/true), absl::OkStatus());
  ASSERT_EQ(rig.Broadcast(given, {}), absl::OkStatus());
  EXPECT_EQ(rig.Weights(), expected);
}

TEST_P(EveryLayout, GoesThroughTheHostIfAKernelFailsItsSelfCheck) {
  for (const char* kernel : {"CopyWeights", "HashWeights"}) {
    UpdateRig rig(SmallSpec(kQwen3), {.layout = GetParam(), .idle_kernels = kernel});
    const GivenTensors given = RandomTensors(rig.table(), {}, 1);
    const std::vector<std::string> expected = HostsWeights(rig, given);
    const GpuTensors shared(rig.device(), given);
    ASSERT_EQ(rig.Write(shared), absl::OkStatus());
    EXPECT_GT(shared.bytes_read(), 0);
    EXPECT_EQ(rig.Weights(), expected);
    HostsWeights(rig, given);
    ASSERT_EQ(rig.Broadcast(given, {}), absl::OkStatus());
    EXPECT_EQ(rig.Weights(), expected);
  }
}

TEST_P(EveryLayout, GoesThroughTheHostIfMemoryIsShort) {
  UpdateRig rig(SmallSpec(kQwen3), {GetParam()});
  const GivenTensors given = RandomTensors(rig.table(), {}, 1);
  ASSERT_EQ(rig.Broadcast(given, {}), absl::OkStatus());  // for the self-check
  const std::vector<std::string> expected = HostsWeights(rig, given);
  GpuTensors shared(rig.device(), given);
  Device& last = rig.device(rig.size() - 1);
  const Buffer hog = last.Allocate(last.Memory()->free - 2'000).value();

  ASSERT_EQ(rig.Write(shared), absl::OkStatus());
  EXPECT_EQ(shared.bytes_read() > 0, rig.size() > 1);  // Only the other ranks need a window.
  EXPECT_EQ(rig.Weights(), expected);
  shared.ChangeAfterTheCheck(kExpert, std::vector(4, std::byte{0x3c}));
  EXPECT_THAT(rig.Write(shared).ToString(), HasSubstr("changed while it was read"));

  rig.ClearTraces();
  ASSERT_EQ(rig.Broadcast(given, {1'024, true}), absl::OkStatus());
  EXPECT_THAT(rig.trace(rig.size() - 1).kernels, testing::IsEmpty());
  EXPECT_EQ(rig.Weights(), expected);
}

INSTANTIATE_TEST_SUITE_P(DeviceUpdate, EveryLayout,
                         testing::Values(ParallelLayout(), ParallelLayout{.ep = 3},
                                         ParallelLayout{.tp = 2}),
                         [](const auto& info) { return NameOf(info.param); });

// The most that any rank has counted in one update.
struct UpdateCost {
  int64_t waits = 0;
  int64_t launches = 0;
  int64_t uploaded_bytes = 0;
  int64_t downloaded_bytes = 0;
};

struct UpdateCosts {
  int64_t tensors = 0;
  int64_t bytes = 0;
  UpdateCost ipc, packed, one_by_one;
};

// Of a model in bf16 with 3 tensors of [width, 256] for each expert.
UpdateCosts CostsOf(int experts, int width, const ParallelLayout& layout,
                    size_t gpu_bytes = size_t{80} << 30) {
  UpdateRig rig(SpecFrom(absl::StrFormat(
                    R"("model_type": "qwen3_moe", "vocab_size": 512, "hidden_size": 256,
                    "num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 4,
                    "head_dim": 16, "num_experts": %d, "num_experts_per_tok": 2,
                    "moe_intermediate_size": %d, "max_position_embeddings": 64,
                    "tie_word_embeddings": true)",
                    experts, width)),
                {.layout = layout, .gpu_bytes = gpu_bytes});
  const GivenTensors given = RandomTensors(rig.table(), {}, 1);
  const GpuTensors shared(rig.device(), given);
  UpdateCosts costs{std::ssize(given.tensors), std::ssize(given.bytes)};
  const auto count = [&](const char* how, const std::function<absl::Status()>& update) {
    rig.ClearTraces();
    EXPECT_EQ(update(), absl::OkStatus());
    UpdateCost most;
    for (int rank = 0; rank < rig.size(); ++rank) {
      const emulator::Trace& trace = rig.trace(rank);
      most = {std::max(most.waits, trace.waits), std::max(most.launches, trace.launches),
              std::max(most.uploaded_bytes, trace.uploaded_bytes),
              std::max(most.downloaded_bytes, trace.downloaded_bytes)};
    }
    absl::PrintF("%s, %d tensors, %d bytes, %s: %d waits, %d launches, %d bytes up, %d down\n",
                 NameOf(layout), costs.tensors, costs.bytes, how, most.waits, most.launches,
                 most.uploaded_bytes, most.downloaded_bytes);
    return most;
  };
  count("IPC with the self-check", [&] { return rig.Write(shared); });
  costs.ipc = count("IPC", [&] { return rig.Write(shared); });
  costs.packed = count("packed", [&] { return rig.Broadcast(given, {4 << 20}); });
  costs.one_by_one = count("one by one", [&] { return rig.Broadcast(given, {}); });
  return costs;
}

TEST_P(EveryLayout, CountedNoWeightPassesThroughTheHost) {
  const UpdateCosts narrow = CostsOf(6, 64, GetParam()), wide = CostsOf(6, 256, GetParam());
  ASSERT_GT(wide.bytes, 2 * narrow.bytes);
  for (const auto way : {&UpdateCosts::ipc, &UpdateCosts::packed, &UpdateCosts::one_by_one}) {
    // Only the jobs go up, and only the hashes' states come down, whatever the tensors' sizes.
    EXPECT_EQ((wide.*way).uploaded_bytes, (narrow.*way).uploaded_bytes);
    EXPECT_EQ((wide.*way).downloaded_bytes, (narrow.*way).downloaded_bytes);
    EXPECT_LT((wide.*way).uploaded_bytes, 400 * wide.tensors);
    EXPECT_LT((wide.*way).downloaded_bytes, 600 * wide.tensors);
  }
}

TEST_P(EveryLayout, CountedWaitsDoNotFollowTheTensors) {
  const UpdateCosts few = CostsOf(6, 64, GetParam()), many = CostsOf(60, 64, GetParam());
  EXPECT_EQ(many.ipc.waits, few.ipc.waits);
  EXPECT_EQ(many.packed.waits, few.packed.waits);
  EXPECT_LE(many.ipc.waits, 4);
  EXPECT_LE(many.packed.waits, 3);
  EXPECT_EQ(many.one_by_one.waits,
            few.one_by_one.waits + 2 * (many.tensors / NcclGroup::kMostBroadcasts));
}

TEST(DeviceUpdate, CountedWaitsAreUnder100AGigabyte) {
  // A quarter of an H100's memory gives a quarter of its window, which this update fills twice.
  const UpdateCosts costs = CostsOf(64, 1024, {}, size_t{20} << 30);
  for (const UpdateCost& cost : {costs.ipc, costs.packed, costs.one_by_one}) {
    EXPECT_LT(static_cast<double>(cost.waits) / static_cast<double>(costs.bytes) * 1e9, 100);
  }
}

}  // namespace
}  // namespace lockstep
