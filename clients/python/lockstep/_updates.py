"""The client's side of Control.UpdateWeights."""

import functools
import queue
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import xxhash

from lockstep import _ranks, _shared_memory, _tensors
from lockstep._api import field_numbers, message
from lockstep._errors import InvalidRequestError, LockstepError, translated_errors
from lockstep._results import Weights
from lockstep._snapshot import Snapshot

NamedTensors = Mapping[str, Any] | Iterable[tuple[str, Any]]
Transport = Literal["stream", "shared_memory", "cuda_ipc", "nccl"]
StartCall = Callable[[Iterator[bytes]], Any]

CHUNK_BYTES = 2 << 20
_CHUNKS_IN_FLIGHT = 4
_CHUNK_FIELD = field_numbers("UpdateWeightsRequest")["chunk"]
_DATA_FIELD = field_numbers("Chunk")["data"]


class Outbox:
    """An UpdateWeights call, and the few messages that wait for it."""

    def __init__(self, start: StartCall, *first: bytes) -> None:
        self._queue: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._room = threading.Semaphore(_CHUNKS_IN_FLIGHT)
        for each in first:
            self._queue.put(each)
        self.call = start(self._messages())
        self.call.add_done_callback(lambda _: self._room.release())

    def put(self, encoded: bytes) -> bool:
        """Waits for room. False if the call has ended."""
        if not self.call.done():
            self._room.acquire()
        if self.call.done():
            return False
        self._queue.put(encoded)
        return True

    def close(self) -> None:
        self._queue.put(None)

    def cancel(self) -> None:
        """It does nothing to a call that has ended."""
        self.call.cancel()
        self.close()

    def _messages(self) -> Iterator[bytes]:
        while (encoded := self._queue.get()) is not None:
            yield encoded
            self._room.release()


def update(
    start: StartCall,
    named_tensors: NamedTensors,
    manifest: dict[str, Any],
    transport: Transport,
    nccl: Callable[[], Any],
) -> Weights:
    """`nccl` gives the client's lockstep.torch._broadcast.Sender."""
    senders: dict[str, Callable[..., Weights]] = {
        "stream": _stream,
        "shared_memory": _share_host,
        "cuda_ipc": _share_device,
        "nccl": functools.partial(_broadcast, nccl),
    }
    if transport not in senders:
        raise ValueError(f"transport is {transport!r}; expected one of {', '.join(senders)}")
    snapshot = snapshot_of(named_tensors)
    manifest = manifest | {"tensors": snapshot.infos}
    if transport in ("stream", "nccl"):  # The daemon cannot look ahead of what it writes.
        snapshot.require_finite()
    if not snapshot.sharded:
        return senders[transport](start, manifest, snapshot)
    if transport == "cuda_ipc":
        raise ValueError("cuda_ipc would gather every DTensor at once; use another transport")
    return _on_senders(lambda: senders[transport](start, manifest, snapshot), snapshot)


def snapshot_of(named_tensors: NamedTensors) -> Snapshot:
    """One that was taken earlier stands."""
    if isinstance(named_tensors, Snapshot):
        return named_tensors
    pairs = list(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
    _refuse_adapters(name for name, _ in pairs)
    snapshot = Snapshot(_scales_first(pairs))
    if isinstance(named_tensors, Iterator):
        _refuse_a_reused_buffer(pairs)
    return snapshot


def _refuse_adapters(names: Iterable[str]) -> None:
    for name in names:
        if re.search(r"\.lora_(embedding_)?[AB]\.", name):
            raise InvalidRequestError(
                f"{name} is a LoRA factor, and the daemon takes merged weights; call "
                "lockstep.torch.update_weights(model, client)",
                "INVALID_ARGUMENT",
            )


def _scales_first(pairs: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Moves scales to just before their tensors, since the daemon holds whichever comes first."""
    places = {name: index for index, (name, _) in enumerate(pairs)}

    def place(index: int) -> tuple[int, bool]:
        owner = re.sub(r"\.scale$", ".weight", re.sub(r"_scale(_inv)?$", "", pairs[index][0]))
        target = places.get(owner, index)
        return target, target == index

    return [pairs[index] for index in sorted(range(len(pairs)), key=place)]


def _refuse_a_reused_buffer(pairs: list[tuple[str, Any]]) -> None:
    """The manifest comes first, so a generator has run to its end before any byte is read."""
    owners: dict[int, str] = {}
    for name, tensor in pairs:
        address = _tensors.address(tensor)
        if address and name != "lm_head.weight" and owners.setdefault(address, name) != name:
            raise ValueError(
                f"{name} lies in the memory of {owners[address]}, which it may have overwritten; "
                "yield tensors that stay as they are, or pass a dict"
            )


def _on_senders(send: Callable[[], Weights], snapshot: Snapshot) -> Weights:
    import torch.distributed as distributed

    own: Weights | Exception | None = None
    if distributed.get_rank() in snapshot.senders:
        try:
            own = send()
        except (LockstepError, OSError, RuntimeError) as error:
            own = error
    snapshot.finish()  # A sender too, if it stopped early: the others are waiting for it.
    outcomes = _ranks.gather(own)
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return next(outcome for outcome in outcomes if isinstance(outcome, Weights))


def _stream(start: StartCall, manifest: dict[str, Any], snapshot: Snapshot) -> Weights:
    pieces = (piece for tensor in snapshot.tensors for piece in _tensors.pieces(tensor))
    return _send(start, manifest, snapshot.guarded(chunks(pieces)))


def _share_host(start: StartCall, manifest: dict[str, Any], snapshot: Snapshot) -> Weights:
    # Written and not mapped, so that a full /dev/shm is an error and no SIGBUS.
    with _shared_memory.temporary_file() as file:
        for info, tensor in zip(manifest["tensors"], snapshot.tensors, strict=True):
            info["offset"] = file.tell()
            file.writelines(_tensors.pieces(tensor))
        file.flush()
        snapshot.require_unchanged()
        return _send(start, manifest | {"buffers": [{"shared_memory": "/" + Path(file.name).name}]})


def _share_device(start: StartCall, manifest: dict[str, Any], snapshot: Snapshot) -> Weights:
    from lockstep.torch._kernels import export

    held = [tensor.detach().contiguous() for tensor in snapshot.tensors]
    handles: dict[bytes, int] = {}
    for info, tensor in zip(manifest["tensors"], held, strict=True):
        handle, info["offset"] = export(tensor)
        info["buffer"] = handles.setdefault(handle, len(handles))
    buffers = [{"cuda_ipc_handle": handle} for handle in handles]
    # The daemon reads the trainer's own memory, so it must wait for the check.
    manifest = manifest | {"buffers": buffers, "confirm_buffers": True}
    return _send(start, manifest, confirm=snapshot.require_unchanged)


def _broadcast(
    nccl: Callable[[], Any], start: StartCall, manifest: dict[str, Any], snapshot: Snapshot
) -> Weights:
    def announce(whole: dict[str, Any]) -> Any:
        return start(iter([message("UpdateWeightsRequest", manifest=whole).SerializeToString()]))

    reply = nccl().send(announce, manifest, snapshot)
    return Weights(reply.weight_version, reply.weight_hash)


def _send(
    start: StartCall,
    manifest: dict[str, Any],
    encoded: Iterable[bytes] = (),
    confirm: Callable[[], None] | None = None,
) -> Weights:
    """Produces on this thread, where the caller's CUDA stream and collectives belong."""
    outbox = Outbox(start, message("UpdateWeightsRequest", manifest=manifest).SerializeToString())
    try:
        for chunk in encoded:
            if not outbox.put(chunk):
                break
        if confirm is not None:
            outbox.call.initial_metadata()
            confirm()
            outbox.put(message("UpdateWeightsRequest", chunk={}).SerializeToString())
        outbox.close()
        with translated_errors():
            reply = outbox.call.result()
    finally:
        outbox.cancel()
    return Weights(reply.weight_version, reply.weight_hash)


def chunks(pieces: Iterable[memoryview]) -> Iterator[bytes]:
    """Encoded UpdateWeightsRequests. Small tensors share one."""
    position, size, parts = 0, 0, []
    for piece in pieces:
        while piece:
            parts.append(piece[: CHUNK_BYTES - size])
            piece = piece[CHUNK_BYTES - size :]
            size += len(parts[-1])
            if size == CHUNK_BYTES:
                yield _encode(parts, size, position)
                position, size, parts = position + size, 0, []
    if parts:
        yield _encode(parts, size, position)


def _encode(parts: list[memoryview], size: int, position: int) -> bytes:
    """protobuf would copy the data three times, and this copies it once."""
    checksum = xxhash.xxh3_64(seed=position)
    for part in parts:
        checksum.update(part)
    head = message("Chunk", checksum=checksum.intdigest()).SerializeToString()
    head += _field(_DATA_FIELD, size)
    return b"".join([_field(_CHUNK_FIELD, len(head) + size), head, *parts])


def _field(number: int, length: int) -> bytes:
    """What precedes a length-delimited field: its tag, and its length as a varint."""
    encoded = [number << 3 | 2]
    while length >= 0x80:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*encoded, length])
