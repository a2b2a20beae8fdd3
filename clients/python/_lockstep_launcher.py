"""The commands that a wheel puts on PATH. Each replaces itself with the program of its name.

A wheel's scripts have no fixed path to its libraries, so the programs themselves are in the
package. This module is outside it, because importing `lockstep` would load gRPC and NumPy first.
"""

import os
import signal
import sys
from importlib.util import find_spec

# Where NVIDIA's wheels keep NCCL, and cuBLASLt for CUDA 12 and 13.
_NVIDIA_FOLDERS = "nccl/lib", "cublas/lib", "cu13/lib"


def _nvidia_folders() -> list[str]:
    spec = find_spec("nvidia")  # a namespace package, which may be in several places
    roots = (spec and spec.submodule_search_locations) or []
    folders = (os.path.join(root, folder) for root in roots for folder in _NVIDIA_FOLDERS)
    return [folder for folder in folders if os.path.isdir(folder)]


def _become(name: str) -> None:
    program = os.path.join(os.path.dirname(__file__), "lockstep", "bin", name)
    if not os.path.exists(program):
        sys.exit(
            f"{name}: only Lockstep's Python client is installed in {sys.prefix}. Install a full "
            "lockstep_rl wheel, or run deploy/setup.sh and pip install . in a checkout."
        )
    # Python ignores these, and the program would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, sys.argv)


def lockstep() -> None:
    _become("lockstep")


def lockstepd() -> None:
    # These come first, as they do for torch, so that a trainer and its daemon have one NCCL.
    if folders := _nvidia_folders():
        folders.append(os.environ.get("LD_LIBRARY_PATH", ""))
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
    _become("lockstepd")
