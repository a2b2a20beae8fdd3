// Gives tensors their homes in an arena, and notes them in a TensorTable.
#pragma once

#include <string>
#include <vector>

#include "kernels/arena.h"
#include "kernels/weight_packer.h"
#include "runtime/spec/model_spec.h"
#include "runtime/weights/tensor_table.h"

namespace lockstep {

class TableBuilder {
 public:
  // One of several modules that share a matrix.
  struct Part {
    std::string module;
    Extent rows;
    Slot::Runs runs;  // as in Slot, in rows of the whole matrix; without any, it follows the others
  };

  // The references must outlive it.
  TableBuilder(DType dtype, const WeightPacker& packer, Arena& arena)
      : dtype_(dtype), packer_(packer), arena_(arena) {}

  // Each adds the `weight` or the `bias` of a module. With a partition, of a matrix's rows or an
  // array's elements, it returns this rank's share.
  Weight Dense(const std::string& module, const Extent& rows, const Extent& cols,
               const Partition& partition = {});
  const float* Norm(const std::string& module, const Extent& size,
                    NormForm form = NormForm::kRoundsTwice);
  const float* Bias(const std::string& module, const Extent& size, const Partition& partition = {});
  // The parts' rows follow one another, so that one GEMM serves them all.
  Weight Stacked(const std::vector<Part>& parts, const Extent& cols,
                 const Partition& partition = {});
  const float* StackedBias(const std::vector<Part>& parts, const Partition& partition = {});
  // A tensor by its whole name, in an array. The first is rounded to the activation type, and the
  // second stays fp32 at any precision.
  const float* Rounded(const std::string& name, const std::vector<Extent>& shape,
                       const Partition& partition = {}, const Slot::Runs& runs = {});
  const float* Fp32(const std::string& name, const std::vector<Extent>& shape,
                    const Partition& partition = {}, Slot::Role role = Slot::Role::kArray);

  // The pieces that those are made of.
  Weight NewWeight(int groups, int rows, int cols, Quantization quantization = {});
  static Slot MatrixSlot(const std::string& name, const Weight& weight, int group, int first_row,
                         int rows, const Partition& partition);
  Slot ArraySlot(const std::string& name, Slot::Role role, const std::vector<Extent>& shape,
                 DType rounding, const Partition& partition = {});
  int Keep(const Slot& slot);
  // Keeps a slot that is a tensor by itself.
  int Add(const std::vector<Extent>& shape, const Slot& slot);
  void Name(const std::string& prefix, const std::vector<std::string>& names,
            const TensorEntry& entry);
  // Lets `name` stand for the same weight as `other`.
  void Tie(const std::string& name, const std::string& other);

  // For a module that a checkpoint may hold, although the model never calls it.
  void LeaveUnused(const std::string& module) { table_.unused.push_back(module + "."); }

  // All further tensors are the MTP head's, and their names begin with `prefix`.
  void BeginMtpHead(const std::string& prefix) {
    table_.mtp = {prefix, static_cast<int>(table_.slots.size()), arena_.size()};
  }

  // Adds what holds for all tensors: how they may be quantised, and their other names.
  TensorTable Finish(const ModelSpec& spec);

 private:
  const float* AddArray(const std::vector<Extent>& shape, const Slot& slot);

  const DType dtype_;
  const WeightPacker& packer_;
  Arena& arena_;
  TensorTable table_;
};

}  // namespace lockstep
