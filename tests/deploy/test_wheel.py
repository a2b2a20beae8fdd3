"""The package, installed from a git URL as a wheel, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

from tests.harness.daemon import ROOT

USE = """
import sys, lockstep
assert "torch" not in sys.modules and lockstep.__file__.startswith(sys.argv[1])
with lockstep.Client(sys.argv[2]) as client:
    assert len(client.generate([1], max_tokens=3, ignore_eos=True).completions[0].logprobs) == 3
    from lockstep.torch import align
    from tests.python.equality import assert_equal_bits, load
    assert_equal_bits(align(load(sys.argv[3]), client), client)
"""


def test_it_builds_without_the_daemons_libraries_and_gives_the_bits(checkpoint, daemon, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, text=True, **{"cwd": tmp_path} | options)

    # The working tree, as a repository of its own.
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build*", "__pycache__"))
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
        run("git", *command, cwd=source)

    hidden = ["gRPC", "Protobuf", "spdlog", "CLI11", "Boost", "PkgConfig"]
    cmake = " ".join(f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in hidden)
    # With the compiler, flags and folder of tests/run.sh, ccache has the objects already.
    cmake += f" -DLOCKSTEP_WERROR={os.environ.get('LOCKSTEP_WERROR', 'OFF')}"
    environment = os.environ | {
        "CMAKE_ARGS": cmake,
        "CXX": os.environ.get("CXX", "c++"),
        "LOCKSTEP_CUDA": "OFF",
        "PYTHONPATH": "",
        "SKBUILD_BUILD_DIR": "build",
    }
    pip = [sys.executable, "-m", "pip", "-q"]
    run(*pip, "wheel", "--no-deps", f"git+{source.as_uri()}", env=environment)
    [wheel] = tmp_path.glob("lockstep-*-py3-none-linux*.whl")
    assert {"lockstep/py.typed", "lockstep/lib/lockstep.h"} < set(zipfile.ZipFile(wheel).namelist())
    run(*pip, "install", "--no-deps", "--target", site, wheel)
    shutil.rmtree(source)

    needed = re.findall(r"(lib\w+)\S* => (\S+)", run("ldd", site / "lockstep/lib/liblockstep.so"))
    outside = {name for name, path in needed if not path.startswith(str(site))}
    assert outside <= {"libc", "libm", "libgcc_s", "libstdc", "libatomic"}
    arguments = [site, daemon.address, checkpoint("qwen3_moe")]
    run(sys.executable, "-c", USE, *arguments, env=os.environ | {"PYTHONPATH": f"{site}:{ROOT}"})
