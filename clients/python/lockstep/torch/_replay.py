"""Reads and overrides the routers' choices, in a stock model or an aligned one."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from lockstep.torch._experts import are_experts, has_logits_first, routing_weights
from lockstep.torch._layout import Layout
from lockstep.torch._plan import Plan, decoders_in
from lockstep.torch._roles import Role, class_name


@contextlib.contextmanager
def replay_routes(model: nn.Module, routes: Sequence[ArrayLike | None]) -> Iterator[None]:
    """Makes the model use a rollout's experts. Their weights still come from its routers.

    `routes` has each sequence's `routed_experts`, in the order of the batch, padded or packed. A
    last token has none, and keeps its router's choice. With gradient checkpointing, call backward
    inside the block too.
    """
    decoder, routers = _parts(model)
    moes = list(routers.values())
    top_k, count = moes[0].rule.top_k, moes[0].experts
    given = [_checked(i, each, (len(routers), top_k), count) for i, each in enumerate(routes)]
    rows = forced = torch.empty(0)

    def on_batch(layout: Layout) -> None:
        nonlocal rows, forced
        if layout.lengths != [len(each) + 1 for each in given]:
            raise ValueError(
                f"the batch has sequences of {layout.lengths} tokens, and the routes are those of "
                f"{[len(each) + 1 for each in given]}"
            )
        rows = torch.cat([indices[:-1] for indices in layout.indices()])
        forced = torch.cat(given).to(rows.device)

    def on_route(layer: int, _: Any, __: Any, output: Any) -> Any:
        step = 1 if has_logits_first(output) else -1
        logits, own_weights, own = output[::step]
        experts = own.index_put((rows.to(own.device),), forced[:, layer].to(own.device))
        rule = moes[layer].rule
        weights = routing_weights(logits, experts, rule.scoring, rule.normalize)
        weights = (weights * rule.scale).to(own_weights.dtype)
        # Where nothing is overridden the router's own weights stand, and so do its bits.
        weights = own_weights.where((experts == own).all(1, keepdim=True), weights)
        return (logits, weights, experts)[::step]

    def guard_backward(_: Any, __: Any, output: Any) -> None:
        if decoder.gradient_checkpointing and decoder.training and output[0].requires_grad:
            output[0].register_hook(refuse_if_over)

    def refuse_if_over(_: Tensor) -> None:
        if over:
            raise RuntimeError("checkpointing routes again, so call backward inside replay_routes")

    over = False
    try:
        with (
            _hooks(decoder, routers, on_batch, on_route),
            decoder.register_forward_hook(guard_backward),
        ):
            yield
    finally:
        over = True


@contextlib.contextmanager
def record_routes(model: nn.Module) -> Iterator[list[NDArray[np.int32]]]:
    """Gives a list. Each forward pass adds its sequences' routes, shaped as the daemon's are."""
    decoder, routers = _parts(model)
    recorded: list[NDArray[np.int32]] = []
    layouts: list[Layout] = []
    layers: dict[int, Tensor] = {}

    def on_route(layer: int, _: Any, __: Any, output: Any) -> None:
        layers[layer] = output[-1 if has_logits_first(output) else 0]

    def on_end(*_: Any) -> None:
        chosen = torch.stack([layers[layer] for layer in sorted(layers)], 1).int()
        recorded.extend(chosen[rows[:-1]].cpu().numpy() for rows in layouts.pop().indices())

    with _hooks(decoder, routers, layouts.append, on_route), decoder.register_forward_hook(on_end):
        yield recorded


def _parts(model: nn.Module) -> tuple[Any, dict[nn.Module, Any]]:
    """The decoder, and each router with the spec of its MoE layer."""
    if len(decoders := decoders_in(model)) == 1:
        plan = Plan.of_structure(decoders[0].config)
        found = plan.roles.find(decoders[0], Role.ROUTER)
        if routers := {router: plan.layer_of(name).ffn for name, router in found}:
            return decoders[0], routers
    raise TypeError(f"{class_name(model)} holds no MoE model that Lockstep serves")


def _checked(index: int, routes: Any, shape: tuple[int, int], count: int) -> Tensor:
    if routes is None:
        raise ValueError(f"routes[{index}] is None; generate with return_routed_experts=True")
    experts = torch.as_tensor(routes).long().cpu()
    if experts.shape[1:] != shape:
        raise ValueError(
            f"routes[{index}] has the shape {list(experts.shape)}; expected "
            f"[tokens - 1, {shape[0]} MoE layers, {shape[1]} experts]"
        )
    if not are_experts(experts, count):
        raise ValueError(f"routes[{index}] must hold distinct experts from 0 to {count - 1}")
    return experts


@contextlib.contextmanager
def _hooks(
    decoder: Any,
    routers: Iterable[nn.Module],
    on_batch: Callable[[Layout], None],
    on_route: Callable[..., Any],
) -> Iterator[None]:
    def before(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = (
            dict(zip(["input_ids", "attention_mask", "position_ids"], args, strict=False)) | kwargs
        )
        tokens = named["inputs_embeds"] if named.get("input_ids") is None else named["input_ids"]
        on_batch(Layout(tokens, named))

    with contextlib.ExitStack() as stack:
        stack.enter_context(decoder.register_forward_pre_hook(before, with_kwargs=True))
        for layer, router in enumerate(routers):
            stack.enter_context(router.register_forward_hook(functools.partial(on_route, layer)))
        yield
