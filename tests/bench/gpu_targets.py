"""Measures a running daemon against the targets for Qwen3-30B-A3B on an H100. gpu.sh uses it."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.bench.loads import Decode, Loads
from tests.bench.shape import QWEN, Shape

H100_BANDWIDTH = 3.0e12  # bytes a second that it sustains
ONE_STREAM_TARGET, PREFILL_TARGET = 300, 50_000  # tokens a second
SHARE_OF_BOUND_TARGET = 0.85
SHORT_PROMPT = 16


@dataclass(frozen=True)
class Sizes:
    context: int = 2048
    prompts: int = 32  # of the prefill
    streams: int = 64
    groups: int = 32  # of the rollouts
    samples: int = 8
    steps: int = 256


@dataclass
class Speed:
    """All three are tokens a second."""

    load: str
    rate: float
    target: float | None = None
    bound: float | None = None  # if reading each byte once took all the time
    step: Decode | None = None

    @property
    def missed(self) -> bool:
        return self.target is not None and not self.rate >= self.target

    def figures(self) -> dict[str, float | bool]:
        figures: dict[str, float | bool] = {"tokens_per_second": self.rate}
        if self.target is not None:
            figures |= {"target": self.target, "met": not self.missed}
        if self.bound is not None:
            figures |= {"bound": self.bound, "share_of_bound": self.rate / self.bound}
        if self.step is not None:
            figures |= {
                "step_ms": 1e3 * self.step.seconds,
                "scheduler_ms": 1e3 * self.step.scheduler_seconds,
                "context": self.step.context,
                "experts_read": self.step.experts,
            }
        return figures

    def __str__(self) -> str:
        text = f"{self.load}: {self.rate:.0f} tokens/s"
        if self.bound is not None:
            text += f", {self.rate / self.bound:.0%} of the bandwidth bound of {self.bound:.0f}"
        if self.target is not None:
            text += f"; target {self.target:.0f}, {'MISSED' if self.missed else 'met'}"
        return text


def measure(loads: Loads, shape: Shape, sizes: Sizes, bandwidth: float) -> Iterator[Speed]:
    """The quickest loads come first, so that a run that is cut short has those."""

    def bound(step: Decode) -> float:
        return step.streams * bandwidth / shape.step_bytes(step.experts, step.keys, step.streams)

    loads.verify()
    step = loads.decode(1, SHORT_PROMPT, 3 * sizes.steps)
    yield Speed("1 stream", step.tokens_per_second, ONE_STREAM_TARGET, bound(step), step)

    loads.prefill(sizes.context, -(-sizes.prompts // 4))  # It loads the kernels of a large step.
    yield Speed("prefill", loads.prefill(sizes.context, sizes.prompts), PREFILL_TARGET)

    step = loads.decode(sizes.streams, sizes.context - sizes.steps // 2, sizes.steps)
    target = SHARE_OF_BOUND_TARGET * bound(step)
    yield Speed(f"{sizes.streams} streams", step.tokens_per_second, target, bound(step), step)

    streams = sizes.groups * sizes.samples
    step = loads.decode(streams, sizes.context, sizes.steps // 2, samples=sizes.samples)
    name = f"{sizes.groups} groups of {sizes.samples} samples"
    yield Speed(name, step.tokens_per_second, None, bound(step), step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("client", type=Path, help="the lockstep program")
    parser.add_argument("address")
    parser.add_argument("http_address")
    parser.add_argument("--model", type=Path, default=QWEN)
    parser.add_argument("--context", type=int, default=Sizes.context)
    parser.add_argument("--bandwidth", type=float, default=H100_BANDWIDTH, help="bytes a second")
    args = parser.parse_args()
    loads = Loads(args.client, args.address, args.http_address)
    for speed in measure(loads, Shape(args.model), Sizes(context=args.context), args.bandwidth):
        print(speed, flush=True)


if __name__ == "__main__":
    main()
