"""All that Lockstep knows of PEFT. It reads PEFT's modules, and never imports it.

PEFT puts a wrapper in the place of each module that it targets. One of LoRA keeps the module as
`base_layer`, and one of `modules_to_save` keeps it as `original_module`, beside trainable copies.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lockstep.torch._lora import Adapter

HOLDERS = ("base_layer", "original_module")

_LINEAR, _EMBEDDING, _PARAMETER = (
    f"peft.tuners.lora.layer.{name}" for name in ("Linear", "Embedding", "ParamWrapper")
)
_COPIES = "peft.utils.other.ModulesToSaveWrapper"


class Factors(NamedTuple):
    """An adapter's parameters as PEFT lays them out, which is how FSDP shards them."""

    a: Tensor
    b: Tensor
    scale: float
    experts: int | None  # how many matrices the weight is a stack of
    transposed: bool  # whether each is [inputs, outputs], as an embedding is

    def adapter(self) -> Adapter:
        """Views. Expert e has rows e * rank + j of A, and columns j * experts + e of B."""
        a, b = self.a, self.b
        if self.experts:
            a = a.unflatten(0, (self.experts, -1))
            b = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        return Adapter(a.mT, b.mT, self.scale) if self.transposed else Adapter(b, a, self.scale)


def is_peft(module: nn.Module) -> bool:
    return _class_name(module).startswith("peft.")


def holds_copies(wrapper: nn.Module) -> bool:
    return "original_module" in wrapper._modules


def active_copy(wrapper: Any) -> nn.Module | None:
    """The module of `modules_to_save` that stands in for the original now, if one does."""
    if not holds_copies(wrapper) or wrapper.disable_adapters:
        return None
    names, copies = wrapper.active_adapters, wrapper.modules_to_save
    return copies[names[0]] if names and all(name in copies for name in names) else None


def adapts(wrapper: nn.Module, attribute: str) -> bool:
    """Whether it has adapters, active or not, for that tensor of the module that it wraps."""
    return not holds_copies(wrapper) and vars(wrapper).get("parameter_name", "weight") == attribute


def active_factors(wrapper: Any) -> list[Factors]:
    """Those that PEFT's own forward method would add to the weight now."""
    if wrapper.disable_adapters:
        if wrapper.merged:
            wrapper.unmerge()
        return []
    if wrapper.merged:
        return []
    every = dict(_factors(wrapper))
    return [every[name] for name in wrapper.active_adapters if name in every]


def upcast(wrapper: Any) -> None:
    """In place. Factors that are always fp32 show it when something has narrowed them."""
    for _, factors in () if holds_copies(wrapper) else _factors(wrapper):
        for factor in factors.a, factors.b:
            if factor.dtype != torch.float32:
                factor.grad, factor.data = None, factor.detach().float()


def require_lora(model: nn.Module) -> None:
    """Prompt tuning and its kin change what a model computes, and leave no wrapper inside it."""
    for module in filter(is_peft, model.modules()):
        for name, config in getattr(module, "peft_config", {}).items():
            if config.peft_type != "LORA":
                raise TypeError(
                    f"the adapter {name!r} has a {type(config).__name__}, and only LoRA can be "
                    "merged into the daemon's weights; use a LoraConfig"
                )


def require_mergeable(path: str, wrapper: Any) -> None:
    """Whether a plain tensor can stand for all that the wrapper does."""
    kind = _class_name(wrapper)
    if kind == _COPIES:
        if wrapper.original_module._modules:
            raise ValueError(
                f"modules_to_save names {path}, which has modules inside it; name those instead"
            )
        return
    if kind not in (_LINEAR, _EMBEDDING, _PARAMETER):
        raise TypeError(
            f"{path} is a {kind}, whose arithmetic align does not know; of PEFT it takes plain "
            "LoRA on unquantised weights, and modules_to_save"
        )
    for name, variant in wrapper.lora_variant.items():
        raise ValueError(
            f"the adapter {name!r} of {path} is a {type(variant).__name__}; only plain LoRA and "
            "rsLoRA can be merged exactly, so leave use_dora and the other variants off"
        )
    for name in filter(wrapper.lora_bias.get, wrapper.lora_bias):
        raise ValueError(f"the adapter {name!r} of {path} has a bias; set lora_bias=False")
    if _transposes(wrapper) and not getattr(wrapper.get_base_layer(), "is_transposed", False):
        raise ValueError(
            f"the adapters of {path} take each expert for [inputs, outputs], as old releases of "
            "PEFT did; upgrade peft"
        )


def require_plain_call(wrappers: list[tuple[str, Any]]) -> None:
    """A merged weight is the same for every token. `wrappers` come with their paths."""
    # PEFT passes adapter_names by hooks, which it would leave in place after an error.
    hooks = [
        (wrapper, key)
        for _, wrapper in wrappers
        for key, hook in wrapper._forward_pre_hooks.items()
        if "adapter_names" in getattr(hook, "keywords", ())
    ]
    for wrapper, key in hooks:
        del wrapper._forward_pre_hooks[key], wrapper._forward_pre_hooks_with_kwargs[key]
    if hooks:
        raise ValueError(
            "adapter_names gives each row its own weights, and the daemon has one set; call "
            "set_adapter, and run each adapter's rows apart"
        )
    for path, wrapper in wrappers:
        for name, factors in () if holds_copies(wrapper) else _factors(wrapper):
            dropout = wrapper.lora_dropout[name]
            if getattr(dropout, "p", 0) and (dropout.training or factors.a.requires_grad):
                raise ValueError(
                    f"lora_dropout is {dropout.p} in the adapter {name!r} of {path}; it must be 0 "
                    "for training, since the daemon drops nothing"
                )


def _factors(wrapper: Any) -> Iterator[tuple[str, Factors]]:
    for name, a in wrapper.lora_A.items():
        b, layout = wrapper.lora_B[name], (_experts(wrapper), _transposes(wrapper))
        yield name, Factors(a.weight, b.weight, wrapper.scaling[name], *layout)
    for name, a in wrapper.lora_embedding_A.items():
        yield name, Factors(a, wrapper.lora_embedding_B[name], wrapper.scaling[name], None, True)


def _experts(wrapper: Any) -> int | None:
    is_stack = "parameter_name" in vars(wrapper) and wrapper.get_param().dim() == 3
    return wrapper.num_experts if is_stack else None


def _transposes(wrapper: Any) -> bool:
    """Whether it takes each of a stack of experts for [inputs, outputs]."""
    return bool(_experts(wrapper)) and not getattr(wrapper, "_did_swap_in_out_features", False)


def _class_name(module: nn.Module) -> str:
    """As it was before FSDP2 made a subclass."""
    cls = next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))
    return f"{cls.__module__}.{cls.__qualname__}"
