"""A model's weights as a daemon serves them: whole, with adapters merged, and rounded."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lockstep import _tensors
from lockstep._results import Precision
from lockstep.torch._agreement import check_tied_head
from lockstep.torch._lora import Adapted
from lockstep.torch._plan import DTYPES, Plan
from lockstep.torch._transformers import bind, model_in
from lockstep.torch.layers import Slot


class Served(_tensors.Derived):
    def __init__(self, slot: Slot, dtype: torch.dtype) -> None:
        """`dtype` is that of the daemon's activations."""
        self._factors, self._base = slot.factors(), slot.tensor.detach()
        self.shape = self._base.shape
        self.dtype = (
            slot.served_dtype(dtype) if self._base.is_floating_point() else self._base.dtype
        )
        self.sources = self._base, *(factor for each in self._factors for factor in each[:2])
        self.constants = tuple(each.scale for each in self._factors)

    @property
    def is_merged(self) -> bool:
        return bool(self._factors)

    @torch.no_grad()
    def whole(self) -> Any:
        if not self._factors:
            return _tensors.whole(self._base.to(self.dtype))  # Less to gather.
        base = _tensors.whole(self._base)
        adapters = (
            each._replace(a=_beside(base, each.a), b=_beside(base, each.b)).adapter()
            for each in self._factors
        )
        return Adapted(base, tuple(adapters)).merged(self.dtype)

    def is_finite(self) -> bool:
        return _tensors.is_finite(self.whole() if self._factors else self._base, self.dtype)


def served_tensors(
    wrapped: nn.Module, precision: Precision, caller: str
) -> tuple[Plan, dict[str, Served]]:
    """By the names of a text model's state_dict without wrappers, and without a tied head."""
    model = model_in(wrapped, caller)
    reshard(wrapped)
    plan = Plan.make(model.config, precision)
    slots = bind(model, plan, other_heads=True).slots.items()
    check_tied_head(model, gather=True)
    dtype = DTYPES[precision.dtype]
    return plan, {name: Served(slot, dtype) for name, slot in slots if not slot.tied}


def reshard(model: nn.Module) -> bool:
    """Returns whether it is sharded. A forward pass may have left gathered, downcast copies."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return any(map(_tensors.is_sharded, model.parameters()))


def _beside(base: Tensor, factor: Tensor) -> Any:
    return _tensors.whole(factor).to(base.device)
