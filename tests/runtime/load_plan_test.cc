#include "runtime/weights/load_plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "kernels/reference/reference.h"
#include "runtime/executor/footprint.h"
#include "runtime/spec/read_spec.h"

namespace lockstep {
namespace {

// A stream of which only the manifest exists.
class Manifest final : public TensorSource {
 public:
  void Add(const std::string& name, const std::string& dtype, int64_t side, int element_bytes) {
    const int64_t bytes = side * side * element_bytes;
    tensors_[name] = {dtype, {side, side}, bytes, 0, std::exchange(end_, end_ + bytes)};
  }

  const TensorMap& tensors() const override { return tensors_; }
  bool sequential() const override { return true; }
  absl::Status Read(const StoredTensor&, int64_t, std::span<std::byte>) const override {
    return absl::InternalError("a plan reads nothing");
  }

 private:
  TensorMap tensors_;
  int64_t end_ = 0;
};

TEST(LoadPlan, RefusesAStreamThatKeepsTooMuchWaitingForItsScales) {
  constexpr int kSide = 1 << 15;  // A matrix of codes takes 1 GiB.
  const Config json = Config::Parse(R"({
    "model_type": "qwen3_moe", "vocab_size": 50, "hidden_size": 32768, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 8,
    "num_experts_per_tok": 2, "moe_intermediate_size": 32768,
    "quantization_config": {"quant_method": "fp8"}})",
                                    "config.json")
                          .value();
  ReferenceBackend backend(Arithmetic::kFma);
  const TensorTable table =
      MeasureFootprint(ParseModelSpec(json).value(), {}, {}, backend).value().table;

  // Runs of `together` tensors, each run followed by its scales.
  const auto plan = [&](int together) {
    Manifest stream;
    for (int first = 0; first < 8; first += together) {
      for (const bool scales : {false, true}) {
        for (int expert = first; expert < std::min(8, first + together); ++expert) {
          const std::string name =
              absl::StrCat("model.layers.0.mlp.experts.", expert, ".up_proj.weight");
          scales ? stream.Add(name + "_scale_inv", "F32", kSide / 128, 4)
                 : stream.Add(name, "F8_E4M3", kSide, 1);
        }
      }
    }
    return PlanLoad(stream, table, /*allow_missing=*/true).status();
  };
  EXPECT_EQ(plan(1), absl::OkStatus());
  EXPECT_EQ(plan(4), absl::OkStatus());
  EXPECT_THAT(plan(5).message(), testing::HasSubstr("over 4 GiB would wait"));
}

}  // namespace
}  // namespace lockstep
