#include "runtime/models/layers/expert_tensors.h"

#include <numeric>

#include "absl/strings/str_cat.h"

namespace lockstep {
namespace {

class ExpertTensors {
 public:
  ExpertTensors(Builder& builder, const Moe& moe, int layer)
      : builder_(builder),
        prefix_(builder.spec.LayerPrefix(layer)),
        experts_{moe.experts, moe.experts_key},
        width_(builder.Width({moe.width, moe.width_key})) {
    const auto matrices = [&](int rows, int cols, const Partition& partition) {
      const Shard own = partition.OwnRun(rows);
      Quantization kept;
      if (builder.spec.KeepsExpertsQuantized(layer)) {
        kept = ForWidth(builder.spec.quantization.experts, cols);
        // A share that begins within a block has smaller blocks, which repeat its scales.
        kept.block_rows = std::gcd(kept.block_rows, own.first);
      }
      return add_.NewWeight(shard_.count, own.count, cols, kept);
    };
    tensors_ = {.gate = matrices(width_.size, hidden_.size, inner_),
                .up = matrices(width_.size, hidden_.size, inner_),
                .down = matrices(hidden_.size, width_.size, outer_),
                .width = inner_};
    if (moe.bias) DeclareBiases();
    if (builder.lists_tensors) names_.transposed_experts ? ListTransposed() : ListByProjection();
  }

  const FeedForward::Tensors& tensors() const { return tensors_; }

 private:
  // With expert parallelism each is whole on one rank.
  Partition Split(const Extent& outputs) const {
    return builder_.layout.ep > 1 ? Partition() : builder_.Split(outputs.size);
  }

  // They are small, so every rank has those of all experts.
  void DeclareBiases() {
    const int count = experts_.size;
    const float* both =
        add_.Rounded(prefix_ + names_.gate_up[0] + "_bias", {experts_, both_},
                     inner_.Repeated(2 * count), {{1, 0}, {1, count * width_.size}});
    const float* down = add_.Rounded(prefix_ + names_.down[0] + "_bias", {experts_, hidden_},
                                     outer_.Repeated(count));
    if (both == nullptr) return;
    tensors_.gate_bias = both + int64_t{shard_.first} * tensors_.gate.rows;
    tensors_.up_bias = tensors_.gate_bias + int64_t{count} * tensors_.gate.rows;
    tensors_.down_bias = down + int64_t{shard_.first} * tensors_.down.rows;
  }

  Slot ExpertSlot(int expert, const char* name, const Weight& weight) const {
    const bool down = &weight == &tensors_.down;
    Slot slot = TableBuilder::MatrixSlot(
        absl::StrCat(prefix_, TensorNames::kExperts, expert, ".", name), weight,
        expert - shard_.first, 0, (down ? hidden_ : width_).size, down ? outer_ : inner_);
    slot.is_expert = true;
    if (builder_.layout.ep > 1) slot.rank = builder_.layout.OwnerOf(expert, experts_.size);
    return slot;
  }

  void ListByProjection() {
    const bool fused = !names_.per_expert ||
                       (names_.usually_fused && !builder_.spec.quantization.experts.enabled());
    TensorEntry gate_up{.shape = {experts_, both_, hidden_}};
    TensorEntry down{.shape = {experts_, hidden_, width_}};
    for (int expert = 0; expert < experts_.size; ++expert) {
      const auto list = [&](const char* name, const std::string& fused_name, const Weight& weight,
                            const std::vector<Extent>& shape) {
        Slot slot = ExpertSlot(expert, name, weight);
        if (fused) slot.name = prefix_ + fused_name;
        const int index = add_.Keep(slot);
        if (names_.per_expert) add_.Name("", {slot.canonical_name}, {shape, {index}});
        return index;
      };
      gate_up.slots.push_back(
          list(TensorNames::kGate, names_.gate_up[0], tensors_.gate, {width_, hidden_}));
      gate_up.slots.push_back(
          list(TensorNames::kUp, names_.gate_up[0], tensors_.up, {width_, hidden_}));
      down.slots.push_back(
          list(TensorNames::kDown, names_.down[0], tensors_.down, {hidden_, width_}));
    }
    add_.Name(prefix_, names_.gate_up, gate_up);
    add_.Name(prefix_, names_.down, down);
  }

  void ListTransposed() {
    const auto list = [&](const std::string& tensor, const std::vector<Extent>& shape,
                          const char* name, const Weight& weight, const Slot::Runs& runs) {
      TensorEntry entry{shape};
      for (int expert = 0; expert < experts_.size; ++expert) {
        Slot slot = ExpertSlot(expert, name, weight);
        slot.name = prefix_ + tensor;
        slot.rows = shape.back().size;
        slot.runs = runs;
        slot.floats_are_transposed = true;
        entry.slots.push_back(add_.Keep(slot));
      }
      add_.Name(prefix_, {tensor, tensor + TensorNames::kBlocks}, entry);
    };
    list(names_.gate_up[0], {experts_, hidden_, both_}, TensorNames::kGateUp, tensors_.gate,
         {{1, 0}, {1, 0, tensors_.up}});
    list(names_.down[0], {experts_, width_, hidden_}, TensorNames::kDown, tensors_.down, {});
  }

  Builder& builder_;
  TableBuilder& add_ = builder_.tensors;
  const TensorNames& names_ = builder_.spec.names;
  const std::string prefix_;
  const Extent experts_, width_;
  const Extent both_{2 * width_.size, "2 * " + width_.origin};
  const Extent& hidden_ = builder_.hidden;
  const Shard shard_ = builder_.layout.ExpertsOf(builder_.layout.rank, experts_.size);
  const Partition inner_ = Split(width_), outer_ = Split(hidden_);
  FeedForward::Tensors tensors_;
};

}  // namespace

FeedForward::Tensors DeclareExperts(Builder& builder, const Moe& moe, int layer) {
  return ExpertTensors(builder, moe, layer).tensors();
}

}  // namespace lockstep
