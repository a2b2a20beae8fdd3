"""Times a CPU daemon with each arithmetic: its own, and those of the GPUs that it replays.

    .venv/bin/python -m tests.bench.replay --model FOLDER [--threads N] [--tokens N]

FOLDER may be a name in the Hugging Face cache, such as ibm-granite/granite-3.1-1b-a400m-instruct.
"""

import os
import statistics
import time
from contextlib import ExitStack
from pathlib import Path

from tests.bench.common import make_parser, verified_loads
from tests.harness.daemon import Daemon

ARITHMETICS = ["fma", "hopper", "ampere"]
PROMPT = [1, 2, 3, 4]
ROUNDS = 3


def cpu_seconds(daemon: Daemon) -> float:
    """Of all its threads, in user and kernel mode."""
    fields = Path(f"/proc/{daemon.process.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def score(daemon: Daemon, token_ids: list[int]) -> tuple[float, float]:
    """Tokens for each second, and for each second of one core."""
    start, start_cpu = time.perf_counter(), cpu_seconds(daemon)
    daemon.score(token_ids)
    seconds, used = time.perf_counter() - start, cpu_seconds(daemon) - start_cpu
    return len(token_ids) / seconds, len(token_ids) / used


def main() -> None:
    parser = make_parser(__doc__, model=True, threads=True)
    parser.add_argument("--tokens", type=int, default=256, help="of the sequence that is scored")
    args = parser.parse_args()
    flags = ["--enable-rl", "--enable-prefix-caching=false", f"--threads={args.threads}"]
    flags += [f"--max-model-len={args.tokens + 1024}", "--max-num-seqs=8"]
    with ExitStack() as stack:
        daemons = {
            name: stack.enter_context(Daemon(args.model, *flags, f"--arithmetic={name}"))
            for name in ARITHMETICS
        }
        loads = {name: verified_loads(daemon) for name, daemon in daemons.items()}
        # The model's own text, so that routes and attention are as uneven as in a rollout.
        sample = daemons["fma"].sample(
            PROMPT, max_tokens=args.tokens - len(PROMPT), ignore_eos=True, seed=0
        )
        rates: dict[str, list[tuple[float, ...]]] = {name: [] for name in ARITHMETICS}
        for turn in range(ROUNDS):
            for name in ARITHMETICS[:: -1 if turn % 2 else 1]:
                scored = score(daemons[name], [*PROMPT, *sample.token_ids])
                rates[name].append((*scored, loads[name].decode(1, 4, 24).tokens_per_second))
    for name, rounds in rates.items():
        scored_rate, per_core, decoded = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: scores {scored_rate:.1f} tokens/s ({per_core:.1f} a CPU second), ", end="")
        print(f"and decodes one stream at {decoded:.1f} tokens/s")


if __name__ == "__main__":
    main()
