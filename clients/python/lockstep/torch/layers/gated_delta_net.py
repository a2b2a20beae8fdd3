"""Gated DeltaNet: a short convolution of q, k and v, the gated delta rule, and a gated norm."""

from typing import Any

import torch
from torch import Tensor, nn

from lockstep.torch._recurrent import CausalConv, DeltaRule
from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.linear import Linear
from lockstep.torch.layers.norm import GatedNorm


class GatedDeltaNet(Part):
    def __init__(self, site: Site, layer: Any) -> None:
        super().__init__(site)
        self._net = net = layer.mixer
        hidden, heads = self.plan.spec.hidden_size, net.value_heads
        keys, values = net.key_heads * net.key_dim, heads * net.value_dim
        self._qkv_widths, qkv = [keys, keys, values], 2 * keys + values
        widths = {"qkv": qkv, "z": values, "b": heads, "a": heads}
        if self.plan.spec.names.fused_by_key_head:
            widths = {"qkvz": qkv + values, "ba": 2 * heads}
        self._in_projs = [
            Linear(site.child(f"in_proj_{name}"), width, hidden) for name, width in widths.items()
        ]
        self._conv = Convolution(site.child("conv1d"), qkv, net.conv_taps)
        self._decay = [site.tensor(name, heads, fp32=True) for name in ("A_log", "dt_bias")]
        self._norm = GatedNorm(site.child("norm"), net.value_dim, layer.norm_epsilon)
        self._out_proj = Linear(site.child("out_proj"), hidden, values)

    def forward(
        self, hidden_states: Tensor, *, batch: Batch, selected: None
    ) -> tuple[Tensor, None]:
        net, layout = self._net, batch.layout
        qkv, z, b, a = self._project(layout.pack(hidden_states))
        batch.trace("qkv", qkv)
        qkv = self._conv(qkv, batch=batch)
        batch.trace("conv", qkv)
        q, k, v = qkv.split(self._qkv_widths, 1)
        q, k = (each.unflatten(1, (-1, net.key_dim)) for each in (q, k))
        v, z = (each.unflatten(1, (-1, net.value_dim)) for each in (v, z))
        decay = (each.value(qkv.dtype) for each in self._decay)
        context = DeltaRule.apply(layout, net.l2_norm_epsilon, q, k, v, b, a, *decay)
        batch.trace("context", context)
        gated = self._norm(context, z).flatten(1)
        batch.trace("gated", gated)
        return layout.unpack(self._out_proj(gated)), None

    def _project(self, x: Tensor) -> list[Tensor]:
        """All of q, k and v side by side, then z, b and a."""
        projected = [each(x) for each in self._in_projs]
        if not self.plan.spec.names.fused_by_key_head:
            return projected
        net, group = self._net, self._net.value_heads // self._net.key_heads
        qkvz, ba = (each.unflatten(1, (net.key_heads, -1)) for each in projected)
        parts = qkvz.split(2 * [net.key_dim] + 2 * [group * net.value_dim], 2) + ba.split(group, 2)
        q, k, v, z, b, a = (each.flatten(1) for each in parts)
        return [torch.cat([q, k, v], 1), z, b, a]


class Convolution(Part):
    """x is [tokens, channels]. The result has been through SiLU."""

    LIKE = nn.Conv1d

    def __init__(self, site: Site, channels: int, taps: int) -> None:
        super().__init__(site)
        self._weight = site.tensor("weight", channels, 1, taps)

    def forward(self, x: Tensor, *, batch: Batch) -> Any:
        return CausalConv.apply(x, self._weight.value(x.dtype).squeeze(1), batch.layout)
