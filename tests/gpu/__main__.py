"""Checks and measures Lockstep on a GPU, with no network. docs/gpu-check.md is the manual."""

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from tests.gpu import machine
from tests.gpu.context import Context
from tests.gpu.findings import Recorder
from tests.gpu.isolation import Supervisor
from tests.gpu.report import Report, say
from tests.gpu.steps import STEPS, Step

BUNDLE = Path(__file__).resolve().parents[2]
PROGRAMS, EMULATOR = BUNDLE / "programs.tar.gz", BUNDLE / "emulator.tar.gz"
CUDA_LIMIT = 30  # seconds for the driver to answer
EMULATED_TIMEOUT_FACTOR = 10  # times each limit, since a rehearsal may share a busy CPU


def seconds(text: str) -> float:
    if not 0 <= (value := float(text)) < math.inf:
        raise ValueError
    return value


def parse() -> argparse.Namespace:
    table = "\n".join(f"  {step.name:16}{step.limit:4} s  {step.purpose}" for step in STEPS)
    parser = argparse.ArgumentParser(
        prog="gpu.sh",
        description=__doc__,
        epilog=f"steps, with their time limits:\n{table}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--emulated", action="store_true", help="rehearse on the CUDA emulator, without a GPU")
    add("--only", action="append", default=[], metavar="STEP", help="may be repeated")
    add("--deadline", type=seconds, metavar="SECONDS", help="steps that it cuts count as skipped")
    add("--out", type=Path, metavar="DIR", help="for report.json and the logs (gpu-report-TIME)")
    add("--build", type=Path, help=argparse.SUPPRESS)  # The folder that the bundle was made from.
    options = parser.parse_args()
    for name in set(options.only) - {step.name for step in STEPS}:
        parser.error(f"--only {name}: there is no such step. The steps are:\n{table}")
    if options.emulated and not EMULATOR.exists():
        parser.error(f"--emulated needs {EMULATOR}, which tests/bundle.sh makes")
    default = (options.build or Path()) / f"gpu-report-{datetime.now():%Y%m%d-%H%M%S}"
    options.out = (options.out or default).absolute()
    return options


class Run:
    def __init__(self, options: argparse.Namespace) -> None:
        self._start = time.monotonic()
        deadline = math.inf if options.deadline is None else options.deadline
        self.supervisor = Supervisor(self._start + deadline)
        self._emulated: bool = options.emulated
        self._steps = [step for step in STEPS if step.name in (options.only or [step.name])]
        self._library_path = machine.library_path(
            [options.build / "nvidia"] if options.build else []
        )
        self._facts: dict[str, Any] = {}
        about = {"emulated": options.emulated, "deadline": options.deadline, "found": self._facts}
        self.report = Report(options.out, self._steps, about)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def run(self, scratch: Path) -> None:
        self.report.about |= {
            "commit": (BUNDLE / "commit.txt").read_text().strip(),
            "host": machine.describe_host() | {"library_path": self._library_path},
        }
        self.report.save(self.seconds)
        for archive in [PROGRAMS, *filter(Path.exists, [EMULATOR])]:
            subprocess.run(["tar", "--no-same-owner", "-xzf", archive, "-C", scratch], check=True)
        if not self._emulated:
            self._ask_cuda(scratch)
        for step in self._steps:
            self.report.interruption = self.supervisor.interruption()
            if self.report.interruption:
                self.report.skip(step)
            else:
                self._take(step, scratch)

    def _ask_cuda(self, scratch: Path) -> None:
        log, file = self.report.log("machine"), scratch / "machine.json"
        found = self.supervisor.run(machine.ask_cuda, CUDA_LIMIT, log, file)
        self._facts |= found.facts
        self.report.failures += [f"asking CUDA for its GPUs: {line}" for line in found.failures]
        for gpu in self._facts.get("gpus", []):
            say(f"{gpu['name']}, {gpu['memory_bytes'] / 1e9:.0f} GB")

    def _take(self, step: Step, scratch: Path) -> None:
        say(f"== {step.name}: {step.purpose}")
        start, log = time.monotonic(), self.report.log(step.name)
        context = partial(
            Context, self._emulated, scratch, self._library_path, self.report.out, log, self._facts
        )

        def work(record: Recorder) -> None:
            os.environ["TMPDIR"] = str(scratch)  # A killed program leaves its files there.
            step.run(context(record))

        limit = step.limit * (EMULATED_TIMEOUT_FACTOR if self._emulated else 1)
        found = self.supervisor.run(work, limit, log, scratch / f"{step.name}.json")
        self._facts |= found.facts
        if not found.finished:
            self.report.interruption = self.supervisor.interruption()
        self.report.add(step, found, time.monotonic() - start)
        self.report.save(self.seconds)


def main() -> int:
    options = parse()
    # The daemon takes its flags from these too.
    for name in [name for name in os.environ if name.startswith(("LOCKSTEP_", "FD_"))]:
        del os.environ[name]
    try:
        run = Run(options)
    except OSError as error:
        print(f"gpu.sh: cannot write to {options.out}: {error}", file=sys.stderr)
        return 2
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-", ignore_cleanup_errors=True) as scratch:
            run.run(Path(scratch))
    except Exception as error:
        if run.supervisor.signal:  # Ctrl-C also reaches tar.
            run.report.interruption = run.supervisor.interruption()
        else:
            traceback.print_exc()
            run.report.failures.append(f"gpu.sh itself: {type(error).__name__}: {error}")
    run.report.save(run.seconds)
    run.report.summarize(run.seconds)
    if run.supervisor.signal:
        return 128 + run.supervisor.signal
    return 1 if run.report.verdict == "failed" else 0


if __name__ == "__main__":
    sys.exit(main())
