"""The LM head: all the logits, or log-probs and entropies from a few rows of them at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from lockstep.torch import _devices, _kernels
from lockstep.torch._functions import Divide, Linear, LowRank, Op
from lockstep.torch._gemm import low_rank_gradients, operand
from lockstep.torch._kept import IGNORED
from lockstep.torch._logprobs import logit_gradients, row_logprobs
from lockstep.torch.layers.binding import Part, Site

# The logits of one chunk. Each chunk reads the whole head, which on a GPU takes many rows to repay.
CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 28}


class Targets(NamedTuple):
    """What is asked of the last `labels.shape[1]` positions before each row's final one."""

    labels: Tensor  # [rows, columns]: the token that follows each, or IGNORED
    kept: Tensor  # [rows, columns, set size], from padded_sets
    temperature: float
    entropy: bool


class Head(Part):
    LIKE = nn.Linear

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        spec = self.plan.spec
        self._divisor = spec.logits_divisor
        self._weight = site.tensor(
            "weight", spec.vocab_size, spec.hidden_size, tied=spec.tied_embeddings
        )

    def logits(self, x: Tensor) -> Any:
        return self(x) if self._divisor == 1 else Divide.apply(self(x), self._divisor)

    def logprobs(self, x: Tensor, targets: Targets) -> tuple[Tensor, Tensor | None]:
        """Also the entropies, if they are asked for. Both are 0 at an ignored label."""
        labels = targets.labels.to(x.device)
        rows, columns = (labels != IGNORED).nonzero(as_tuple=True)
        chosen = targets._replace(
            labels=labels[rows, columns], kept=targets.kept.to(x.device)[rows, columns]
        )
        first = x.shape[1] - 1 - labels.shape[1]
        x = x.flatten(0, 1).index_select(0, rows * x.shape[1] + first + columns)
        results = self(x, targets=chosen)
        logprobs, entropy = (
            each.new_zeros(labels.shape).index_put((rows, columns), each) for each in results
        )
        return logprobs, entropy if targets.entropy else None

    def forward(self, x: Tensor, *, targets: Targets | None = None) -> Any:
        """Without targets it is the stock module, whose logits are not yet divided."""
        weight, dtype = self._weight.adapted(x.dtype), self.plan.rounding(x.dtype).logits
        if targets is None:
            return Linear.apply(x, weight.base, None, dtype, *weight.low_rank())
        return _ChunkedHead.apply(x, weight.base, targets, dtype, self._divisor, *weight.low_rank())


class _ChunkedHead(Op):
    """x is [tokens, width]. Backward computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Targets,
        dtype: torch.dtype,
        divisor: float,
        *lora: Any,
    ) -> tuple[Tensor, Tensor]:
        labels, kept, temperature, wants_entropy = targets
        logprobs, entropy = (x.new_zeros(len(x), dtype=torch.float32) for _ in range(2))
        ctx.lora = low_rank = LowRank(*lora)
        for rows, logits in _chunks(x, low_rank.weight(weight, x.dtype), dtype, divisor):
            logprobs[rows] = row_logprobs(logits, labels[rows], kept[rows], temperature)
            if wants_entropy:
                logs = _log_softmax(logits, temperature)
                entropy[rows] = -logs.exp().mul_(logs).sum(1)
        ctx.save_for_backward(x, weight, labels, kept, entropy, low_rank.up, low_rank.down)
        ctx.constants = temperature, dtype, divisor, _devices.cpu_arithmetic()
        ctx.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        x, weight, labels, kept, entropy, up, down = ctx.saved_tensors
        weight = ctx.lora.weight(weight, x.dtype)
        temperature, dtype, divisor, arithmetic = ctx.constants
        of_logprobs = torch.zeros_like(entropy) if of_logprobs is None else of_logprobs
        trains_x, trains_weight, *_ = ctx.needs_input_grad
        of_x = torch.empty_like(x) if trains_x else None
        of_weight = torch.zeros_like(weight, dtype=torch.float32) if trains_weight else None
        of_up = of_down = None
        if any(ctx.needs_input_grad[-2:]):
            of_up, of_down = torch.zeros_like(up), torch.zeros_like(down)
        factor = operand(weight, x.dtype) if trains_x else weight
        with torch.autocast(x.device.type, enabled=False), _devices.cpu_computes(arithmetic):
            for rows, logits in _chunks(x, weight, dtype, divisor):
                of_rows = of_logprobs[rows] / divisor
                grad = logit_gradients(logits, labels[rows], kept[rows], temperature, of_rows)
                if of_entropy is not None:
                    logs = _log_softmax(logits, temperature)
                    weights = logs.exp().mul_(of_entropy[rows, None] / (temperature * divisor))
                    grad.addcmul_(weights, logs.add_(entropy[rows, None]), value=-1)
                grad = operand(grad, x.dtype)
                if of_x is not None:
                    of_x[rows] = grad @ factor
                if of_weight is not None:
                    _add_product(of_weight, grad.T, operand(x[rows], x.dtype))
                if of_up is not None and of_down is not None:
                    inputs = operand(x[rows], x.dtype)
                    _, *parts = low_rank_gradients(grad, inputs, up, down, ctx.lora.scale, x.dtype)
                    of_up += parts[0]
                    of_down += parts[1]
        return of_x, of_weight, None, None, None, None, None, of_up, of_down


def _chunks(
    x: Tensor, weight: Tensor, dtype: torch.dtype, divisor: float
) -> Iterator[tuple[slice, Tensor]]:
    weight, size = weight.to(x.dtype), max(1, CHUNK_LOGITS[x.device.type] // len(weight))
    for first in range(0, len(x), size):
        rows = slice(first, first + size)
        logits = _kernels.linear(x[rows], weight, None, dtype)
        yield rows, logits if divisor == 1 else _kernels.divide(logits, divisor)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(1)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
