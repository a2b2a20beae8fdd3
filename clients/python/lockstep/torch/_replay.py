"""Reads and overrides the routers' choices, in a stock model or an aligned one."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from lockstep.torch._experts import are_experts, routing_weights
from lockstep.torch._layout import Layout
from lockstep.torch._routers import Routing, routings
from lockstep.torch._transformers import model_in, text_decoder


@contextlib.contextmanager
def replay_routes(model: nn.Module, routes: Sequence[ArrayLike | None]) -> Iterator[None]:
    """Makes the model use a rollout's experts. Their weights still come from its routers.

    `routes` has each sequence's `routed_experts`, in the order of the batch, padded or packed. A
    last token has none, and keeps its router's choice. With gradient checkpointing, call backward
    inside the block too.
    """
    decoder, routers = _parts(model, "replay_routes")
    moes = [each.moe for each in routers]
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

    def on_route(layer: int, logits: Tensor, own_weights: Tensor, own: Tensor) -> Any:
        experts = own.index_put((rows.to(own.device),), forced[:, layer].to(own.device))
        rule = moes[layer].rule
        weights = routing_weights(logits, experts, rule.scoring, rule.normalize)
        weights = (weights * rule.scale).to(own_weights.dtype)
        # Where nothing is overridden the router's own weights stand, and so do its bits.
        return own_weights.where((experts == own).all(1, keepdim=True), weights), experts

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
    decoder, routers = _parts(model, "record_routes")
    recorded: list[NDArray[np.int32]] = []
    layouts: list[Layout] = []
    layers: dict[int, Tensor] = {}

    def on_route(layer: int, _: Tensor, weights: Tensor, experts: Tensor) -> Any:
        layers[layer] = experts
        return weights, experts

    def on_end(*_: Any) -> None:
        chosen = torch.stack([layers[layer] for layer in sorted(layers)], 1).int()
        recorded.extend(chosen[rows[:-1]].cpu().numpy() for rows in layouts.pop().indices())

    with _hooks(decoder, routers, layouts.append, on_route), decoder.register_forward_hook(on_end):
        yield recorded


def _parts(model: nn.Module, caller: str) -> tuple[Any, list[Routing]]:
    """The decoder, and the routing of each MoE layer."""
    decoder = text_decoder(model_in(model, caller))
    if not (routers := routings(decoder)):
        raise TypeError(f"{type(model).__name__} holds no MoE model that Lockstep serves")
    return decoder, routers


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
    routers: list[Routing],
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
            stack.enter_context(router.chosen_by(functools.partial(on_route, layer)))
        yield
