"""Holds a daemon to the golden hashes of whole-model outputs.

    python -m tests.golden.check                     # the CPU
    python -m tests.golden.check --device cuda       # a GPU with the hopper arithmetic
    python -m tests.golden.check --record            # also adds the cases that have no hashes yet

Flags after `--` go to the daemon. It needs NumPy, gRPC and protobuf, and no torch.
"""

import argparse
import dataclasses
import fnmatch
import hashlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tests.families import FAMILIES
from tests.golden.models import hashed_tokens
from tests.harness.daemon import BIN, TIMEOUT, Daemon, clean_environment

GOLDEN_FILE = Path(__file__).with_name("hashes.json")
MODELS = {name: model for family in FAMILIES.values() for name, model in family.golden.items()}

Hashes = dict[str, str]
Reply = dict[str, Any]

# The checkpoints store their gates in fp32, which the daemon keeps unless it is told not to.
BF16_GATE = "--moe-gate-fp32=false"
SWITCHES = {
    "default": [BF16_GATE],
    "moe-gate-fp32": ["--moe-gate-fp32"],
    "rope-fp32": [BF16_GATE, "--rope-fp32"],
    "high-precision-norm": [BF16_GATE, "--high-precision-norm"],
    "lm-head-fp32": [BF16_GATE, "--lm-head-fp32"],
    "rl": ["--enable-rl"],
    "float32": ["--dtype=float32"],
}
# These change no bit, and keep start-up short. A caller's flags may replace them.
CAPACITY = [
    "--max-model-len=576",
    "--max-num-seqs=8",
    "--max-num-batched-tokens=256",
    "--num-kv-blocks=256",
    "--threads=1",
]


@dataclasses.dataclass(frozen=True)
class Case:
    model: str
    switch: str

    def __str__(self) -> str:
        return f"{self.model}/{self.switch}"

    @property
    def applies(self) -> bool:
        family = FAMILIES[MODELS[self.model].config["model_type"].removesuffix("_text")]
        needs = {"moe-gate-fp32": family.has_moe, "high-precision-norm": family.has_qk_norm}
        return needs.get(self.switch, True)

    @property
    def has_long_prompt(self) -> bool:
        """The emulator takes a second over one, so most cases do without."""
        return self.model == "qwen3_moe" or str(self) in ("deepseek_v3/rl", "deepseek_v3/float32")


CASES = [case for model in MODELS for switch in SWITCHES if (case := Case(model, switch)).applies]


@dataclasses.dataclass(frozen=True)
class Outcome:
    case: Case
    arithmetic: str
    hashes: Hashes
    log: str
    metrics: str

    @property
    def key(self) -> str:
        return f"{self.arithmetic}/{self.case}"

    def differences(self, goldens: Mapping[str, Hashes]) -> list[str]:
        """A sentence for each hash that is not the golden one."""
        if self.key not in goldens:
            return [f"{self.key}: no golden hashes are recorded (see docs/development.md)"]
        golden = goldens[self.key]
        return [
            f"{self.key}: {name} is {self.hashes.get(name)}, and the golden is {golden.get(name)}"
            for name in golden | self.hashes
            if self.hashes.get(name) != golden.get(name)
        ]


def ask(daemon: Daemon, *arguments: str) -> Reply:
    """The command-line client prints each float with the digits that give its bits back."""
    command = [str(BIN / "lockstep"), "--server", daemon.address, "--json", *arguments]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=clean_environment()
    )
    if done.returncode != 0:
        raise RuntimeError(f"lockstep {arguments[0]} failed: {done.stderr}\n{daemon.log}")
    # An int has no negative zero.
    reply: Reply = json.loads(done.stdout, parse_int=float)
    return reply


def token_flag(tokens: Sequence[int]) -> str:
    return "--token-ids=" + ",".join(map(str, tokens))


def generate(daemon: Daemon, prompt: Sequence[int], *sampling: str) -> list[Reply]:
    fixed = ["--max-tokens=5", "--ignore-eos", "--seed=1", "--top-logprobs=3", "--routed-experts"]
    return list(ask(daemon, "generate", token_flag(prompt), *fixed, *sampling)["completions"])


def short_workload(daemon: Daemon) -> list[Reply]:
    """A group whose decode steps enter a second tile of 64 keys, and a score."""
    sampling = ["--samples=3", "--temperature=0.8", "--top-k=200", "--top-p=0.95"]
    group = generate(daemon, hashed_tokens("short", 62), *sampling)
    scored = token_flag(hashed_tokens("scored", 19))
    return [*group, ask(daemon, "score", scored, "--routed-experts")]


def long_workload(daemon: Daemon) -> list[Reply]:
    """A group that shares a whole span of 512 keys, and a greedy sample that decodes out of it."""
    prompt = hashed_tokens("long", 531)
    group = generate(daemon, prompt, "--samples=5")
    return group + generate(daemon, prompt[:510], "--temperature=0")


def digest(replies: Sequence[Reply], dtype: str, *fields: str) -> str:
    hashed = hashlib.sha256()
    for reply in replies:
        for field in fields:
            values = np.array(reply.get(field, []), dtype)
            if not np.isfinite(values).all():
                raise RuntimeError(f"{field} is not finite: {values}")
            hashed.update(len(values).to_bytes(8, "little") + values.tobytes())
    return hashed.hexdigest()[:16]


def digests(replies: Sequence[Reply], prefix: str = "") -> Hashes:
    hashes = {
        "tokens": digest(replies, "<i4", "token_ids", "top_token_ids"),
        "logprobs": digest(replies, "<f4", "logprobs", "top_logprobs"),
    }
    if any(reply["routed_experts"] for reply in replies):
        hashes["routes"] = digest(replies, "<i4", "routed_experts")
    return {prefix + name: value for name, value in hashes.items()}


def run(
    case: Case, *flags: str, program: str = "lockstepd", env: Mapping[str, str] | None = None
) -> Outcome:
    """Serves the case's checkpoint from a daemon of its own, and hashes what that gives."""
    with tempfile.TemporaryDirectory() as folder:
        MODELS[case.model].write(Path(folder))
        all_flags = [*CAPACITY, *SWITCHES[case.switch], *flags]
        with Daemon(folder, *all_flags, program=program, env=env) as daemon:
            info = ask(daemon, "info")
            hashes = {"weight_hash": info["weight_hash"]} | digests(short_workload(daemon))
            if case.has_long_prompt:
                hashes |= digests(long_workload(daemon), "long_")
            return Outcome(case, info["arithmetic"], hashes, daemon.log, daemon.get("/metrics")[1])


def read_goldens(file: Path = GOLDEN_FILE) -> dict[str, Hashes]:
    return dict(json.loads(file.read_text()))


def assert_golden(
    case: Case, *flags: str, program: str = "lockstepd", env: Mapping[str, str] | None = None
) -> Outcome:
    """Raises unless a daemon with these flags gives the golden bits of its own arithmetic."""
    outcome = run(case, *flags, program=program, env=env)
    if differences := outcome.differences(read_goldens()):
        raise AssertionError("\n".join(differences))
    return outcome


def record(outcomes: Sequence[Outcome], file: Path) -> None:
    """An entry that exists is kept as it is."""
    goldens = {each.key: each.hashes for each in outcomes} | read_goldens(file)
    lines = [f"{json.dumps(key)}: {json.dumps(goldens[key])}" for key in sorted(goldens)]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--program", default="lockstepd", help="or lockstepd-emulated")
    parser.add_argument("--only", default="*", metavar="GLOB", help="such as 'qwen3_moe/*'")
    parser.add_argument("--jobs", type=int, default=1, help="how many daemons run at once")
    parser.add_argument("--record", action="store_true", help="if no recorded case differs")
    parser.add_argument("--file", type=Path, default=GOLDEN_FILE, help="of the golden hashes")
    parser.add_argument("flags", nargs="*", help="for the daemon")
    options = parser.parse_args(arguments)
    options.cases = [case for case in CASES if fnmatch.fnmatchcase(str(case), options.only)]
    if not options.cases:
        parser.error(f"--only {options.only} matches no case; a name is like {CASES[0]}")
    if options.jobs < 1:
        parser.error(f"--jobs is {options.jobs}; expected 1 or more")
    return options


def main(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    goldens = read_goldens(options.file)
    flags = [f"--device={options.device}", *options.flags]
    new: list[Outcome] = []

    def check(case: Case) -> bool:
        try:
            outcome = run(case, *flags, program=options.program)
        except (RuntimeError, subprocess.TimeoutExpired) as error:
            print(f"{case}: {error}", flush=True)
            return False
        if options.record and outcome.key not in goldens:
            new.append(outcome)
            return True
        differences = outcome.differences(goldens)
        print("\n".join(differences) or f"{outcome.key}: equal", flush=True)
        return not differences

    with ThreadPoolExecutor(options.jobs) as pool:
        failed = list(pool.map(check, options.cases)).count(False)
    print(f"{failed} of {len(options.cases)} cases failed")
    if options.record:
        if new and not failed:
            record(new, options.file)
        print(f"{0 if failed else len(new)} of {len(new)} new cases were recorded")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
