// The one forward pass: every family, backend, and kind of step.
#pragma once

#include <memory>
#include <vector>

#include "kernels/backend.h"
#include "runtime/models/layers/embedding.h"
#include "runtime/models/layers/linear.h"
#include "runtime/models/layers/residual.h"
#include "runtime/models/mtp_head.h"

namespace lockstep {

// It issues ops, and only an exchange outside a graph waits for them. It owns no device memory.
class Decoder {
 public:
  // The references must outlive it.
  Decoder(const ModelSpec& spec, const RoundingPlan& rounding, const TensorGroup& group);

  // Gives every layer its places in `memory`. Equal arguments give equal places. The table of
  // tensors is whole only with `lists_tensors`.
  Declaration Declare(const WeightPacker& packer, const Capacity& capacity,
                      const Builder::Memory& memory, bool lists_tensors = false);

  // Once it has real memory.
  void UploadTables(Device& device) const;

  // Runs the layers, and adds the batch's keys and values to the cache.
  void Run(const Pass& pass) const;

  // The logits of some of the last batch's tokens. They last until the next call.
  Matrix Logits(Ops& ops, const int32_t* rows, int count) const;

  // These two require ModelSpec::mtp.
  //
  // Runs the MTP head, and adds its keys and values to its own columns of the full-attention group.
  // It reads no other group's inputs, and leaves Logits and routes as they were. Token t takes
  // next_ids[t], the token that follows it, and a hidden state: that of token t in the last Run if
  // `rows` is null, or else that of token rows[t] in the last RunMtp. Both arrays are on the
  // device.
  void RunMtp(const Pass& pass, const int32_t* next_ids, const int32_t* rows) const;
  // As Logits, of the last RunMtp's tokens, and in the same memory.
  Matrix MtpLogits(Ops& ops, const int32_t* rows, int count) const;

  // As Builder::Routes, of the last batch.
  const int32_t* routes() const { return routes_; }

 private:
  void DeclareHead(Builder& builder);
  Matrix LogitsOf(Ops& ops, const Matrix& hidden, const int32_t* rows, int count) const;

  const ModelSpec& spec_;
  const RoundingPlan& rounding_;
  const TensorGroup group_;
  std::vector<std::unique_ptr<Sublayer>> sublayers_;  // each layer's mixer, and then its FFN
  const std::unique_ptr<Residual> residual_;
  const std::unique_ptr<MtpHead> mtp_;  // null unless it is served
  Embedding embedding_;
  Linear lm_head_;
  ColumnGather gather_;  // of the logits
  std::vector<float*> rope_tables_;
  int positions_ = 0;
  Matrix x_, out_, logits_;
  const int32_t* routes_ = nullptr;
};

// What a model declares, without memory for any step. `weights` need have none either.
Declaration DeclareModel(const ModelSpec& spec, const RoundingPlan& rounding, ParallelLayout layout,
                         const WeightPacker& packer, Arena& weights, bool lists_tensors = true);

// Refuses, by its key in config.json, a size that the backend's ops do not take.
absl::Status CheckShapes(const ModelSpec& spec, Backend& backend);

}  // namespace lockstep
