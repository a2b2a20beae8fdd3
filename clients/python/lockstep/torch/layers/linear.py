"""The parts that hold one matrix."""

from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch import _functions
from lockstep.torch.layers.binding import Part, Site


class Linear(Part):
    LIKE = nn.Linear

    def __init__(self, site: Site, outputs: int, inputs: int, bias: bool = False) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", outputs, inputs)
        self._bias = site.tensor("bias", outputs) if bias else None

    def forward(self, x: Tensor, *, out_dtype: torch.dtype | None = None) -> Any:
        bias = self._bias and self._bias.value(x.dtype)
        return _functions.Linear.apply(x, self._weight.value(x.dtype), bias, out_dtype or x.dtype)


class BlockLinear(Part):
    """x is [tokens, groups, inputs], and each group has a matrix of its own."""

    def __init__(self, site: Site, groups: int, outputs: int, inputs: int) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", groups * outputs, inputs)

    def forward(self, x: Tensor) -> Any:
        weight = self._weight.value(x.dtype).unflatten(0, (x.shape[1], -1))
        return _functions.BlockLinear.apply(x, weight)


class Embedding(Part):
    LIKE = nn.Embedding

    def __init__(self, site: Site, vocabulary: int, width: int) -> None:
        super().__init__(site)
        self.weight = site.tensor("weight", vocabulary, width)

    def activations(self) -> torch.dtype:
        return self.plan.activations(self.weight.tensor)

    def forward(self, token_ids: Tensor) -> Tensor:
        dtype, padding = self.activations(), getattr(self.site.module, "padding_idx", None)
        rows: Tensor = _functions.Embedding.apply(token_ids, self.weight.value(dtype), padding)
        return rows.to(dtype)
