"""The tensors that the daemon keeps in fp32, and that loading or casting a model may narrow."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from lockstep._tensors import is_sharded
from lockstep.torch._families import Role, find, plain_name

Source = str | os.PathLike[str]

# These modules' own tensors are all wide, but for a gate, which is so by the precision.
OWNERS = (
    Role.ROUTER,
    Role.WINDOWED_ATTENTION,
    Role.COMPRESSOR,
    Role.COMPRESSED_INDEXER,
    Role.STREAM_READER,
    Role.STREAM_HEAD,
)
# From their names in Granite's and DeepSeek-V4's files to those in memory.
_RENAMES = {
    r"\.router\.layer\.": ".router.",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"\.indexer\.compressor\.": ".compressor.indexer.",
    r"\.hc_(attn|ffn)_": r".\1_hc.",
    r"hc_head_": "hc_head.hc_",
    r"\.attn_sink$": ".sinks",
    r"\.ape$": ".position_bias",
    r"\.gate\.bias$": ".gate.e_score_correction_bias",
}


def wide_tensors(model: nn.Module, gates_too: bool) -> dict[str, Tensor]:
    """By their names in the state_dict."""
    return {
        plain_name(f"{module_name}.{name}"): tensor
        for module_name, owner in find(model, *OWNERS)
        for tensors in (owner.named_parameters, owner.named_buffers)
        for name, tensor in tensors(recurse=False)
        if tensor.is_floating_point() and (gates_too or name != "weight")
    }


def require_wide(what: str, *tensors: Tensor | None) -> None:
    if any(tensor is not None and tensor.dtype != torch.float32 for tensor in tensors):
        raise TypeError(
            f"{what} has been narrowed from fp32 since align. Cast the model before align, and "
            "shard it with lockstep.torch.fully_shard, which gives it a group of its own"
        )


def widen(model: Any, gates_too: bool, checkpoint: Source | None) -> None:
    """In place, so that an optimizer that holds the parameters already goes on working."""
    narrow = {
        name.removeprefix("model."): tensor
        for name, tensor in wide_tensors(model, gates_too).items()
        if tensor.dtype != torch.float32
    }
    if sharded := [name for name, tensor in narrow.items() if is_sharded(tensor)]:
        raise TypeError(f"{sharded[0]} is sharded and not fp32; call align before sharding")
    loaded = [name for name, tensor in narrow.items() if not tensor.is_meta]
    saved = _saved(model, loaded, checkpoint) if loaded else {}

    changed = []
    for name, tensor in narrow.items():
        original = saved.get(name, tensor).to(tensor.device)
        if name in saved and not torch.equal(original.to(tensor.dtype), tensor):
            changed += [name] if original.dtype != tensor.dtype else []
            original = tensor
        tensor.grad = None
        tensor.data = original.detach().float()
    if changed:
        warnings.warn(
            f"{changed[0]} and {len(changed) - 1} more have changed since they were loaded, so "
            "they are widened as they stand; update the daemon's weights before comparing",
            stacklevel=3,
        )


def _saved(model: Any, names: list[str], checkpoint: Source | None) -> dict[str, Tensor]:
    if checkpoint is not None:
        return _read(os.fspath(checkpoint), None, names)
    if not model.name_or_path:
        return {}
    try:
        return _read(model.name_or_path, getattr(model.config, "_commit_hash", None), names)
    except OSError:
        warnings.warn(
            f"cannot read {names[0]} and {len(names) - 1} more again from {model.name_or_path!r}. "
            "If they were saved in fp32, they have been rounded: pass align checkpoint=FOLDER, or "
            "load with dtype=float32",
            stacklevel=4,
        )
        return {}


def _read(source: str, revision: str | None, names: list[str]) -> dict[str, Tensor]:
    def locate(file: str) -> str:
        path = cached_file(source, file, revision=revision, local_files_only=True)
        return str(path)

    try:
        shards = [locate("model.safetensors")]
    except OSError:
        index = json.loads(Path(locate("model.safetensors.index.json")).read_bytes())
        shards = [locate(file) for file in set(index["weight_map"].values())]
    saved = {}
    for shard in shards:
        with safe_open(shard, "pt") as file:
            for stored in file.keys():  # noqa: SIM118
                if (name := _in_memory(stored)) in names:
                    saved[name] = file.get_tensor(stored)
    if missing := set(names) - saved.keys():
        raise FileNotFoundError(f"{source} holds no {min(missing)}")
    return saved


def _in_memory(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name.removeprefix("model.")
