import math
from typing import Any

from torch import Tensor

from lockstep.torch._functions import SwiGlu
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.linear import Linear


class Mlp(Part):
    """A dense SwiGLU network, or a shared expert."""

    def __init__(self, site: Site, width: int, limit: float | None, bias: bool = False) -> None:
        super().__init__(site)
        self._limit, hidden = limit or math.inf, self.plan.spec.hidden_size
        self._gate = Linear(site.child("gate_proj"), width, hidden, bias)
        self._up = Linear(site.child("up_proj"), width, hidden, bias)
        self._down = Linear(site.child("down_proj"), hidden, width, bias)

    def forward(self, x: Tensor, *, batch: Batch | None = None, scope: str = "") -> Any:
        activation = SwiGlu.apply(self._gate(x), self._up(x), self._limit)
        if batch:
            batch.trace(f"{scope}activation", activation)
        return self._down(activation)
