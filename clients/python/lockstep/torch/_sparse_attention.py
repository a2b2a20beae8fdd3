"""Attention in which all heads share one key, and each query has its own set of keys.

No fused backward takes keys this wide, so ours makes the probabilities again for a block of queries
at a time. A block reads keys in two ways. Where each query sees a prefix of the distant keys, all
meet one range of them under a mask. Selected keys and those of the window are gathered for each
query, so their cost is linear in the length. Every size is known on the host, and nothing syncs.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lockstep.torch import _attention, _kernels
from lockstep.torch._deterministic import add_rows
from lockstep.torch._functions import Op, differentiates
from lockstep.torch._gemm import bmm_fp32
from lockstep.torch._layout import KeySets, Layout

# cuBLAS's fast kernels need rows of a multiple of this many elements.
_KEY_MULTIPLE = 8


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
        sizes = [*map(len, parts), _KEY_MULTIPLE]
        dtype = q.dtype if q.is_cuda else torch.float32  # as bmm_fp32 needs
        keys = functional.pad(torch.cat(parts), (0, 0, 0, _KEY_MULTIPLE)).to(dtype)
        of_q, of_keys = torch.empty_like(q), torch.zeros_like(keys, dtype=torch.float32)
        of_sinks = of_keys.new_zeros(q.shape[1])

        ranged = distant is not None and selected is None
        for block, shared in _blocks(key_sets, q, ranged):
            sets = []
            if shared.stop > shared.start:
                sets.append((keys[None, shared], _seen_of_range(key_sets, block, shared)))
            if listed := _listed(key_sets, block, len(parts[0])):
                rows = listed[0].remainder(len(keys)).flatten()
                sets.append((keys.index_select(0, rows).view(*listed[1].shape, -1), listed[1]))
            queries, of_out = (each[block].to(dtype).contiguous() for each in (q, grad))
            of_q[block], of_sets, of_sink = _gradients(ctx.scale, queries, sets, sinks, of_out)
            if shared.stop > shared.start:
                of_keys[shared].add_(of_sets[0][0])
            if listed:
                add_rows(of_keys, rows, of_sets[-1].flatten(0, 1))
            if of_sink is not None:
                of_sinks += of_sink
            del sets, of_sets

        gradients = of_q, *of_keys.split(sizes)[:2], of_sinks
        wanted = zip(gradients, ctx.needs_input_grad, strict=False)
        return *(each if needed else None for each, needed in wanted), None, None, None


def _blocks(key_sets: KeySets, q: Tensor, ranged: bool) -> Iterator[tuple[slice, slice]]:
    """Each block of queries, and the range of distant keys that they share if they are `ranged`."""
    tokens, heads, width = q.shape
    budget, runs = _attention.BLOCK_SCORES[q.device.type], key_sets.runs
    listed = _window(key_sets) + (0 if key_sets.selected is None else key_sets.selected.shape[1])
    # A gathered key's channel takes about half the memory that a score does.
    listed_cost = listed * (heads + width // 2)
    # The scores that the mask discards grow with the square of a block's size.
    most = max(math.isqrt(budget * runs.ratio // (8 * heads)), 1)
    first = 0
    while first < tokens:
        if ranged:
            before = runs.visible(first)
            cost = listed_cost + heads * (len(before) + most // runs.ratio + _KEY_MULTIPLE)
            end = min(first + min(max(budget // cost, 1), most), tokens)
            count = _round_up(runs.visible(end - 1).stop - before.start)
            yield slice(first, end), slice(before.start, before.start + count)
        else:
            end = min(first + max(budget // listed_cost, 1), tokens)
            yield slice(first, end), slice(0, 0)
        first = end


def _round_up(keys: int) -> int:
    return keys + -keys % _KEY_MULTIPLE


def _window(key_sets: KeySets) -> int:
    return min(key_sets.window, _round_up(key_sets.tokens.longest))


def _first_distant(key_sets: KeySets, block: slice) -> Tensor:
    """[queries, 1]: the row at which the distant keys of each one's sequence begin."""
    starts = key_sets.runs.starts.index_select(0, key_sets.tokens.sequences[block])
    return starts[:, None] // key_sets.runs.ratio


def _seen_of_range(key_sets: KeySets, block: slice, shared: slice) -> Tensor:
    """[queries, keys]: which query sees which."""
    positions = key_sets.tokens.positions[block, None]
    rows = torch.arange(shared.start, shared.stop, device=positions.device)
    entries = rows - _first_distant(key_sets, block)
    return (entries >= 0) & (entries < (positions + 1) // key_sets.runs.ratio)


def _listed(key_sets: KeySets, block: slice, distant: int) -> tuple[Tensor, Tensor] | None:
    """[queries, places]: each query's selected and recent rows, and which of the places it uses.

    The recent keys follow the `distant` ones. The unused places have rows that differ, because a
    GPU adds the gradients of one row in turn.
    """
    positions = key_sets.tokens.positions[block, None]
    rows, seen = [], []
    if key_sets.selected is not None:
        selected = key_sets.selected[block]
        places = torch.arange(selected.shape[1], device=positions.device)
        seen.append(selected >= 0)
        rows.append(torch.where(seen[0], _first_distant(key_sets, block) + selected, places))
    if key_sets.window:
        back = torch.arange(_window(key_sets), device=positions.device)
        own = torch.arange(distant + block.start, distant + block.stop, device=positions.device)
        seen.append(back <= positions)
        rows.append(own[:, None] - back)
    return (torch.cat(rows, 1), torch.cat(seen, 1)) if rows else None


def _gradients(
    scale: float, q: Tensor, sets: list[tuple[Tensor, Tensor]], sinks: Tensor | None, grad: Tensor
) -> tuple[Tensor, list[Tensor], Tensor | None]:
    """Of q, each set's keys and the sinks, in fp32.

    A set is keys of [1 or queries, keys, width], and which query sees which.
    """
    queries, heads, width = q.shape

    def times(x: Tensor, matrices: Tensor) -> Tensor:
        by_matrix = x.view(len(matrices), -1, x.shape[2])
        return bmm_fp32(by_matrix, matrices).view(queries, heads, -1)

    def joined(parts: list[Tensor], of_sink: Tensor | None) -> Tensor:
        if of_sink is not None:  # A sink is one more key, which has a score and no value.
            parts.append(of_sink.float()[:, None].expand(queries, heads, 1))
        return torch.cat(parts, 2) if len(parts) > 1 else parts[0]

    def scores(keys: Tensor, seen: Tensor) -> Tensor:
        mask = torch.where(seen, 0.0, -torch.inf).float()
        return torch.add(mask[:, None], times(q, keys.mT), alpha=scale)

    weights = joined([scores(*each) for each in sets], sinks).softmax(2)
    of_weights = joined(
        [times(grad, keys[..., : grad.shape[2]].mT) for keys, _ in sets],
        None if sinks is None else torch.zeros_like(sinks),
    )
    of_scores = torch.ops.aten._softmax_backward_data(of_weights, weights, 2, torch.float32)
    del of_weights

    # A key is also a value, so one GEMM over twice the heads gives both parts of its gradient.
    right = torch.cat([q, functional.pad(grad, (0, width - grad.shape[2]))], 1)
    of_q, of_sets, first = weights.new_zeros(q.shape), [], 0
    for keys, seen in sets:
        columns = slice(first, first := first + seen.shape[1])
        scaled = torch.mul(
            of_scores[..., columns], scale, out=q.new_empty(queries, heads, seen.shape[1])
        )
        of_q += times(scaled, keys)
        left = torch.cat([scaled, weights[..., columns].to(q.dtype)], 1)
        of_sets.append(
            bmm_fp32(left.view(len(keys), -1, seen.shape[1]).mT, right.view(len(keys), -1, width))
        )
    return of_q, of_sets, None if sinks is None else of_scores[..., -1].sum(0)
