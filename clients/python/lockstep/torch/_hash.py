from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from lockstep import _tensors
from lockstep._results import Precision
from lockstep.torch._fp32 import fp32_tensors
from lockstep.torch._plan import DTYPES, Plan


def weight_hash(model: Any, precision: Precision = Precision()) -> str:  # noqa: B008
    """The `weight_hash` of a daemon that serves this model's weights at that precision.

    If the model is sharded, every rank must call this.
    """
    digests = {}
    plan = Plan.of_structure(model.config, precision)
    kept_fp32 = fp32_tensors(model, plan)
    for full_name, tensor in model.state_dict().items():
        if full_name == "lm_head.weight" and plan.spec.tied_embeddings:
            continue
        fp32 = full_name in kept_fp32 or not tensor.is_floating_point()
        for name, part in _canonical(plan.spec.names, full_name, _tensors.whole(tensor)):
            digest = xxhash.xxh3_128()
            for piece in _tensors.pieces(
                part.to(torch.float32 if fp32 else DTYPES[precision.dtype])
            ):
                digest.update(piece)
            digests[name.encode()] = digest.digest()
    return xxhash.xxh3_128_hexdigest(b"".join(name + digests[name] for name in sorted(digests)))


def _canonical(names: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Under the names that the hash has for every family. Each expert's projection is a tensor."""
    canonical = names.canonical
    if name.endswith(router := names.router[-1]):
        yield name.removesuffix(router) + canonical.router, tensor
        return
    for fused, parts in (names.gate_up[-1], canonical.gate_up), (names.down[-1], canonical.down):
        if name.endswith(fused):
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    yield f"{name.removesuffix(fused)}{canonical.experts}{expert}.{part}", matrix
            return
    yield name, tensor
