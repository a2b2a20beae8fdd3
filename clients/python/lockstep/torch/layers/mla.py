"""Multi-head latent attention (MLA) with absorbed weights, and DeepSeek sparse attention (DSA)."""

from typing import Any

import torch
from torch import Tensor

from lockstep.torch import _functions
from lockstep.torch._attention import AsAttention
from lockstep.torch._functions import Rope
from lockstep.torch._layout import KeySets
from lockstep.torch._sparse_attention import SparseAttention
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.indexer import first_selection, select_keys
from lockstep.torch.layers.linear import Linear, block_linear
from lockstep.torch.layers.norm import LayerNorm, RmsNorm


class Mla(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        self._layer, mla, hidden = layer, layer.mixer, self.plan.spec.hidden_size
        q, rank = mla.heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim), mla.kv_lora_rank
        if mla.q_lora_rank:
            self._q_down = Linear(site.child("q_a_proj"), mla.q_lora_rank, hidden)
            self._q_norm = RmsNorm(site.child("q_a_layernorm"), mla.q_lora_rank, mla.norm_epsilon)
            self._q_up = Linear(site.child("q_b_proj"), q, mla.q_lora_rank)
        else:
            self._q_up = Linear(site.child("q_proj"), q, hidden)
        key = rank + mla.qk_rope_head_dim
        self._kv_down = Linear(site.child("kv_a_proj_with_mqa"), key, hidden)
        self._kv_norm = RmsNorm(site.child("kv_a_layernorm"), rank, mla.norm_epsilon)
        rows = mla.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
        self._kv_up = site.tensor("kv_b_proj.weight", rows, rank)
        self._o_proj = Linear(site.child("o_proj"), hidden, mla.heads * mla.v_head_dim)
        if mla.indexer:
            self._indexer = Indexer(site.child("indexer"), layer)
        elif mla.top_k:
            site.leave_unused("indexer")  # Some releases of transformers give every layer one.

    def forward(
        self, hidden_states: Tensor, *, batch: Batch, selected: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """It takes an earlier layer's selection if it has no indexer, and gives the one it used."""
        mla, layout = self._layer.mixer, batch.layout
        x, tokens = layout.pack(hidden_states), layout.runs()
        rounding = self.plan.rounding(x.dtype)
        high_precision = rounding.qk_norm_high_precision
        table = self.plan.rope_table(self._layer, tokens.longest, x.device)
        rope = tokens.positions, table, rounding.rope, x.dtype
        nope_dim, rope_dim, rank = mla.qk_nope_head_dim, mla.qk_rope_head_dim, mla.kv_lora_rank

        low_q = x
        if mla.q_lora_rank:
            low_q = self._q_norm(self._q_down(x), high_precision=high_precision)
            batch.trace("q_latent", low_q)
        q = self._q_up(low_q).unflatten(1, (-1, nope_dim + rope_dim))
        q = Rope.apply(q, *rope, nope_dim, mla.interleaved_rope)
        up = self._kv_up.adapted(x.dtype).blocks(mla.heads)
        key_up = up.rows(lambda rows: rows[:, :nope_dim]).transposed()
        value_up = up.rows(lambda rows: rows[:, nope_dim:])
        q_nope, q_rope = q.split([nope_dim, rope_dim], 2)
        absorbed = torch.cat([block_linear(q_nope, key_up), q_rope], 2)
        batch.trace("q", absorbed)

        latent, k_rope = self._kv_down(x).split([rank, rope_dim], 1)
        key = torch.cat([self._kv_norm(latent, high_precision=high_precision), k_rope], 1)
        key = Rope.apply(key[:, None], *rope, rank, mla.interleaved_rope).squeeze(1)
        batch.trace("kv", key)

        if mla.indexer:
            selected = self._indexer(x, low_q, batch)
            batch.trace("indexer.selection", selected, first_selection(mla.indexer.top_k))
        key_sets = KeySets(tokens, tokens, selected)
        attended = SparseAttention.apply(absorbed, key, None, None, key_sets, mla.scale, rank)
        batch.trace("context", attended)
        out = block_linear(attended, value_up)
        if selected is None and out.requires_grad:
            out = AsAttention.apply(out.detach(), q, *self._expand(key), mla.scale, layout)
        return layout.unpack(self._o_proj(out.flatten(1))), selected

    def _expand(self, key: Tensor) -> tuple[Tensor, Tensor]:
        """Each head's keys and values, for backward. They are narrow enough for flash attention."""
        mla, up = self._layer.mixer, self._kv_up.adapted(key.dtype)
        latent, k_rope = key.split([mla.kv_lora_rank, mla.qk_rope_head_dim], 1)
        both = _functions.Linear.apply(latent, up.base, None, key.dtype, *up.low_rank())
        sizes = mla.qk_nope_head_dim, mla.v_head_dim
        k_nope, v = both.unflatten(1, (mla.heads, -1)).split(sizes, 2)
        return torch.cat([k_nope, k_rope[:, None].expand(-1, mla.heads, -1)], 2), v


class Indexer(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        site.freeze()
        self._layer, mla, hidden = layer, layer.mixer, self.plan.spec.hidden_size
        heads, dim = mla.indexer.heads, mla.indexer.dim
        self._q_proj = Linear(site.child("wq_b"), heads * dim, mla.q_lora_rank)
        self._k_proj = Linear(site.child("wk"), dim, hidden)
        self._k_norm = LayerNorm(site.child("k_norm"), dim, mla.norm_epsilon)
        self._weights_proj = Linear(site.child("weights_proj"), heads, hidden)

    @torch.no_grad()
    def forward(self, x: Tensor, low_q: Tensor, batch: Batch) -> Tensor | None:
        """It calls its children for any batch, since FSDP needs every rank to call the same."""
        spec, tokens = self._layer.mixer.indexer, batch.layout.runs()
        angles = tokens.positions, self.plan.rope_table(self._layer, tokens.longest, x.device)
        rope = *angles, self.plan.rounding(x.dtype).rope, x.dtype, 0, spec.interleaved_rope
        keys = Rope.apply(self._k_norm(self._k_proj(x))[:, None], *rope).squeeze(1)
        q = Rope.apply(self._q_proj(low_q).unflatten(1, (-1, spec.dim)), *rope)
        return select_keys(batch, q, self._weights_proj(x), keys, 1, spec.top_k)
