"""The decoder loop. It follows runtime/models/decoder.cc.

Residual sums and multipliers are torch's own ops, which round as the daemon's do.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.torch.layers.batch import Batch
from lockstep.torch.layers.binding import Part, Site
from lockstep.torch.layers.compressed_attention import CompressedAttention
from lockstep.torch.layers.gated_delta_net import GatedDeltaNet
from lockstep.torch.layers.gqa import Gqa
from lockstep.torch.layers.hyper_connections import HyperConnection, write_streams
from lockstep.torch.layers.linear import Embedding
from lockstep.torch.layers.mla import Mla
from lockstep.torch.layers.mlp import Mlp
from lockstep.torch.layers.moe import Moe, Router, check_hashed_experts
from lockstep.torch.layers.norm import RmsNorm

# By the spec's type: the name of its module, and its part.
_MIXERS = {
    "gqa": ("self_attn", Gqa),
    "mla": ("self_attn", Mla),
    "compressed": ("self_attn", CompressedAttention),
    "gated_delta_net": ("linear_attn", GatedDeltaNet),
}


class Decoded(NamedTuple):
    last: Tensor  # after the final norm
    hidden_states: tuple[Tensor, ...] | None  # each layer's input, and then `last`
    router_logits: tuple[Tensor, ...] | None  # of the learned routers


class Decoder:
    """All but the LM head. Run it from the forward method of the module at its site."""

    def __init__(self, site: Site) -> None:
        self._plan = site.binding.plan
        spec = self._plan.spec
        self._embedding = Embedding(site.child("embed_tokens"), spec.vocab_size, spec.hidden_size)
        shares = [_shares_selection(each.mixer) for each in spec.layers[1:]] + [False]
        self._layers = [
            Layer(site.child(f"layers.{i}"), layer, passes_selection=shares[i])
            for i, layer in enumerate(spec.layers)
        ]
        self._input = Residual(site, "norm", "hc_head", spec.norm_epsilon, writes=False)
        parts = (each.part for each in site.walk())
        self._hashed_routers = [each for each in parts if isinstance(each, Router) and each.table]

    def __call__(
        self,
        batch: Batch,
        embeddings: Tensor | None = None,
        *,
        hidden_states: bool = False,
        router_logits: bool = False,
    ) -> Decoded:
        """`embeddings` stand in for those of the batch's tokens."""
        spec = self._plan.spec
        if embeddings is None:
            x = self._embedding(batch.token_ids)
        else:
            x = embeddings.to(self._embedding.activations())
        dtype = x.dtype
        self._plan.check_arithmetic(x.device, dtype)
        if self._hashed_routers:
            check_hashed_experts(self._hashed_routers, batch.token_ids)
        if spec.embedding_multiplier != 1:
            x = x * spec.embedding_multiplier
        batch.trace("embedding", x)
        if spec.hyper_connections:
            x = x[:, :, None].expand(-1, -1, spec.hyper_connections.streams, -1).contiguous()

        inputs, selected = [], None
        logits: list[Tensor] | None = [] if router_logits else None
        batch.router_logits = logits
        try:
            for layer in self._layers:
                inputs += [x] if hidden_states else []
                out = layer(x, selected, batch=batch)
                x, selected = out if isinstance(out, tuple) else (out, None)
                _require_dtype(layer.site.path, x, dtype)
                batch.trace("residual", x)  # here, after any hook of the layer
        finally:
            batch.router_logits = None  # Checkpointing holds the batch, and runs the layers again.
        last = self._input.read(batch, x)[0]
        return Decoded(
            last,
            (*inputs, last) if hidden_states else None,
            None if logits is None else tuple(logits),
        )


class Layer(Part):
    def __init__(self, site: Site, layer: Any, *, passes_selection: bool) -> None:
        super().__init__(site)
        self._passes_selection, ffn, epsilon = passes_selection, layer.ffn, layer.norm_epsilon
        self._before_mixer = Residual(site, "input_layernorm", "attn_hc", epsilon)
        name, mixer = _MIXERS[layer.mixer.type]
        self._mixer = mixer(site.child(name), layer)
        self._before_ffn = Residual(site, "post_attention_layernorm", "ffn_hc", epsilon)
        self._ffn = (
            Moe(site, ffn)
            if ffn.type == "moe"
            else Mlp(site.child("mlp"), ffn.width, ffn.swiglu_limit, ffn.bias)
        )

    def forward(self, hidden_states: Tensor, selected: Tensor | None, *, batch: Batch) -> Any:
        """If the next layer shares this one's selection of keys, that is a second result."""
        module, wanted = self.site.module, batch.router_logits
        run = functools.partial(self._run, batch, wanted is not None)
        # gradient_checkpointing_enable leaves these two on each layer.
        checkpoints = getattr(module, "gradient_checkpointing", False) and module.training
        if checkpoints and torch.is_grad_enabled():
            run = functools.partial(module._gradient_checkpointing_func, run)
        stream, selected, logits = run(hidden_states, selected)
        if wanted is not None and logits is not None:
            wanted.append(logits)
        return (stream, selected) if self._passes_selection else stream

    def _run(
        self, batch: Batch, gives_logits: bool, stream: Tensor, selected: Tensor | None
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Under reentrant checkpointing, only what this returns has a gradient."""
        x, coefficients = self._before_mixer.read(batch, stream)
        delta, selected = self._mixer(hidden_states=x, batch=batch, selected=selected)
        stream = self._before_mixer.write(batch, stream, delta, coefficients)
        batch.trace("residual", stream)
        x, coefficients = self._before_ffn.read(batch, stream)
        stream = self._before_ffn.write(batch, stream, self._ffn(x, batch=batch), coefficients)
        logits, batch.latest_router_logits = batch.latest_router_logits, None
        return stream, selected, logits if gives_logits else None


class Residual:
    """How one sublayer reads the residual stream, and adds its result to it."""

    def __init__(
        self, site: Site, norm: str, connection: str, epsilon: float, *, writes: bool = True
    ) -> None:
        spec = site.binding.plan.spec
        self._multiplier, self._connection = spec.residual_multiplier, None
        if spec.hyper_connections:
            self._connection = HyperConnection(site.child(connection), epsilon, writes=writes)
        self._norm = RmsNorm(site.child(norm), spec.hidden_size, epsilon)

    def read(self, batch: Batch, stream: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sublayer's input, and any coefficients for `write`."""
        batch.next_scope()
        x, coefficients = stream, None
        if self._connection:
            x, coefficients = self._connection(stream)
            batch.trace("hc.coefficients", coefficients)
            batch.trace("hc.out", x)
        x = self._norm(x)
        batch.trace("norm", x)
        return x, coefficients

    def write(
        self, batch: Batch, stream: Tensor, delta: Tensor, coefficients: Tensor | None
    ) -> Any:
        batch.trace("out", delta)
        if coefficients is not None:
            return write_streams(stream, delta, coefficients)
        return stream + (delta if self._multiplier == 1 else delta * self._multiplier)


def _shares_selection(mixer: Any) -> bool:
    return mixer.type == "mla" and mixer.top_k > 0 and not mixer.indexer


def _require_dtype(path: str, x: Tensor, dtype: torch.dtype) -> None:
    if x.dtype != dtype:
        raise TypeError(
            f"{path} gave {x.dtype}, and the activations are {dtype}. A hook or an FSDP policy has "
            "cast them; shard with lockstep.torch.fully_shard, which leaves their type alone"
        )
