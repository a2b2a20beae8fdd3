"""Grouped-query attention (GQA) over the whole past, or over a sliding window."""

from typing import Any

from torch import Tensor

from lockstep.torch._attention import attend
from lockstep.torch._functions import Rope, sigmoid_gate
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.linear import Linear
from lockstep.torch.layers.norm import RmsNorm


class Gqa(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        self._layer, gqa, hidden = layer, layer.mixer, self.plan.spec.hidden_size
        q, kv = gqa.heads * gqa.head_dim, gqa.kv_heads * gqa.head_dim
        q_and_gate = 2 * q if gqa.output_gate else q
        self._qkv = [
            Linear(site.child(name), outputs, hidden, gqa.qkv_bias)
            for name, outputs in (("q_proj", q_and_gate), ("k_proj", kv), ("v_proj", kv))
        ]
        self._o_proj = Linear(site.child("o_proj"), hidden, q, gqa.output_bias)
        self._sinks = site.tensor("sinks", gqa.heads) if gqa.sinks else None
        if gqa.qk_norm:
            self._q_norm = RmsNorm(site.child("q_norm"), gqa.head_dim, layer.norm_epsilon)
            self._k_norm = RmsNorm(site.child("k_norm"), gqa.head_dim, layer.norm_epsilon)

    def forward(
        self, hidden_states: Tensor, *, batch: Batch, selected: None
    ) -> tuple[Tensor, None]:
        x = hidden_states
        gqa, layout, rounding = self._layer.mixer, batch.layout, self.plan.rounding(x.dtype)
        q, k, v = (each(x).flatten(0, 1).unflatten(1, (-1, gqa.head_dim)) for each in self._qkv)
        if gqa.output_gate:
            q, gate = q.unflatten(1, (-1, 2)).unbind(2)
        if gqa.qk_norm:
            high_precision = rounding.qk_norm_high_precision
            q = self._q_norm(q, high_precision=high_precision)
            k = self._k_norm(k, high_precision=high_precision, out_dtype=rounding.unrotated_key)
        table = self.plan.rope_table(self._layer, max(layout.lengths, default=1), x.device)
        q = Rope.apply(q, layout.positions, table, rounding.rope, x.dtype)
        k = Rope.apply(k, layout.positions, table, rounding.key_rope, x.dtype)
        batch.trace("q", q)
        batch.trace("k", k)
        batch.trace("v", v)
        sinks = self._sinks.value(x.dtype) if self._sinks else None
        attended = attend(q, k, v, gqa.scale, layout, gqa.window, sinks).flatten(1)
        batch.trace("context", attended)
        if gqa.output_gate:
            attended = sigmoid_gate(attended, gate.flatten(1))
            batch.trace("gated", attended)
        return self._o_proj(attended.unflatten(0, x.shape[:2])), None
