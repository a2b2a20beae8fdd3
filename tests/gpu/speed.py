"""The steps that time models with random weights. A rehearsal records only counts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from tests.bench.gpu_targets import H100_BANDWIDTH, SHORT_PROMPT, Sizes, measure
from tests.bench.loads import KernelUse, Loads
from tests.bench.shape import Shape
from tests.gpu.context import Context
from tests.gpu.daemon import Daemon, serve, skipped_without_nccl
from tests.gpu.findings import Failure, Skip

REHEARSAL = Sizes(context=20, prompts=2, streams=3, groups=2, samples=2, steps=4)
SUSTAINED = 0.9  # of the memory's peak rate: 3.0 of an H100's 3.35 TB/s
LEAST_MEMORY = 78e9  # for the weights, and the keys of 64 streams
PROFILED_STEPS = 64  # The counters may be one step apart.


def _serve(context: Context, *flags: str) -> AbstractContextManager[Daemon]:
    if (memory := context.gpu.get("memory_bytes", LEAST_MEMORY)) < LEAST_MEMORY:
        raise Skip(f"Qwen3-30B-A3B needs a GPU of 80 GB, and this one has {memory / 1e9:.0f}")
    room = "--num-kv-blocks=1024" if context.emulated else "--gpu-memory-utilization=0.95"
    return serve(context, context.qwen(), "--max-model-len=4096", room, *flags)


def targets(context: Context, *flags: str) -> None:
    """A missed target is reported, and is no failure."""
    bandwidth = SUSTAINED * context.gpu.get("peak_bytes_per_second", 0) or H100_BANDWIDTH
    sizes = REHEARSAL if context.emulated else Sizes()
    with _serve(context, *flags) as daemon:
        for speed in measure(daemon.loads, Shape(context.qwen()), sizes, bandwidth):
            if context.emulated:
                context.record.note(f"{speed.load}: rehearsed, and not timed")
            else:
                context.record.note(str(speed))
                context.record.figure("bound_bytes_per_second", bandwidth)
                context.record.figure(speed.load, speed.figures())


def without_overlap(context: Context) -> None:
    """The daemon times the overlap on a small model alone. This shows its worth on a real one."""
    targets(context, "--kernel-choices=pdl=off")


def layouts(context: Context) -> None:
    """The targets and the bound are those of one GPU, so they are left out."""
    sizes = REHEARSAL if context.emulated else Sizes()
    for layout in context.layouts:
        with skipped_without_nccl(), _serve(context, *layout.flags) as daemon:
            for speed in measure(daemon.loads, Shape(context.qwen()), sizes, H100_BANDWIDTH):
                load = f"{layout}, {speed.load}"
                if context.emulated:
                    context.record.note(f"{load}: rehearsed, and not timed")
                else:
                    context.record.note(f"{load}: {speed.rate:.0f} tokens/s")
                    context.record.figure(load, {"tokens_per_second": speed.rate})


def kernel_table(kernels: dict[str, KernelUse], timed: bool) -> dict[str, dict[str, Any]]:
    """Of the mean step, with the kernel that takes the longest first."""
    if not timed:
        return {name: {"launches": kernels[name].launches} for name in sorted(kernels)}
    total = sum(use.seconds for use in kernels.values())
    return {
        name: {
            "launches": use.launches,
            "us_per_launch": 1e6 * use.seconds / use.launches,
            "us_per_step": 1e6 * use.seconds,
            "share": use.seconds / total,
        }
        for name, use in sorted(kernels.items(), key=lambda item: -item[1].seconds)
    }


def _profiles(loads: Loads, sizes: Sizes) -> Iterator[tuple[str, dict[str, KernelUse]]]:
    steps, prompts = min(PROFILED_STEPS, sizes.steps), -(-sizes.prompts // 4)
    loads.verify()
    yield "1 stream", loads.decode(1, SHORT_PROMPT, steps).kernels
    loads.prefill(sizes.context, prompts)  # It loads the kernels of a large step.
    yield "prefill", loads.prefill_kernels(sizes.context, prompts)
    yield f"{sizes.streams} streams", loads.decode(sizes.streams, sizes.context, steps).kernels


def _record_kernels(context: Context, daemon: Daemon, prefix: str = "") -> None:
    for kind, used in _profiles(daemon.loads, REHEARSAL if context.emulated else Sizes()):
        load = prefix + kind
        if not used:
            raise Failure(f"{load}: /metrics counts no kernel")
        table = kernel_table(used, timed=not context.emulated)
        context.record.figure(load, table)
        print(load)
        for name, row in table.items():
            print(f"  {name:44}", *(f"{key} {value:<10.4g}" for key, value in row.items()))
        summary = f"{load}: {sum(use.launches for use in used.values()):.0f} launches a step"
        if not context.emulated:
            longest = (f"{name} {row['share']:.0%}" for name, row in list(table.items())[:4])
            milliseconds = 1e3 * sum(use.seconds for use in used.values())
            summary += f" in {milliseconds:.2f} ms: {', '.join(longest)}"
        context.record.note(summary)


def kernels(context: Context) -> None:
    """Profiling slows a step, so it has a daemon of its own."""
    with _serve(context, "--profile-kernels") as daemon:
        _record_kernels(context, daemon)


def hybrid_kernels(context: Context) -> None:
    """Qwen3-Next has the kernels of Qwen3.5."""
    room = "--num-kv-blocks=1024" if context.emulated else "--gpu-memory-utilization=0.9"
    for name in "Qwen3.5-35B-A3B", "gpt-oss-20b":
        with serve(context, context.hybrid(name), room, "--profile-kernels") as daemon:
            _record_kernels(context, daemon, f"{name}, ")
