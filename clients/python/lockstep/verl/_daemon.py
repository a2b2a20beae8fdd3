"""A lockstepd that is a child of this process, and that only this process knows the key of."""

import collections
import os
import re
import secrets
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_LINES_KEPT = 40


class Daemon:
    """It serves random weights of the model's shapes, until it gets the trainer's.

    The kernel kills it when the thread that made it ends, however that happens.
    """

    def __init__(
        self, program: str, model_config: Any, flags: Mapping[str, Any], environment: dict[str, str]
    ) -> None:
        """`model_config` is verl's, whose overrides of config.json the daemon must follow."""
        # The environment's own comes first, whether or not it has been activated.
        places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if not (path := shutil.which(program, path=places)):
            raise FileNotFoundError(
                f"{program} is no program on this Ray node; install the same Lockstep wheel there, "
                "or give its path as +actor_rollout_ref.rollout.engine_kwargs.lockstep.program"
            )
        self.key, self._address = secrets.token_hex(32), ""
        self._folder = tempfile.TemporaryDirectory(prefix="lockstep-")  # Only its owner may enter.
        folder = Path(self._folder.name)
        model_config.hf_config.to_json_file(folder / "config.json")
        if model_config.generation_config:  # It has more end-of-sequence tokens.
            model_config.generation_config.to_json_file(folder / "generation_config.json")
        if model_config.tokenizer is not None:
            model_config.tokenizer.save_pretrained(folder)
        (folder / "key").write_text(self.key)
        own = {
            "model": folder,
            "load_format": "dummy",
            "enable_rl": True,
            "host": "127.0.0.1",
            "port": 0,
            "api_key_file": folder / "key",
        }
        self._process = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "--", path, *map(_flag, {**flags, **own}.items())],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=_inherited_environment() | environment,
            errors="replace",
        )
        self._log: collections.deque[str] = collections.deque(maxlen=_LINES_KEPT)
        self._settled = threading.Event()  # It serves, or has ended.
        self._reader = threading.Thread(target=self._relay_log, daemon=True)
        self._reader.start()

    def address(self) -> str:
        """Waits until it serves."""
        self._settled.wait()
        self.require_running()
        return self._address

    def require_running(self) -> None:
        if (status := self._process.poll()) is not None:
            self._reader.join(5)
            how = f"status {status}" if status >= 0 else f"signal {-status}"
            raise RuntimeError(f"lockstepd ended with {how}. Its log ends:\n{''.join(self._log)}")

    def remove_files(self) -> None:
        """It needs none once every rank has started."""
        self._folder.cleanup()

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.remove_files()

    def _relay_log(self) -> None:
        assert self._process.stderr is not None
        with self._process.stderr as lines:
            for line in lines:
                sys.stderr.write(line)  # Ray shows it on the driver.
                self._log.append(line)
                if not self._address and (serving := re.search(r"serving on (\S+) ", line)):
                    self._address = serving[1]
                    self._settled.set()
        self._process.wait()
        self._settled.set()


def _flag(option: tuple[str, Any]) -> str:
    name, value = option
    return f"--{name.replace('_', '-')}={str(value).lower() if isinstance(value, bool) else value}"


def _inherited_environment() -> dict[str, str]:
    """Without flags in the form of variables, which the trainer would not know of."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LOCKSTEP_")}
    # Ranks need NCCL, and torch's wheels bring one.
    nccl = (os.path.join(each, "nvidia", "nccl", "lib") for each in site.getsitepackages())
    libraries = filter(None, [kept.get("LD_LIBRARY_PATH"), *filter(os.path.isdir, nccl)])
    return kept | {"LD_LIBRARY_PATH": os.pathsep.join(libraries)}
