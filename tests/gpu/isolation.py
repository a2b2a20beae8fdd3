"""Runs a step in a process of its own, so that no hang or crash in it can end the run.

Whatever the step started is killed when it ends, and so the GPU's memory is free for the next one.
"""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from tests.gpu.findings import Failure, Findings, Recorder, Skip

PR_SET_CHILD_SUBREAPER = 36
SIGNALS = signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM
# A killed process may take seconds to give a GPU's memory back. Past the deadline, it is not
# awaited for long.
EXIT_SECONDS, LATE_EXIT_SECONDS = 20, 2


class Supervisor:
    """There is one to a process. It takes over the signals, and adopts orphans."""

    def __init__(self, deadline: float) -> None:
        """`deadline` is on time.monotonic's clock."""
        self._deadline = deadline
        self.signal: signal.Signals | None = None
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._on_signal)
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))

    def interruption(self) -> str | None:
        """What has ended the run, if anything has."""
        if self.signal is not None:
            return self.signal.name
        return "the deadline" if time.monotonic() >= self._deadline else None

    def run(
        self, work: Callable[[Recorder], None], limit: float, log: Path, file: Path
    ) -> Findings:
        """The findings are unfinished, with no failure added, only if the run was interrupted."""
        end = time.monotonic() + limit
        child = multiprocessing.get_context("fork").Process(target=_work, args=(work, log, file))
        child.start()
        while child.is_alive() and time.monotonic() < end and not self.interruption():
            child.join(0.05)
        status, interrupted = child.exitcode, self.interruption()
        survivors = self._kill_descendants()

        found = Findings.load(file)
        if not found.finished and not interrupted:
            overdue = f"the step did not end within its limit of {limit:g} s"
            found.failures.append(overdue if status is None else f"the step {ending(status)}")
        if survivors:
            found.notes.append(f"processes {survivors} were killed, and have not ended yet")
        return found

    def _on_signal(self, number: int, _: object) -> None:
        self.signal = signal.Signals(number)

    def _kill_descendants(self) -> list[int]:
        """A killed child's own children become ours, whatever group or session they are in."""
        start = time.monotonic()
        while children := list(_children()):
            timeout = LATE_EXIT_SECONDS if self.interruption() else EXIT_SECONDS
            for pid in children:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)  # if it leads a group
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, os.WNOHANG)
            if time.monotonic() > start + timeout:
                return list(_children())
            time.sleep(0.01)
        return []


def ending(status: int) -> str:
    """Of a process, as subprocess gives it."""
    if status >= 0:
        return f"ended with status {status}"
    return f"ended with signal {-status} ({signal.strsignal(-status)})"


def _children() -> Iterator[int]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):  # It has just ended.
            _state, parent, *_ = Path(f"/proc/{name}/stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                yield int(name)


def _die_with_parent() -> None:
    """For when the supervisor is killed outright."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _work(work: Callable[[Recorder], None], log: Path, file: Path) -> None:
    os.setpgid(0, 0)
    for number in SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    # Every program of the step appends to the one log.
    sys.stdout = sys.stderr = log.open("a", buffering=1, errors="replace")
    for descriptor in 1, 2:
        os.dup2(sys.stdout.fileno(), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    record = Recorder(file)
    try:
        work(record)
    except Skip as skip:
        record.finish(skipped=str(skip))
        return
    except Failure as failure:
        record.fail(str(failure))
    except Exception as error:
        traceback.print_exc()
        record.fail(f"{type(error).__name__}: {error}")
    record.finish()
