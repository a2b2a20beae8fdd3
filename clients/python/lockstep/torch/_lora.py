"""A weight with LoRA adapters: its merged values, and the factors that take its gradient."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.torch import _kernels
from lockstep.torch._functions import Formula, LowRank


class Adapter(NamedTuple):
    """It adds scale * up @ down. For a stack of experts, the factors are stacks too."""

    up: Tensor  # [..., outputs, rank]
    down: Tensor  # [..., rank, inputs]
    scale: float


@dataclasses.dataclass(frozen=True)
class Adapted:
    """Each element is merged by itself, so a part or a transpose has the bits of the whole."""

    base: Tensor
    adapters: tuple[Adapter, ...] = ()

    def merged(self, dtype: torch.dtype) -> Tensor:
        """A new tensor without a gradient, rounded once. With no adapter it is the base itself."""
        weight = self.base
        for count, adapter in enumerate(self.adapters, 1):
            rounding = dtype if count == len(self.adapters) else torch.float32
            weight = _kernels.merge_lora(weight, *adapter, rounding)
        return weight

    def value(self, dtype: torch.dtype) -> Any:
        """`merged`, with gradients by way of one of full size. It is for small tensors."""
        if not self.adapters:
            return self.base
        _, scale, up, down = self.low_rank()
        return Formula.apply(
            lambda *_: self.merged(dtype),
            lambda base, up, down: base + scale * up @ down,
            self.base,
            up,
            down,
        )

    def low_rank(self) -> LowRank:
        if not self.adapters:
            return LowRank()
        (up, down, scale), *others = self.adapters
        if others:  # For the gradient, they are one adapter with all of their ranks.
            up = torch.cat([each.up * each.scale for each in self.adapters], -1)
            down, scale = torch.cat([each.down for each in self.adapters], -2), 1
        return LowRank(self.merged, scale, up, down)

    def blocks(self, count: int) -> "Adapted":
        """A matrix as a stack of that many runs of its rows."""
        return self._view(
            lambda rows: rows.unflatten(0, (count, -1)), lambda down: down.expand(count, -1, -1)
        )

    def rows(self, select: Callable[[Tensor], Tensor]) -> "Adapted":
        return self._view(select, lambda down: down)

    def transposed(self) -> "Adapted":
        adapters = (Adapter(down.mT, up.mT, scale) for up, down, scale in self.adapters)
        return Adapted(self.base.mT, tuple(adapters))

    def _view(
        self, of_rows: Callable[[Tensor], Tensor], of_down: Callable[[Tensor], Tensor]
    ) -> "Adapted":
        adapters = (Adapter(of_rows(up), of_down(down), scale) for up, down, scale in self.adapters)
        return Adapted(of_rows(self.base), tuple(adapters))
