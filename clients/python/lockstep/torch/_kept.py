"""Kept sets: for each position, the tokens that top-k, top-p and min-p left to sample from."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

KeptSets = Tensor | NDArray[Any] | Sequence[Any] | None

PADDING = -1  # as in TRL's sampling_mask
IGNORED = -100  # a label that has no log-prob, as in transformers


def padded_sets(kept: KeptSets, token_ids: Tensor, vocabulary: int) -> Tensor:
    """[*token_ids.shape, largest set], checked. With no sets, the last size is 0."""
    shape = tuple(token_ids.shape)
    sets = torch.as_tensor(kept if isinstance(kept, Tensor | np.ndarray) else _pad(kept, shape))
    integers = sets.dtype in (torch.int32, torch.int64)
    if not integers or sets.dim() != len(shape) + 1 or sets.shape[:-1] != shape:
        raise ValueError(
            f"token_ids of shape {list(shape)} need kept of int32 or int64 with those sizes and "
            f"one more, and got {sets.dtype} of {list(sets.shape)}"
        )
    sets = sets.to(token_ids.device)
    if not sets.numel():
        return sets
    for extreme in map(int, sets.aminmax()):
        if not PADDING <= extreme < vocabulary:
            raise IndexError(
                f"kept holds {extreme}; the vocabulary runs from 0 to {vocabulary - 1}, and "
                f"{PADDING} is padding"
            )
    outside = (sets != PADDING).any(-1) & (sets != token_ids[..., None]).all(-1)
    outside &= token_ids != IGNORED
    if outside.any():
        place = outside.nonzero()[0].tolist()
        raise ValueError(
            f"token_ids{place} is {token_ids[tuple(place)]}, which is not in its kept set, so it "
            "cannot have been sampled there; line kept up with token_ids"
        )
    return sets


def truncated(logits: Tensor, sets: Tensor) -> Tensor:
    """As the daemon's sampler leaves a matrix of logits: -inf outside each row's set."""
    if not sets.shape[1]:
        return logits
    # Column 0 takes the padding.
    kept = logits.new_zeros(len(logits), 1 + logits.shape[1], dtype=torch.bool)
    kept = kept.scatter_(1, sets.long() - PADDING, True)[:, 1:]
    return logits.masked_fill(~kept & kept.any(1, keepdim=True), -math.inf)


def _pad(kept: Sequence[Any] | None, shape: tuple[int, ...]) -> NDArray[np.int64]:
    lengths: list[int] = []
    sets = list(_walk(kept, shape, (), lengths))
    # Rows may be short, as right-padded completions are. If all are, a prompt was not cut off.
    if lengths and max(lengths) != shape[-1]:
        raise ValueError(
            f"kept has sets for {max(lengths)} positions, and token_ids has {shape[-1]}; pass "
            "the completions' tokens alone, or give None for each position that was not sampled"
        )
    out = np.full([*shape, max((len(ids) for _, ids in sets), default=0)], PADDING)
    for place, ids in sets:
        out[place][: len(ids)] = ids
    return out


def _walk(
    kept: Any, shape: tuple[int, ...], place: tuple[int, ...], lengths: list[int]
) -> Iterator[tuple[tuple[int, ...], NDArray[Any]]]:
    """Yields each set with its place, and notes the length of each row of sets."""
    if kept is None:
        return
    name, depth = "kept" + "".join(f"[{i}]" for i in place), len(place)
    if not hasattr(kept, "__len__") or getattr(kept, "ndim", None) == 0:
        raise ValueError(
            f"{name} is {kept}; token_ids of shape {list(shape)} need a set of ids for each token"
        )
    if depth == len(shape):
        if len(kept) and np.ndim(kept[0]):
            raise ValueError(f"{name} is nested deeper than token_ids of shape {list(shape)}")
        ids = np.asarray(kept.cpu() if isinstance(kept, Tensor) else kept)
        if ids.size and ids.dtype.kind not in "iu":
            raise ValueError(f"{name} holds {ids.dtype}; expected token ids")
        yield place, ids
        return
    if depth == len(shape) - 1:
        lengths.append(len(kept))
    elif len(kept) != shape[depth]:
        raise ValueError(f"{name} has {len(kept)} entries, and token_ids the shape {list(shape)}")
    for i, each in enumerate(kept):
        yield from _walk(each, shape, (*place, i), lengths)
