"""The tensors that the daemon keeps in fp32, and that loading or casting a model may downcast."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from lockstep._tensors import is_sharded
from lockstep.torch._plan import Plan
from lockstep.torch.layers import Binding

Source = str | os.PathLike[str]

_HALF_TYPES = (torch.bfloat16, torch.float16)


def upcast(
    binding: Binding, checkpoint: Source | None, is_on_server: Callable[[], bool] | None
) -> None:
    """In place, so that an optimizer that holds the parameters already goes on working.

    `is_on_server` tells whether the server has the weights as they stand. If so, they stay so.
    """
    model: Any = binding.model
    suspects = {
        name.removeprefix("model."): slot.tensor
        for name, slot in binding.slots.items()
        if slot.fp32 and _may_be_rounded(slot.tensor)
    }
    if sharded := [name for name, tensor in suspects.items() if is_sharded(tensor)]:
        raise TypeError(f"{sharded[0]} is sharded and not fp32; call align before sharding")
    loaded = {name: tensor for name, tensor in suspects.items() if not tensor.is_meta}
    source = model.name_or_path if checkpoint is None else os.fspath(checkpoint)
    revision = getattr(model.config, "_commit_hash", None) if checkpoint is None else None
    originals, reason = _originals(binding.plan, loaded, source, revision)

    # An fp32 tensor may hold 16-bit values by chance, unless it has been through a cast.
    was_cast = _was_cast_to_fp32(model)
    lost = [
        name
        for name, tensor in loaded.items()
        if name not in originals and (tensor.dtype != torch.float32 or was_cast)
    ]
    restored = {
        name: original
        for name, original in originals.items()
        if not torch.equal(original.float(), loaded[name].float())
    }
    if (lost or restored) and is_on_server and is_on_server():
        restored = {}
    elif lost and (source or is_on_server):  # With neither, there is nothing to differ from.
        raise ValueError(
            f"{lost[0]} must be fp32 but has been held in 16 bits, and cannot be read again: "
            f"{reason}. Give align checkpoint=FOLDER with the weights that the model holds, or "
            "call align before load_state_dict. If nothing was lost, send the weights to the "
            "daemon first, and give align its client"
        )
    for name, tensor in suspects.items():
        if name in restored or tensor.dtype != torch.float32:
            tensor.grad = None
            tensor.data = restored.get(name, tensor).detach().float()


def _may_be_rounded(tensor: Tensor) -> bool:
    if tensor.dtype != torch.float32:
        return True
    return not (tensor.is_meta or is_sharded(tensor)) and _rounds_to(tensor, tensor)


def _rounds_to(original: Tensor, tensor: Tensor) -> bool:
    """An fp32 `tensor` may have been through either 16-bit type."""
    dtypes = _HALF_TYPES if tensor.dtype == torch.float32 else [tensor.dtype]
    return any(torch.equal(original.to(dtype).float(), tensor.float()) for dtype in dtypes)


def _was_cast_to_fp32(model: Any) -> bool:
    """The config keeps the type that the model was loaded in."""
    loaded_in_half = model.config.dtype in _HALF_TYPES
    return loaded_in_half and model.get_input_embeddings().weight.dtype == torch.float32


def _originals(
    plan: Plan, tensors: dict[str, Tensor], source: str, revision: str | None
) -> tuple[dict[str, Tensor], str]:
    """Those saved tensors that round to the model's, and why any others are not to be had."""
    if not tensors or not source:
        return {}, "the model came from no checkpoint"
    try:
        saved = _read(plan, source, revision, list(tensors))
    except (OSError, ValueError):  # ValueError: a path that is gone is taken for a hub name.
        return {}, f"{source!r} has no safetensors file that holds it"
    originals = {}
    for name, tensor in tensors.items():
        original = saved[name].to(tensor.device)
        if _rounds_to(original, tensor):
            originals[name] = original
    return originals, f"{source!r} holds other values"


def _read(plan: Plan, source: str, revision: str | None, names: list[str]) -> dict[str, Tensor]:
    from transformers.utils.hub import cached_file

    def locate(file: str) -> str:
        path = cached_file(source, file, revision=revision, local_files_only=True)
        return str(path)

    try:
        shards = [locate("model.safetensors")]
    except OSError:
        index = json.loads(Path(locate("model.safetensors.index.json")).read_bytes())
        shards = [locate(file) for file in set(index["weight_map"].values())]
    wanted = {each: name for name in names for each in _spellings(plan.spec.names, name)}
    saved = {}
    for shard in shards:
        with safe_open(shard, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                if name := wanted.get(stored.removeprefix("model.")):
                    saved[name] = file.get_tensor(stored)
    if missing := set(names) - saved.keys():
        raise FileNotFoundError(f"{source} holds no {min(missing)}")
    return saved


def _spellings(names: Any, name: str) -> set[str]:
    """The names that a decoder's tensor may have in a file, without "model."."""
    renames = dict(names.renames)
    longest_first = "|".join(map(re.escape, sorted(renames, key=len, reverse=True)))
    renamed = re.sub(longest_first, lambda old: renames.get(old[0], ""), f"model.{name}")
    found = {name, renamed.removeprefix("model.")}
    for router in filter(name.endswith, names.router):
        found |= {name.removesuffix(router) + each for each in names.router}
    return found
