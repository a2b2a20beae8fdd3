"""Compressed attention (CSA, HCA): a sliding window, and entries that compress the whole past."""

import functools
from typing import Any

import torch
from torch import Tensor

from lockstep.torch import _functions, _kernels
from lockstep.torch._functions import Formula, Rope
from lockstep.torch._layout import KeySets, Layout, Runs
from lockstep.torch._sparse_attention import SparseAttention
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.indexer import first_selection, select_keys
from lockstep.torch.layers.linear import BlockLinear, Linear
from lockstep.torch.layers.norm import RmsNorm


class Rotation:
    """Of one layer: interleaved RoPE on the last channels of each head."""

    def __init__(self, table: Tensor, rounding: Any) -> None:
        self._table, self._rounding = table, rounding

    def __call__(self, x: Tensor, positions: Tensor, *, inverse: bool = False) -> Any:
        return self._rotate(x, positions, self._rounding.rope, inverse)

    def key(self, norm: RmsNorm, raw: Tensor, positions: Tensor) -> Any:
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


class CompressedAttention(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        self._layer, mixer, hidden = layer, layer.mixer, self.plan.spec.hidden_size
        q, rank, groups = mixer.heads * mixer.head_dim, mixer.q_lora_rank, mixer.output_groups
        self._q_down = Linear(site.child("q_a_proj"), rank, hidden)
        self._q_norm = RmsNorm(site.child("q_a_norm"), rank, layer.norm_epsilon)
        self._q_up = Linear(site.child("q_b_proj"), q, rank)
        self._kv_proj = Linear(site.child("kv_proj"), mixer.head_dim, hidden)
        self._kv_norm = RmsNorm(site.child("kv_norm"), mixer.head_dim, layer.norm_epsilon)
        self._sinks = site.tensor("sinks", mixer.heads, fp32=True)
        self._o_down = BlockLinear(site.child("o_a_proj"), groups, mixer.output_rank, q // groups)
        self._o_up = Linear(site.child("o_b_proj"), hidden, groups * mixer.output_rank)
        if mixer.ratio:
            self._compressor = Compressor(site.child("compressor"), layer)

    def forward(
        self, hidden_states: Tensor, *, batch: Batch, selected: Tensor | None
    ) -> tuple[Tensor, None]:
        layer, mixer, layout = self._layer, self._layer.mixer, batch.layout
        x, tokens = layout.pack(hidden_states), layout.runs()
        rounding = self.plan.rounding(x.dtype)
        rotate = Rotation(self.plan.rope_table(layer, tokens.longest, x.device), rounding)

        high_precision = rounding.qk_norm_high_precision
        low_q = self._q_norm(self._q_down(x), high_precision=high_precision)
        batch.trace("q_latent", low_q)
        q = self._q_up(low_q).unflatten(1, (-1, mixer.head_dim))
        q = _functions.RmsNorm.apply(q, None, layer.norm_epsilon, high_precision, x.dtype, x.dtype)
        q = rotate(q, tokens.positions)
        batch.trace("q", q)
        recent = rotate.key(self._kv_norm, self._kv_proj(x), tokens.positions)
        batch.trace("kv", recent)

        distant, runs = None, tokens
        if mixer.ratio:
            runs = layout.runs(mixer.ratio)
            distant, selected = self._compressor(x, low_q, batch, rotate)
            batch.trace("compressed_kv", distant, ratio=mixer.ratio)
        if mixer.indexer:
            first = first_selection(mixer.indexer.top_k, mixer.ratio)
            batch.trace("indexer.selection", selected, first)
        key_sets, sinks = KeySets(tokens, runs, selected, mixer.window), self._sinks.value(x.dtype)
        attended = SparseAttention.apply(
            q, distant, recent, sinks, key_sets, mixer.scale, mixer.head_dim
        )
        attended = rotate(attended, tokens.positions, inverse=True)
        batch.trace("context", attended)
        low_out = self._o_down(attended.flatten(1).unflatten(1, (mixer.output_groups, -1)))
        return layout.unpack(self._o_up(low_out.flatten(1))), None


class Pooling:
    """Makes one key of `width` from each run of tokens, for a compressor or its indexer."""

    def __init__(self, site: Site, layer: Any, width: int) -> None:
        self._plan, self._width, self._ratio = site.binding.plan, width, layer.mixer.ratio
        outputs = 2 * width if layer.mixer.indexer else width  # Then runs overlap.
        self._projections = [
            Linear(site.child(name), outputs, self._plan.spec.hidden_size)
            for name in ("kv_proj", "gate_proj")
        ]
        self._bias = site.tensor("position_bias", self._ratio, outputs, fp32=True)
        self._norm = RmsNorm(site.child("kv_norm"), width, layer.norm_epsilon)

    def __call__(self, x: Tensor, layout: Layout, rotate: Rotation) -> Any:
        runs, dtype = layout.runs(self._ratio), self._plan.rounding(x.dtype).unrotated_key
        values, gates = (
            each(x, out_dtype=dtype).index_select(0, runs.members) for each in self._projections
        )
        kernel, formula = (
            functools.partial(each, runs=runs, width=self._width) for each in (_kernels.pool, _pool)
        )
        pooled = Formula.apply(kernel, formula, values, gates, self._bias.value(x.dtype))
        return rotate.key(self._norm, pooled, runs.positions - (runs.ratio - 1))


class Compressor(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        self._pooling = Pooling(site, layer, layer.mixer.head_dim)
        self._indexer = Indexer(site.child("indexer"), layer) if layer.mixer.indexer else None

    def forward(
        self, x: Tensor, low_q: Tensor, batch: Batch, rotate: Rotation
    ) -> tuple[Tensor, Tensor | None]:
        """The entries, and each token's selection of them."""
        entries = self._pooling(x, batch.layout, rotate)
        return entries, self._indexer(x, low_q, batch, rotate) if self._indexer else None


class Indexer(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        site.freeze()
        mixer, self._dim = layer.mixer, layer.mixer.indexer.dim
        self._pooling = Pooling(site, layer, self._dim)
        q = mixer.indexer.heads * self._dim
        self._q_proj = Linear(site.child("q_b_proj"), q, mixer.q_lora_rank)
        self._scorer = Scorer(site.child("scorer"), mixer)

    @torch.no_grad()
    def forward(self, x: Tensor, low_q: Tensor, batch: Batch, rotate: Rotation) -> Any:
        """It calls its children for any batch, since FSDP needs every rank to call the same."""
        layout = batch.layout
        keys = self._pooling(x, layout, rotate)
        q = rotate(self._q_proj(low_q).unflatten(1, (-1, self._dim)), layout.runs().positions)
        return self._scorer(q, keys, x, batch)


class Scorer(Part):
    """The kernel never holds all the scores, so this gives the selection instead."""

    def __init__(self, site: Site, mixer: Any) -> None:
        super().__init__(site)
        self._mixer, hidden = mixer, self.plan.spec.hidden_size
        self._weights_proj = Linear(site.child("weights_proj"), mixer.indexer.heads, hidden)

    def forward(self, q: Tensor, keys: Tensor, x: Tensor, batch: Batch) -> Tensor | None:
        mixer = self._mixer
        return select_keys(batch, q, self._weights_proj(x), keys, mixer.ratio, mixer.indexer.top_k)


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
