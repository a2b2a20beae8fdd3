"""Causal attention over the sequences of a batch."""

import itertools
from typing import Any, NamedTuple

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


class _Form(NamedTuple):
    """Which keys a query sees, and the scale of their scores."""

    scale: float
    layout: Layout
    window: int = 0  # 0 is the whole past


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    layout: Layout,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """The three are [tokens, heads, head_dim]. Padding gets zeros."""
    form = _Form(scale, layout, window)
    if layout.real is None:
        out: Tensor = _Attention.apply(q, k, v, sinks, form)
        return out
    out = _Attention.apply(*(each.index_select(0, layout.real) for each in (q, k, v)), sinks, form)
    return torch.zeros_like(q).index_put((layout.real,), out)


class _Attention(Op):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, form: _Form
    ) -> Tensor:
        out, log_sum_exp = _kernels.attention(q, k, v, sinks, form.scale, form.window, form.layout)
        ctx.save_for_backward(q, k, v, sinks, out, log_sum_exp)
        ctx.form = form
        return out

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, k, v, sinks, out, log_sum_exp = ctx.saved_tensors
        of_sinks = None
        if sinks is not None:
            sinks = sinks.to(q.dtype).float()
            of_sinks = -((sinks - log_sum_exp).exp() * (grad.float() * out).sum(2)).sum(0)
        if _can_fuse(q, v):  # The output and the log-sum-exp hold all that it needs of the sinks.
            return *_flash(ctx.form, grad, q, k, v, out, log_sum_exp.T), of_sinks, None
        return *_blockwise(ctx.form, sinks, q, k, v, grad), of_sinks, None


class AsAttention(Op):
    """Gives `out`, with the gradient of attention over q, k and v, which have no padding.

    It is for an `out` that an equal formula gave. The values need not be as wide as the keys.
    """

    @staticmethod
    def forward(
        ctx: Any, out: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float, layout: Layout
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.form = _Form(scale, layout)
        return out

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        inputs = q, _, v = ctx.saved_tensors
        if not _can_fuse(q, v):
            return None, *_blockwise(ctx.form, None, *inputs, grad), None, None
        # Flash attention has one head size, and channels of zeros change no other.
        dim = max(q.shape[2], v.shape[2])
        grad, *padded = (
            functional.pad(each, (0, dim - each.shape[2])) if each.shape[2] < dim else each
            for each in (grad, *inputs)
        )
        out, log_sum_exp, *_ = torch.ops.aten._flash_attention_forward(
            *(each.contiguous() for each in padded),
            **_flash_options(ctx.form),
            return_debug_mask=False,
        )
        gradients = _flash(ctx.form, grad, *padded, out, log_sum_exp)
        cut = (each[..., : like.shape[2]] for each, like in zip(gradients, inputs, strict=True))
        return None, *cut, None, None


def _can_fuse(q: Tensor, v: Tensor) -> bool:
    """Flash attention needs a multiple of 8 channels too, as our own GEMMs on a GPU do."""
    fits = len(q) > 0 and max(q.shape[2], v.shape[2]) <= _MAX_FLASH_DIM
    return q.is_cuda and q.dtype == torch.bfloat16 and fits


def _flash_options(form: _Form) -> dict[str, Any]:
    offsets, longest = form.layout.offsets, max(form.layout.lengths)
    sequences = {"cum_seq_q": offsets, "cum_seq_k": offsets, "max_q": longest, "max_k": longest}
    window = {"window_size_left": form.window - 1, "window_size_right": 0} if form.window else {}
    return sequences | window | {"dropout_p": 0.0, "is_causal": True, "scale": form.scale}


def _flash(form: _Form, *tensors: Tensor) -> Any:
    """FlashAttention-2's backward, of grad, q, k, v, out and the log-sum-exp as [heads, tokens].

    Without the deterministic mode, its blocks of keys would add to a query's gradient in the order
    in which they happen to finish.
    """
    inputs = [each.contiguous() for each in tensors]
    unused = tensors[0].new_empty(2, dtype=torch.uint64)  # dropout's random state
    with deterministic():
        return torch.ops.aten._flash_attention_backward(
            *inputs, **_flash_options(form), rng_state=unused, unused=unused
        )


def _blockwise(form: _Form, sinks: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    """Of q, k, v and grad, in fp32. On a CPU, torch's fused op is no faster than this."""
    q = tensors[0]
    gradients = [torch.empty_like(each) for each in tensors[:3]]
    budget, start = BLOCK_SCORES[q.device.type] // q.shape[1], 0
    for length, alike in itertools.groupby(form.layout.lengths):
        # Short sequences go several at a time, and a long one in blocks of queries.
        count, at_once = len(list(alike)), max(1, budget // length**2)
        reach = min(form.window or length, length)
        block = min(length, max(16, min(reach, budget // min(2 * reach, length))))
        runs = (
            each[start : start + count * length].unflatten(0, (count, length))
            for each in (*tensors, *gradients)
        )
        for *inputs, of_q, of_k, of_v in zip(*(r.split(at_once) for r in runs), strict=True):
            of_q[:], of_k[:], of_v[:] = _gradients(form, block, sinks, *inputs)
        start += count * length
    return gradients


def _gradients(form: _Form, block: int, sinks: Tensor | None, *tensors: Tensor) -> list[Tensor]:
    """The tensors and the results are [sequences, tokens, heads, width]."""
    count, length, heads, _ = tensors[0].shape
    kv_heads = tensors[1].shape[2]
    group = heads // kv_heads
    # [sequences * KV heads, tokens * the heads that share one, width]: a block is a slice of rows.
    q, k, v, grad = (
        each.float().unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3).flatten(0, 1)
        for each in tensors
    )
    q = q * form.scale
    of_q, of_k, of_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    # The mask of the keys from `before` a block's first query to its last.
    before = min(form.window, length) - 1 if form.window else 0
    unseen = torch.ones(block, before + block, dtype=torch.bool, device=q.device)
    unseen = unseen.triu(before + 1) | unseen.tril(-1) if form.window else unseen.triu(1)
    unseen = unseen.repeat_interleave(group, 0)
    if sinks is not None:
        sinks = sinks.view(kv_heads, group, 1).repeat(count, block, 1)
    for first in range(0, length, block):
        end = min(first + block, length)
        rows = slice(first * group, end * group)
        masked = max(first - before, 0)
        keys = slice(masked if form.window else 0, end)
        scores = q[:, rows] @ k[:, keys].mT
        mask = unseen[: scores.shape[1], masked - first + before : end - first + before]
        scores[..., masked - keys.start :].masked_fill_(mask, -torch.inf)
        if sinks is not None:  # A sink is one more key, which has a score and no value.
            scores = torch.cat([scores, sinks[:, : scores.shape[1]]], 2)
        weights = scores.softmax(2)[..., : end - keys.start]
        del scores
        of_scores = (grad[:, rows] @ v[:, keys].mT).mul_(weights)
        of_scores.addcmul_(weights, of_scores.sum(-1, keepdim=True), value=-1)
        of_v[:, keys] += weights.mT @ grad[:, rows]
        of_k[:, keys] += of_scores.mT @ q[:, rows]
        of_q[:, rows] = of_scores @ k[:, keys]

    return [
        each.view(count, kv_heads, length, -1, each.shape[-1]).transpose(1, 2).flatten(2, 3)
        for each in (of_q * form.scale, of_k, of_v)
    ]
