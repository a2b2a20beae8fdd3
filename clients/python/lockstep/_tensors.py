"""The bytes of NumPy arrays, torch tensors and DTensors, without importing torch."""

import abc
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

# A type that the daemon does not take gets its list of faults, and not one at a time here.
_DTYPES = {
    "bfloat16": "BF16",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int8": "I8",
    "int32": "I32",
    "int64": "I64",
    "uint8": "U8",
}
_HOST_COPY_BYTES = 64 << 20
_BLOCK_VALUES = 1 << 22  # that a check converts at once
_ROW_VALUES = 1 << 11
_ROW_WEIGHTS = np.random.default_rng(0).integers(1, 1 << 36, _ROW_VALUES)  # No sum overflows.


class Derived(abc.ABC):
    """A tensor that is computed from others whenever it is read, and takes no memory between."""

    shape: tuple[int, ...]
    dtype: Any
    sources: tuple[Any, ...]  # the tensors
    constants: tuple[float, ...]  # and all else that its values depend on

    @abc.abstractmethod
    def whole(self) -> Any:
        """If a source is a DTensor, this is a collective, and so is the next."""

    @abc.abstractmethod
    def is_finite(self) -> bool: ...


def describe(name: str, tensor: Any) -> dict[str, Any]:
    """The fields of a TensorInfo."""
    if not hasattr(tensor, "dtype") or any(getattr(t, "is_meta", False) for t in _sources(tensor)):
        raise TypeError(f"{name}: expected a tensor or an array that holds values")
    return {"name": name, "dtype": _dtype_name(tensor), "shape": list(tensor.shape)}


def _dtype_name(tensor: Any) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return _DTYPES.get(dtype, dtype)


def is_sharded(tensor: Any) -> bool:
    return any(hasattr(each, "full_tensor") for each in _sources(tensor))


def _sources(tensor: Any) -> tuple[Any, ...]:
    return tensor.sources if isinstance(tensor, Derived) else (tensor,)


def whole(tensor: Any) -> Any:
    """For a DTensor, this is a collective."""
    if isinstance(tensor, Derived):
        return tensor.whole()
    if not is_sharded(tensor):
        return tensor
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # It may be offloaded.


def address(tensor: Any) -> int:
    """0 for a DTensor."""
    if isinstance(tensor, np.ndarray):
        return int(tensor.ctypes.data)
    return 0 if is_sharded(tensor) else int(tensor.data_ptr())


def pieces(tensor: Any) -> Iterator[memoryview]:
    """Row-major. Contiguous host memory is not copied."""
    if isinstance(tensor, np.ndarray):
        yield tensor.ravel().view(np.uint8).data
        return
    import torch

    flat = tensor.detach().contiguous().view(-1)
    for piece in flat.view(torch.uint8).split(_HOST_COPY_BYTES) if flat.numel() else []:
        yield piece.cpu().numpy().data


def is_finite(tensor: Any, rounding: Any = None) -> bool:
    """Of a DTensor, this rank's shard. A torch tensor may first be rounded to another type."""
    if isinstance(tensor, Derived):
        return tensor.is_finite()
    if not _dtype_name(tensor).startswith(("F", "BF")):
        return True
    if isinstance(tensor, np.ndarray):
        return all(np.isfinite(block).all() for block in _blocks(tensor.ravel()))
    import torch

    # A NaN or an infinity shows in the extremes, which torch cannot take of fp8.
    extremes = [
        extreme
        for block in _blocks(_shard(tensor).reshape(-1))
        for extreme in (block.bfloat16() if block.itemsize == 1 else block).aminmax()
    ]
    return not extremes or bool(torch.stack(extremes).to(dtype=rounding).isfinite().all())


def checksum(tensor: Any) -> int:
    """It is only for comparing a tensor with itself later. Of a DTensor, this rank's shard."""
    if isinstance(tensor, Derived):
        parts = [*map(checksum, tensor.sources), *tensor.constants]
        return xxhash.xxh3_64_intdigest(repr(parts).encode())
    if not isinstance(tensor, np.ndarray):
        tensor = _shard(tensor)
        if not tensor.is_cpu:
            tensor = _weighted_sums(tensor)
    digest = xxhash.xxh3_64()
    for piece in pieces(tensor):
        digest.update(piece)
    return digest.intdigest()


def _weighted_sums(tensor: Any) -> Any:
    """Spares a GPU the copy to the host. A changed row keeps its sum once in 2^36 times."""
    import torch

    words = tensor.contiguous().view(-1).view(torch.uint8 if tensor.itemsize == 1 else torch.int16)
    in_rows = len(words) - len(words) % _ROW_VALUES
    weights = torch.as_tensor(_ROW_WEIGHTS, device=words.device)
    sums = [words[in_rows:].long()]
    for block in _blocks(words[:in_rows]):
        sums.append((block.view(-1, _ROW_VALUES) * weights).sum(1))
    return torch.cat(sums)


def _shard(tensor: Any) -> Any:
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()


def _blocks(flat: Any) -> Iterator[Any]:
    return (flat[start : start + _BLOCK_VALUES] for start in range(0, len(flat), _BLOCK_VALUES))
