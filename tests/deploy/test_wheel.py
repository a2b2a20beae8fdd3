"""The two wheels, built by pip from a git URL and installed outside the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import lockstep
from tests.harness.daemon import BUILD, ROOT, Daemon, children_of, clean_environment

PACKAGES = f"lib/python{sysconfig.get_python_version()}/site-packages"
# What manylinux lets a wheel take from the host.
SYSTEM = {"libc", "libm", "libgcc_s", "libstdc", "libatomic", "libz"}

TRAIN = """
import sys, lockstep
assert "torch" not in sys.modules and lockstep.__file__.startswith(sys.prefix)
with lockstep.Client(sys.argv[1]) as client:
    from lockstep.torch import align
    from tests.python.equality import assert_equal_bits, load
    assert_equal_bits(align(load(sys.argv[2]), client), client)
print(open("/proc/self/maps").read())
"""
GENERATE = """
import sys, lockstep
assert lockstep.__file__.startswith(sys.prefix)
with lockstep.Client(sys.argv[1]) as client:
    print(client.generate([1], max_tokens=3, seed=5).completions[0].token_ids)
"""


def attempt(*command, cwd="/", **env):
    env = clean_environment({"PYTHONPATH": ""} | env)
    return subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=env)


def run(*command, **options):
    done = attempt(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def url(tmp_path):
    """The working tree, as a repository of its own."""
    source = tmp_path / "source"
    run("git", "init", "-q", source)
    git = ["git", f"--git-dir={source}/.git", f"--work-tree={ROOT}"]
    identity = ["-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    run(*git, "add", ".", cwd=ROOT)
    run(*git, *identity, "commit", "-qm", "test", cwd=ROOT)
    return f"git+{source.as_uri()}"


def build(url, folder, **env):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", url, cwd=folder, **env)
    [wheel] = folder.glob("*.whl")
    return wheel


def install(wheel, venv):
    """The environment has this one's packages behind its own, torch and NVIDIA's among them."""
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (venv / PACKAGES / "base.pth").write_text(sysconfig.get_path("purelib"))
    run(venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-index", wheel)
    return venv


def files_under(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)) for path in files if path.suffix != ".pyc"}


def assert_has_every_module(venv):
    assert files_under(ROOT / "clients/python/lockstep") < files_under(venv / PACKAGES / "lockstep")


def test_the_full_wheel_serves_and_trains_by_itself(url, checkpoint, tmp_path):
    """One test, so that no second worker of xdist builds the wheel again."""
    # With the options and the folder of the build under test, ccache has every object already.
    cache = (BUILD / "CMakeCache.txt").read_text()
    options = dict(re.findall(r"^(LOCKSTEP_CUDA|LOCKSTEP_WERROR):\w+=(.*)", cache, re.MULTILINE))
    for variable, language in ("CXX", "CXX"), ("CUDACXX", "CUDA"):
        for compiler in re.findall(rf"^CMAKE_{language}_COMPILER:\w+=(.*)", cache, re.MULTILINE):
            options[variable] = compiler
    if (ROOT / ".cuda").exists():
        options.setdefault("CUDACXX", str(ROOT / ".cuda/bin/nvcc"))
    wheel = build(url, tmp_path, SKBUILD_BUILD_DIR="build", **options)
    assert wheel.name.startswith(f"lockstep_rl-{lockstep.__version__}-py3-none-manylinux_2_")
    venv = install(wheel, tmp_path / "an environment")

    assert_has_every_module(venv)
    assert_has_the_debs_files(venv)
    assert_carries_its_libraries(venv)
    assert_commands_behave_as_the_programs(venv)

    model = checkpoint("qwen3_moe")
    with Daemon(model, "--expert-parallel-size=2", program=venv / "bin/lockstepd") as daemon:
        [other_rank] = children_of(daemon.process.pid)
        for pid in daemon.process.pid, other_rank:
            assert_is_the_program_itself(pid, venv)
        run(venv / "bin/lockstep", "--server", daemon.address, "verify")
        maps = run(venv / "bin/python", "-c", TRAIN, daemon.address, model, PYTHONPATH=str(ROOT))
    # The trainer's process has grpcio's own gRPC, protobuf and TLS, so it must not get ours.
    assert set(re.findall(r"lockstep_rl\.libs/lib([a-z]+)", maps)) == {"absl", "hwy", "xxhash"}


def assert_has_the_debs_files(venv):
    assert files_under(venv / "share/lockstep/mappings") == files_under(
        ROOT / "loaders/aoa/mappings"
    )
    assert files_under(venv / "include/lockstep") == files_under(ROOT / "proto/lockstep")
    assert files_under(venv / "share/doc/lockstep/docs") == files_under(ROOT / "docs")
    assert (venv / PACKAGES / "lockstep/lib/lockstep.h").is_file()


def assert_carries_its_libraries(venv):
    site = venv / PACKAGES
    ours = [*site.glob("lockstep/bin/*"), site / "lockstep/lib/liblockstep.so"]
    needed = re.findall(r"(lib\w+)\S* => (.+)", run("ldd", *ours))
    assert {name for name, path in needed if not path.startswith(str(site))} <= SYSTEM

    # The host's RDMA drivers, which NCCL loads, must find nothing of ours to bind to.
    symbols = run("nm", "--dynamic", *site.glob("lockstep_rl.libs/*"))
    assert not re.findall(r" ((?:ibv|verbs|nl|rtnl)_\w+)", symbols)

    [notices] = site.glob("lockstep_rl-*.dist-info/licenses")
    assert not (notices / "MISSING").exists()
    for package in "libgrpc++*", "libssl*", "libgloo*", "nlohmann-json3-dev":
        [notice] = notices.glob(f"{package}/copyright")
        assert "Copyright" in notice.read_text()
    assert (notices / "common-licenses/Apache-2.0").is_file()


def assert_commands_behave_as_the_programs(venv):
    for name in "lockstep", "lockstepd":
        assert run(venv / "bin" / name, "--version") == f"{lockstep.__version__}\n"
        assert attempt(venv / "bin" / name, "--no such flag").returncode == 2

    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        command = [venv / "bin/lockstep", "--help"]
        assert subprocess.call(command, stdout=closed, env={}) == -signal.SIGPIPE


def assert_is_the_program_itself(pid, venv):
    process = Path(f"/proc/{pid}")
    assert (process / "exe").samefile(venv / PACKAGES / "lockstep/bin/lockstepd")
    [folders] = re.findall(r"\bLD_LIBRARY_PATH=([^\0]*)", (process / "environ").read_text())
    for library in "libnccl.so.2", "libcublasLt.so.*":
        first = next(path for folder in folders.split(":") for path in Path(folder).glob(library))
        assert first.is_relative_to(sysconfig.get_path("purelib"))


def test_the_client_alone_needs_no_compiler_and_says_what_it_lacks(url, daemon, tmp_path):
    (tmp_path / "tools").mkdir()
    for tool in "git", "git-upload-pack":
        (tmp_path / "tools" / tool).symlink_to(shutil.which(tool))
    wheel = build(f"{url}#subdirectory=clients/python", tmp_path, PATH=str(tmp_path / "tools"))
    assert wheel.name == f"lockstep_rl-{lockstep.__version__}+client-py3-none-any.whl"
    descriptors = (BUILD / "python/lockstep/api.binpb").read_bytes()
    assert zipfile.ZipFile(wheel).read("lockstep/api.binpb") == descriptors
    venv = install(wheel, tmp_path / "venv")
    assert_has_every_module(venv)

    expected = list(daemon.sample([1], max_tokens=3, seed=5).token_ids)
    assert run(venv / "bin/python", "-c", GENERATE, daemon.address) == f"{expected}\n"

    modules = "lockstep.torch", "lockstep.trl", "lockstep.check"
    imports = [("python", "-c", f"import {module}") for module in modules]
    for program, *arguments in ("lockstep", "info"), ("lockstepd",), *imports:
        done = attempt(venv / "bin" / program, *arguments)
        assert done.returncode == 1
        assert re.search(r"client is installed.*deploy/setup\.sh", done.stderr), done.stderr


def test_the_trainer_names_the_extra_that_it_lacks():
    script = "import sys; sys.modules['cffi'] = None; import lockstep.torch"
    done = attempt(sys.executable, "-c", script, PYTHONPATH=str(BUILD / "python"))
    assert "lockstep.torch needs cffi. Install lockstep-rl again" in done.stderr


def test_nothing_leads_pip_to_the_lockstep_on_pypi():
    """That name is another project's."""
    pattern = r"\blockstep\[|pip3? install( +-[-a-zA-Z]+)* +.?lockstep([^-_/]|$)|\blockstep @"
    found = attempt("git", "grep", "-nE", pattern, "--", ".", f":!{__file__}", cwd=ROOT)
    assert (found.stdout, found.stderr) == ("", "")
