"""The forward methods that align puts in place. They follow runtime/models/decoder.cc.

Decoder layers and MoE blocks run their own, which only add and scale: torch rounds those as we do.
Modules still call their children, so hooks, FSDP and checkpointing see what they always saw.

Each method takes the plan, the spec of its module's layer (None outside the layers) and the module.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from lockstep._native import RoutingRule
from lockstep.torch._attention import attend
from lockstep.torch._experts import Experts, Route, RouterLogits, are_experts
from lockstep.torch._fp32 import require_fp32
from lockstep.torch._functions import Divide, Linear, RmsNorm, Rope, SwiGlu
from lockstep.torch._layout import Layout
from lockstep.torch._plan import Plan


def decoder(
    plan: Plan,
    _: None,
    module: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    past_key_values: Any = None,
    inputs_embeds: Tensor | None = None,
    use_cache: bool | None = None,
    **kwargs: Any,
) -> Any:
    if past_key_values is not None:
        raise ValueError("an aligned model keeps no KV cache; sample from the daemon instead")
    if kwargs.get("output_attentions"):
        raise ValueError("an aligned model cannot output its attention probabilities")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal is False, and an aligned model is causal, as the daemon is")
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("an aligned model cannot be traced, since its kernels are not torch's")
    tokens = input_ids if inputs_embeds is None else inputs_embeds
    if tokens is None:
        raise ValueError("give input_ids or inputs_embeds")
    if inputs_embeds is not None:
        inputs_embeds = inputs_embeds.to(plan.activations(module.embed_tokens.weight))
    markers = kwargs | {"attention_mask": attention_mask, "position_ids": position_ids}
    return type(module).forward(
        module,
        input_ids=input_ids,
        inputs_embeds=inputs_embeds,
        # transformers passes a mask of four dimensions on, and does not build a square one.
        attention_mask=torch.empty(0, 0, 0, 0),
        use_cache=False,
        lockstep_layout=Layout(tokens, markers),
        **kwargs,
    )


def scaled_causal_lm(
    plan: Plan,
    _: None,
    module: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    """For a model with a `logits_divisor`, whose own method would divide in torch."""
    as_tuple = kwargs.pop("return_dict", None) is False
    body = module.model(input_ids, attention_mask, position_ids, return_dict=True, **kwargs)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    logits = module.lm_head(body.last_hidden_state[:, kept])
    logits = Divide.apply(logits, plan.spec.logits_divisor)
    loss = None
    if labels is not None:
        loss = module.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
    out = MoeCausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=body.hidden_states)
    return out.to_tuple() if as_tuple else out


def decoder_layer(_: Plan, __: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock method. Being ours keeps it from torch.compile, which would fuse its roundings."""
    return type(module).forward(module, *args, **kwargs)


def embedding(plan: Plan, _: None, module: Any, token_ids: Tensor) -> Tensor:
    rows = functional.embedding(token_ids, module.weight, module.padding_idx)
    return rows.to(plan.activations(module.weight))


def rotary(*_: Any, **__: Any) -> tuple[None, None]:
    """Attention reads the daemon's table instead."""
    return None, None


def gqa(
    plan: Plan, layer: Any, module: Any, hidden_states: Tensor, *, lockstep_layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    x, layout, mixer = hidden_states, lockstep_layout, layer.mixer
    plan.check_attention(module, x)
    rounding = plan.rounding(x.dtype)
    q, k, v = (
        projection(x).flatten(0, 1).unflatten(1, (-1, mixer.head_dim))
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    if mixer.qk_norm:
        high_precision = rounding.qk_norm_high_precision
        q = module.q_norm(q, high_precision=high_precision)
        k = module.k_norm(k, high_precision=high_precision, out_dtype=rounding.unrotated_key)
    table = plan.rope_table(layer, max(layout.lengths, default=1), x.device)
    q = Rope.apply(q, layout.positions, table, rounding.rope, x.dtype)
    k = Rope.apply(k, layout.positions, table, rounding.key_rope, x.dtype)
    attended = attend(q, k, v, mixer.scale, layout)
    return module.o_proj(attended.flatten(1).unflatten(0, x.shape[:2])), None


def norm(
    plan: Plan,
    layer: Any,
    module: Any,
    x: Tensor,
    *,
    high_precision: bool = False,
    epsilon: float | None = None,
    dtype: torch.dtype | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`dtype` is that of the activations, for an x that has been kept in fp32."""
    weight, dtype = getattr(module, "weight", None), dtype or x.dtype
    epsilon = epsilon or (layer or plan.spec).norm_epsilon
    return RmsNorm.apply(x, weight, epsilon, high_precision, dtype, out_dtype or dtype)


def linear(
    _: Plan, __: Any, module: Any, x: Tensor, *, out_dtype: torch.dtype | None = None
) -> Any:
    return Linear.apply(x, module.weight, module.bias, out_dtype or x.dtype)


def lm_head(plan: Plan, _: None, module: Any, x: Tensor) -> Any:
    return Linear.apply(x, module.weight, module.bias, plan.rounding(x.dtype).logits)


def mlp(_: Plan, layer: Any, module: Any, x: Tensor) -> Any:
    limit = layer.ffn.swiglu_limit or math.inf
    return module.down_proj(SwiGlu.apply(module.gate_proj(x), module.up_proj(x), limit))


def router(
    plan: Plan,
    layer: Any,
    module: Any,
    x: Tensor,
    input_ids: Tensor | None = None,
    *,
    logits_first: bool,
) -> Any:
    moe, rounding = layer.ffn, plan.rounding(x.dtype)
    bias = module.e_score_correction_bias if moe.router_bias else None
    require_fp32("a router", bias, module.weight if plan.router_weight_is_fp32 else None)
    given = _hashed_experts(module, input_ids) if moe.hashed else None
    logits = RouterLogits.apply(x.reshape(-1, x.shape[-1]), module.weight, rounding.router_logits)
    rule = RoutingRule(**vars(moe.rule))
    weights, chosen = Route.apply(logits, bias, given, rule, rounding.routing_weights)
    return (logits, weights, chosen) if logits_first else (chosen, weights, logits)


def _hashed_experts(module: Any, input_ids: Tensor | None) -> Tensor:
    if input_ids is None:
        raise ValueError(
            "this model chooses experts by token id; give input_ids, not inputs_embeds"
        )
    chosen: Tensor = module.tid2eid[input_ids.flatten()]
    if not are_experts(chosen, count := len(module.weight)):
        raise ValueError(f"each row of tid2eid must hold distinct experts from 0 to {count - 1}")
    return chosen


def experts(_: Plan, layer: Any, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    matrices = module.gate_up_proj, module.down_proj
    return Experts.apply(x, chosen, weights, *matrices, layer.ffn.swiglu_limit or math.inf)
