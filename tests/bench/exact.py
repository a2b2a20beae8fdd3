"""Ops in fp64, with a bound on the error that fp32 sums in any order may give each output.

The worst case of a long sum would hide a lost term. The inputs are noise, so rounding errors are as
good as independent, and by Hoeffding's inequality their sum exceeds SPREAD times the root of their
squared limits less than once in 10^13.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

SPREAD = 8
FP32_ULP = 2.0**-23  # A tensor core truncates, and so may lose a whole one.
BF16_ROUNDING = 2.0**-8


@dataclass
class Bounded:
    value: Tensor
    bound: Tensor  # before the output is rounded to its type

    def require(self, actual: Tensor, side: str) -> None:
        if actual.shape != self.value.shape:
            raise ArithmeticError(
                f"{side} gives the shape {list(actual.shape)}; expected {list(self.value.shape)}"
            )
        limit = self.bound + torch.finfo(actual.dtype).eps / 2 * (self.value.abs() + self.bound)
        wrong = ~((actual.double() - self.value).abs() <= limit)  # A NaN is not within any limit.
        if wrong.any():
            at = tuple(wrong.nonzero()[0].tolist())
            raise ArithmeticError(
                f"{int(wrong.sum())} of {side}'s {wrong.numel()} outputs are wrong; {list(at)} is "
                f"{actual[at]:.9g}, and in fp64 {self.value[at]:.9g} +- {limit[at]:.2g}"
            )


def _joined(parts: Iterable[Bounded], dim: int = 0) -> Bounded:
    values, bounds = zip(*((part.value, part.bound) for part in parts), strict=True)
    return Bounded(torch.cat(values, dim), torch.cat(bounds, dim))


def _matmul(x: Tensor, weight: Tensor) -> Bounded:
    """No partial sum is larger than the sum of the terms' magnitudes."""
    x, weight = x.double(), weight.double()
    share = SPREAD * x.shape[-1] ** 0.5 * FP32_ULP
    return Bounded(x @ weight.mT, share * (x.abs() @ weight.abs().mT))


def linear(x: Tensor, weight: Tensor) -> Bounded:
    return _joined((_matmul(x, part) for part in weight.split(1 << 14)), dim=1)


def grouped_linear(x: Tensor, weights: Tensor, offsets: Sequence[int]) -> Bounded:
    groups = zip(itertools.pairwise(offsets), weights, strict=True)
    return _joined(_matmul(x[start:end], weight) for (start, end), weight in groups)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Bounded:
    """One sequence. Each probability is rounded to bf16 before it multiplies V."""
    q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
    k, v = (each.repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    scores = _matmul(q * q.shape[2] ** -0.5, k)
    queries, keys = scores.value.shape[1:]
    ahead = torch.ones(queries, keys, dtype=torch.bool, device=q.device).triu(keys - queries + 1)
    p = scores.value.masked_fill(ahead, -torch.inf).softmax(2)
    value = p @ v
    terms = torch.minimum(p @ v.abs(), SPREAD * (p.square() @ v.square()).sqrt())
    # A score's error moves its term, and through the denominator all of them.
    share = scores.bound.amax(2, keepdim=True) + SPREAD * keys**0.5 * FP32_ULP
    bound = BF16_ROUNDING * terms + share * (terms + value.abs())
    return Bounded(value.transpose(0, 1)[None], bound.transpose(0, 1)[None])


def attention(q: Tensor, k: Tensor, v: Tensor) -> Bounded:
    """Causal, with the queries last. Each is [sequences, tokens, heads, head_dim]."""
    return _joined(map(_attend, q, k, v))


def rms_norm(x: Tensor, epsilon: float) -> Bounded:
    """With a weight of ones."""
    value = x.double() * (x.double().square().mean(1, keepdim=True) + epsilon).rsqrt()
    return Bounded(value, SPREAD * x.shape[1] ** 0.5 * FP32_ULP * value.abs())


def first_log_prob(logits: Tensor) -> Bounded:
    """The relative error of the sum is an absolute one of its logarithm."""
    value = logits.double().log_softmax(1)[:, 0]
    return Bounded(value, SPREAD * FP32_ULP * (logits.shape[1] ** 0.5 + value.abs()))
