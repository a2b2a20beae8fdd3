"""With --arithmetic, a CPU daemon replays a GPU's rollout in every bit."""

import pytest

from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, random_tokens
from tests.e2e.quantize import BLOCKS, CHANNELS, MXFP4, quantize
from tests.e2e.test_invariance import assert_scores_agree, requests, run_together
from tests.e2e.test_quantized import WHOLE_BLOCKS
from tests.e2e.test_startup_errors import failure
from tests.families import FAMILIES
from tests.harness.daemon import Daemon

GPUS = ["hopper", "ampere"]
# Logits in bf16 would hide nearly every difference between two arithmetics.
FLAGS = ["--enable-rl", "--lm-head-fp32"]


def emulated_gpu(folder, arithmetic, *flags):
    env = {"CUDA_EMULATOR_ARITHMETIC": arithmetic, "LOCKSTEP_AUTOTUNE": "false"}
    return Daemon(folder, "--device=cuda", *flags, program="lockstepd-emulated", env=env)


def logits_of(daemon):
    """A log-prob often rounds away the last bits, in which alone two arithmetics differ."""
    return bits(daemon.score(random_tokens(9), return_logits=True).logits)


def assert_replays(folder, arithmetic):
    batch = requests([1, 62, 9], max_tokens=3)
    with emulated_gpu(folder, arithmetic, *FLAGS) as gpu:
        assert gpu.call("GetServerInfo").arithmetic == arithmetic
        rollout, logits = run_together(gpu, batch), logits_of(gpu)
    with Daemon(folder, *FLAGS, f"--arithmetic={arithmetic}", "--threads=2") as cpu:
        assert cpu.call("GetServerInfo").arithmetic == arithmetic
        assert_scores_agree(cpu, batch, rollout)
        assert run_together(cpu, batch) == rollout
        assert logits_of(cpu) == logits
    with Daemon(folder, *FLAGS) as cpu:
        assert logits_of(cpu) != logits


@pytest.mark.parametrize("arithmetic", GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_the_cpu_replays_an_emulated_gpus_rollout(checkpoint, family, arithmetic):
    assert_replays(checkpoint(family, cuda_sizes=True), arithmetic)


@pytest.mark.parametrize(
    ("family", "form", "arithmetic"),
    [
        ("qwen3_moe", BLOCKS, "hopper"),
        ("qwen3_moe", CHANNELS, "ampere"),
        ("deepseek_v4", MXFP4, "hopper"),
        ("deepseek_v4", MXFP4, "ampere"),
    ],
)
def test_the_cpu_replays_quantised_experts(tmp_path, family, form, arithmetic):
    sizes = checkpoints.cuda_sizes(family) | WHOLE_BLOCKS
    source = checkpoints.write(tmp_path / "source", family, **sizes)
    assert_replays(quantize(source, tmp_path, form)[0], arithmetic)


def test_a_replay_is_batch_invariant_at_sizes_that_no_gpu_takes(checkpoint):
    folder = checkpoint("qwen3_moe")
    batch = requests([1, 5, 64, 505], max_tokens=12)
    with Daemon(folder, *FLAGS, "--threads=1", env={"LOCKSTEP_ARITHMETIC": "ampere"}) as daemon:
        assert daemon.call("GetServerInfo").arithmetic == "ampere"
        expected = run_together(daemon, batch)
    flags = ["--threads=3", "--max-num-batched-tokens=37", "--expert-parallel-size=2"]
    with Daemon(folder, *FLAGS, "--arithmetic=ampere", *flags) as daemon:
        assert run_together(daemon, batch) == expected
        assert_scores_agree(daemon, batch, expected)


def test_a_gpu_takes_the_flag_for_its_own_arithmetic_alone(checkpoint):
    folder = checkpoint("llama", cuda_sizes=True)
    with emulated_gpu(folder, "hopper", "--arithmetic=hopper") as gpu:
        assert gpu.call("GetServerInfo").arithmetic == "hopper"
    for other in ("ampere", "fma"):
        line = failure(folder, f"--arithmetic={other}", program="lockstepd-emulated")
        assert f"--arithmetic is {other}, and that of emulated GPU" in line
        assert "is hopper" in line
        assert "--device cpu" in line


@pytest.mark.parametrize(
    ("flags", "env", "message"),
    [
        (["--arithmetic=hopper", "--dtype=float32"], {}, "with --dtype float32 tensor cores take"),
        (["--arithmetic=unknown"], {}, "expected auto|fma|hopper|ampere"),
        ([], {"LOCKSTEP_ARITHMETIC": "volta"}, "LOCKSTEP_ARITHMETIC is"),
        ([], {"LOCKSTEP_CPU_ARITHMETIC": "hopper"}, "LOCKSTEP_CPU_ARITHMETIC"),
    ],
)
def test_an_arithmetic_that_cannot_be_had_is_refused(checkpoint, flags, env, message):
    assert message in failure(checkpoint("llama"), *flags, env=env)
