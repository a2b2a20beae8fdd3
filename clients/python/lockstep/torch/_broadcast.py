"""The trainer's side of an update over NCCL."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lockstep._errors import translated_errors
from lockstep._native import constants, ffi, pointer
from lockstep._snapshot import Snapshot
from lockstep.torch import _devices

PACKED_BYTES = 256 << 20
TIMEOUT_SECONDS = 600

StartCall = Callable[..., Any]
Guard = Callable[[Iterator[Tensor]], Iterator[Tensor]]  # It may withhold a part, and raise.


class Broadcaster:
    """Rank 0 of an NCCL group with one daemon's ranks. After a failure it can only be closed."""

    def __init__(self, where: torch.device, daemon_ranks: int, start_join: StartCall) -> None:
        self._where = where
        self._device = _devices.device_for(where)
        self._library = self._device.library
        self._group = ffi.new("lockstep_nccl**")
        # NCCL would wait for a daemon that has refused the call.
        self._give_up = ffi.callback("int(void)", self._refused)
        made = ffi.new("char[]", constants.LOCKSTEP_NCCL_ID_BYTES)
        self._device.call("nccl_id", made)
        self.id = bytes(ffi.buffer(made))
        size = 1 + daemon_ranks
        self._call = start_join(nccl_unique_id=self.id, rank_offset=1, world_size=size)
        arguments = self.id, size, TIMEOUT_SECONDS, self._give_up, self._group
        self._beside_call(lambda: self._device.call("nccl_open", *arguments))

    def send(self, call: Any, tensors: Iterator[Tensor], guard: Guard = iter) -> Any:
        """`call` is the UpdateWeights that announces them. Returns its reply."""

        def broadcast() -> None:
            for part in guard(_pack(tensors, self._where)):
                if part.is_cuda:
                    torch.cuda.current_stream(self._where).synchronize()
                data = pointer(part.data_ptr())
                self._library.lockstep_nccl_broadcast(self._group[0], data, part.nbytes)
                del part  # before the next is packed

        self._call = call
        return self._beside_call(broadcast)

    def close(self) -> None:
        if self._group[0]:
            self._library.lockstep_nccl_close(self._group[0])
            self._group[0] = ffi.NULL

    def _refused(self) -> bool:
        return bool(self._call.done() and (self._call.cancelled() or self._call.exception()))

    def _beside_call(self, work: Callable[[], None]) -> Any:
        try:
            try:
                with torch.cuda.device(self._where if self._where.type == "cuda" else -1):
                    work()
            except RuntimeError:
                if not self._refused():  # Otherwise the daemon's reason is the better one.
                    raise
            with translated_errors():
                return self._call.result()
        except BaseException:
            self._call.cancel()
            self.close()
            raise


def _pack(tensors: Iterator[Tensor], where: torch.device) -> Iterator[Tensor]:
    """As Broadcast in control.proto says."""
    held, size = [], 0
    for tensor in tensors:
        if tensor.numel():
            held.append(tensor.detach().to(where).contiguous().view(-1).view(torch.uint8))
            size += len(held[-1])
        if size > PACKED_BYTES:
            yield torch.cat(held)
            held, size = [], 0
    if held:
        yield torch.cat(held)


class Sender:
    """Joins on first use, and again after a failure."""

    def __init__(self, daemon_ranks: int, start_join: StartCall) -> None:
        self._daemon = daemon_ranks, start_join
        self._joined: Broadcaster | None = None

    def send(self, start: StartCall, manifest: dict[str, Any], snapshot: Snapshot) -> Any:
        on_gpu = torch.cuda.is_available()
        where = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
        group, self._joined = self._joined or Broadcaster(where, *self._daemon), None
        broadcast = {"packed_bytes": PACKED_BYTES, "nccl_unique_id": group.id}
        call = start(manifest | {"broadcast": broadcast})
        reply = group.send(call, snapshot.tensors, snapshot.guarded)
        self._joined = group
        return reply

    def close(self) -> None:
        if self._joined is not None:
            self._joined.close()
