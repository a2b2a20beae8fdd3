"""The steps that hold each op to the reference. They do not depend on the self-check's passing.

After an illegal access, every later CUDA call of a process fails. So each test has a process of its
own, and several run at once, since the reference takes most of the time.
"""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed

from tests.gpu import machine
from tests.gpu.context import Context
from tests.gpu.findings import Failure, Skip
from tests.gpu.isolation import ending

REAL_SIZES, SUBNORMALS = "*RealSizes*", "*Subnormal*"
RECORDS = "records.txt"
# ctest runs the whole suite on the emulator.
REHEARSED = "*SelfCheck*", "*Rowwise*", "*Norm*", "*Rope*", "*Copies*"
MOST_JOBS, BYTES_A_JOB = 8, 4 << 30
MOST_LINES_A_TEST = 6
# The lines of GoogleTest's and compute-sanitizer's that say nothing of a fault.
FRAMING = re.compile(
    r"|\[[ A-Z=-]{10}\].*|(Running main|Note:|Value of:|Expected equality|Which is: OK).*"
    r"|.*: (Failure|Skipped)|Failed|Actual: false|Expected: true|=+( COMPUTE-SANITIZER)?"
    r"|\d+ FAILED TESTS?"
)


def _command(context: Context) -> list[str]:
    arithmetic = context.facts.get("arithmetic")
    if arithmetic not in ("hopper", "ampere"):
        major, _ = context.gpu.get("compute_capability", (9, 0))
        arithmetic = "ampere" if major == 8 else "hopper"
        context.record.note(f"the {arithmetic} arithmetic is assumed")
    name = "emulated_conformance_test" if context.emulated else "cuda_conformance_test"
    return [str(context.program(name)), f"--arithmetic={arithmetic}"]


def _on_one_gpu(context: Context, *patterns: str) -> str:
    """The emulator's suite also has an Ampere GPU."""
    return ":".join(f"{each}/Hopper*" if context.emulated else each for each in patterns)


def _list(command: Sequence[str], pattern: str) -> list[str]:
    listing = subprocess.check_output(
        [*command, "--gtest_list_tests", f"--gtest_filter={pattern}"], text=True
    )
    tests, suite = [], ""
    for indent, name in re.findall(r"^( *)(\S+)", listing, re.M):
        if indent:
            tests.append(suite + name)
        else:
            suite = name
    if not tests:
        raise Failure(f"no test matches {pattern}")
    return tests


def _run(context: Context, command: Sequence[str]) -> tuple[int, str]:
    print(f"$ {shlex.join(command)}\n", end="")  # in one write, since threads share the log
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        env=os.environ | {"LD_LIBRARY_PATH": context.library_path},
    )
    return done.returncode, done.stdout


def _judge(context: Context, name: str, status: int, output: str) -> bool:
    """A test that skips has checked nothing, and here that is a failure."""
    print(output)
    skipped = "[  SKIPPED ]" in output
    if status == 0 and not skipped and re.search(r"PASSED  \] [1-9]", output):
        return True
    lines = [line for line in map(str.strip, output.splitlines()) if not FRAMING.fullmatch(line)]
    head = f"{name} {'did not run' if skipped and status == 0 else ending(status)}"
    context.record.fail("\n".join([head, *lines[:MOST_LINES_A_TEST]]))
    return False


def _run_each(context: Context, pattern: str, wrapper: Sequence[str] = ()) -> None:
    command = _command(context)
    tests = _list(command, pattern)
    room = context.gpu.get("memory_bytes", MOST_JOBS * BYTES_A_JOB) // BYTES_A_JOB
    verdicts: dict[str, bool] = {}

    def record_progress() -> None:
        passed = sum(verdicts.values())
        unfinished = [test for test in tests if test not in verdicts]
        counts = {"passed": passed, "failed": len(verdicts) - passed, "unfinished": unfinished}
        context.record.figure("tests", counts)

    record_progress()
    with ThreadPoolExecutor(max(1, min(MOST_JOBS, len(os.sched_getaffinity(0)), room))) as pool:
        running = {
            pool.submit(_run, context, [*wrapper, *command, f"--gtest_filter={test}"]): test
            for test in tests
        }
        for future in as_completed(running):
            status, output = future.result()
            if wrapper and "Device not supported" in output:
                print(output)
                pool.shutdown(cancel_futures=True)
                raise Skip("compute-sanitizer does not support this GPU or its sandbox")
            verdicts[running[future]] = _judge(context, running[future], status, output)
            record_progress()


def suite(context: Context) -> None:
    pattern = _on_one_gpu(context, *(REHEARSED if context.emulated else ["*"]))
    _run_each(context, f"{pattern}-{REAL_SIZES}:{SUBNORMALS}")


def real_sizes(context: Context) -> None:
    _run_each(context, _on_one_gpu(context, REAL_SIZES))


def subnormals(context: Context) -> None:
    """In one process, since the tests share the file of records."""
    flags = [f"--gtest_filter={_on_one_gpu(context, SUBNORMALS)}"]
    flags += [f"--records={context.out / RECORDS}"]
    if not _judge(context, SUBNORMALS, *_run(context, [*_command(context), *flags])):
        context.record.note(f"the reference may be what is wrong here; {RECORDS} will tell")


def _sanitize(context: Context, tool: str, pattern: str) -> None:
    context.require_gpu()
    folders = [os.environ.get("PATH", ""), *(str(each / "bin") for each in machine.toolkits())]
    sanitizer = shutil.which("compute-sanitizer", path=os.pathsep.join(folders))
    if sanitizer is None:
        raise Skip("compute-sanitizer is not on PATH")
    wrapper = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
    _run_each(context, f"{pattern}-{REAL_SIZES}:{SUBNORMALS}", wrapper)


def memcheck(context: Context) -> None:
    _sanitize(
        context,
        "memcheck",
        "*EveryTile*:*Gemms*:*Attention*:*Routing*:*Fused*:*Kept*:*Conv*:*Delta*:*256*",
    )


def racecheck(context: Context) -> None:
    _sanitize(context, "racecheck", "*SelfCheck*")
