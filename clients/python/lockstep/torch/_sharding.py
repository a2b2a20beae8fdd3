import dataclasses
from typing import Any, TypeVar

from torch import nn
from torch.distributed import fsdp

from lockstep.torch.layers.binding import Site, bindings_in
from lockstep.torch.layers.decoder import Layer
from lockstep.torch.layers.linear import Embedding

Model = TypeVar("Model", bound=nn.Module)


def fully_shard(model: Model, **options: Any) -> Model:
    """Applies FSDP2's fully_shard, with its options, to an aligned model's layers and root.

    A group has one type. So a module with parameters that must stay fp32, such as a router, gets a
    group of its own, which `mp_policy` does not downcast.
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

    def visit(site: Site, usual: set[Any], parent_is_fp32: bool) -> None:
        """A group takes all that is left below its module, so children go first."""
        own = [slot for slot in site.slots if isinstance(slot.tensor, nn.Parameter)]
        fp32 = any(slot.fp32 for slot in own)
        for child in site.children:
            visit(child, usual, fp32)
        unusual = {slot.tensor.dtype for slot in own} - usual
        if fp32 or unusual or parent_is_fp32 or isinstance(site.part, Layer):
            fsdp.fully_shard(site.module, mp_policy=kept_fp32 if fp32 else policy, **options)

    for binding in bindings:
        parts = (site.part for site in binding.root.walk())
        usual = {part.weight.tensor.dtype for part in parts if isinstance(part, Embedding)}
        visit(binding.root, usual, False)
    fsdp.fully_shard(model, mp_policy=policy, **options)
    return model
