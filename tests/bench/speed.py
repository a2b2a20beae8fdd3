"""Measures the daemon on a CPU, in RL mode through gRPC, against the machine and against peers.

    .venv/bin/python -m tests.bench.speed [--shape RELEASE | --model FOLDER]
        [--gguf FILE --peer NAME=COMMAND ...]

The model is a qwen3_moe, granitemoe, qwen3_5_moe or gpt_oss checkpoint. Without one it has random
weights in the shape of the release that --shape names, cut to 4 layers and 16,384 tokens.

A peer is a llama-batched-bench with any flags of its own, and the GGUF file holds the same weights
for it. Some of these feed random tokens. Others feed one token everywhere, and so read only that
token's experts: give those as --repeating-peer.
"""

import argparse
import itertools
import re
import shlex
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tests.bench.common import make_parser, spread, verified_loads
from tests.bench.loads import Decode, run_json
from tests.bench.shape import QWEN, RELEASES, Shape, write_cut
from tests.harness.daemon import BUILD, Daemon

PROMPT, STREAMS, SHORT_PROMPT = 512, 32, 4
STEPS = {1: 96, STREAMS: 24}
SNAPSHOTS = 4

PREFILL, ONE, MANY = f"{PROMPT}-token prefill", "decode, 1 stream", f"decode, {STREAMS} streams"
SAME_PREFILL, SAME_MANY = "prefill, one token repeated", f"{STREAMS} streams, all alike"

Figures = dict[str, float]
Side = Callable[[], Figures]


class Lockstep:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.loads = verified_loads(daemon)
        self.steps: dict[str, Decode] = {}
        self._tokens = itertools.count()  # A prompt that came before would be cached.

    def measure(self) -> Figures:
        prefill = self.loads.prefill(PROMPT)
        start = time.perf_counter()
        prompt = [next(self._tokens)] * PROMPT
        self.daemon.call("Generate", prompt_token_ids=prompt, sampling={"max_tokens": 1})
        figures = {PREFILL: prefill, SAME_PREFILL: PROMPT / (time.perf_counter() - start)}
        alike = [f"--shared-tokens={SHORT_PROMPT}", "--temperature=0"]
        for name, streams, flags in (ONE, 1, []), (MANY, STREAMS, []), (SAME_MANY, STREAMS, alike):
            self.steps[name] = self.loads.decode(streams, SHORT_PROMPT, STEPS[streams], *flags)
            figures[name] = self.steps[name].tokens_per_second
        return figures


def measure_peer(command: list[str], repeating: bool) -> Figures:
    def run(streams: int, prompt: int, steps: int) -> list[float]:
        sizes = ["-c", "2048", "-npl", str(streams), "-npp", str(prompt), "-ntg", str(steps)]
        ran = subprocess.run([*command, *sizes], capture_output=True, text=True, errors="replace")
        rows = re.findall(r"^\|([ .\d|]+)\|$", ran.stdout + ran.stderr, re.M)
        if ran.returncode != 0 or not rows:
            raise SystemExit(f"{shlex.join(ran.args)} gave no table:\n{ran.stderr[-2000:]}")
        return [float(cell) for cell in rows[0].split("|")]

    prefill = run(1, PROMPT, 1)[5]
    one, many = (run(streams, SHORT_PROMPT, steps)[7] for streams, steps in STEPS.items())
    if repeating:
        return {SAME_PREFILL: prefill, ONE: one, SAME_MANY: many}
    return {PREFILL: prefill, ONE: one, MANY: many}


def bounds(shape: Shape, steps: dict[str, Decode], bandwidth: float, peak: float) -> Figures:
    """Tokens a second if the slower of reading and computing took all the time."""
    prefill = PROMPT * peak / shape.step_flops(PROMPT, PROMPT / 2, 1)
    figures = {PREFILL: prefill, SAME_PREFILL: prefill}
    for name, step in steps.items():
        reading = shape.step_bytes(step.experts, step.streams * step.context, step.streams)
        computing = shape.step_flops(step.streams, step.context, step.streams) / peak
        figures[name] = step.streams / max(reading / bandwidth, computing)
    return figures


def print_table(rounds: dict[str, list[Figures]]) -> None:
    """A ratio is taken within a round, because a shared machine drifts."""
    ours = rounds.pop("Lockstep")
    columns = "".join(f" {name} | Lockstep over it |" for name in rounds)
    print(f"\n| Tokens a second | Lockstep |{columns}\n{'|---' * (2 + 2 * len(rounds))}|")
    for row in PREFILL, ONE, MANY, SAME_PREFILL, SAME_MANY:
        cells = [row, spread([each[row] for each in ours], 1)]
        for theirs in rounds.values():
            if row not in theirs[0]:
                cells += ["", ""]
                continue
            cells.append(f"{statistics.median(each[row] for each in theirs):.1f}")
            cells.append(spread([a[row] / b[row] for a, b in zip(ours, theirs, strict=True)], 2))
        print(f"| {' | '.join(cells)} |")


def measure(folder: Path, peers: dict[str, Side], args: argparse.Namespace) -> None:
    shape = Shape(folder)
    # A small KV cache, so that untouched memory cannot flatter the memory figure.
    flags = ["--enable-rl", f"--threads={args.threads}", "--num-kv-blocks=128", "--block-size=16"]
    flags += [f"--max-num-seqs={STREAMS}", f"--num-state-snapshots={SNAPSHOTS}"]
    with Daemon(folder, *flags, *([] if args.model else ["--load-format=dummy"])) as daemon:
        info = daemon.call("GetServerInfo")
        ours = Lockstep(daemon)
        sides = {"Lockstep": ours.measure, **peers}
        rounds: dict[str, list[Figures]] = {name: [] for name in ("Limit", *sides)}
        machine = defaultdict(list)
        for turn in range(args.rounds):
            limits = run_json(BUILD / "tests/bin/machine_limits", args.threads)
            for name in sides if turn % 2 == 0 else reversed(sides):
                rounds[name].append(sides[name]())
            for name in "read_gb_per_s", "burst_read_gb_per_s", "peak_gflop_per_s":
                machine[name].append(limits[name])
            bandwidth, peak = limits["read_gb_per_s"] * 1e9, limits["peak_gflop_per_s"] * 1e9
            rounds["Limit"].append(bounds(shape, ours.steps, bandwidth, peak))
        anonymous = daemon.anonymous_bytes()

    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"Lockstep {info.version} on {', '.join([*cpu[:1], info.device])}")
    print(f"Medians of {args.rounds} rounds, with the least and the most")
    for name, values in machine.items():
        print(f"{name}: {spread(values, 1)}")
    tokens = info.num_kv_blocks * info.block_size
    needed = shape.weight_bytes + shape.cache_bytes(tokens, STREAMS + SNAPSHOTS)
    print(f"anonymous memory over weights and KV cache: {anonymous / needed:.3f}")
    print_table(rounds)


def main() -> None:
    parser = make_parser(__doc__, model=False, threads=True)
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--shape", choices=RELEASES, default=QWEN.name)
    model.add_argument("--model", type=Path)
    parser.add_argument("--gguf", type=Path)
    for flag in "--peer", "--repeating-peer":
        parser.add_argument(flag, action="append", default=[], metavar="NAME=COMMAND")
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    peers: dict[str, Side] = {}
    for peer in args.peer + args.repeating_peer:
        name, _, command = peer.partition("=")
        if not command or name in {"Lockstep", "Limit", *peers}:
            parser.error(f"{peer}: expected NAME=COMMAND, with a name of its own")
        if not (args.model and args.gguf):
            parser.error("a peer needs --model and --gguf, with the same weights")
        words = [*shlex.split(command), "-m", str(args.gguf), "-t", str(args.threads)]
        peers[name] = partial(measure_peer, words, peer in args.repeating_peer)
    with tempfile.TemporaryDirectory() as scratch:
        measure(args.model or write_cut(Path(scratch), RELEASES[args.shape]), peers, args)


if __name__ == "__main__":
    main()
