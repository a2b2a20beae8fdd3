"""Causal attention over the sequences of a batch."""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.torch import _kernels
from lockstep.torch._deterministic import deterministic
from lockstep.torch._functions import Op, differentiates
from lockstep.torch._layout import Layout

# Where backward is not fused, it makes the probabilities again, about this many at a time.
BLOCK_SCORES = {"cpu": 1 << 21, "cuda": 1 << 27}
_MAX_FLASH_DIM = 256


def attend(q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout) -> Tensor:
    """The three are [tokens, heads, head_dim]. Padding gets zeros."""
    if layout.real is None:
        out: Tensor = _Attention.apply(q, k, v, scale, layout)
        return out
    out = _Attention.apply(
        *(each.index_select(0, layout.real) for each in (q, k, v)), scale, layout
    )
    return torch.zeros_like(q).index_put((layout.real,), out)


class _Attention(Op):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout) -> Tensor:
        longest = max(layout.lengths, default=0)
        out, log_sum_exp = _kernels.attention(q, k, v, scale, layout.spans, longest)
        ctx.save_for_backward(q, k, v, out, log_sum_exp)
        ctx.scale, ctx.layout = scale, layout
        return out

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, out, log_sum_exp = ctx.saved_tensors
        if _can_fuse(q, v):
            return *_flash(ctx.scale, ctx.layout, grad, q, k, v, out, log_sum_exp.T), None, None
        return *_blockwise(ctx.scale, ctx.layout, q, k, v, grad), None, None


class AsAttention(Op):
    """Gives `out`, with the gradient of attention over q, k and v, which have no padding.

    It is for an `out` that an equal formula gave. The values need not be as wide as the keys.
    """

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.scale, ctx.layout = scale, layout
        return out

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs = q, _, v = ctx.saved_tensors
        if not _can_fuse(q, v):
            return None, *_blockwise(ctx.scale, ctx.layout, *inputs, grad), None, None
        # Flash attention has one head size, and channels of zeros change no other.
        dim = max(q.shape[2], v.shape[2])
        grad, *padded = (
            functional.pad(each, (0, dim - each.shape[2])) if each.shape[2] < dim else each
            for each in (grad, *inputs)
        )
        out, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *(each.contiguous() for each in padded),
            **_flash_options(ctx.scale, ctx.layout),
            return_debug_mask=False,
        )
        gradients = _flash(ctx.scale, ctx.layout, grad, *padded, out, log_sum_exp)
        cut = (each[..., : like.shape[2]] for each, like in zip(gradients, inputs, strict=True))
        return None, *cut, None, None


def _can_fuse(q: Tensor, v: Tensor) -> bool:
    """Flash attention needs a multiple of 8 channels too, as our own GEMMs on a GPU do."""
    fits = len(q) > 0 and max(q.shape[2], v.shape[2]) <= _MAX_FLASH_DIM
    return q.is_cuda and q.dtype == torch.bfloat16 and fits


def _flash_options(scale: float, layout: Layout) -> dict[str, Any]:
    offsets, longest = layout.offsets, max(layout.lengths)
    sequences = {"cum_seq_q": offsets, "cum_seq_k": offsets, "max_q": longest, "max_k": longest}
    return sequences | {"dropout_p": 0.0, "is_causal": True, "scale": scale}


def _flash(scale: float, layout: Layout, *tensors: Tensor) -> Any:
    """FlashAttention-2's backward, of grad, q, k, v, out and the log-sum-exp as [heads, tokens].

    Without the deterministic mode, its blocks of keys would add to a query's gradient in the order
    in which they happen to finish.
    """
    inputs = [each.contiguous() for each in tensors]
    unused = tensors[0].new_empty(2, dtype=torch.uint64)  # dropout's random state
    with deterministic():
        return torch.ops.aten._flash_attention_backward(
            *inputs, **_flash_options(scale, layout), rng_state=unused, unused=unused
        )


def _blockwise(scale: float, layout: Layout, *tensors: Tensor) -> list[Tensor]:
    """Of q, k, v and grad, in fp32. On a CPU, torch's fused op is no faster than this."""
    q = tensors[0]
    gradients = [torch.empty_like(each) for each in tensors[:3]]
    budget, start = BLOCK_SCORES[q.device.type] // q.shape[1], 0
    for length, alike in itertools.groupby(layout.lengths):
        # Short sequences go several at a time, and a long one in blocks of queries.
        count, at_once = len(list(alike)), max(1, budget // length**2)
        block = min(length, max(16, budget // length))
        runs = (
            each[start : start + count * length].unflatten(0, (count, length))
            for each in (*tensors, *gradients)
        )
        for *inputs, of_q, of_k, of_v in zip(*(r.split(at_once) for r in runs), strict=True):
            of_q[:], of_k[:], of_v[:] = _gradients(scale, block, *inputs)
        start += count * length
    return gradients


def _gradients(scale: float, block: int, *tensors: Tensor) -> list[Tensor]:
    """The tensors and the results are [sequences, tokens, heads, width]."""
    count, length, heads, _ = tensors[0].shape
    kv_heads = tensors[1].shape[2]
    group = heads // kv_heads
    # [sequences * KV heads, tokens * the heads that share one, width]: a block is a slice of rows.
    q, k, v, grad = (
        each.float().unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        for each in tensors
    )
    q = q * scale
    of_q, of_k, of_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    future = torch.ones(block, block, dtype=torch.bool, device=q.device).triu(1)
    future = future.repeat_interleave(group, 0)
    for first in range(0, length, block):
        end = min(first + block, length)
        rows = slice(first * group, end * group)
        scores = q[:, rows] @ k[:, :end].mT
        scores[..., first:].masked_fill_(future[: scores.shape[1], : end - first], -torch.inf)
        weights = scores.softmax(2)
        del scores
        of_scores = (grad[:, rows] @ v[:, :end].mT).mul_(weights)
        of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
        of_v[:, :end] += weights.mT @ grad[:, rows]
        of_k[:, :end] += of_scores.mT @ q[:, rows]
        of_q[:, rows] = of_scores @ k[:, :end]

    return [
        each.view(count, kv_heads, length, -1, each.shape[-1]).transpose(1, 2).flatten(2, 3)
        for each in (of_q * scale, of_k, of_v)
    ]
