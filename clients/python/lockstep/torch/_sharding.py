import dataclasses
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import fsdp

from lockstep.torch._fp32 import OWNERS
from lockstep.torch._roles import Role, find, role_of

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(model: Model, **options: Any) -> Model:
    """Applies FSDP2's fully_shard, with its options, to an aligned model's layers and root.

    A group has one type. So a module with parameters that must stay fp32, such as a gate, gets a
    group of its own, which `mp_policy` does not narrow.
    """
    # Within a layer, the forward pass chooses the activations' types.
    policy = options.pop("mp_policy", fsdp.MixedPrecisionPolicy())
    inner = dataclasses.replace(policy, output_dtype=None, cast_forward_inputs=False)
    kept_wide = dataclasses.replace(inner, param_dtype=None, reduce_dtype=None)
    usual = {embedding.weight.dtype for _, embedding in find(model, Role.EMBEDDING)}

    def shard(module: nn.Module, policy: fsdp.MixedPrecisionPolicy) -> None:
        fsdp.fully_shard(module, mp_policy=policy, **options)

    def visit(module: nn.Module, parent_is_wide: bool) -> None:
        """A group takes all that is left below its module, so children go first."""
        role = role_of(module)
        own = {parameter.dtype for parameter in module.parameters(recurse=False)}
        wide = role in OWNERS and torch.float32 in own
        for child in module.children():
            visit(child, wide)
        if wide:
            shard(module, kept_wide)
        elif role in (Role.LAYER, Role.STREAM_LAYER):
            shard(module, policy)
        elif own - usual or (parent_is_wide and list(module.parameters())):
            shard(module, inner)

    visit(model, False)
    shard(model, policy)
    return model
