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
        return _functions.RmsNorm.apply(
            x, self._weight.value(dtype), self._epsilon, high_precision, dtype, out_dtype or dtype
        )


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
