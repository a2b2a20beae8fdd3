"""Attention in which all heads share one key, and each query has its own set of keys."""

from typing import Any

import torch
from torch import Tensor

from lockstep.torch import _attention, _kernels
from lockstep.torch._functions import Op, differentiates
from lockstep.torch._layout import KeySets, Layout

# A block's queries all meet all of its keys, so a larger one wastes more.
_BLOCK_QUERIES = 128


def select(
    q: Tensor, weights: Tensor, keys: Tensor, layout: Layout, ratio: int, top_k: int
) -> Tensor | None:
    """Each token's distant keys, or None if no token has more than top_k to choose from."""
    runs = layout.runs(ratio)
    if runs.longest // ratio <= top_k:
        return None
    return _kernels.select(q, weights, keys, runs, layout.runs(), top_k)


class SparseAttention(Op):
    """q is [tokens, heads, width]. A key's first `value_dim` channels are its value."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        distant: Tensor | None,
        recent: Tensor | None,
        sinks: Tensor | None,
        key_sets: KeySets,
        scale: float,
        value_dim: int,
    ) -> Tensor:
        # Checkpointing frees only what is saved in this way, and a selection is large.
        ctx.save_for_backward(q, distant, recent, sinks, key_sets.selected)
        ctx.key_sets, ctx.scale = key_sets._replace(selected=None), scale
        return _kernels.sparse_attention(q, distant, recent, sinks, key_sets, scale, value_dim)

    @staticmethod
    @differentiates
    def backward(ctx: Any, grad: Tensor) -> Any:
        q, distant, recent, sinks, selected = ctx.saved_tensors
        key_sets: KeySets = ctx.key_sets._replace(selected=selected)
        parts = [q.new_empty(0, q.shape[2]) if each is None else each for each in (distant, recent)]
        keys = torch.cat(parts).float()
        of_q, of_keys = torch.empty_like(q), torch.zeros_like(keys)
        of_sinks = keys.new_zeros(q.shape[1])

        most = key_sets.runs.longest // key_sets.runs.ratio if distant is not None else 0
        scores = q.shape[1] * (most + key_sets.window + _BLOCK_QUERIES)
        size = min(max(_attention.BLOCK_SCORES[q.device.type] // scores, 1), _BLOCK_QUERIES)
        for first in range(0, len(q), size):
            block = slice(first, min(first + size, len(q)))
            rows, seen = _keys_of(key_sets, block, len(parts[0]))
            # Were they not contiguous, torch would copy the keys for each query.
            queries, of_out = (each[block].float().contiguous() for each in (q, grad))
            inputs = queries, keys[rows], seen, sinks, of_out
            of_q[block], of_rows, of_block_sinks = _gradients(ctx.scale, *inputs)
            # The rows are distinct, so a key's sum goes by ascending block on any device.
            of_keys.index_add_(0, rows, of_rows)
            of_sinks += of_block_sinks

        gradients = of_q, of_keys[: len(parts[0])], of_keys[len(parts[0]) :], of_sinks
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(each if needed else None for each, needed in wanted), None, None, None


def _keys_of(key_sets: KeySets, block: slice, distant: int) -> tuple[Tensor, Tensor]:
    """The rows that a block of queries reads, and [queries, rows]: which reads which.

    The rows are the `distant` keys, and then the recent ones.
    """
    positions = key_sets.tokens.positions[block].long()
    found = []
    if distant:
        ratio = key_sets.runs.ratio
        firsts = key_sets.runs.starts[key_sets.tokens.sequences[block]].long() // ratio
        if key_sets.selected is None:
            found.append(_ranges(firsts, firsts + (positions + 1) // ratio))
        else:
            query, place = (key_sets.selected[block] >= 0).nonzero(as_tuple=True)
            chosen = firsts[query] + key_sets.selected[block][query, place]
            rows, column = chosen.unique(return_inverse=True)
            seen = rows.new_zeros(len(positions), len(rows), dtype=torch.bool)
            seen[query, column] = True
            found.append((rows, seen))
    if key_sets.window:
        ends = distant + 1 + torch.arange(block.start, block.stop, device=positions.device)
        found.append(_ranges(ends - (positions + 1).clamp(max=key_sets.window), ends))
    return torch.cat([rows for rows, _ in found]), torch.cat([seen for _, seen in found], 1)


def _ranges(firsts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """As _keys_of, for a range of rows a query. Neither bound falls from one to the next."""
    rows = torch.arange(int(firsts[0]), int(ends[-1]), device=firsts.device)
    return rows, (firsts[:, None] <= rows) & (rows < ends[:, None])


def _gradients(
    scale: float, q: Tensor, keys: Tensor, seen: Tensor, sinks: Tensor | None, grad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Of q, the keys and the sinks."""
    q = q * scale
    scores = (q @ keys.T).masked_fill_(~seen[:, None], -torch.inf)
    sink = q.new_full(q.shape[1:2], -torch.inf) if sinks is None else sinks
    shares = torch.cat([scores, sink[:, None].expand(len(q), -1, 1)], 2).softmax(2)
    weights, drained = shares[..., :-1], shares[..., -1:]

    value_dim = grad.shape[2]
    of_scores = (grad @ keys[:, :value_dim].T).mul_(weights)
    total = of_scores.sum(2, keepdim=True)
    of_scores.addcmul_(weights, total, value=-1)
    of_keys = of_scores.flatten(0, 1).T @ q.flatten(0, 1)
    of_keys[:, :value_dim] += weights.flatten(0, 1).T @ grad.flatten(0, 1)
    return of_scores @ keys * scale, of_keys, -(drained * total).sum((0, 2))
