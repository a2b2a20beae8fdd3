"""The steps that run Python programs which need more than the standard library."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence

from tests.gpu import equality
from tests.gpu.context import Context
from tests.gpu.daemon import tuner_flags
from tests.gpu.findings import Failure, Skip
from tests.gpu.isolation import ending

CLIENT = ["grpc", "google.protobuf", "numpy"]
TRAINER = [*CLIENT, "cffi", "xxhash", "torch", "transformers"]
MOST_JOBS = 8


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent
        return False


def _run(context: Context, needs: Sequence[str], *arguments: str, **env: str) -> Iterator[str]:
    """Gives the lines that a module prints, as they come."""
    if absent := [module for module in needs if not _installed(module)]:
        raise Skip(f"{sys.executable} has no {', '.join(absent)}; set PYTHON to one that has")
    if not context.facts.get("self_check", True):
        equality.self_check(context)  # If it fails again, that is sooner than torch is imported.
    command = [sys.executable, "-u", "-m", *arguments]
    print(f"$ {shlex.join(command)}")
    env["LOCKSTEP_BUILD_DIR"] = str(context.programs)
    env["PYTHONPATH"] = f"{context.programs / 'python'}{os.pathsep}{os.environ['PYTHONPATH']}"
    env["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, errors="replace", env=os.environ | env
    ) as process:
        for line in process.stdout or []:
            print(line, end="")
            yield line.rstrip()
    if process.returncode != 0:
        raise Failure(f"{arguments[0]} {ending(process.returncode)}")


def _train(context: Context, families: str) -> None:
    flags = [f"--families={families}", f"--library-path={context.library_path}"]
    flags += ["--emulated"] if context.emulated else []
    flags += [f"--daemon-flag={flag}" for flag in tuner_flags(context)]
    for line in _run(context, TRAINER, "tests.python.equality", *flags):
        if line.startswith("FAILED "):
            context.record.fail(line.removeprefix("FAILED "))


def trainer(context: Context) -> None:
    _train(context, "first")


def other_families(context: Context) -> None:
    context.require_gpu("on the emulator, tests/python has these")
    _train(context, "rest")


def gradients(context: Context) -> None:
    flags = ["--emulated"] if context.emulated else []
    for line in _run(context, TRAINER, "tests.python.gradients", *flags):
        if line.startswith("FAILED "):
            context.record.fail(line.removeprefix("FAILED "))


def _measure(context: Context, *arguments: str) -> None:
    context.require_gpu("the emulator gives no times")
    for line in _run(context, TRAINER, *arguments):
        if line.startswith("FAILED "):
            context.record.fail(line.removeprefix("FAILED "))
        elif line.startswith("{"):
            for name, figures in json.loads(line).items():
                context.record.figure(name, figures)


def exactness_price(context: Context) -> None:
    _measure(context, "tests.bench.exactness_price", "--json")


def training_speed(context: Context) -> None:
    _measure(context, "tests.bench.gpu_training")


def update_speed(context: Context) -> None:
    _measure(context, "tests.bench.gpu_update", f"--library-path={context.library_path}")


def golden(context: Context) -> None:
    context.require_hopper()
    flags = ["--device=cuda", f"--program={context.gpu_daemon}"]
    flags += [f"--jobs={min(MOST_JOBS, len(os.sched_getaffinity(0)))}"]
    flags += ["--only=llama/rl"] if context.emulated else []  # tests/golden has the others.
    if untuned := tuner_flags(context):
        flags += ["--", *untuned]
    env = {"LD_LIBRARY_PATH": context.library_path}
    for line in _run(context, CLIENT, "tests.golden.check", *flags, **env):
        if re.fullmatch(r"\d+ of \d+ cases failed", line):
            context.record.note(line)
        elif not line.endswith(": equal"):
            context.record.fail(line)
