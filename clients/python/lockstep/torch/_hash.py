from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch import Tensor

from lockstep import _tensors
from lockstep._results import Precision
from lockstep.torch._fp32 import wide_tensors
from lockstep.torch._plan import DTYPES


def weight_hash(model: Any, precision: Precision = Precision()) -> str:  # noqa: B008
    """The `weight_hash` of a daemon that serves this model's weights at that precision.

    If the model is sharded, every rank must call this.
    """
    digests = {}
    kept_wide = wide_tensors(model, precision.moe_gate_fp32)
    for full_name, tensor in model.state_dict().items():
        if full_name == "lm_head.weight" and model.config.tie_word_embeddings:
            continue
        wide = full_name in kept_wide or not tensor.is_floating_point()
        for name, part in _canonical(full_name, _tensors.whole(tensor)):
            digest = xxhash.xxh3_128()
            for piece in _tensors.pieces(
                part.to(torch.float32 if wide else DTYPES[precision.dtype])
            ):
                digest.update(piece)
            digests[name.encode()] = digest.digest()
    return xxhash.xxh3_128_hexdigest(b"".join(name + digests[name] for name in sorted(digests)))


def _canonical(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    name = name.replace("block_sparse_moe.router.", "mlp.gate.").replace(
        "block_sparse_moe.", "mlp."
    )
    stem, _, last = name.rpartition(".")
    if not stem.endswith(".experts"):
        yield name, tensor
        return
    projections = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}[last]
    for expert, matrices in enumerate(tensor):
        for projection, part in zip(projections, matrices.chunk(len(projections)), strict=True):
            yield f"{stem}.{expert}.{projection}.weight", part
