"""The adapter between transformers and lockstep.torch.layers: how a model is called, and replies.

It imports transformers only once it has been given one of its models.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep import _native
from lockstep.torch import _peft
from lockstep.torch._agreement import check_config
from lockstep.torch._layout import Layout
from lockstep.torch._plan import Plan
from lockstep.torch.layers import Batch, Binding, Decoder, Head, Targets
from lockstep.torch.layers.binding import Part, Site, binding_of
from lockstep.torch.layers.moe import load_balancing_loss
from lockstep.torch.layers.tree import join

# Where a model with a vision tower keeps its text model, and the arguments that feed the tower.
_TEXT_PART = "language_model"
_VISUAL_INPUTS = ("pixel_values", "pixel_values_videos", "image_grid_thw", "video_grid_thw")


class Evaluation(NamedTuple):
    """What a model gives in place of its usual output if it is called with `lockstep_targets`."""

    logprobs: Tensor
    entropy: Tensor | None
    aux_loss: Tensor | None


def is_served(module: nn.Module) -> bool:
    """Whether it is a transformers model of a family that the daemon has."""
    from transformers import PreTrainedModel

    if not isinstance(module, PreTrainedModel):
        return False
    return bool(_native.library().lockstep_has_family(module.config.model_type.encode()))


def model_in(wrapped: nn.Module, caller: str) -> Any:
    """The one served model under any wrappers, aligned or not. `caller` names who needs it."""
    _peft.require_lora(wrapped)
    served = [each for each in wrapped.modules() if is_served(each)]
    if not served or not set(served) <= set(served[0].modules()):
        raise TypeError(
            f"{caller} takes one model that Lockstep serves, and this {type(wrapped).__name__} "
            f"holds {'several' if served else 'none'}"
        )
    return served[0]


def text_decoder(model: Any) -> Any:
    """The module that holds a served model's layers."""
    return getattr(model.base_model, _TEXT_PART, model.base_model)


def bind(model: nn.Module, plan: Plan, *, other_heads: bool = False) -> Binding:
    """Of a causal LM, or of its decoder alone. It raises if their tensors are not the plan's."""
    binding = Binding(model, plan)
    (CausalLm if "model" in binding.modules else _body)(binding.root)
    binding.finish(other_heads=other_heads)
    return binding


def causal_lm_binding(model: nn.Module, caller: str) -> Binding:
    """As binding_of, for a caller that needs the LM head too."""
    binding = binding_of(model, caller)
    if not isinstance(binding.root.part, CausalLm) or binding.model not in model.modules():
        raise TypeError(f"{caller} needs an LM head, which {type(model).__name__} lacks")
    return binding


class BaseModel(Part):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._decoder = Decoder(site)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        from transformers.modeling_outputs import MoeModelOutputWithPast

        module = self.site.module
        self.site.binding.require_unchanged()
        check_config(self.site.binding)
        if past_key_values is not None or kwargs.get("cache") is not None:
            raise ValueError("an aligned model keeps no KV cache; sample from the daemon instead")
        _refuse_what_the_daemon_lacks(module, kwargs)
        tokens = input_ids if inputs_embeds is None else inputs_embeds
        if tokens is None:
            raise ValueError("give input_ids or inputs_embeds")
        tracer = kwargs.pop("lockstep_tracer", None)
        markers = kwargs | {"attention_mask": attention_mask, "position_ids": position_ids}
        decoded: Any = self._decoder(
            Batch(Layout(tokens, markers), input_ids, tracer),
            inputs_embeds,
            hidden_states=_option(module, kwargs, "output_hidden_states"),
            router_logits=_option(module, kwargs, "output_router_logits"),
        )
        out = MoeModelOutputWithPast(
            last_hidden_state=decoded.last,
            hidden_states=decoded.hidden_states,
            router_logits=decoded.router_logits or None,
        )
        return out if _option(module, kwargs, "return_dict") else out.to_tuple()


class Multimodal(Part):
    """A text model beside a vision tower, which never runs, and which the daemon does not have."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._text = BaseModel(site.child(_TEXT_PART, is_text_part=True))
        for name in self.plan.spec.names.unused:
            site.leave_unused(name.removeprefix("model."))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        self.site.binding.require_installed(self._text.site)
        return self._text(
            input_ids=input_ids, attention_mask=attention_mask, position_ids=position_ids, **kwargs
        )


def _body(site: Site) -> Part:
    return (Multimodal if join(site.path, _TEXT_PART) in site.binding.modules else BaseModel)(site)


class CausalLm(Part):
    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._body = _body(site.child("model"))
        self._head = Head(site.child("lm_head"))

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        **kwargs: Any,
    ) -> Any:
        from transformers.modeling_outputs import MoeCausalLMOutputWithPast

        module = self.site.module
        self.site.binding.require_installed(self._body.site)
        targets: Targets | None = kwargs.pop("lockstep_targets", None)
        body = self._body(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            past_key_values=past_key_values,
            inputs_embeds=inputs_embeds,
            **kwargs | {"return_dict": True},
        )
        x = body.last_hidden_state
        aux_loss: Any = None
        # The families that balance their experts with a bias have no such loss.
        aux_weight: Any = getattr(module.config.get_text_config(), "router_aux_loss_coef", None)
        if body.router_logits and aux_weight is not None:
            layers = self.plan.spec.layers
            top_k = next(each.ffn.rule.top_k for each in layers if each.ffn.type == "moe")
            aux_loss = load_balancing_loss(body.router_logits, top_k, attention_mask)
        if targets is not None:
            return Evaluation(*self._head.logprobs(x, targets), aux_loss)
        if tracer := kwargs.get("lockstep_tracer"):
            x = tracer.add_early_logits(x, self._head.logits)

        kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        logits, loss = self._head.logits(x[:, kept]), None
        if labels is not None:
            loss = module.loss_function(logits, labels, vocab_size=logits.shape[-1], **kwargs)
            loss = loss if aux_loss is None else loss + aux_weight * aux_loss
        out = MoeCausalLMOutputWithPast(
            loss=loss,
            aux_loss=aux_loss,
            logits=logits,
            hidden_states=body.hidden_states,
            router_logits=body.router_logits,
        )
        return out if _option(module, kwargs, "return_dict") else out.to_tuple()


def _option(module: Any, kwargs: dict[str, Any], name: str) -> bool:
    given = kwargs.get(name)
    return bool(getattr(module.config, name, False) if given is None else given)


def _refuse_what_the_daemon_lacks(module: Any, kwargs: dict[str, Any]) -> None:
    visual = [name for name in _VISUAL_INPUTS if kwargs.get(name) is not None]
    if (kinds := kwargs.get("mm_token_type_ids")) is not None and torch.as_tensor(kinds).any():
        visual.append("mm_token_type_ids")
    if visual:
        raise ValueError(
            f"{visual[0]} describes an image or a video; an aligned model takes text only, as the "
            "daemon does"
        )
    if _option(module, kwargs, "output_attentions"):
        raise ValueError("an aligned model cannot output its attention probabilities")
    if kwargs.get("is_causal") is False:
        raise ValueError("is_causal is False, and an aligned model is causal, as the daemon is")
    if module.training and getattr(module.config, "attention_dropout", 0):
        raise ValueError("attention_dropout must be 0, since the daemon drops nothing")
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        raise RuntimeError("an aligned model cannot be traced, since its kernels are not torch's")
