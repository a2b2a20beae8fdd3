"""The forward methods of MLA and its DSA indexer. They follow runtime/models/layers/mla.cc."""

from typing import Any

import torch
from torch import Tensor

from lockstep.torch import _kernels
from lockstep.torch._functions import BlockLinear, Rope
from lockstep.torch._layout import KeySets, Layout
from lockstep.torch._plan import Plan
from lockstep.torch._roles import Forwards, Role
from lockstep.torch._sparse_attention import SparseAttention, select


def attention(
    plan: Plan,
    layer: Any,
    module: Any,
    hidden_states: Tensor,
    *,
    lockstep_layout: Layout,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """A decoder that passes `prev_topk_indices` takes this layer's selection on to the next."""
    mla, layout = layer.mixer, lockstep_layout
    plan.check_attention(module, hidden_states)
    x, tokens = layout.pack(hidden_states), layout.runs()
    rounding = plan.rounding(x.dtype)
    norm = {"high_precision": rounding.qk_norm_high_precision, "epsilon": mla.norm_epsilon}
    angles = tokens.positions, plan.rope_table(layer, tokens.longest, x.device)
    nope_dim, rope_dim, rank = mla.qk_nope_head_dim, mla.qk_rope_head_dim, mla.kv_lora_rank

    low_q = module.q_a_layernorm(module.q_a_proj(x), **norm) if mla.q_lora_rank else None
    q = module.q_proj(x) if low_q is None else module.q_b_proj(low_q)
    q = q.unflatten(1, (-1, nope_dim + rope_dim))
    q = Rope.apply(q, *angles, rounding.rope, x.dtype, nope_dim, mla.interleaved_rope)
    up = module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1))
    key_up, value_up = up[:, :nope_dim].mT, up[:, nope_dim:]
    q_nope, q_rope = q.split([nope_dim, rope_dim], 2)
    q = torch.cat([BlockLinear.apply(q_nope, key_up), q_rope], 2)

    latent, k_rope = module.kv_a_proj_with_mqa(x).split([rank, rope_dim], 1)
    key = torch.cat([module.kv_a_layernorm(latent, **norm), k_rope], 1)[:, None]
    key = Rope.apply(key, *angles, rounding.rope, x.dtype, rank, mla.interleaved_rope).squeeze(1)

    if mla.indexer:
        selected = module.indexer(x, low_q, layout)
    else:
        selected = kwargs["prev_topk_indices"] if mla.top_k else None
    key_sets = KeySets(tokens, tokens, selected)
    attended = SparseAttention.apply(q, key, None, None, key_sets, mla.scale, rank)
    out = layout.unpack(module.o_proj(BlockLinear.apply(attended, value_up).flatten(1)))
    return (out, None, selected) if "prev_topk_indices" in kwargs else (out, None)


def indexer(
    plan: Plan, layer: Any, module: Any, x: Tensor, low_q: Tensor, layout: Layout
) -> Tensor | None:
    """It calls its children for any batch, since FSDP needs every rank to call the same."""
    spec, tokens = layer.mixer.indexer, layout.runs()
    angles = tokens.positions, plan.rope_table(layer, tokens.longest, x.device)
    rope = *angles, plan.rounding(x.dtype).rope, x.dtype, 0, spec.interleaved_rope
    with torch.no_grad():
        keys = Rope.apply(module.k_norm(module.wk(x))[:, None], *rope).squeeze(1)
        q = Rope.apply(module.wq_b(low_q).unflatten(1, (-1, spec.dim)), *rope)
        return select(q, module.weights_proj(x), keys, layout, 1, spec.top_k)


def layer_norm(_: Plan, layer: Any, module: Any, x: Tensor) -> Tensor:
    """Only an indexer has one, so it needs no gradient."""
    return _kernels.layer_norm(x, module.weight, module.bias, layer.mixer.norm_epsilon)


FORWARDS: Forwards = {
    Role.ATTENTION: attention,
    Role.INDEXER: indexer,
    Role.LAYER_NORM: layer_norm,
}
