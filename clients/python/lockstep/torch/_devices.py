"""The C ABI's devices, each opened on first use. Those of idle CUDA streams are closed."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from time import monotonic
from typing import Any

import torch

from lockstep import _native

KEPT_STREAMS = 3
IDLE_SECONDS = 30.0
ARITHMETICS = ("fma", "hopper", "ampere")

_threads: int | None = None
_cpu_arithmetic = ContextVar("cpu_arithmetic", default="fma")


def set_num_threads(threads: int | None) -> None:
    """Threads of the CPU kernels, which change no bit. None, the default, follows torch."""
    global _threads
    if threads is not None and threads < 1:
        raise ValueError(f"threads is {threads}; expected 1 or more")
    _threads = threads


def cpu_arithmetic() -> str:
    return _cpu_arithmetic.get()


@contextlib.contextmanager
def cpu_computes(arithmetic: str | None) -> Iterator[None]:
    """Gives this thread's CPU kernels that arithmetic. None is the CPU's own."""
    token = _cpu_arithmetic.set(arithmetic or "fma")
    try:
        yield
    finally:
        _cpu_arithmetic.reset(token)


class Device:
    """An open lockstep_device. It closes with its last reference, and so never during a call."""

    def __init__(self, library: Any, kind: str, *arguments: Any) -> None:
        self.library = library
        opened = _native.ffi.new("lockstep_device**")
        getattr(library, f"lockstep_open_{kind}")(*arguments, opened)
        self._handle = opened[0]
        # By exit the CUDA runtime may have gone.
        weakref.finalize(self, _close, library, self._handle).atexit = False
        self.arithmetic = _native.text(library.lockstep_arithmetic(self._handle))

    def call(self, op: str, *arguments: Any) -> None:
        getattr(self.library, f"lockstep_{op}")(self._handle, *arguments)


def _close(library: Any, handle: Any) -> None:
    """The library waits for the stream's queued work before it frees anything."""
    # It also selects its GPU for this thread. The guard puts torch's choice back.
    with torch.cuda.device(torch.cuda.current_device() if torch.cuda.is_initialized() else -1):
        library.lockstep_close(handle)


class Gpu:
    """A GPU's devices, one for each stream. Any thread may use it.

    Each holds a workspace of 1/512 of the GPU's memory, and opening one runs the self-check. So a
    device is let go only when it has been idle for IDLE_SECONDS and KEPT_STREAMS others have been
    used since: streams that take turns stay open, however many they are.
    """

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._lock = threading.Lock()
        # A device that has been let go is found here for as long as something else holds it.
        self._open: weakref.WeakValueDictionary[int, Device] = weakref.WeakValueDictionary()
        self._recent: dict[int, tuple[float, Device]] = {}  # in order of their last use
        self._pinned: set[Device] = set()

    def device(self, stream: int, pin: bool) -> Device:
        """A pinned device is never closed."""
        # Opening and closing wait for a stream, so neither happens under the lock.
        with self._lock:
            found = self._open.get(stream)
        opened = found or Device(_native.library(), "cuda", self._ordinal, _native.pointer(stream))
        with self._lock:
            device = self._open.setdefault(stream, opened)
            if pin:
                self._pinned.add(device)
            self._recent.pop(stream, None)
            self._recent[stream] = monotonic(), device
        return device

    def close_idle(self) -> None:
        limit = monotonic() - IDLE_SECONDS
        with self._lock:
            older = list(self._recent.items())[:-KEPT_STREAMS]  # It holds them past the lock.
            for stream, (last_use, _) in older:
                if last_use < limit:
                    del self._recent[stream]


_gpus: dict[int, Gpu] = {}


@functools.cache
def _cpu(arithmetic: str, threads: int) -> Device:
    if arithmetic == "fma":
        return Device(_native.library(), "cpu", threads)
    return Device(_native.library(), "cpu_as", arithmetic.encode(), threads)


def device_for(where: torch.device) -> Device:
    if where.type == "cpu":
        return _cpu(cpu_arithmetic(), _threads or torch.get_num_threads())
    if where.type != "cuda":
        raise ValueError(f"Lockstep has kernels for cpu and cuda, and this tensor is on {where}")
    gpu = _gpus.get(where.index) or _gpus.setdefault(where.index, Gpu(where.index))
    with torch.cuda.device(where):
        stream = torch.cuda.current_stream()
        # A CUDA graph may be replayed at any time, and its kernels point into the workspace.
        capturing = torch.cuda.is_current_stream_capturing()
        # Closing waits on the stream, and an ExternalStream's owner may have destroyed it by then.
        # torch gives such a stream its handle for an id.
        external = stream.stream_id == stream.cuda_stream != 0
        device = gpu.device(stream.cuda_stream, pin=capturing or external)
        if not capturing:  # Freeing memory would end the capture.
            gpu.close_idle()
    return device


def arithmetic(where: torch.device, dtype: torch.dtype, chosen: str | None) -> str:
    """As GetServerInfo spells it. A CPU has the `chosen` one. Tensor cores take no part in fp32."""
    with cpu_computes(chosen):
        return "fma" if dtype == torch.float32 else device_for(where).arithmetic
