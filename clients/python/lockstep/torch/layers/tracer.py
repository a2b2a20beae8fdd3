"""The trainer's half of a trace. It follows runtime/models/layers/tracer.cc."""

from collections.abc import Callable

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor

Hashes = NDArray[np.uint64]

_NOTHING = xxhash.xxh3_64_intdigest(b"")
_ELEMENTS_AT_ONCE = 1 << 22


class Tracer:
    """Hashes the named values of a batch that holds one sequence, and no padding."""

    def __init__(self, length: int, layers: int, head_calls: int) -> None:
        self.values: dict[str, Hashes] = {}
        self.dtype: torch.dtype | None = None  # of the activations
        self._length, self._head_calls = length, head_calls
        scopes = [f"layers.{i}.{part}." for i in range(layers) for part in ("attn", "mlp")]
        self._scopes, self._prefix = iter([*scopes, "head."]), ""
        self._logits: list[Hashes] = []

    def next_scope(self) -> None:
        self._prefix = next(self._scopes)

    def add(self, name: str, value: Tensor | None, first_position: int, ratio: int) -> None:
        """`value` has a row for the last of every `ratio` tokens."""
        hashes = np.full(self._length, _NOTHING, np.uint64)
        if value is not None and value.numel():
            self.dtype = self.dtype or value.dtype
            hashes[ratio - 1 :: ratio] = _hash(value.reshape(self._length // ratio, -1))
        hashes[:first_position] = _NOTHING
        self.values[self._prefix + name] = hashes

    def add_early_logits(self, x: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the last part of x, whose logits the model returns as it usually does."""
        *early, last = x.tensor_split(self._head_calls, 1)
        for part in early:
            self.add_logits(head(part))
        return last

    def add_logits(self, logits: Tensor) -> None:
        self._logits.append(_hash(logits[0]))
        self.values["head.logits"] = np.concatenate(self._logits)


def _hash(rows: Tensor) -> Hashes:
    dtype = torch.float32 if rows.is_floating_point() else torch.int32
    pieces = rows.detach().split(max(_ELEMENTS_AT_ONCE // rows.shape[1], 1))
    arrays = (piece.cpu().to(dtype).contiguous().numpy() for piece in pieces)
    return np.fromiter(
        (xxhash.xxh3_64_intdigest(row) for each in arrays for row in each), np.uint64
    )
