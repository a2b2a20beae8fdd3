"""Loads a running daemon through `lockstep bench`. It needs the standard library alone."""

import json
import re
import subprocess
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

STEPS = "iteration_tokens_total_count"
STARTED = "time_to_first_token_seconds_count"
RUNNING = "num_requests_running"
PREEMPTIONS = "num_preemptions_total"
ENDLESS = 1 << 24
SERIES = re.compile(r'^lockstep:(\w+)\{(?:kernel="([^"]*)",)?model_name=.* (\S+)$', re.M)

Metrics = dict[str, float]  # A kernel's series is named COUNTER/KERNEL.


def run_json(*command: object) -> Any:
    return json.loads(subprocess.check_output([str(part) for part in command]))


@dataclass
class KernelUse:
    """In the mean step."""

    launches: float
    seconds: float


def change_per_step(first: Metrics, last: Metrics) -> Metrics:
    steps = last[STEPS] - first[STEPS]
    return {name: (last[name] - first.get(name, 0)) / steps for name in last}


def kernels_of(per_step: Metrics) -> dict[str, KernelUse]:
    """Those that ran. A daemon counts them only with --profile-kernels."""
    return {
        kernel: KernelUse(launches, per_step[f"kernel_seconds_total/{kernel}"])
        for name, launches in per_step.items()
        if (kernel := name.removeprefix("kernel_launches_total/")) != name and launches > 0
    }


@dataclass
class Decode:
    """The mean step, while every stream is decoding."""

    streams: int
    seconds: float
    scheduler_seconds: float
    experts: float
    context: float
    keys: float  # of all streams, with a prompt that several share counted once
    kv_bytes: float  # at the end
    kernels: dict[str, KernelUse]

    @property
    def tokens_per_second(self) -> float:
        return self.streams / self.seconds


@dataclass
class Loads:
    client: Path
    address: str
    http_address: str

    def verify(self) -> None:
        """Fails if Generate and Score disagree, and serves as the warm-up."""
        run_json(self.client, "verify", "--max-tokens=8", "--json", f"--server={self.address}")

    def prefill(self, tokens: int, prompts: int = 1) -> float:
        """Tokens a second."""
        result = run_json(*self._bench(prompts, tokens, 1))
        return float(result["prompt_tokens"] / result["seconds"])

    def prefill_kernels(self, tokens: int, prompts: int) -> dict[str, KernelUse]:
        first = self.metrics()
        self.prefill(tokens, prompts)
        return kernels_of(change_per_step(first, self._idle_metrics()))

    def decode(
        self, streams: int, prompt: int, steps: int, *flags: str, samples: int = 1
    ) -> Decode:
        """Streams take turns to prefill, so the `steps` or more that count come after that.

        They come in groups of `samples`, and a group shares its prompt.
        """
        start = self.metrics()
        command = self._bench(streams, prompt, ENDLESS, *flags, samples=samples)
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as client:

            def read(until: Callable[[Metrics], bool]) -> Metrics:
                while not until(now := self.metrics()):
                    if client.poll() is not None:
                        raise RuntimeError("lockstep bench ended before it had been measured")
                    time.sleep(0.2)
                return now

            try:
                first = read(lambda now: now[STARTED] - start[STARTED] == streams)
                last = read(lambda now: now[STEPS] - first[STEPS] >= steps)
            finally:
                client.kill()
        if last[RUNNING] != streams or last[PREEMPTIONS] != start[PREEMPTIONS]:
            raise RuntimeError(f"the daemon has no room for {streams} streams of this length")
        self._idle_metrics()

        per_step = change_per_step(first, last)
        sampled = "generation_tokens_total"
        generated = (first[sampled] + last[sampled]) / 2 - start[sampled]
        return Decode(
            streams,
            seconds=per_step["inter_token_latency_seconds_sum"] / streams,
            scheduler_seconds=per_step["scheduler_seconds_total"],
            experts=per_step["expert_activations_total"],
            context=prompt + generated / streams,
            keys=streams // samples * prompt + generated,
            kv_bytes=last["kv_cache_held_bytes"],
            kernels=kernels_of(per_step),
        )

    def _bench(
        self, streams: int, prompt: int, output: int, *flags: str, samples: int = 1
    ) -> list[str]:
        groups = [f"--groups={streams // samples}", f"--samples={samples}", "--use-n"]
        sizes = [f"--prompt-tokens={prompt}", f"--output-tokens={output}", "--spread=0"]
        fixed = [f"--concurrency={streams}", "--json", f"--server={self.address}"]
        return [str(self.client), "bench", *groups, *sizes, *fixed, *flags]

    def _idle_metrics(self) -> Metrics:
        while (now := self.metrics())[RUNNING] > 0:
            time.sleep(0.01)
        return now

    def metrics(self) -> Metrics:
        """The series that have no label but the model's name, or that and a kernel's."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"http://{self.http_address}/metrics") as response:
            series = SERIES.findall(response.read().decode())
        return {
            f"{name}/{kernel}" if kernel else name: float(value)
            for name, kernel, value in series
            if not name.endswith("_bucket")
        }
