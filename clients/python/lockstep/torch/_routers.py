"""Watches the routers of a stock or an aligned model, and overrides what they choose.

An aligned router gives its logits, weights and experts. Stock routers differ between families and
releases of transformers, and nothing but the shape of their output tells how.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch._plan import Plan
from lockstep.torch.layers.tree import modules_of

# From a layer's logits, routing weights and experts to the weights and experts that it is to use.
Choose = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Routing:
    """Of one MoE layer."""

    def __init__(self, moe: Any, router: nn.Module, experts: nn.Module | None) -> None:
        self.moe, self._router, self._experts = moe, router, experts

    @contextlib.contextmanager
    def chosen_by(self, choose: Choose) -> Iterator[None]:
        undecided: list[Tensor] = []

        def after_router(_: Any, __: Any, output: Any) -> Any:
            if isinstance(output, Tensor):  # The logits alone: the block chooses from them.
                undecided.append(output)
                return None
            if len(output) == 5:
                return _sorted_by_expert(output, choose)
            step = 1 if output[0].is_floating_point() else -1
            logits, weights, experts = output[::step]
            return (logits, *choose(logits, weights, experts))[::step]

        def before_experts(_: Any, args: tuple[Tensor, ...]) -> Any:
            if not undecided:
                return None
            x, experts, weights = args
            return x, *choose(undecided.pop(), weights, experts)[::-1]

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._router.register_forward_hook(after_router))
            if self._experts is not None:
                stack.enter_context(self._experts.register_forward_pre_hook(before_experts))
            yield


def routings(decoder: Any) -> list[Routing]:
    spec, modules = Plan.of_structure(decoder.config).spec, dict(modules_of(decoder))
    router, experts = (
        ".".join(each[-1].split(".")[:2]) for each in (spec.names.router, spec.names.gate_up)
    )
    return [
        Routing(layer.ffn, modules[f"layers.{i}.{router}"], modules.get(f"layers.{i}.{experts}"))
        for i, layer in enumerate(spec.layers)
        if layer.ffn.type == "moe"
    ]


def _sorted_by_expert(output: Any, choose: Choose) -> Any:
    """For a router that dispatches too: each slot, its token and its weight, and experts' sizes."""
    slots, _, weights, sizes, logits = output
    ids = torch.repeat_interleave(torch.tensor(sizes, device=slots.device))
    back = slots.argsort()
    own = [each[back].view(len(logits), -1) for each in (weights, ids)]
    weights, experts = choose(logits, *own)
    if experts is own[1]:
        return output
    slots = experts.flatten().argsort(stable=True)
    sizes = experts.flatten().bincount(minlength=len(sizes)).tolist()
    return slots, slots // experts.shape[1], weights.flatten()[slots], sizes, logits
