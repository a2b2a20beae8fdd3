"""The forward methods of compressed attention (CSA, HCA).

They follow runtime/models/layers/compressed_attention.cc.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from lockstep._native import RopeForm
from lockstep.torch import _kernels
from lockstep.torch._fp32 import require_wide
from lockstep.torch._functions import BlockLinear, Formula, Rope
from lockstep.torch._layout import KeySets, Layout, Runs
from lockstep.torch._plan import Plan
from lockstep.torch._sparse_attention import SparseAttention, select


class Rotation:
    """Of one layer. This family always rotates in fp32, and only the table has a choice."""

    def __init__(self, plan: Plan, table: Tensor, dtype: torch.dtype) -> None:
        self._precision, self._table, self._dtype = plan.precision, table, dtype

    def __call__(
        self, x: Tensor, positions: Tensor, *, precise: bool = False, inverse: bool = False
    ) -> Any:
        narrow_table = not (self._precision.rope_fp32 or precise)
        form = RopeForm(x.shape[2] - self._table.shape[1], True, narrow_table, inverse)
        return Rope.apply(x, positions, self._table, True, form, self._dtype)

    def key(self, norm: Any, raw: Tensor, positions: Tensor) -> Any:
        """With the high-precision norm a key stays fp32 until it has been rotated."""
        precise = self._precision.high_precision_norm
        normed = norm(raw, precise=precise, wide=precise, dtype=self._dtype)
        return self(normed[:, None], positions, precise=precise).squeeze(1)


def attention(
    plan: Plan, module: Any, hidden_states: Tensor, *, lockstep_layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    model, layout = plan.model, lockstep_layout
    plan.check_attention(module, hidden_states)
    require_wide("an attention's sinks", module.sinks)
    x, tokens = layout.pack(hidden_states), layout.runs()
    compresses = module.compressor is not None
    rotate = Rotation(plan, plan.rope_table(tokens.longest, x.device, compresses), x.dtype)

    precise = plan.precision.high_precision_norm
    low_q = module.q_a_norm(module.q_a_proj(x), precise=precise)
    q = module.q_b_proj(low_q).unflatten(1, (-1, model.head_dim))
    q = rotate(module.q_b_norm(q, precise=precise), tokens.positions)
    recent = rotate.key(module.kv_norm, module.kv_proj(x), tokens.positions)

    distant, runs, selected = None, tokens, None
    if compresses:
        distant, runs, selected = module.compressor(x, low_q, layout, rotate)
    key_sets = KeySets(tokens, runs, selected, model.window)
    attended = SparseAttention.apply(
        q, distant, recent, module.sinks, key_sets, model.attention_scale, model.head_dim
    )
    attended = rotate(attended, tokens.positions, inverse=True)
    low_out = module.o_a_proj(attended.flatten(1).unflatten(1, (model.output_groups, -1)))
    return layout.unpack(module.o_b_proj(low_out.flatten(1))), None


def compressor(
    plan: Plan, module: Any, x: Tensor, low_q: Tensor, layout: Layout, rotate: Rotation
) -> tuple[Tensor, Runs, Tensor | None]:
    keys, runs = _compress(plan, module, x, layout, rotate, plan.model.head_dim)
    selected = module.indexer(x, low_q, layout, rotate) if hasattr(module, "indexer") else None
    return keys, runs, selected


def indexer(
    plan: Plan, module: Any, x: Tensor, low_q: Tensor, layout: Layout, rotate: Rotation
) -> Any:
    """It calls its children for any batch, since FSDP needs every rank to call the same."""
    with torch.no_grad():
        keys, runs = _compress(plan, module, x, layout, rotate, plan.model.index_dim)
        q = module.q_b_proj(low_q).unflatten(1, (-1, plan.model.index_dim))
        return module.scorer(rotate(q, layout.runs().positions), keys, x, layout, runs.ratio)


def scorer(
    plan: Plan, module: Any, q: Tensor, keys: Tensor, x: Tensor, layout: Layout, ratio: int
) -> Tensor | None:
    """The kernel never holds all the scores, so this gives the selection instead."""
    return select(q, module.weights_proj(x), keys, layout, ratio, plan.model.index_top_k)


def block_linear(_: Plan, module: Any, x: Tensor) -> Any:
    return BlockLinear.apply(x, module.weight.unflatten(0, (x.shape[1], -1)))


def _compress(
    plan: Plan, module: Any, x: Tensor, layout: Layout, rotate: Rotation, width: int
) -> tuple[Tensor, Runs]:
    require_wide("a compressor's position_bias", module.position_bias)
    runs = layout.runs(len(module.position_bias))
    wide = plan.precision.high_precision_norm
    values, gates = (
        projection(x, wide=wide).index_select(0, runs.members)
        for projection in (module.kv_proj, module.gate_proj)
    )
    kernel, formula = (functools.partial(f, runs=runs, width=width) for f in (_kernels.pool, _pool))
    pooled = Formula.apply(kernel, formula, values, gates, module.position_bias)
    return rotate.key(module.kv_norm, pooled, runs.positions - (runs.ratio - 1)), runs


def _pool(values: Tensor, gates: Tensor, bias: Tensor, runs: Runs, width: int) -> Tensor:
    shape = len(runs.positions), *bias.shape
    values, gates = values.view(shape), gates.view(shape) + bias
    if bias.shape[1] > width:
        opens = (runs.positions < runs.ratio)[:, None, None]

        def overlap(x: Tensor, nothing: float) -> Tensor:
            before, own = x.chunk(2, 2)
            return torch.cat([before.roll(1, 0).masked_fill(opens, nothing), own], 1)

        values, gates = overlap(values, 0), overlap(gates, -torch.inf)
    return (values * gates.softmax(1)).sum(1)
