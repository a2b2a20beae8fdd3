import dataclasses
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed import fsdp

from lockstep.torch import _peft
from lockstep.torch.layers.binding import Site, bindings_in
from lockstep.torch.layers.decoder import Layer
from lockstep.torch.layers.linear import Embedding
from lockstep.torch.layers.slot import tied_pairs

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(model: Model, **options: Any) -> Model:
    """Applies FSDP2's fully_shard, with its options, to an aligned model's layers and root.

    A group has one type. So a module with parameters that must stay fp32, such as a router, gets a
    group of its own, which `mp_policy` does not downcast. Nor does it downcast a group that holds
    LoRA adapters, since they are merged before anything is rounded.
    """
    # The forward pass chooses the types of its activations, its logits and its log-probs.
    policy = dataclasses.replace(
        options.pop("mp_policy", fsdp.MixedPrecisionPolicy()),
        output_dtype=None,
        cast_forward_inputs=False,
    )
    kept_fp32 = dataclasses.replace(policy, param_dtype=None, reduce_dtype=None)
    bindings = bindings_in(model)
    if not bindings or not {each.model for each in bindings} <= set(model.modules()):
        raise TypeError(
            f"fully_shard takes a whole aligned model, and not a {type(model).__name__}"
        )

    def policy_for(*sites: Site) -> Any:
        below = (slot for site in sites for each in site.walk() for slot in each.slots)
        # FSDP would not upcast a copy's gradient again if its first call were in disable_adapter().
        adapted = any(slot.lora or slot.copies for slot in below)
        return dataclasses.replace(policy, param_dtype=None) if adapted else policy

    def visit(site: Site, usual: set[Any], parent_is_fp32: bool) -> None:
        """A group takes all that is left below its module, so children go first."""
        own = [slot for slot in site.slots if isinstance(slot.tensor, nn.Parameter)]
        fp32 = any(slot.fp32 for slot in own)
        for child in site.children:
            visit(child, usual, fp32)
        for path in filter(site.binding.modules.__contains__, site.idle):
            # In a group of its own it is never gathered.
            fsdp.fully_shard(site.binding.modules[path], mp_policy=policy, **options)
        unusual = {slot.tensor.dtype for slot in own} - usual
        if site.binding.wrappers:  # What trains beside adapters must be fp32, as they are.
            trained = (slot.tensor for slot in own if slot.tensor.requires_grad)
            unusual |= {tensor.dtype for tensor in trained} - {torch.float32}
        if fp32 or unusual or parent_is_fp32 or isinstance(site.part, Layer):
            wrappers = site.binding.wrappers.get(site.path, [])
            module = next(filter(_peft.holds_copies, wrappers), site.module)
            fsdp.fully_shard(module, mp_policy=kept_fp32 if fp32 else policy_for(site), **options)

    for binding in bindings:
        for slot in binding.slots.values():
            slot.stored = slot.tensor.dtype  # The model may have been upcast since align.
        for head, _ in tied_pairs(binding.slots) if binding.wrappers else ():
            if head.tensor.requires_grad and (head.tensor.dtype != torch.float32):
                raise TypeError(
                    f"the tied embedding is trained beside fp32 adapters, and is {head.stored}; "
                    "FSDP2 needs one type, so load the model in fp32, or freeze the embedding"
                )
        parts = (site.part for site in binding.root.walk())
        usual = {part.weight.tensor.dtype for part in parts if isinstance(part, Embedding)}
        visit(binding.root, usual, False)
    fsdp.fully_shard(model, mp_policy=policy_for(*(each.root for each in bindings)), **options)
    return model
