"""The build backend: scikit-build-core's, with a wheel that carries its libraries.

auditwheel copies in each library that manylinux does not promise, under a name of its own, and
gives the wheel the platform tag that its symbols need. An editable install uses the system's.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403  The other hooks stay as they are.

from notices import add_notices

# Gloo links these for a transport that we do not use. NCCL opens the host's copies, whose drivers
# would bind to the symbols of ours and register there, so that NCCL would find no InfiniBand.
RDMA_LIBRARIES = "libibverbs-", "libnl-"


def build_wheel(  # type: ignore[no-redef]
    wheel_directory: str,
    config_settings: dict[str, list[str] | str] | None = None,
    metadata_directory: str | None = None,
) -> str:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        plain = folder / build.build_wheel(temporary, config_settings, metadata_directory)
        # It is compressed once, when it is packed again.
        run_module("auditwheel", "repair", "-z0", "--wheel-dir", folder / "repaired", plain)
        [repaired] = (folder / "repaired").iterdir()
        run_module("wheel", "unpack", "--dest", folder / "unpacked", repaired)
        [tree] = (folder / "unpacked").iterdir()

        libraries = sorted(tree.glob("*.libs/*"))
        rename_rdma_symbols(libraries, folder / "symbols")
        [dist_info] = tree.glob("*.dist-info")
        add_notices(libraries, dist_info / "licenses")

        run_module("wheel", "pack", "--dest-dir", wheel_directory, tree)
        return repaired.name


def run_module(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def rename_rdma_symbols(libraries: list[Path], map_file: Path) -> None:
    rdma = [library for library in libraries if library.name.startswith(RDMA_LIBRARIES)]
    if not rdma:
        return
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", *rdma], text=True)
    rows = (line.split() for line in listing.splitlines())
    # A symbol of type A names a version.
    names = {row[2].partition("@")[0] for row in rows if len(row) == 3 and row[1] != "A"}
    map_file.write_text("".join(f"{name} lockstep_{name}\n" for name in sorted(names)))
    gloo = [library for library in libraries if library.name.startswith("libgloo-")]
    subprocess.run(["patchelf", "--rename-dynamic-symbols", map_file, *rdma, *gloo], check=True)
