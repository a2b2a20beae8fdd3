"""The two demo scripts. Only the installing and the building are left out."""

import os
import shutil
import subprocess

import pytest

from tests.e2e import checkpoints
from tests.harness.daemon import BIN, BUILD, ROOT, TIMEOUT, clean_environment

DEMO, EMULATED_DEMO = ROOT / "deploy/demo.sh", ROOT / "deploy/demo-emulated.sh"


def run(*command, **env):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=TIMEOUT, env=clean_environment(env)
    )


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


def write_build(folder, programs):
    """Each name runs the given command, with its own arguments first."""
    for name, (program, *flags) in programs.items():
        write_program(folder / "bin" / name, f'exec "{BIN / program}" "$@" {" ".join(flags)}')
    return folder


@pytest.fixture(scope="module")
def tiny(checkpoint, tmp_path_factory):
    """Every token ends a sample, which keeps the demo short."""
    folder = tmp_path_factory.mktemp("demo") / "model"
    ends = list(range(checkpoints.VOCAB))
    checkpoints.edit_config(checkpoint("qwen3_moe", cuda_sizes=True), folder, eos_token_id=ends)
    checkpoints.byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.downloads
def test_a_pretrained_model_runs_through_the_emulated_gpu(sanitized):
    if sanitized:
        pytest.skip("the pretrained model is too slow under ASan")
    done = run(EMULATED_DEMO, "HuggingFaceTB/SmolLM2-135M-Instruct", LOCKSTEP_BUILD_DIR=str(BUILD))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "device: emulated GPU" in done.stderr
    assert "emulated GPU: 'The capital of France is Paris" in done.stdout
    assert done.stdout.count("passed:") == 3


@pytest.mark.parametrize(
    ("fault", "failure"),
    [
        ({"lockstepd": ["lockstepd", "--load-format=dummy"]}, "the greedy text"),
        ({"lockstep": ["lockstep", "$([[ $2 == score ]] && echo --temperature=2)"]}, "Generate"),
    ],
)
def test_the_emulated_demo_fails_on_a_difference(tiny, tmp_path, fault, failure):
    programs = {name: [name] for name in ("lockstep", "lockstepd", "lockstepd-emulated")}
    done = run(EMULATED_DEMO, tiny, LOCKSTEP_BUILD_DIR=str(write_build(tmp_path, programs | fault)))
    assert done.returncode == 1
    assert f"FAILED: {failure}" in done.stdout, done.stdout + done.stderr
    assert (done.stdout.count("FAILED:"), done.stdout.count("passed:")) == (1, 3)


@pytest.fixture
def demo_beside_a_gpu(tiny, tmp_path):
    """Runs a copy of the demo where nvidia-smi lists a GPU that CUDA cannot open."""
    write_program(tmp_path / "deploy/setup.sh", 'echo "setup with $LOCKSTEP_CUDA"')
    write_program(tmp_path / ".venv/bin/hf", "")
    write_program(tmp_path / "tools/cmake", 'echo "cmake $*" >&2')
    write_program(tmp_path / "tools/nvidia-smi", "echo 'GPU 0: NVIDIA H100'")
    shutil.copy(DEMO.with_name("has-nvidia-gpu.sh"), tmp_path / "deploy")
    script = shutil.copy(DEMO, tmp_path / "deploy")

    def start(daemon, *flags, **env):
        write_build(tmp_path / "build", {"lockstepd": [daemon], "lockstep": ["lockstep"]})
        small = ["--model", tiny, "--max-num-seqs=2", "--max-num-batched-tokens=16"]
        path = f"{tmp_path / 'tools'}:{os.environ['PATH']}"
        return run(script, *small, *flags, PATH=path, CUDA_VISIBLE_DEVICES="", **env)

    return start


def test_the_demo_serves_on_a_gpu_that_works(demo_beside_a_gpu):
    done = demo_beside_a_gpu("lockstepd-emulated")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "setup with ON" in done.stdout
    assert "-DLOCKSTEP_CUDA=ON" in done.stderr
    assert "== Served on the GPU: emulated GPU" in done.stdout


@pytest.mark.parametrize("flags", [[], ["--device", "auto"]])
def test_the_demo_stops_on_a_gpu_that_does_not(demo_beside_a_gpu, flags):
    done = demo_beside_a_gpu("lockstepd", *flags)
    assert done.returncode == 1
    assert "--device cuda: " in done.stderr
    assert "serving on" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "env"),
    [(["--device", "cpu"], {}), ([], {"LOCKSTEP_DEVICE": "cpu"}), ([], {"LOCKSTEP_CUDA": "OFF"})],
)
def test_the_demo_takes_the_cpu_when_it_is_asked_to(demo_beside_a_gpu, flags, env):
    done = demo_beside_a_gpu("lockstepd", *flags, **env)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "setup with ON" not in done.stdout
    assert "== Served on the CPU" in done.stdout
