// The table of token embeddings. A tensor-parallel group splits it by vocabulary, as it does the
// head, which may be the same table.
#pragma once

#include "runtime/models/layers/builder.h"

namespace lockstep {

class Embedding {
 public:
  Embedding() = default;
  explicit Embedding(Builder& builder);

  const Weight& table() const { return table_; }
  const Partition& vocabulary() const { return vocabulary_; }

  // Once it has real memory.
  void UploadIndex(Device& device) const;
  // It overwrites scratch.
  void Run(Ops& ops, const int32_t* token_ids, const Matrix& out) const;

 private:
  TensorGroup group_;
  Partition vocabulary_;
  Weight table_;
  // The rest is for a split table. Every rank offers a row for every token, and its owner's counts.
  int max_tokens_ = 0;
  Matrix offers_;                    // max_tokens_ rows for each rank
  int32_t* own_rows_ = nullptr;      // by token id: its row of the table, or else any
  int32_t* first_offers_ = nullptr;  // by token id: the first of its owner's
  int32_t* rows_ = nullptr;
};

}  // namespace lockstep
