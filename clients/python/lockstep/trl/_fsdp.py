"""FSDP2 as accelerate is set up for it, but in the groups of lockstep.torch.fully_shard.

accelerate's own groups would downcast what the daemon keeps in fp32. It leaves a model alone that
is sharded already, so all that it would have done to one is done here.
"""

import os
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, ParallelismConfig, is_peft_model
from torch import distributed, nn
from torch.distributed import fsdp

from lockstep import _ranks
from lockstep.torch import fully_shard
from lockstep.torch._served import reshard

_OWN_GROUPS = "each layer is a group, as in lockstep.torch.fully_shard"


def problems(args: Any) -> Iterator[str]:
    """What cannot be honoured, in a GRPOConfig or in what `accelerate launch` has set."""
    parallelism = getattr(args, "parallelism_config", None)
    if parallelism is None and _is_set("ACCELERATE_USE_PARALLELISM_CONFIG"):
        parallelism = ParallelismConfig()
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        yield "parallelism_config splits sequences or tensors: only data parallelism keeps the bits"
    if not is_requested(args):
        return
    given = getattr(args, "fsdp_plugin_args", None) or {}
    if int(given.get("fsdp_version", os.environ.get("FSDP_VERSION", 1))) != 2 or (
        getattr(args, "fsdp", None) and not given  # It is XLA's.
    ):
        yield (
            "FSDP is not torch's FSDP2: set fsdp_config={'version': 2}, or fsdp_version: 2 in "
            "accelerate's config"
        )
        return
    plugin = FullyShardedDataParallelPlugin(**given)
    if plugin.auto_wrap_policy is fsdp.wrap.size_based_auto_wrap_policy:
        yield f"FSDP's auto_wrap_policy is SIZE_BASED_WRAP: {_OWN_GROUPS}"
    for name in plugin.transformer_cls_names_to_wrap or []:
        if not name.endswith("DecoderLayer"):
            yield f"FSDP's transformer_layer_cls_to_wrap has {name}: {_OWN_GROUPS}"
    if plugin.ignored_modules:
        yield f"FSDP's ignored_modules is {plugin.ignored_modules!r}: {_OWN_GROUPS}"
    if plugin.activation_checkpointing_offload:
        yield "FSDP's activation_checkpointing_offload is on: use activation_checkpointing alone"


def is_requested(args: Any) -> bool:
    return bool(getattr(args, "fsdp", None)) or _is_set("ACCELERATE_USE_FSDP")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def complete_loading(model: nn.Module, accelerator: Any) -> None:
    """Under cpu_ram_efficient_loading, all but a host's first rank have loaded zeros."""
    if not accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
        return
    tensors = model.state_dict(keep_vars=True)
    dtypes = _ranks.gather({name: tensor.dtype for name, tensor in tensors.items()})[0]
    for name, dtype in dtypes.items():
        received = tensors[name].detach().to(accelerator.device, dtype).contiguous()
        distributed.broadcast(received, 0)
        tensors[name].data = received.to(tensors[name].device)


def shard(model: Any, accelerator: Any, daemon_dtype: str, *, trained: bool) -> None:
    """Takes an aligned model."""
    plugin, mesh = accelerator.state.fsdp_plugin, accelerator.torch_device_mesh
    if trained and accelerator.mixed_precision != "no":
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    if trained and plugin.activation_checkpointing:
        model.gradient_checkpointing_enable()
    policy = plugin.mixed_precision_policy
    if policy is None or daemon_dtype == "float32":  # Gathering in bf16 would lose its weights.
        policy = fsdp.MixedPrecisionPolicy()
    fully_shard(
        model,
        mp_policy=policy,
        reshard_after_forward=plugin.reshard_after_forward,
        offload_policy=plugin.cpu_offload or fsdp.OffloadPolicy(),
        mesh=None if mesh is None else mesh[tuple(accelerator.parallelism_config.fsdp_dim_names)],
    )
    if is_peft_model(model):
        # FSDP takes its gradients' types from what trains in the first pass. That would be the
        # reference's, in which nothing does.
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=accelerator.device))
        reshard(model)
