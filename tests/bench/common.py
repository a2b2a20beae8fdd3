"""What the benchmarks that start their own daemons share."""

import argparse
import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.bench.loads import Loads
from tests.harness.daemon import BIN, BUILD, Daemon, clean_environment


def make_parser(doc: str | None, *, model: bool, threads: bool) -> argparse.ArgumentParser:
    """With a required --model and with --threads, if they are asked for."""
    parser = argparse.ArgumentParser(
        description=doc, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if model:
        parser.add_argument("--model", type=Path, required=True)
    if threads:
        parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    return parser


def kernel_seconds(pattern: str, threads: int) -> list[float]:
    """The time of each entry of kernel_bench that matches."""
    command = [str(BUILD / "tests/bin/kernel_bench"), f"--benchmark_filter={pattern}"]
    environment = clean_environment({"LOCKSTEP_THREADS": str(threads)})
    table = subprocess.check_output(
        [*command, "--benchmark_format=json"], env=environment, stderr=subprocess.DEVNULL
    )
    return [entry["real_time"] / 1e6 for entry in json.loads(table)["benchmarks"]]


def verified_loads(daemon: Daemon) -> Loads:
    loads = Loads(BIN / "lockstep", daemon.address, daemon.http_address)
    loads.verify()
    return loads


@contextmanager
def serve(folder: Path, threads: int, *flags: str) -> Iterator[Loads]:
    with Daemon(folder, "--enable-rl", f"--threads={threads}", *flags) as daemon:
        yield verified_loads(daemon)


def spread(values: list[float], digits: int) -> str:
    middle, least, most = (f"{f(values):.{digits}f}" for f in (statistics.median, min, max))
    return f"{middle} ({least} to {most})"


def alternate(
    a: Loads, b: Loads, rate: Callable[[Loads], float]
) -> tuple[float, float, list[float]]:
    """Runs A B B A three times. Gives each side's median, and the six ratios b / a, sorted."""
    of_a, of_b = [], []
    for _ in range(3):
        of_a.append(rate(a))
        of_b += [rate(b), rate(b)]
        of_a.append(rate(a))
    ratios = sorted(y / x for x, y in zip(of_a, of_b, strict=True))
    return statistics.median(of_a), statistics.median(of_b), ratios
