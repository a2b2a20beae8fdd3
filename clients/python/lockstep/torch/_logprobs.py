import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep import _native
from lockstep.torch import _kernels
from lockstep.torch._functions import Op, differentiates
from lockstep.torch._kept import IGNORED, KeptSets, padded_sets, truncated

_BLOCK_LOGITS = 1 << 24  # that backward holds in fp32


def logprob_temperature(temperature: float) -> float:
    """A greedy rollout reports its log-probs at 1."""
    if not 0 <= temperature < math.inf:
        raise ValueError(f"temperature is {temperature}; expected a finite number from 0")
    return 1.0 if _native.library().lockstep_is_greedy(temperature) else temperature


def token_logprobs(
    logits: Tensor, token_ids: Tensor, temperature: float = 1.0, *, kept: KeptSets = None
) -> Tensor:
    """`(logits / temperature).log_softmax(-1)` at `token_ids`, in fp32 and with the daemon's bits.

    `logits` is [..., vocabulary] and `token_ids` is [...]; nothing is shifted. Pass the temperature
    here, and do not divide by it first. Below 1e-6 it means 1, as it does for a greedy rollout.
    A token id of -100 gives 0.

    `kept` normalises over the tokens that top-k, top-p and min-p left, which gives the log-probs of
    logprobs_mode="processed", unless a penalty or a bias changed the logits. It is a sample's
    `kept_token_ids`, or a list of those for a right-padded batch, or a tensor [..., set size] that
    is padded with -1. A position whose set is None or empty has the whole vocabulary.
    """
    if token_ids.shape != logits.shape[:-1] or token_ids.is_floating_point():
        raise ValueError(
            f"logits of shape {list(logits.shape)} need integer token_ids of shape "
            f"{list(logits.shape[:-1])}, and got {token_ids.dtype} of {list(token_ids.shape)}"
        )
    token_ids = token_ids.to(logits.device)
    check_labels("token_ids", token_ids, logits.shape[-1])
    sets = padded_sets(kept, token_ids, logits.shape[-1])
    logprobs: Tensor = _LogProbs.apply(
        logits, token_ids.clamp(min=0), sets, logprob_temperature(temperature)
    )
    return logprobs.masked_fill(token_ids == IGNORED, 0)


def check_labels(name: str, labels: Tensor, vocabulary: int) -> None:
    if (outside := labels[(labels < 0) & (labels != IGNORED) | (labels >= vocabulary)]).numel():
        raise IndexError(
            f"{name} holds {outside[0]}; the vocabulary runs from 0 to {vocabulary - 1}"
        )


def row_logprobs(logits: Tensor, token_ids: Tensor, kept: Tensor, temperature: float) -> Tensor:
    """Of a matrix of logits."""
    temperatures = logits.new_full(token_ids.shape, temperature, dtype=torch.float32)
    return _kernels.log_probs(truncated(logits, kept), temperatures, token_ids.int().contiguous())


def logit_gradients(
    logits: Tensor, token_ids: Tensor, kept: Tensor, temperature: float, grad: Tensor
) -> Tensor:
    """Of `row_logprobs`, in fp32."""
    factors = grad[:, None] / temperature
    shares = (truncated(logits, kept).float() / temperature).softmax(1)
    return shares.mul_(-factors).scatter_add_(1, token_ids[:, None].long(), factors)


def _matrices(logits: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Views of a few rows each. `logits[:, :-1]` is no one matrix, and is too large to copy."""
    if logits.dim() > 2:
        for parts in zip(logits, *others, strict=True):
            yield from _matrices(*parts)
    elif logits.dim() == 1:
        yield logits[None], *(each[None] for each in others)
    else:
        rows = max(1, _BLOCK_LOGITS // logits.shape[1])
        yield from zip(*(each.split(rows) for each in (logits, *others)), strict=True)


class _LogProbs(Op):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, token_ids: Tensor, kept: Tensor, temperature: float
    ) -> Tensor:
        ctx.save_for_backward(logits, token_ids, kept)
        ctx.temperature = temperature
        out = torch.empty(token_ids.shape, dtype=torch.float32, device=logits.device)
        for rows, ids, sets, results in _matrices(logits, token_ids, kept, out):
            results[:] = row_logprobs(rows, ids, sets, temperature)
        return out

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, token_ids, kept = ctx.saved_tensors
        out = logits.new_empty(logits.shape)
        for rows, ids, sets, of_rows, results in _matrices(logits, token_ids, kept, grad, out):
            results[:] = logit_gradients(rows, ids, sets, ctx.temperature, of_rows)
        return out, None, None, None
