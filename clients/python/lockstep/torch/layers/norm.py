from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch import _functions, _kernels
from lockstep.torch.layers.binding import Part, Site


class RmsNorm(Part):
    LIKE = nn.RMSNorm

    def __init__(self, site: Site, width: int, epsilon: float) -> None:
        super().__init__(site)
        self._weight, self._epsilon = site.tensor("weight", width), epsilon

    def forward(
        self,
        x: Tensor,
        *,
        high_precision: bool = False,
        dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Any:
        """`dtype` is that of the activations, for an x that has been kept in fp32."""
        dtype = dtype or x.dtype
        high_precision |= self.plan.rounding(dtype).norm_high_precision
        weight, centered = self._weight.value(dtype), self.plan.spec.zero_centered_norms
        return _functions.RmsNorm.apply(
            x, weight, self._epsilon, high_precision, dtype, out_dtype or dtype, centered
        )


class GatedNorm(Part):
    """An RMSNorm of each head, times SiLU of a gate. Its weight is never zero-centered."""

    LIKE = nn.RMSNorm

    def __init__(self, site: Site, width: int, epsilon: float) -> None:
        super().__init__(site)
        self._weight, self._epsilon = site.tensor("weight", width, fp32=True), epsilon

    def forward(self, x: Tensor, gate: Tensor) -> Any:
        return _functions.gated_norm(x, gate, self._weight.value(x.dtype), self._epsilon)


class LayerNorm(Part):
    """Only an indexer has one, so it needs no gradient."""

    LIKE = nn.LayerNorm

    def __init__(self, site: Site, width: int, epsilon: float) -> None:
        super().__init__(site)
        self._vectors = site.tensor("weight", width), site.tensor("bias", width)
        self._epsilon = epsilon

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = (each.value(x.dtype) for each in self._vectors)
        return _kernels.layer_norm(x, weight, bias, self._epsilon)
