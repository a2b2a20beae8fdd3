"""The forward methods of latent attention. They follow runtime/models/layers/mla.cc."""

from typing import Any

import torch
from torch import Tensor

from lockstep._native import RopeForm
from lockstep.torch import _kernels
from lockstep.torch._functions import BlockLinear, Rope
from lockstep.torch._layout import KeySets, Layout
from lockstep.torch._plan import Plan
from lockstep.torch._sparse_attention import SparseAttention, select


def attention(
    plan: Plan,
    module: Any,
    hidden_states: Tensor,
    *,
    lockstep_layout: Layout,
    prev_topk_indices: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor | None, ...]:
    """In a family with indexers, the decoder hands each layer's selection on to the next."""
    model, layout = plan.model, lockstep_layout
    plan.check_attention(module, hidden_states)
    x = layout.pack(hidden_states)
    norm = {"precise": plan.precision.high_precision_norm, "epsilon": model.latent_epsilon}

    low_q = module.q_a_layernorm(module.q_a_proj(x), **norm) if module.q_proj is None else None
    q = module.q_proj(x) if low_q is None else module.q_b_proj(low_q)
    q = _rotate(plan, layout, q.unflatten(1, (-1, model.head_dim)), model.plain_dim)
    up = module.kv_b_proj.weight.unflatten(0, (q.shape[1], -1))
    key_up, value_up = up[:, : model.plain_dim].mT, up[:, model.plain_dim :]
    plain, rotary = q.split([model.plain_dim, model.rotary_dim], 2)
    q = torch.cat([BlockLinear.apply(plain, key_up), rotary], 2)

    latent, rotary = module.kv_a_proj_with_mqa(x).split([model.kv_rank, model.rotary_dim], 1)
    key = torch.cat([module.kv_a_layernorm(latent, **norm), rotary], 1)
    key = _rotate(plan, layout, key[:, None], model.kv_rank).squeeze(1)

    chooser = getattr(module, "indexer", None)
    selected = prev_topk_indices if chooser is None else chooser(x, low_q, layout)
    key_sets = KeySets(layout.runs(), layout.runs(), selected)
    attended = SparseAttention.apply(
        q, key, None, None, key_sets, model.attention_scale, model.kv_rank
    )
    out = layout.unpack(module.o_proj(BlockLinear.apply(attended, value_up).flatten(1)))
    return (out, None, selected) if model.index_top_k else (out, None)


def indexer(plan: Plan, module: Any, x: Tensor, low_q: Tensor, layout: Layout) -> Tensor | None:
    """It calls its children for any batch, since FSDP needs every rank to call the same."""
    with torch.no_grad():
        keys = _rotate(plan, layout, module.k_norm(module.wk(x))[:, None], 0).squeeze(1)
        q = _rotate(plan, layout, module.wq_b(low_q).unflatten(1, (-1, plan.model.index_dim)), 0)
        return select(q, module.weights_proj(x), keys, layout, 1, plan.model.index_top_k)


def layer_norm(plan: Plan, module: Any, x: Tensor) -> Tensor:
    """Only an indexer has one, so it needs no gradient."""
    return _kernels.layer_norm(x, module.weight, module.bias, plan.model.latent_epsilon)


def _rotate(plan: Plan, layout: Layout, x: Tensor, first: int) -> Any:
    tokens = layout.runs()
    table = plan.rope_table(tokens.longest, x.device)
    form = RopeForm(first, plan.model.adjacent_rope)
    return Rope.apply(x, tokens.positions, table, plan.precision.rope_fp32, form, x.dtype)
