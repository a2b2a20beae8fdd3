"""Measures what expert parallelism costs on a CPU, and how it divides the memory.

    .venv/bin/python -m tests.bench.ranks --model FOLDER

The model is as for speed.py. It needs two cores, and memory for two copies of the checkpoint.
"""

import statistics
from pathlib import Path

from tests.bench.common import alternate, make_parser, verified_loads
from tests.bench.shape import Shape
from tests.harness.daemon import Daemon, anonymous_bytes, children_of

FLAGS = ["--enable-rl", "--num-kv-blocks=128"]
STREAMS, STEPS = 32, 20


def memory(folder: Path) -> None:
    shape = Shape(folder)
    shared = shape.weight_bytes - shape.expert_bytes
    print("| Ranks | Largest process | Less the weights that all hold | Of the experts' size |")
    print("|---|---|---|---|")
    for ranks in 1, 2, 3, 4:
        with Daemon(folder, *FLAGS, f"--expert-parallel-size={ranks}") as daemon:
            pid = daemon.process.pid
            most = max(map(anonymous_bytes, [pid, *children_of(pid)]))
        own = most - shared
        share = own / shape.expert_bytes
        print(f"| {ranks} | {most / 1e9:.2f} GB | {own / 1e9:.2f} GB | {share:.3f} |")


def throughput(folder: Path) -> None:
    with (
        Daemon(folder, *FLAGS, "--threads=2") as one,
        Daemon(folder, *FLAGS, "--threads=1", "--expert-parallel-size=2") as two,
    ):
        *rates, ratios = alternate(
            verified_loads(one),
            verified_loads(two),
            lambda side: side.decode(STREAMS, 4, STEPS).tokens_per_second,
        )
    for name, rate in zip(["1 rank of 2 threads", "2 ranks of 1"], rates, strict=True):
        print(f"{name}, {STREAMS} streams: {rate:.1f} tokens/s")
    print(f"ratio: {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})")


def main() -> None:
    folder = make_parser(__doc__, model=True, threads=False).parse_args().model
    memory(folder)
    throughput(folder)


if __name__ == "__main__":
    main()
