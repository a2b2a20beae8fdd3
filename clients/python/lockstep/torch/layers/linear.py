"""The parts that hold one matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch import _functions
from lockstep.torch._lora import Adapted
from lockstep.torch.layers.binding import Part, Site


class Linear(Part):
    LIKE = nn.Linear

    def __init__(self, site: Site, outputs: int, inputs: int, bias: bool = False) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", outputs, inputs)
        self._bias = site.tensor("bias", outputs) if bias else None

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Any:
        bias = self._bias and self._bias.value(x.dtype)
        weight, dtype = self._weight.adapted(x.dtype), out_dtype or x.dtype
        return _functions.Linear.apply(x, weight.base, bias, dtype, *weight.low_rank())


class BlockLinear(Part):
    """x is [tokens, groups, inputs], and each group has a matrix of its own."""

    def __init__(self, site: Site, groups: int, outputs: int, inputs: int) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", groups * outputs, inputs)

    def forward(self, x: Tensor) -> Any:
        return block_linear(x, self._weight.adapted(x.dtype).blocks(x.shape[1]))


def block_linear(x: Tensor, weight: Adapted) -> Any:
    return _functions.BlockLinear.apply(x, weight.base, *weight.low_rank())


class Embedding(Part):
    LIKE = nn.Embedding

    def __init__(self, site: Site, vocabulary: int, width: int) -> None:
        super().__init__(site)
        self.weight = site.tensor("weight", vocabulary, width)

    def activations(self) -> torch.dtype:
        return self.plan.activations(self.weight.tensor)

    def forward(self, token_ids: Tensor) -> Tensor:
        dtype, padding = self.activations(), getattr(self.site.module, "padding_idx", None)
        flat, table = token_ids.flatten(), self.weight.adapted(dtype)
        rows = table.rows(lambda each: _functions.Embedding.apply(flat, each, padding))
        merged: Tensor = rows.value(dtype).unflatten(0, token_ids.shape)
        return merged.to(dtype)
