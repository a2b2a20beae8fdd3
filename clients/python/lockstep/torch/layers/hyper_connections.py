"""Hyper-connections: several residual streams, which are [rows, columns, streams, width]."""

import functools
from typing import Any

import torch
from torch import Tensor

from lockstep._native import StreamRule
from lockstep.torch import _kernels
from lockstep.torch._experts import RouterLogits
from lockstep.torch._functions import Formula
from lockstep.torch.layers.binding import Part, Site


class HyperConnection(Part):
    """Gives a sublayer's input, and each token's coefficients for `write_streams`."""

    def __init__(self, site: Site, norm_epsilon: float, *, writes: bool) -> None:
        super().__init__(site)
        self._norm_epsilon, n = norm_epsilon, self.plan.spec.hyper_connections.streams
        count, prefix = ((2 + n) * n, "") if writes else (n, "hc_")  # The head only reads.
        self._parameters = (
            site.tensor(f"{prefix}fn", count, n * self.plan.spec.hidden_size, fp32=True),
            site.tensor(f"{prefix}scale", 3 if writes else 1, fp32=True),
            site.tensor(f"{prefix}base", count, fp32=True),
        )

    def forward(self, streams: Tensor) -> Any:
        projection, scale, base = (each.value(streams.dtype) for each in self._parameters)
        # The view adds this module's two gradients first, as FSDP would: sharding moves no bit.
        streams = streams.view_as(streams)
        logits = RouterLogits.apply(
            streams.flatten(2).flatten(0, 1), projection, None, torch.float32
        )
        rule = StreamRule(**vars(self.plan.spec.hyper_connections))
        kernel, formula = (
            functools.partial(each, norm_epsilon=self._norm_epsilon, rule=rule)
            for each in (_kernels.read_streams, _read_formula)
        )
        logits = logits.unflatten(0, streams.shape[:2])
        return Formula.apply(kernel, formula, streams, logits, scale, base)


def write_streams(streams: Tensor, delta: Tensor, coefficients: Tensor) -> Any:
    return Formula.apply(_kernels.write_streams, _write_formula, streams, delta, coefficients)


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
