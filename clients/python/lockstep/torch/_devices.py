"""The C ABI's devices, each opened on first use."""

import ctypes
import functools
from typing import Any

import torch

from lockstep import _native

_threads: int | None = None


def set_num_threads(threads: int | None) -> None:
    """Threads of the CPU kernels, which change no bit. None, the default, follows torch."""
    global _threads
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}; expected 1 or more")
    _threads = threads


class Device:
    """An open lockstep_device. It lasts as long as the process."""

    def __init__(self, library: ctypes.CDLL, kind: str, *arguments: int) -> None:
        self.library = library
        self._handle = ctypes.c_void_p()
        getattr(library, f"lockstep_open_{kind}")(*arguments, ctypes.byref(self._handle))
        self.arithmetic: str = library.lockstep_arithmetic(self._handle).decode()

    def call(self, op: str, *arguments: Any) -> None:
        getattr(self.library, f"lockstep_{op}")(self._handle, *arguments)


@functools.cache
def _open(kind: str, *arguments: int) -> Device:
    return Device(_native.library(), kind, *arguments)


def device_for(where: torch.device) -> Device:
    if where.type == "cpu":
        return _open("cpu", _threads or torch.get_num_threads())
    if where.type != "cuda":
        raise ValueError(f"Lockstep has kernels for cpu and cuda, and this tensor is on {where}")
    with torch.cuda.device(where):
        return _open("cuda", where.index, torch.cuda.current_stream().cuda_stream)


def arithmetic(where: torch.device, dtype: torch.dtype) -> str:
    """As GetServerInfo spells it. Tensor cores take no part in fp32."""
    return "fma" if dtype == torch.float32 else device_for(where).arithmetic
