"""Files in /dev/shm that do not outlive their process, however it ends."""

import contextlib
import fcntl
import os
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FOLDER = Path("/dev/shm")
PREFIX = "lockstep-weights-"

# Its `read` returns when the kernel closes our end of the pipe, which no signal can prevent.
_JANITOR = 'trap "" HUP INT TERM; echo; read -r _; rm -f -- "$0"'


@contextlib.contextmanager
def temporary_file() -> Iterator[BinaryIO]:
    """It has a name, since a daemon in another PID namespace can find it in no other way."""
    _remove_abandoned()
    path = FOLDER / f"{PREFIX}{secrets.token_hex(8)}"
    with _removed_afterwards(path), open(path, "xb", opener=_private) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


@contextlib.contextmanager
def _removed_afterwards(path: Path) -> Iterator[None]:
    # In a session of its own, the janitor survives a signal to the trainer's process group.
    with subprocess.Popen(
        ["/bin/sh", "-c", _JANITOR, path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as janitor:
        try:
            assert janitor.stdout is not None
            janitor.stdout.readline()  # From here on it ignores signals.
            yield
        finally:
            path.unlink(missing_ok=True)
            janitor.kill()


def _remove_abandoned() -> None:
    """For trainers that were killed together with their janitors, as a whole container is."""
    for path in FOLDER.glob(f"{PREFIX}*"):
        # It may be in use, another user's, or gone by now.
        with contextlib.suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                if os.fstat(descriptor).st_size:  # An empty one may be about to be locked.
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    path.unlink()
            finally:
                os.close(descriptor)
