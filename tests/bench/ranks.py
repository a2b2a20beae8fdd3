"""Measures what several ranks cost on a CPU, and how they divide the memory.

    .venv/bin/python -m tests.bench.ranks --model FOLDER

The model is as for speed.py. It needs two cores, and memory for two copies of the checkpoint.
"""

from pathlib import Path

from tests.bench.common import alternate, make_parser, spread, verified_loads
from tests.bench.layouts import Layout
from tests.bench.shape import Shape
from tests.harness.daemon import Daemon, anonymous_bytes, children_of

FLAGS = ["--enable-rl", "--num-kv-blocks=128"]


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


def throughput(folder: Path, layout: Layout, streams: int, steps: int) -> None:
    with (
        Daemon(folder, *FLAGS, "--threads=2") as one,
        Daemon(folder, *FLAGS, "--threads=1", *layout.flags) as two,
    ):
        alone, together, ratios = alternate(
            verified_loads(one),
            verified_loads(two),
            lambda side: side.decode(streams, 4, steps).tokens_per_second,
        )
    print(f"| {layout} | {streams} | {alone:.1f} | {together:.1f} | {spread(ratios, 2)} |")


def main() -> None:
    folder = make_parser(__doc__, model=True, threads=False).parse_args().model
    memory(folder)
    print("\n| Layout | Streams | 1 rank of 2 threads, tokens/s | 2 ranks of 1 | Ratio |")
    print("|---|---|---|---|---|")
    for layout in Layout(tp=2), Layout(ep=2):
        for streams, steps in (1, 100), (32, 20):
            throughput(folder, layout, streams, steps)


if __name__ == "__main__":
    main()
