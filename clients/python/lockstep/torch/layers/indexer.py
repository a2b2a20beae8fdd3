"""What the indexers of DSA and CSA have in common."""

from torch import Tensor

from lockstep.torch._sparse_attention import select
from lockstep.torch.layers.batch import Batch


def first_selection(top_k: int, ratio: int = 1) -> int:
    """The first position that has more than top_k keys to choose from."""
    return (top_k + 1) * ratio - 1


def select_keys(
    batch: Batch, q: Tensor, weights: Tensor, keys: Tensor, ratio: int, top_k: int
) -> Tensor | None:
    """The mixer traces the result, since a hook may yet change it."""
    batch.trace("indexer.k", keys, ratio=ratio)
    batch.trace("indexer.q", q, first_selection(top_k, ratio))
    batch.trace("indexer.weights", weights, first_selection(top_k, ratio))
    return select(q, weights, keys, batch.layout, ratio, top_k)
