"""Measures what speculative decoding gains and costs on a CPU, with the ngram method.

    .venv/bin/python -m tests.bench.speculation [--cases CASE ...] [--rounds N] [--threads N]

The first four cases compare the decoding speed of two daemons of --model, one of them without
--speculative-config, at temperature 0.6:

    code      one stream that rewrites or continues source code
    random    one stream after a prompt of random tokens, with a penalty that keeps it from looping
    prose     one stream of prose, in which short n-grams recur but seldom predict the next token
    streams   32 streams of prose, each with a prompt of its own

The case `groups` times a batch of groups on --groups-model through `lockstep bench`. Both models
must be in the Hugging Face cache. Any sample that differs between the two sides is an error.
"""

import json
import math
import random
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.bench import speculation_prompts as prompts
from tests.bench.common import make_parser, spread, verified_loads
from tests.bench.loads import run_json
from tests.harness.daemon import BIN, Daemon

TEMPERATURE, STREAMS = 0.6, 32
SINGLE_PROMPTS = 4  # in a round of `random` or `prose`
TARGETS = {"code": 1.3, "random": 0.97, "prose": 0.97, "streams": 0.97}
CASES = [*TARGETS, "groups"]

Request = dict[str, Any]


@dataclass
class Decoded:
    """Requests that ran together, timed from the first request to the last reply."""

    samples: list[tuple[list[int], list[str]]]  # the tokens, and their log-probs' bits
    seconds: float
    draft_tokens: int
    accepted_tokens: int

    @property
    def tokens(self) -> int:
        return sum(len(tokens) for tokens, _ in self.samples)


def decode(daemon: Daemon, requests: list[Request]) -> Decoded:
    begun = time.perf_counter()
    calls = [daemon.start("Generate", **request) for request in requests]
    replies = [call.result() for call in calls]
    seconds = time.perf_counter() - begun
    samples = [reply.completions[0] for reply in replies]
    counts = [each for reply in replies for each in reply.draft_counts]
    return Decoded(
        [(list(each.token_ids), [value.hex() for value in each.logprobs]) for each in samples],
        seconds,
        sum(each.draft_tokens for each in counts),
        sum(each.accepted_tokens for each in counts),
    )


def rate(runs: list[Decoded]) -> float:
    return sum(run.tokens for run in runs) / sum(run.seconds for run in runs)


def compare(plain: Daemon, drafting: Daemon, requests: list[Request]) -> list[list[Decoded]]:
    """Runs A B B A with the prompts cached, and gives each side's two runs."""
    for daemon in plain, drafting:
        decode(daemon, [r | {"sampling": r["sampling"] | {"max_tokens": 1}} for r in requests])
    runs = [decode(daemon, requests) for daemon in (plain, drafting, drafting, plain)]
    if any(run.samples != runs[0].samples for run in runs):
        raise ArithmeticError("the same requests gave different tokens or log-probs")
    return [[runs[0], runs[3]], [runs[1], runs[2]]]


def report(case: str, compared: list[list[list[Decoded]]]) -> None:
    """Each batch of requests gives a ratio, so that a prompt that gains much counts only once."""
    without, with_ = ([rate(sides[side]) for sides in compared] for side in (0, 1))
    ratios = [b / a for a, b in zip(without, with_, strict=True)]
    runs = [run for sides in compared for run in sides[1]]
    drafted, accepted = sum(r.draft_tokens for r in runs), sum(r.accepted_tokens for r in runs)
    sampled = sum(run.tokens for run in runs)
    verdict = "met" if statistics.median(ratios) >= TARGETS[case] else "MISSED"
    print(f"{case}: {spread(ratios, 2)} times as fast; the target of {TARGETS[case]} is {verdict}")
    print(f"  tokens/s: {spread(without, 1)} without, {spread(with_, 1)} with")
    print(f"  {accepted} of {drafted} draft tokens accepted, among {sampled} sampled", flush=True)


def batches(case: str, daemon: Daemon, seed: int, tokens: int) -> list[list[Request]]:
    """The requests of one round, in the batches in which they run."""
    draw = random.Random(seed)

    def request(prompt: list[int], max_tokens: int, **sampling: Any) -> Request:
        sampling |= {"temperature": TEMPERATURE, "seed": draw.getrandbits(63)}
        return {"prompt_token_ids": prompt, "sampling": sampling | {"max_tokens": max_tokens}}

    def chat(text: str) -> list[int]:
        messages = json.dumps([{"role": "user", "content": text}])
        return list(daemon.call("Tokenize", chat={"messages": messages}).token_ids)

    if case == "code":  # Past its end a reply tends to repeat itself, so these may end.
        continued = [list(daemon.call("Tokenize", text=t).token_ids) for t in prompts.BOILERPLATE]
        return [[request(each, tokens)] for each in [*map(chat, prompts.EDITS), *continued]]
    if case == "random":
        vocabulary = range(daemon.call("GetServerInfo").vocab_size)
        noise = [draw.choices(vocabulary, k=128) for _ in range(SINGLE_PROMPTS)]
        return [
            [request(each, tokens // 2, ignore_eos=True, frequency_penalty=1)] for each in noise
        ]
    if case == "prose":
        chosen = draw.sample(prompts.ESSAYS, SINGLE_PROMPTS)
        return [[request(chat(text), tokens, ignore_eos=True)] for text in chosen]
    essays = [chat(text) for text in prompts.ESSAYS[:STREAMS]]
    return [[request(each, tokens // 2, ignore_eos=True) for each in essays] for _ in range(2)]


def time_groups(daemon: Daemon, rounds: int, tokens: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "problems.txt"
        file.write_text("\n".join(prompts.PROBLEMS))
        result = run_json(
            *(BIN / "lockstep", "bench", "--json", f"--server={daemon.address}", "--seed=0"),
            *("--compare-speculation", f"--rounds={rounds}", f"--prompts={file}", "--chat"),
            *(f"--groups={len(prompts.PROBLEMS)}", "--samples=4", f"--output-tokens={tokens}"),
            f"--temperature={TEMPERATURE}",
        )
    size = f"{result['samples']} samples with {result['output_tokens']} tokens"
    print(f"groups: {size} finish {result['speedup']:.2f} times as fast")
    for side in "without", "with":
        times = "{median_seconds:.2f} ({min_seconds:.2f} to {max_seconds:.2f})"
        print(f"  seconds {side}: {times.format(**result[side])}")
    print(
        "  {accepted_tokens} of {draft_tokens} draft tokens accepted".format(
            **result["speculation"]
        )
    )


def describe(daemon: Daemon) -> None:
    info = daemon.call("GetServerInfo")
    [peak] = (
        int(line.split()[1]) >> 10
        for line in Path(f"/proc/{daemon.process.pid}/status").read_text().splitlines()
        if line.startswith("VmHWM")
    )
    side = "with" if info.HasField("speculative_config") else "without"
    print(f"Lockstep {info.version} on {info.device}: {info.model} {side} peaked at {peak} MiB")


def main() -> None:
    parser = make_parser(__doc__, model=False, threads=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--groups-model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--rounds", type=int, default=2, help="each has other seeds; `groups` runs half as many"
    )
    parser.add_argument("--tokens", type=int, default=96, help="in a sample")
    parser.add_argument("--num-speculative-tokens", type=int, default=8)
    args = parser.parse_args()
    config = json.dumps({"method": "ngram", "num_speculative_tokens": args.num_speculative_tokens})
    speculation = f"--speculative-config={config}"
    print(f"{speculation}; medians, with their ranges")

    def start(model: str, *flags: str) -> Daemon:
        return Daemon(model, "--enable-rl", f"--threads={args.threads}", *flags)

    if cases := [case for case in args.cases if case in TARGETS]:
        with start(args.model) as plain, start(args.model, speculation) as drafting:
            for daemon in plain, drafting:
                verified_loads(daemon)
            for case in cases:
                every = [
                    b for i in range(args.rounds) for b in batches(case, plain, i, args.tokens)
                ]
                report(case, [compare(plain, drafting, requests) for requests in every])
            describe(plain)
            describe(drafting)
    if "groups" in args.cases:
        with start(args.groups_model, speculation) as daemon:
            verified_loads(daemon)
            time_groups(daemon, math.ceil(args.rounds / 2), args.tokens)
            describe(daemon)


if __name__ == "__main__":
    main()
