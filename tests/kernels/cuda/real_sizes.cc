#include "tests/kernels/cuda/real_sizes.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/status.h"
#include "kernels/check/op_case.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/sums.h"

namespace lockstep::check {
namespace {

struct GemmShape {
  const char* name;
  int outputs;
  int inputs;
  int groups = 1;
  int top_k = 1;
  bool gated = false;  // and so it gathers the tokens' rows
};

std::vector<GemmShape> GemmsOf(const MoeShape& model) {
  const int heads = (model.attention_gate ? 2 : 1) * model.heads + 2 * model.kv_heads;
  std::vector<GemmShape> shapes = {
      {"qkv", heads * model.head_dim, model.hidden},
      {"o_proj", model.hidden, model.heads * model.head_dim},
      {"gate_up", model.expert_width, model.hidden, model.experts, model.top_k, true},
      {"down", model.hidden, model.expert_width, model.experts, model.top_k},
      {"lm_head", model.vocabulary, model.hidden}};
  if (model.delta_outputs > 0) {
    shapes.push_back({"in_proj", model.delta_outputs, model.hidden});
    shapes.push_back({"out_proj", model.hidden, model.delta_values});
  }
  return shapes;
}

// `groups` matrices of noise, on the device or a row at a time on the host.
struct NoiseOperand {
  uint64_t seed;
  int groups;
  int rows;
  int cols;
  float reach;

  UniformNoise Of(int group) const { return {.seed = Hash(seed, group, 0), .reach = reach}; }

  std::vector<Bf16> Row(int group, int row) const {
    std::vector<Bf16> values(cols);
    Of(group).Fill(Matrix::Dense(values.data(), DType::kBf16, 1, cols), row);
    return values;
  }
};

// One GEMM for one count of tokens.
class SampledGemm {
 public:
  // The seeds differ from one to the next, so that what an earlier one left in memory is wrong.
  SampledGemm(Backend& backend, const GemmShape& shape, int tokens, uint64_t seed)
      : backend_(backend),
        shape_(shape),
        tokens_(tokens),
        rows_(tokens * shape.top_k),
        seed_(seed),
        x_{3 * seed, 1, shape.gated ? tokens : rows_, shape.inputs, 1},
        weight_{3 * seed + 1, shape.groups, shape.outputs, shape.inputs,
                4 / std::sqrt(static_cast<float>(shape.inputs))},
        up_{3 * seed + 2, shape.groups, shape.outputs, shape.inputs, weight_.reach} {
    Route();
    ChooseSample();
  }

  std::string Name() const {
    return absl::StrFormat("%s of %d tokens, %dx%dx%d", shape_.name, tokens_, rows_, shape_.outputs,
                           shape_.inputs);
  }

  // Returns a line for each op whose sample is wrong.
  absl::StatusOr<std::vector<std::string>> Check(Arithmetic arithmetic) {
    MatMulArgs args;
    LS_ASSIGN_OR_RETURN(args.x, MakeInput());
    LS_ASSIGN_OR_RETURN(args.weight, MakeWeight(weight_));
    if (shape_.groups > 1) {
      LS_ASSIGN_OR_RETURN(args.groups.offsets, MakeArray(offsets_));
    }
    if (shape_.gated) {
      LS_ASSIGN_OR_RETURN(args.groups.sources, MakeArray(sources_));
    }
    const std::vector<float> sums = Sums(arithmetic, weight_);
    std::vector<std::string> lines;

    LS_ASSIGN_OR_RETURN(args.out, MakeMatrix(rows_, shape_.outputs, DType::kF32));
    backend_.ops().MatMul(args);
    LS_RETURN_IF_ERROR(Compare("MatMul", args.out, sums, lines));

    LS_ASSIGN_OR_RETURN(args.out, MakeMatrix(rows_, shape_.outputs, DType::kBf16));
    if (!shape_.gated) {
      backend_.ops().MatMul(args);
      LS_RETURN_IF_ERROR(Compare("MatMul", args.out, sums, lines));
      return lines;
    }
    LS_ASSIGN_OR_RETURN(const Weight up, MakeWeight(up_));
    backend_.ops().GatedMatMul(
        {.x = args.x, .gate = args.weight, .up = up, .groups = args.groups, .out = args.out});
    LS_RETURN_IF_ERROR(Compare("GatedMatMul", args.out, Gated(sums, Sums(arithmetic, up_)), lines));
    return lines;
  }

 private:
  // Each token takes top_k distinct experts at random.
  void Route() {
    std::vector<std::vector<int32_t>> tokens_of(shape_.groups);
    for (int token = 0; token < tokens_; ++token) {
      std::set<uint64_t> experts;
      for (int attempt = 0; std::ssize(experts) < shape_.top_k; ++attempt) {
        experts.insert(Hash(seed_, token, attempt) % shape_.groups);
      }
      for (const uint64_t expert : experts) tokens_of[expert].push_back(token);
    }
    for (const std::vector<int32_t>& tokens : tokens_of) {
      sources_.insert(sources_.end(), tokens.begin(), tokens.end());
      offsets_.push_back(static_cast<int32_t>(sources_.size()));
    }
  }

  void ChooseSample() {
    constexpr int kPerEdge = 128;
    const int cols = shape_.outputs;
    int hashes = 0;
    const auto below = [&](int bound) {
      return static_cast<int>(Hash(~seed_, hashes++, 0) % bound);
    };
    sample_ = {{0, 0}, {0, cols - 1}, {rows_ - 1, 0}, {rows_ - 1, cols - 1}};
    for (int i = 0; i < kPerEdge; ++i) {
      sample_.insert({{0, below(cols)}, {rows_ - 1, below(cols)}});
      sample_.insert({{below(rows_), 0}, {below(rows_), cols - 1}});
    }
    for (int group = 0; group < shape_.groups; ++group) {
      if (offsets_[group] == offsets_[group + 1]) continue;
      sample_.insert({{offsets_[group], below(cols)}, {offsets_[group + 1] - 1, below(cols)}});
    }
    const int64_t count = std::min<int64_t>(kSampledOutputs, int64_t{rows_} * cols);
    while (std::ssize(sample_) < count) sample_.insert({below(rows_), below(cols)});
  }

  absl::StatusOr<void*> Allocate(size_t bytes) {
    LS_ASSIGN_OR_RETURN(Buffer buffer, backend_.device().Allocate(bytes));
    return buffers_.emplace_back(std::move(buffer)).get();
  }

  absl::StatusOr<const int32_t*> MakeArray(const std::vector<int32_t>& host) {
    LS_ASSIGN_OR_RETURN(void* data, Allocate(host.size() * sizeof(int32_t)));
    backend_.device().Upload(data, host.data(), host.size() * sizeof(int32_t));
    return static_cast<const int32_t*>(data);
  }

  absl::StatusOr<Matrix> MakeMatrix(int rows, int cols, DType dtype) {
    LS_ASSIGN_OR_RETURN(void* data, Allocate(int64_t{rows} * cols * SizeOf(dtype)));
    return Matrix::Dense(data, dtype, rows, cols);
  }

  absl::StatusOr<Weight> MakeWeight(const NoiseOperand& noise) {
    Weight weight{.groups = noise.groups,
                  .rows = noise.rows,
                  .cols = noise.cols,
                  .group_stride = backend_.packer().PackedSize(noise.rows, noise.cols),
                  .packed = true};
    LS_ASSIGN_OR_RETURN(weight.data, Allocate(weight.groups * weight.group_stride * sizeof(Bf16)));
    for (int group = 0; group < weight.groups; ++group) {
      backend_.packer().FillWeight(weight, group, 0, weight.rows, noise.Of(group));
    }
    return weight;
  }

  // A backend makes noise in its own layout of weights, which Embed turns into plain rows.
  absl::StatusOr<Matrix> MakeInput() {
    std::vector<int32_t> ids(x_.rows);
    std::iota(ids.begin(), ids.end(), 0);
    EmbedArgs args;
    LS_ASSIGN_OR_RETURN(args.table, MakeWeight(x_));
    LS_ASSIGN_OR_RETURN(args.token_ids, MakeArray(ids));
    LS_ASSIGN_OR_RETURN(args.out, MakeMatrix(x_.rows, x_.cols, DType::kBf16));
    backend_.ops().Embed(args);
    return args.out;
  }

  // The sample's accumulators.
  std::vector<float> Sums(Arithmetic arithmetic, const NoiseOperand& weight) const {
    std::vector<float> sums;
    for (const auto& [row, col] : sample_) {
      const int group = std::ranges::upper_bound(offsets_, row) - offsets_.begin() - 1;
      const std::vector<Bf16> x = x_.Row(0, shape_.gated ? sources_[row] : row);
      sums.push_back(reference::Dot(arithmetic, DType::kBf16, x.data(),
                                    weight.Row(group, col).data(), shape_.inputs, 0.0f));
    }
    return sums;
  }

  static std::vector<float> Gated(std::vector<float> gates, const std::vector<float>& ups) {
    for (size_t i = 0; i < gates.size(); ++i) {
      Bf16 gate = ToBf16(gates[i]), up = ToBf16(ups[i]);
      const auto one = [](Bf16& value) { return Matrix::Dense(&value, DType::kBf16, 1, 1); };
      ReferenceOps(Arithmetic::kFma).SwiGlu({one(gate), one(up), one(gate)});
      gates[i] = ToFloat(gate);
    }
    return gates;
  }

  // Adds a line if the sample of `out` is not `expected`, rounded to its type.
  absl::Status Compare(const char* op, const Matrix& out, const std::vector<float>& expected,
                       std::vector<std::string>& lines) {
    std::vector<float> storage(sample_.size());
    const Matrix host = Matrix::Dense(storage.data(), out.dtype, 1, std::ssize(sample_));
    for (int i = 0; const auto& [row, col] : sample_) {
      backend_.device().Download(host.Address(0, i++), out.Address(row, col), SizeOf(out.dtype));
    }
    LS_RETURN_IF_ERROR(backend_.device().Synchronize());
    int wrong = 0;
    std::string first;
    for (int i = 0; const auto& [row, col] : sample_) {
      const float actual = host.Get(0, i), wanted = RoundTo(out.dtype, expected[i]);
      ++i;
      if (BitsOf(actual) == BitsOf(wanted) || wrong++ > 0) continue;
      first = absl::StrFormat("row %d, column %d is %a, expected %a", row, col, actual, wanted);
    }
    if (wrong > 0) {
      lines.push_back(absl::StrFormat("%s to %s, %s: %d of %d sampled outputs differ; %s", op,
                                      NameOf(out.dtype), Name(), wrong, sample_.size(), first));
    }
    return absl::OkStatus();
  }

  Backend& backend_;
  GemmShape shape_;
  int tokens_;
  int rows_;
  uint64_t seed_;
  NoiseOperand x_;
  NoiseOperand weight_;
  NoiseOperand up_;
  std::vector<int32_t> offsets_ = {0};
  std::vector<int32_t> sources_;
  std::set<std::pair<int, int>> sample_;  // rows and columns
  std::vector<Buffer> buffers_;
};

}  // namespace

MoeShape Qwen3MoeShape() {
  return {.hidden = QWEN3_HIDDEN_SIZE,
          .heads = QWEN3_NUM_ATTENTION_HEADS,
          .kv_heads = QWEN3_NUM_KEY_VALUE_HEADS,
          .head_dim = QWEN3_HEAD_DIM,
          .experts = QWEN3_NUM_EXPERTS,
          .top_k = QWEN3_NUM_EXPERTS_PER_TOK,
          .expert_width = QWEN3_MOE_INTERMEDIATE_SIZE,
          .vocabulary = QWEN3_VOCAB_SIZE};
}

std::vector<std::string> WrongGemms(Backend& backend, Arithmetic arithmetic, const MoeShape& model,
                                    const std::vector<int>& token_counts) {
  std::vector<std::string> lines;
  const std::vector<GemmShape> shapes = GemmsOf(model);
  for (const int tokens : token_counts) {
    for (int i = 0; i < std::ssize(shapes); ++i) {
      std::string name;
      absl::StatusOr<std::vector<std::string>> wrong;
      {
        SampledGemm gemm(backend, shapes[i], tokens, Hash(0, tokens, i));
        name = gemm.Name();
        wrong = gemm.Check(arithmetic);
      }  // A fault may show as late as here, where the memory is freed.
      if (const absl::Status fault = backend.device().Synchronize(); !fault.ok()) {
        lines.push_back(absl::StrCat(name, ": ", fault.message(), "; the device is unusable"));
        return lines;
      }
      if (!wrong.ok()) wrong = std::vector{absl::StrCat(name, ": ", wrong.status().message())};
      lines.insert(lines.end(), wrong->begin(), wrong->end());
    }
  }
  return lines;
}

}  // namespace lockstep::check
