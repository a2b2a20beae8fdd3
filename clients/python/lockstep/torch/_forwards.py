"""The forward methods that align puts in place. They follow runtime/models/decoder.cc.

Decoder layers and MoE blocks run their own, which only add and scale: torch rounds those as we do.
Modules still call their children, so hooks, FSDP and checkpointing see what they always saw.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.modeling_outputs import MoeCausalLMOutputWithPast

from lockstep._native import RopeForm
from lockstep.torch._attention import attend
from lockstep.torch._experts import Experts, Route, RouterLogits, are_experts
from lockstep.torch._fp32 import require_wide
from lockstep.torch._functions import Divide, Linear, RmsNorm, Rope, SwiGlu
from lockstep.torch._layout import Layout
from lockstep.torch._plan import Plan
from lockstep.torch._roles import router_output


def decoder(
    plan: Plan,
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
    module: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    **kwargs: Any,
) -> Any:
    """For Granite, whose own method divides the logits."""
    as_tuple = kwargs.pop("return_dict", None) is False
    body = module.model(input_ids, attention_mask, position_ids, return_dict=True, **kwargs)
    kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
    logits = module.lm_head(body.last_hidden_state[:, kept])
    logits = Divide.apply(logits, plan.model.logits_divisor)
    loss = None
    if labels is not None:
        loss = module.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
    out = MoeCausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=body.hidden_states)
    return out.to_tuple() if as_tuple else out


def layer(_: Plan, module: Any, *args: Any, **kwargs: Any) -> Any:
    """The stock method. Being ours keeps it from torch.compile, which would fuse its roundings."""
    return type(module).forward(module, *args, **kwargs)


def embedding(plan: Plan, module: Any, token_ids: Tensor) -> Tensor:
    rows = functional.embedding(token_ids, module.weight, module.padding_idx)
    return rows.to(plan.activations(module.weight))


def rotary(*_: Any, **__: Any) -> tuple[None, None]:
    """Attention reads the daemon's table instead."""
    return None, None


def attention(
    plan: Plan, module: Any, hidden_states: Tensor, *, lockstep_layout: Layout, **_: Any
) -> tuple[Tensor, None]:
    x, layout = hidden_states, lockstep_layout
    plan.check_attention(module, x)
    q, k, v = (
        projection(x).flatten(0, 1).unflatten(1, (-1, plan.model.head_dim))
        for projection in (module.q_proj, module.k_proj, module.v_proj)
    )
    precise, fp32 = plan.precision.high_precision_norm, plan.precision.rope_fp32
    if hasattr(module, "q_norm"):
        q, k = module.q_norm(q, precise=precise), module.k_norm(k, precise=precise, wide=precise)
    table = plan.rope_table(max(layout.lengths, default=1), x.device)
    q = Rope.apply(q, layout.positions, table, fp32, RopeForm(), x.dtype)
    k = Rope.apply(k, layout.positions, table, fp32 or precise, RopeForm(), x.dtype)
    attended = attend(q, k, v, plan.model.attention_scale, layout)
    return module.o_proj(attended.flatten(1).unflatten(0, x.shape[:2])), None


def norm(
    plan: Plan,
    module: Any,
    x: Tensor,
    *,
    precise: bool = False,
    wide: bool = False,
    epsilon: float | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """`dtype` is that of the activations, for an x that is wider."""
    weight, epsilon = getattr(module, "weight", None), epsilon or plan.model.norm_epsilon
    return RmsNorm.apply(x, weight, epsilon, precise, dtype or x.dtype, wide)


def linear(_: Plan, module: Any, x: Tensor, *, wide: bool = False) -> Any:
    return Linear.apply(x, module.weight, module.bias, torch.float32 if wide else x.dtype)


def mlp(plan: Plan, module: Any, x: Tensor) -> Any:
    inner = SwiGlu.apply(module.gate_proj(x), module.up_proj(x), plan.model.swiglu_limit)
    return module.down_proj(inner)


def router(plan: Plan, module: Any, x: Tensor, input_ids: Tensor | None = None) -> Any:
    bias = getattr(module, "e_score_correction_bias", None)
    require_wide("a router", bias, module.weight if plan.precision.moe_gate_fp32 else None)
    given = _hashed_experts(module, input_ids) if hasattr(module, "tid2eid") else None
    dtype = torch.float32 if plan.precision.moe_gate_fp32 else x.dtype
    logits = RouterLogits.apply(x.reshape(-1, x.shape[-1]), module.weight, dtype)
    rounding = torch.float32 if plan.model.router_is_fp32 else dtype
    routes = Route.apply(logits, bias, given, plan.model.rule, rounding)
    return router_output(module, logits, *routes)


def _hashed_experts(module: Any, input_ids: Tensor | None) -> Tensor:
    if input_ids is None:
        raise ValueError(
            "this model chooses experts by token id; give input_ids, not inputs_embeds"
        )
    chosen: Tensor = module.tid2eid[input_ids.flatten()]
    if not are_experts(chosen, count := len(module.weight)):
        raise ValueError(f"each row of tid2eid must hold distinct experts from 0 to {count - 1}")
    return chosen


def experts(plan: Plan, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Any:
    matrices = module.gate_up_proj, module.down_proj
    return Experts.apply(x, chosen, weights, *matrices, plan.model.swiglu_limit)
