"""Finds where a live model's forward pass and the daemon's begin to differ."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from lockstep import _prompts, _ranks
from lockstep._client import Client
from lockstep._results import ServerInfo
from lockstep.torch._agreement import numerics_difference
from lockstep.torch._hash import weight_hash
from lockstep.torch._plan import Plan, arithmetic_difference
from lockstep.torch._served import reshard
from lockstep.torch._transformers import causal_lm_binding
from lockstep.torch.layers import head
from lockstep.torch.layers.tracer import Hashes, Tracer

POSITIONS_AT_ONCE = 4096  # the limit in inference.proto

_NO_CAUSE = (
    "Both sides have the same numerics, arithmetic and weights, so look for a hook that changes "
    "this value or its inputs, or for a faulty device"
)


@dataclasses.dataclass(frozen=True)
class Difference:
    """A value of the forward pass that differs, although all that come before it agree."""

    layer: int | None  # None for the embedding and the head
    name: str  # as in a trace, such as "layers.3.attn.q"
    position: int  # the first at which it differs
    cause: str | None  # a difference in the numerics, the arithmetic or the weights

    def __str__(self) -> str:
        advice = f"The likely cause is that {self.cause}" if self.cause else _NO_CAUSE
        return f"The first value that differs is {self.name} at position {self.position}. {advice}."


def first_difference(
    model: nn.Module, client: Client, token_ids: _prompts.TokenIds
) -> Difference | None:
    """Runs one sequence through an aligned model and the daemon, and compares their traces.

    It returns None if every value agrees in every bit, from the embedding to the logits. The model
    runs as it stands, with its hooks and in its training mode, but without gradients. It may be
    wrapped. If it is sharded, every rank must call this, with the same tokens or with its own.
    """
    binding = causal_lm_binding(model, "first_difference")
    if not isinstance(client, Client):
        raise TypeError(f"client is a {type(client).__name__}; expected a lockstep.Client")
    sharded = any(isinstance(each, FSDPModule) for each in model.modules())
    gather: Callable[[Any], list[Any]] = _ranks.gather if sharded else lambda value: [value]

    def ask_daemon() -> tuple[list[int], dict[str, Hashes], ServerInfo]:
        tokens = _prompts.token_ids(token_ids)
        return tokens, *_daemon_trace(client, tokens)

    tokens, expected, server = _ranks.together(ask_daemon) if sharded else ask_daemon()
    plan, device = binding.plan, next(model.parameters()).device
    # FSDP needs every rank to call the head equally often.
    logits = max(gather(len(tokens))) * plan.spec.vocab_size
    tracer = Tracer(
        len(tokens), len(plan.spec.layers), math.ceil(logits / head.CHUNK_LOGITS[device.type])
    )
    _run(model, torch.tensor([tokens], device=device), tracer)

    found = _compare(tracer.values, expected)
    if not any(gather(found is not None)):
        return None
    own_hash = weight_hash(model, server.precision)
    if found is None:
        return None
    name, position = found
    layer = int(name.split(".")[1]) if name.startswith("layers.") else None
    assert tracer.dtype is not None
    return Difference(layer, name, position, _cause(plan, device, tracer.dtype, own_hash, server))


def _daemon_trace(client: Client, tokens: list[int]) -> tuple[dict[str, Hashes], ServerInfo]:
    """Also the server's info, with the weights that gave the trace."""
    # The last positions go first, so that a bad sequence is refused at once.
    traces = [
        client.trace(tokens[: first + POSITIONS_AT_ONCE], first_position=first)
        for first in reversed(range(0, len(tokens) or 1, POSITIONS_AT_ONCE))
    ][::-1]
    if len({each.weight_hash for each in traces}) > 1:
        raise RuntimeError("the daemon's weights changed during the trace; try between updates")
    values = {
        parts[0].name: np.concatenate([each.hashes for each in parts])
        for parts in zip(*(trace.values for trace in traces), strict=True)
    }
    return values, dataclasses.replace(client.info(), weight_hash=traces[0].weight_hash)


def _run(model: nn.Module, ids: torch.Tensor, tracer: Tracer) -> None:
    # DDP's forward pass would wait for the other ranks, and note that no backward pass follows.
    inner = (each.module for each in model.modules() if isinstance(each, DistributedDataParallel))
    called = next(inner, model)
    # A hook may draw random numbers, as NEFTune's does.
    with torch.no_grad(), torch.random.fork_rng([ids.device] if ids.is_cuda else []):
        tracer.add_logits(called(input_ids=ids, return_dict=True, lockstep_tracer=tracer).logits)
    # FSDP leaves the root whole until a backward pass, and that copy would miss an optimizer step.
    reshard(model)


def _compare(own: dict[str, Hashes], expected: dict[str, Hashes]) -> tuple[str, int] | None:
    """Two sides that have other layers have other names, and then differ in a later value."""
    for name, hashes in expected.items():
        if name in own and len(positions := np.flatnonzero(own[name] != hashes)):
            return name, int(positions[0])
    return None


def _cause(
    plan: Plan, device: torch.device, dtype: torch.dtype, own_hash: str, server: ServerInfo
) -> str | None:
    weights = (
        f"weight_hash is {own_hash} in the trainer and {server.weight_hash} on the server; send "
        "the weights with lockstep.torch.update_weights"
    )
    return (
        numerics_difference(plan, server, dtype)
        or arithmetic_difference(server.arithmetic, device, dtype, plan.chosen_arithmetic)
        or (weights if own_hash != server.weight_hash else None)
    )
