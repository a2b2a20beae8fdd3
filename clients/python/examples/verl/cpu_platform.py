"""Lets verl, which knows only accelerators, run on a CPU. Lockstep itself needs none of this.

Name it first in VERL_USE_EXTERNAL_MODULES, and set VERL_PLATFORM=cpu. CPU_PLATFORM_STORE is a new
file through which the workers meet. Ray must be told of a GPU for each worker.
"""

import contextlib
import os
import types
from typing import Any

import torch
import torch.distributed
import torch.distributed.fsdp
import verl.utils.distributed
from verl.plugin.platform import PlatformBase, PlatformRegistry


def _nothing(*_: Any, **__: Any) -> None:
    pass


# What verl asks of torch.cuda.
_DEVICE = types.SimpleNamespace(
    **dict.fromkeys(["empty_cache", "set_device", "set_rng_state", "synchronize"], _nothing),
    **dict.fromkeys(["memory_allocated", "max_memory_allocated"], lambda: 0),
    **dict.fromkeys(["memory_reserved", "max_memory_reserved"], lambda: 0),
    get_device_name=lambda: "CPU",
    get_rng_state=torch.get_rng_state,
    is_available=lambda: False,
    mem_get_info=lambda: (0, 0),
)


@PlatformRegistry.register("cpu")
class CpuPlatform(PlatformBase):  # type: ignore[misc]
    device_name = vendor_name = "cpu"
    device_module = _DEVICE
    set_device = synchronize = empty_cache = set_allocator_settings = _nothing
    manual_seed = manual_seed_all = profiler_start = profiler_stop = cudart = _nothing

    def is_available(self) -> bool:
        return True

    def current_device(self) -> str:
        return "cpu"  # verl passes it to Tensor.to, for which a number means a GPU.

    def device_count(self) -> int:
        return 1

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return "gloo"

    def is_ipc_supported(self) -> bool:
        return False

    def nvtx_range(self, msg: str) -> Any:
        return contextlib.nullcontext()

    # verl's resource pools count nothing but GPUs and NPUs.

    def ray_resource_name(self) -> str:
        return "GPU"

    def visible_devices_envvar(self) -> str:
        return "CUDA_VISIBLE_DEVICES"

    def ray_noset_envvars(self) -> list[str]:
        return []


def _join_process_group(**_: Any) -> None:
    """verl would ask for Gloo twice, which torch refuses, and would listen on every interface."""
    if not torch.distributed.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group(
            "gloo",
            init_method=f"file://{os.environ['CPU_PLATFORM_STORE']}",
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
        )


verl.utils.distributed.initialize_global_process_group_ray = _join_process_group

# verl offloads the reference model into pinned memory, which needs a GPU's driver.
import verl.utils.fsdp_utils  # noqa: E402

verl.utils.fsdp_utils.CPUOffloadPolicy = lambda pin_memory: torch.distributed.fsdp.CPUOffloadPolicy(
    pin_memory=False
)
