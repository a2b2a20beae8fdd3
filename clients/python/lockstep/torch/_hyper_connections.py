"""The forward methods of hyper-connections. They follow runtime/models/layers/hyper_connections.cc.

Between layers the residual streams are [rows, columns, streams, width], as in transformers.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from lockstep._native import StreamRule
from lockstep.torch import _kernels
from lockstep.torch._experts import RouterLogits
from lockstep.torch._fp32 import require_fp32
from lockstep.torch._functions import Formula
from lockstep.torch._plan import Plan
from lockstep.torch._roles import Forwards, Role


def decoder_layer(
    _: Plan,
    __: Any,
    module: Any,
    hidden_states: Tensor,
    input_ids: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    x, coefficients = module.attn_hc(hidden_states)
    delta = module.self_attn(module.input_layernorm(x), **kwargs)[0]
    streams = _write(hidden_states, delta, coefficients)
    x, coefficients = module.ffn_hc(streams)
    delta = module.mlp(module.post_attention_layernorm(x), input_ids=input_ids)
    return _write(streams, delta, coefficients)


def connection(plan: Plan, layer: Any, module: Any, streams: Tensor) -> tuple[Tensor, Tensor]:
    return _read(plan, layer.norm_epsilon, streams, module.fn, module.scale, module.base)


def head(plan: Plan, _: None, module: Any, streams: Tensor) -> Tensor:
    parameters = module.hc_fn, module.hc_scale, module.hc_base
    return _read(plan, plan.spec.norm_epsilon, streams, *parameters)[0]


def _read(
    plan: Plan,
    norm_epsilon: float,
    streams: Tensor,
    projection: Tensor,
    scale: Tensor,
    base: Tensor,
) -> tuple[Tensor, Tensor]:
    """A sublayer's input, and each token's coefficients."""
    require_fp32("a hyper-connection", projection, scale, base)
    # The view adds this module's two gradients first, as FSDP would, so that sharding moves no bit.
    streams = streams.view_as(streams)
    logits = RouterLogits.apply(streams.flatten(2).flatten(0, 1), projection, torch.float32)
    rule = StreamRule(**vars(plan.spec.hyper_connections))
    kernel, formula = (
        functools.partial(each, norm_epsilon=norm_epsilon, rule=rule)
        for each in (_kernels.read_streams, _read_formula)
    )
    logits = logits.unflatten(0, streams.shape[:2])
    x, coefficients = Formula.apply(kernel, formula, streams, logits, scale, base)
    return x, coefficients


def _write(streams: Tensor, delta: Tensor, coefficients: Tensor) -> Tensor:
    out: Tensor = Formula.apply(
        _kernels.write_streams, _write_formula, streams, delta, coefficients
    )
    return out


def _read_formula(
    x: Tensor, logits: Tensor, scale: Tensor, base: Tensor, norm_epsilon: float, rule: Any
) -> tuple[Tensor, Tensor]:
    n = rule.streams
    logits = logits * (x.square().mean((-2, -1)) + norm_epsilon).rsqrt()[..., None]
    sizes = [n, n, n * n][: len(scale)]
    parts = zip(logits.split(sizes, -1), scale, base.split(sizes), strict=True)
    read, *others = (part * factor + offset for part, factor, offset in parts)
    coefficients = [read.sigmoid() + rule.epsilon]
    if others:
        write, matrix = others
        coefficients += [2 * write.sigmoid(), _sinkhorn(matrix.unflatten(-1, (n, n)), rule)]
    return (coefficients[0][..., None] * x).sum(-2), torch.cat(coefficients, -1)


def _sinkhorn(logits: Tensor, rule: Any) -> Tensor:
    matrix: Tensor = logits.softmax(-1) + rule.epsilon
    for axis in [-2] + [-1, -2] * (rule.sinkhorn_rounds - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + rule.epsilon)
    return matrix.flatten(-2)


def _write_formula(x: Tensor, delta: Tensor, coefficients: Tensor) -> Tensor:
    n = x.shape[-2]
    _, write, matrix = coefficients.split([n, n, n * n], -1)
    out: Tensor = write[..., None] * delta[..., None, :] + matrix.unflatten(-1, (n, n)).mT @ x
    return out


FORWARDS: Forwards = {
    Role.LAYER: decoder_layer,
    Role.HYPER_CONNECTION: connection,
    Role.HYPER_HEAD: head,
}
