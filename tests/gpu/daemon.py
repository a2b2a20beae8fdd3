"""Starts a daemon with random weights, and calls it through the command-line client."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tests.bench.loads import Loads
from tests.gpu.context import Context
from tests.gpu.findings import Failure, Skip
from tests.gpu.isolation import ending

UNTUNED = "--autotune=false"
LOG_LINE = re.compile(r"^[\d-]+ [\d:.]+ (\w+) ")


class Daemon:
    """It writes to the step's log, so a step runs one at a time."""

    def __init__(self, context: Context, command: list[str]) -> None:
        self._context = context
        print(f"$ {shlex.join(command)}")
        self._log_start = context.log.stat().st_size
        env = os.environ | {"LD_LIBRARY_PATH": context.library_path}
        self.process = subprocess.Popen(command, env=env)

    @property
    def log(self) -> str:
        return self._context.log.read_bytes()[self._log_start :].decode(errors="replace")

    @property
    def loads(self) -> Loads:
        http_address = re.findall(r"HTTP on (\S+);", self.log)[0]
        return Loads(self._context.program("lockstep"), self._address, http_address)

    def wait_until_serving(self) -> None:
        while not (serving := re.search(r"serving on (\S+) ", self.log)):
            if self.process.poll() is not None:
                raise Failure(f"the daemon did not start: {self.complaint()}")
            time.sleep(0.02)
        self._address = serving[1]

    def complaint(self) -> str:
        """What a daemon that has ended logged last, besides its progress."""
        lines = []
        for line in self.log.splitlines():
            level = LOG_LINE.match(line)
            if not level or level[1] != "info":
                lines.append(LOG_LINE.sub("", line))
        return "\n".join([*lines, f"It {ending(self.process.returncode)}."])

    def ask(self, *arguments: str) -> Any:
        """Numbers stay text, which has the digits that give their bits back."""
        client = self._context.program("lockstep")
        command = [str(client), "--server", self._address, "--json", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode != 0:
            raise Failure(f"lockstep {arguments[0]}: {done.stderr}{done.stdout}")
        return json.loads(done.stdout, parse_int=str, parse_float=str)


def tuner_flags(context: Context) -> list[str]:
    if context.facts.get("tuner_works", True):
        return []
    context.record.note("the tuner is off, since generate-score passed only without it")
    return [UNTUNED]


@contextlib.contextmanager
def serve(context: Context, model: Path, *flags: str, program: str = "") -> Iterator[Daemon]:
    """In RL mode and on the GPU, unless the flags say otherwise."""
    command = [str(context.program(program or context.gpu_daemon)), "--model", str(model)]
    command += ["--load-format=dummy", "--enable-rl", "--port=0", "--http-port=0", "--device=cuda"]
    if not any(flag.startswith("--autotune") for flag in flags):
        command += tuner_flags(context)
    daemon = Daemon(context, [*command, *flags])
    daemon.wait_until_serving()
    context.record.autotune(re.findall(r"autotune: .*", daemon.log))
    try:
        yield daemon
    finally:
        daemon.process.terminate()
        if daemon.process.wait() != 0:
            context.record.fail(f"the daemon failed: {daemon.complaint()}")


@contextlib.contextmanager
def skipped_without_nccl() -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        if absent := re.search(r"NCCL cannot be loaded.*", str(failure)):
            raise Skip(absent[0]) from None
        raise
