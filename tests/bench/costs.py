"""Measures what speed.py leaves out: start-up, long contexts, sampling and the scheduler.

    .venv/bin/python -m tests.bench.costs --model FOLDER [--threads N]

The model is as for speed.py, with room for 8,300 tokens.
"""

import statistics
import tempfile
import time
from pathlib import Path

from tests.bench.common import kernel_seconds, make_parser, serve
from tests.bench.loads import run_json
from tests.bench.shape import QWEN, Shape, write_cut
from tests.harness.daemon import BIN, BUILD, Daemon

LONG = 8192


def start_up(folder: Path, threads: int) -> None:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        with Daemon(folder, "--enable-rl", f"--threads={threads}"):
            times.append(time.perf_counter() - start)
    print(f"start-up from the page cache: {statistics.median(times):.2f} s")


def long_context(folder: Path, threads: int) -> None:
    shape = Shape(folder)
    limits = run_json(BUILD / "tests/bin/machine_limits", threads)
    with serve(folder, threads) as loads:
        rate, step = loads.prefill(LONG), loads.decode(1, LONG, 96)
    flops = shape.step_flops(LONG, LONG / 2, 1) * rate / LONG
    print(f"{LONG}-token prefill: {rate:.0f} tokens/s, ", end="")
    print(f"{flops / limits['peak_gflop_per_s'] / 1e9:.0%} of the peak rate")
    read = shape.step_bytes(step.experts, step.context, 1) / step.seconds
    print(f"decode after it: {step.tokens_per_second:.1f} tokens/s, ", end="")
    print(f"{read / limits['read_gb_per_s'] / 1e9:.0%} of the bandwidth")


def sampling(scratch: Path, threads: int) -> None:
    """The two ops are timed alone, since they are less than the noise of a step."""
    times = kernel_seconds("Sample/top_p", threads)
    folder = write_cut(scratch, vocab_size=Shape(QWEN).vocabulary)
    with serve(folder, threads, "--load-format=dummy") as loads:
        for streams, seconds in zip((1, 32), times, strict=True):
            step = loads.decode(streams, 4, 32, "--top-p=0.95").seconds
            print(f"top-p over Qwen's vocabulary, {streams} streams: ", end="")
            print(f"{seconds * 1e3:.2f} ms, {seconds / step:.1%} of a step")


def scheduler(folder: Path, threads: int, *flags: str) -> None:
    with serve(folder, threads, *flags) as loads:
        for streams, steps in (1, 128), (32, 16), (256, 8):
            seconds = loads.decode(streams, 1, steps).scheduler_seconds
            print(f"  {streams} streams: {seconds * 1e6:.0f} µs a step")


def writes(folder: Path) -> None:
    """The CPU time of all threads but the engine's, which is the busiest."""
    with Daemon(folder, "--load-format=dummy", "--threads=1") as daemon:

        def others() -> float:
            tasks = Path(f"/proc/{daemon.process.pid}/task").glob("*/schedstat")
            return sum(sorted(int(task.read_text().split()[0]) for task in tasks)[:-1]) / 1e9

        before = others()
        load = ["--groups=32", "--samples=1", "--prompt-tokens=1", "--output-tokens=400"]
        run_json(BIN / "lockstep", "bench", *load, "--json", f"--server={daemon.address}")
        seconds = (others() - before) / daemon.metric("generation_tokens_total")
    print(f"gRPC's threads: {seconds * 1e6:.0f} µs of CPU time for each streamed token")


def main() -> None:
    args = make_parser(__doc__, model=True, threads=True).parse_args()
    start_up(args.model, args.threads)
    long_context(args.model, args.threads)
    with tempfile.TemporaryDirectory() as scratch:
        sampling(Path(scratch), args.threads)
        # Qwen's routes to record, and next to nothing to compute.
        widths = dict.fromkeys(["hidden_size", "head_dim", "moe_intermediate_size"], 16)
        heads = dict.fromkeys(["num_attention_heads", "num_key_value_heads"], 1)
        thin = write_cut(
            Path(scratch), QWEN, num_hidden_layers=48, vocab_size=64, **widths, **heads
        )
        print("the engine thread outside the kernels, for 48 thin layers on one thread")
        scheduler(thin, 1, "--load-format=dummy")
        writes(thin)
    for threads in sorted({max(args.threads - 1, 1), args.threads}):
        print(f"the same for the model, on {threads} threads")
        scheduler(args.model, threads)


if __name__ == "__main__":
    main()
