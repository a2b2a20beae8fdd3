import dataclasses
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import fsdp

from lockstep.torch._fp32 import OWNERS
from lockstep.torch._plan import Plan, decoders_in
from lockstep.torch._roles import Role, Roles, class_name

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(model: Model, **options: Any) -> Model:
    """Applies FSDP2's fully_shard, with its options, to an aligned model's layers and root.

    A group has one type. So a module with parameters that must stay fp32, such as a router, gets a
    group of its own, which `mp_policy` does not downcast.
    """
    # Within a layer, the forward pass chooses the activations' types.
    policy = options.pop("mp_policy", fsdp.MixedPrecisionPolicy())
    inner = dataclasses.replace(policy, output_dtype=None, cast_forward_inputs=False)
    kept_fp32 = dataclasses.replace(inner, param_dtype=None, reduce_dtype=None)
    if not (decoders := decoders_in(model)):
        raise TypeError(f"fully_shard takes a whole aligned model, and not a {class_name(model)}")
    roles = Roles(*(Plan.of_structure(decoder.config).spec for decoder in decoders))
    usual = {embedding.weight.dtype for _, embedding in roles.find(model, Role.EMBEDDING)}

    def shard(module: nn.Module, policy: fsdp.MixedPrecisionPolicy) -> None:
        fsdp.fully_shard(module, mp_policy=policy, **options)

    def visit(module: nn.Module, parent_is_fp32: bool) -> None:
        """A group takes all that is left below its module, so children go first."""
        role = roles.of(module)
        own = {parameter.dtype for parameter in module.parameters(recurse=False)}
        fp32 = role in OWNERS and torch.float32 in own
        for child in module.children():
            visit(child, fp32)
        if fp32:
            shard(module, kept_fp32)
        elif role is Role.LAYER:
            shard(module, policy)
        elif own - usual or (parent_is_fp32 and list(module.parameters())):
            shard(module, inner)

    visit(model, False)
    shard(model, policy)
    return model
