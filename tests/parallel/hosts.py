"""Daemons of several ranks, and their processes."""

import contextlib
import re
import subprocess
import tempfile
from pathlib import Path

from tests.harness.daemon import BIN, clean_environment, free_ports, wait_until


def has_ended(pid):
    """An orphan's zombie may stay, in a container whose first process does not reap."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


class Host:
    """One host's daemon, which is not waited for."""

    def __init__(self, command, cwd=None):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=self._log, cwd=cwd, env=clean_environment()
        )

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def address(self):
        wait_until(lambda: "serving on" in self.log or self.process.poll() is not None)
        serving = re.search(r"serving on (\S+) ", self.log)
        assert serving, self.log
        return serving[1]


@contextlib.contextmanager
def two_hosts(
    model,
    *flags,
    layout=("--expert-parallel-size=2",),
    second=(),
    master="127.0.0.1",
    prefixes=((), ()),
    cwds=(None, None),
    programs=("lockstepd", "lockstepd"),
):
    """`second` holds flags for host 1 alone."""
    common = ["--model", model, "--device=cpu", "--threads=1", "--port=0", "--enable-rl"]
    common += [*layout, "--nnodes=2", f"--master-addr={master}"]
    common += [f"--master-port={free_ports(1)[0]}", *flags]
    own = [[], ["--node-rank=1", *second]]
    hosts = [Host([*prefixes[i], BIN / programs[i], *common, *own[i]], cwds[i]) for i in (0, 1)]
    try:
        yield hosts
    finally:
        for host in hosts:
            host.process.kill()
            host.process.wait()
