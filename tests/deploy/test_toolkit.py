"""cuBLASLt and NCCL: setup.sh gets them, and a built daemon finds them."""

import re
import shutil
import subprocess

import pytest

from tests.harness.daemon import BIN, BUILD, ROOT

# It knows the headers in the include folder beside its own.
NVCC = """#!/bin/sh
[ "$1" != --version ] || exec echo "Cuda compilation tools, release 13.0, V13.0.88"
while [ "$1" != -include ]; do shift; done
[ -e "${0%/*}/../include/$2" ]
"""
# It makes a toolkit in .cuda, with the headers of the packages that it is asked for.
MICROMAMBA = """#!/bin/sh
mkdir -p .cuda/bin .cuda/include && cp host/bin/nvcc .cuda/bin
for package; do
  case $package in
    libcublas-dev) touch .cuda/include/cublasLt.h ;;
    nccl) touch .cuda/include/nccl.h ;;
  esac
done
"""


def set_up(folder, headers, programs, **env):
    """Runs a copy of setup.sh on a host with those programs, and those headers in its toolkit."""
    for part in "deploy", "host/bin", "host/include":
        (folder / part).mkdir(parents=True, exist_ok=True)
    for header in headers:
        (folder / "host/include" / header).touch()
    for name, text in programs.items():
        (folder / "host/bin" / name).write_text(text)
        (folder / "host/bin" / name).chmod(0o755)
    shutil.copy(ROOT / "deploy/has-nvidia-gpu.sh", folder / "deploy")
    script = shutil.copy(ROOT / "deploy/setup.sh", folder / "deploy")
    env["PATH"] = f"{folder}/host/bin:/usr/bin:/bin"
    return subprocess.run([script, "--build-only"], capture_output=True, text=True, env=env)


@pytest.mark.parametrize("headers", [[], ["cublasLt.h"], ["nccl.h"]])
def test_a_toolkit_with_a_part_missing_is_replaced_once(headers, tmp_path):
    programs = {"nvcc": NVCC, "micromamba": MICROMAMBA}
    done = set_up(tmp_path, headers, programs)
    assert done.returncode == 0, done.stderr
    assert {path.name for path in tmp_path.glob(".cuda/include/*")} == {"cublasLt.h", "nccl.h"}
    assert set_up(tmp_path, headers, programs).stderr == ""


def test_a_whole_toolkit_is_left_alone_and_so_is_any_without_cuda(tmp_path):
    programs = {"nvcc": NVCC, "micromamba": MICROMAMBA}
    assert set_up(tmp_path, [], programs, LOCKSTEP_CUDA="OFF").returncode == 0
    assert set_up(tmp_path, ["cublasLt.h", "nccl.h"], programs).returncode == 0
    assert not (tmp_path / ".cuda").exists()


def test_an_installation_that_brings_nothing_fails_and_names_the_header(tmp_path):
    done = set_up(tmp_path, ["cublasLt.h"], {"nvcc": NVCC, "micromamba": "#!/bin/sh\n"})
    assert done.returncode == 1
    assert "has no nccl.h.\n" in done.stderr
    assert "LOCKSTEP_CUDA=OFF" in done.stderr


def test_a_toolkit_that_the_user_chose_is_not_replaced(tmp_path):
    programs = {"nvcc": NVCC, "micromamba": MICROMAMBA}
    done = set_up(tmp_path, [], programs, CUDACXX=str(tmp_path / "host/bin/nvcc"))
    assert done.returncode == 1
    assert "has no cublasLt.h or nccl.h" in done.stderr
    assert "unset CUDACXX" in done.stderr
    assert not (tmp_path / ".cuda").exists()


def test_the_built_daemon_has_both_libraries_on_its_own_path():
    cache = (BUILD / "CMakeCache.txt").read_text()
    if "CUDA_cudart_static_LIBRARY" not in cache or "LOCKSTEP_CUDA:STRING=OFF" in cache:
        pytest.skip("this build has no CUDA backend")
    dynamic = subprocess.check_output(["readelf", "--dynamic", BIN / "lockstepd"], text=True)
    (folder,) = re.findall(r"Library r(?:un)?path: \[([^:\]]+)", dynamic)
    for library in "libcublasLt.so.*", "libnccl.so.2":
        (link,) = (BUILD / folder).glob(library)
        assert link.is_file()


@pytest.mark.parametrize(
    ("gpus", "options", "remedy"),
    [
        ("GPU 0: NVIDIA H100", [], "-DLOCKSTEP_CUDA=OFF"),
        ("GPU 0: NVIDIA H100", ["-DSKBUILD=2"], "CUDACXX=CHECKOUT/.cuda/bin/nvcc"),
        ("GPU 0: NVIDIA H100", ["-DLOCKSTEP_CUDA=OFF"], None),
        ("", [], None),
    ],
)
def test_a_gpu_without_nvcc_stops_the_build_unless_cuda_is_off(gpus, options, remedy, tmp_path):
    if not gpus and subprocess.call(ROOT / "deploy/has-nvidia-gpu.sh") == 0:
        pytest.skip("this machine has a GPU")
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {gpus}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.24)\nproject(choice NONE)\n"
        f'include("{ROOT}/cmake/cuda.cmake")\n'
    )
    command = [shutil.which("cmake"), "-GNinja", "-B", "build", "-DLOCKSTEP_CUDA=AUTO", *options]
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "CUDACXX": str(tmp_path / "no-nvcc")}
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert done.returncode == (1 if remedy else 0), done.stderr
    assert (remedy or "Building WITHOUT the CUDA backend") in done.stdout + done.stderr
