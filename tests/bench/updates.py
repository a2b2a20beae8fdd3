"""Times weight updates on a CPU, against moving the same bytes and doing nothing with them.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.updates --model FOLDER

It needs memory for four copies of the checkpoint.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
import numpy as np
import torch
from safetensors.torch import load_file

import lockstep
from lockstep import _tensors, _updates
from tests.bench import memory
from tests.bench.common import make_parser
from tests.harness.daemon import BUILD, Daemon

ROUNDS = 6


def plain_copy(files: list[Path], target: memoryview) -> None:
    """From the page cache into memory that has been touched, as the daemon's weights have."""
    for file in files:
        with file.open("rb", buffering=0) as stream:
            while count := stream.readinto(target[: 1 << 30]):
                target = target[count:]


def bare_stream(channel: grpc.Channel, tensors: dict[str, torch.Tensor]) -> None:
    """With one copy of each byte on this side, and no checksums."""

    def messages() -> Iterator[bytes]:
        for tensor in tensors.values():
            for piece in _tensors.pieces(tensor):
                for start in range(0, len(piece), _updates.CHUNK_BYTES):
                    data = piece[start : start + _updates.CHUNK_BYTES]
                    head = _updates._field(1, len(data))
                    yield b"".join([_updates._field(2, len(head) + len(data)), head, data])

    channel.stream_unary("/lockstep.v1.Control/UpdateWeights")(messages())


def main() -> None:
    folder = make_parser(__doc__, model=True, threads=False).parse_args().model.resolve()
    files = sorted(folder.glob("*.safetensors"))
    tensors = {name: tensor for file in files for name, tensor in load_file(file).items()}
    target = np.ones(sum(file.stat().st_size for file in files), np.uint8)

    sink = subprocess.Popen(BUILD / "tests/bin/grpc_sink", stdout=subprocess.PIPE, text=True)
    try:
        assert sink.stdout
        channel = grpc.insecure_channel(f"127.0.0.1:{int(sink.stdout.readline())}")
        with Daemon(folder, "--enable-rl") as daemon, lockstep.Client(daemon.address) as client:
            expected = client.info().weight_hash
            sides: dict[str, Callable[[], lockstep.Weights | None]] = {
                "plain copy": lambda: plain_copy(files, target.data),
                "from disk": lambda: client.update_weights_from_disk(folder),
                "bare stream": lambda: bare_stream(channel, tensors),
                "streamed": lambda: client.update_weights(tensors),
            }
            bare_stream(channel, tensors)  # It maps the files.
            pids = {"daemon": str(daemon.process.pid), "client": "self"}
            before = {who: (memory.peak(pid), memory.resident(pid))[1] for who, pid in pids.items()}
            seconds: dict[str, list[float]] = {name: [] for name in sides}
            for turn in range(ROUNDS):
                for name in reversed(sides) if turn % 2 else sides:
                    start = time.perf_counter()
                    result = sides[name]()
                    seconds[name].append(time.perf_counter() - start)
                    if result and result.hash != expected:
                        raise SystemExit(f"{name} gave other weights")
            extra = {who: memory.peak(pid) - before[who] for who, pid in pids.items()}
    finally:
        sink.kill()

    print(f"{target.size / 1e9:.1f} GB in {len(tensors)} tensors; medians of {ROUNDS}")
    median = {name: statistics.median(times) for name, times in seconds.items()}
    for name, times in seconds.items():
        print(f"{name:12} {median[name]:.2f} s ({min(times):.2f} to {max(times):.2f})")
    print(f"from disk over plain copy: {median['from disk'] / median['plain copy']:.2f}")
    print(f"streamed over bare stream: {median['streamed'] / median['bare stream']:.2f}")
    print("extra memory:", ", ".join(f"{who} {size / 1e6:.0f} MB" for who, size in extra.items()))


if __name__ == "__main__":
    main()
