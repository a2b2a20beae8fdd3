"""The forward methods of compressed attention (CSA, HCA).

They follow runtime/models/layers/compressed_attention.cc.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from lockstep.torch import _kernels
from lockstep.torch._fp32 import require_fp32
from lockstep.torch._functions import BlockLinear, Formula, Rope
from lockstep.torch._layout import KeySets, Layout, Runs
from lockstep.torch._plan import Plan
from lockstep.torch._roles import Forwards, Role
from lockstep.torch._sparse_attention import SparseAttention, select


class Rotation:
    """Of one layer: interleaved RoPE on the last channels of each head."""

    def __init__(self, table: Tensor, rounding: Any) -> None:
        self._table, self._rounding = table, rounding

    def __call__(self, x: Tensor, positions: Tensor, *, inverse: bool = False) -> Any:
        return self._rotate(x, positions, self._rounding.rope, inverse)

    def key(self, norm: Any, raw: Tensor, positions: Tensor) -> Any:
        rounding = self._rounding
        normed = norm(
            raw,
            high_precision=rounding.qk_norm_high_precision,
            dtype=rounding.activations,
            out_dtype=rounding.unrotated_key,
        )
        return self._rotate(normed[:, None], positions, rounding.key_rope, False).squeeze(1)

    def _rotate(self, x: Tensor, positions: Tensor, rope: Any, inverse: bool) -> Any:
        first, dtype = x.shape[2] - self._table.shape[1], self._rounding.activations
        return Rope.apply(x, positions, self._table, rope, dtype, first, True, inverse)


def attention(
    plan: Plan, layer: Any, module: Any, hidden_states: Tensor, *, lockstep_layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    mixer, layout = layer.mixer, lockstep_layout
    plan.check_attention(module, hidden_states)
    require_fp32("an attention's sinks", module.sinks)
    x, tokens = layout.pack(hidden_states), layout.runs()
    rounding = plan.rounding(x.dtype)
    rotate = Rotation(plan.rope_table(layer, tokens.longest, x.device), rounding)

    high_precision = rounding.qk_norm_high_precision
    low_q = module.q_a_norm(module.q_a_proj(x), high_precision=high_precision)
    q = module.q_b_proj(low_q).unflatten(1, (-1, mixer.head_dim))
    q = rotate(module.q_b_norm(q, high_precision=high_precision), tokens.positions)
    recent = rotate.key(module.kv_norm, module.kv_proj(x), tokens.positions)

    distant, runs, selected = None, tokens, None
    if mixer.ratio:
        distant, runs, selected = module.compressor(x, low_q, layout, rotate)
    key_sets = KeySets(tokens, runs, selected, mixer.window)
    attended = SparseAttention.apply(
        q, distant, recent, module.sinks, key_sets, mixer.scale, mixer.head_dim
    )
    attended = rotate(attended, tokens.positions, inverse=True)
    low_out = module.o_a_proj(attended.flatten(1).unflatten(1, (mixer.output_groups, -1)))
    return layout.unpack(module.o_b_proj(low_out.flatten(1))), None


def compressor(
    plan: Plan, layer: Any, module: Any, x: Tensor, low_q: Tensor, layout: Layout, rotate: Rotation
) -> tuple[Tensor, Runs, Tensor | None]:
    runs = layout.runs(layer.mixer.ratio)
    keys = _compress(plan, module, x, runs, rotate, layer.mixer.head_dim)
    selected = module.indexer(x, low_q, layout, rotate) if layer.mixer.indexer else None
    return keys, runs, selected


def indexer(
    plan: Plan, layer: Any, module: Any, x: Tensor, low_q: Tensor, layout: Layout, rotate: Rotation
) -> Any:
    """It calls its children for any batch, since FSDP needs every rank to call the same."""
    dim = layer.mixer.indexer.dim
    with torch.no_grad():
        keys = _compress(plan, module, x, layout.runs(layer.mixer.ratio), rotate, dim)
        q = module.q_b_proj(low_q).unflatten(1, (-1, dim))
        return module.scorer(rotate(q, layout.runs().positions), keys, x, layout)


def scorer(
    _: Plan, layer: Any, module: Any, q: Tensor, keys: Tensor, x: Tensor, layout: Layout
) -> Tensor | None:
    """The kernel never holds all the scores, so this gives the selection instead."""
    mixer = layer.mixer
    return select(q, module.weights_proj(x), keys, layout, mixer.ratio, mixer.indexer.top_k)


def block_linear(_: Plan, __: Any, module: Any, x: Tensor) -> Any:
    return BlockLinear.apply(x, module.weight.unflatten(0, (x.shape[1], -1)))


def _compress(plan: Plan, module: Any, x: Tensor, runs: Runs, rotate: Rotation, width: int) -> Any:
    require_fp32("a compressor's position_bias", module.position_bias)
    dtype = plan.rounding(x.dtype).unrotated_key
    values, gates = (
        projection(x, out_dtype=dtype).index_select(0, runs.members)
        for projection in (module.kv_proj, module.gate_proj)
    )
    kernel, formula = (functools.partial(f, runs=runs, width=width) for f in (_kernels.pool, _pool))
    pooled = Formula.apply(kernel, formula, values, gates, module.position_bias)
    return rotate.key(module.kv_norm, pooled, runs.positions - (runs.ratio - 1))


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


FORWARDS: Forwards = {
    Role.ATTENTION: attention,
    Role.COMPRESSOR: compressor,
    Role.INDEXER: indexer,
    Role.SCORER: scorer,
    Role.BLOCK_LINEAR: block_linear,
}
