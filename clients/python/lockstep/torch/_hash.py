from collections.abc import Iterator
from typing import Any

import xxhash
from torch import Tensor

from lockstep import _tensors
from lockstep._results import Precision
from lockstep.torch._served import served_tensors


def weight_hash(model: Any, precision: Precision = Precision()) -> str:  # noqa: B008
    """The `weight_hash` of a daemon that serves this model's weights at that precision.

    It may be wrapped, and its adapters count as merged. If it is sharded, all ranks must call this.
    """
    digests = {}
    plan, served = served_tensors(model, precision, "weight_hash")
    for full_name, tensor in served.items():
        for name, part in _canonical(plan.spec.names, full_name, tensor.whole()):
            digest = xxhash.xxh3_128()
            for piece in _tensors.pieces(part if part.is_floating_point() else part.float()):
                digest.update(piece)
            digests[name.encode()] = digest.digest()
    return xxhash.xxh3_128_hexdigest(b"".join(name + digests[name] for name in sorted(digests)))


def _canonical(names: Any, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Under the names that the hash has for every family. Each expert's projection is a tensor."""
    canonical = names.canonical
    module, _, attribute = name.rpartition(".")
    for router in filter(f"{module}.weight".endswith, names.router):
        renamed = f"{module}.weight".removesuffix(router) + canonical.router
        yield renamed.removesuffix("weight") + attribute, tensor
        return
    for spellings, parts in (names.gate_up, canonical.gate_up), (names.down, canonical.down):
        for fused in filter(name.endswith, spellings):
            if names.transposed_experts:  # The gate and up stay interleaved, in one tensor.
                tensor, parts = tensor.mT, [f"{attribute}.weight"]
            for expert, matrices in enumerate(tensor):
                for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
                    yield f"{name.removesuffix(fused)}{canonical.experts}{expert}.{part}", matrix
            return
    yield name, tensor
