"""The trainer's modules import this first, so that a missing part says how it is installed."""

from importlib import resources, util

if not (resources.files("lockstep") / "lib" / "lockstep.cdef").is_file():
    raise ImportError(
        "lockstep.torch needs Lockstep's kernels, and only the client is installed. Install a full "
        "lockstep_rl wheel, or run deploy/setup.sh and pip install '.[torch]' in a checkout."
    )

for _name in "torch", "cffi":
    if util.find_spec(_name) is None:
        raise ModuleNotFoundError(
            f"lockstep.torch needs {_name}. Install lockstep-rl again from the same source, with "
            "its torch extra: in a checkout, that is pip install '.[torch]'.",
            name=_name,
        )
