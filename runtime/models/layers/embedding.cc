#include "runtime/models/layers/embedding.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace lockstep {

Embedding::Embedding(Builder& builder)
    : group_(builder.group),
      vocabulary_(builder.Split(builder.vocab.size)),
      table_(
          builder.tensors.Dense("model.embed_tokens", builder.vocab, builder.hidden, vocabulary_)),
      max_tokens_(builder.capacity.tokens) {
  if (!vocabulary_.splits()) return;
  const Builder::Memory& memory = builder.memory;
  offers_ = memory.scratch.Rows(group_.layout.tp * max_tokens_, table_.cols, table_.dtype);
  own_rows_ = memory.activations.Array<int32_t>(vocabulary_.size());
  first_offers_ = memory.activations.Array<int32_t>(vocabulary_.size());
  rows_ = memory.scratch.Array<int32_t>(max_tokens_);
}

void Embedding::UploadIndex(Device& device) const {
  if (!vocabulary_.splits()) return;
  std::vector<int32_t> own_rows(vocabulary_.size()), first_offers;
  for (int rank = 0; rank < group_.layout.tp; ++rank) {
    first_offers.resize(vocabulary_.Of(rank)[0].end(), rank * max_tokens_);
  }
  const Shard own = vocabulary_.OwnRun(vocabulary_.size());
  std::iota(own_rows.begin() + own.first, own_rows.begin() + own.end(), 0);
  device.Upload(own_rows_, own_rows.data(), own_rows.size() * sizeof(int32_t));
  device.Upload(first_offers_, first_offers.data(), first_offers.size() * sizeof(int32_t));
}

void Embedding::Run(Ops& ops, const int32_t* token_ids, const Matrix& out) const {
  if (!vocabulary_.splits()) return ops.Embed({table_, token_ids, out});
  const auto offers_of = [&](int rank) { return Shard{rank * max_tokens_, out.rows}; };
  if (table_.rows > 0) {
    ops.LookUp({out.rows, token_ids, own_rows_, /*step=*/0, rows_});
    ops.Embed({table_, rows_, offers_.Rows(offers_of(group_.layout.tp_rank()).first, out.rows)});
  }
  group_.GatherRows(offers_, offers_of);
  ops.LookUp({out.rows, token_ids, first_offers_, /*step=*/1, rows_});
  ops.CopyRows({.count = out.rows, .from = offers_, .from_rows = rows_, .to = out});
}

}  // namespace lockstep
