"""Whatever the start-up tuner chooses, the emulated GPU gives the golden bits."""

import re

import pytest

from tests.golden.check import Case, assert_golden

BF16_TILES = ["16x16", "16x64", "32x64", "64x64", "128x128", "192x256"]
QUANTISED_TILES = ["16x64", "32x64", "64x128", "176x256"]
# Only fp32 logits are sure to show a change of order, and the library takes only bf16 ones.
GQA, MLA = Case("qwen3_moe", "lm-head-fp32"), Case("deepseek_v3", "lm-head-fp32")
FP8, MXFP4 = Case("qwen3_moe_fp8", "lm-head-fp32"), Case("deepseek_v4_mxfp4", "lm-head-fp32")


def run(case, *flags, **env):
    """The log, and the kernels that served the requests."""
    outcome = assert_golden(
        case, "--device=cuda", "--profile-kernels", *flags, program="lockstepd-emulated", env=env
    )
    return outcome.log, set(re.findall(r'launches_total\{kernel="([^"]+)"', outcome.metrics))


def forced(case, choices):
    return run(case, "--autotune=false", f"--kernel-choices={choices}")


def tiles(kernels, formats):
    return set(re.findall(rf"Gemm(?:{formats})/(\w+)", " ".join(kernels)))


@pytest.mark.parametrize("case", [GQA, MLA], ids=str)
@pytest.mark.parametrize("tile", BF16_TILES)
def test_each_bf16_tile(case, tile):
    _, kernels = forced(case, f"*={tile}")
    assert tiles(kernels, "Bf16|Qkv") == {tile}


@pytest.mark.parametrize("case", [FP8, MXFP4], ids=str)
@pytest.mark.parametrize("tile", QUANTISED_TILES)
def test_each_quantised_tile(case, tile):
    _, kernels = forced(case, f"*={tile}")
    assert tiles(kernels, "E4m3|E2m1") == {tile}


def test_the_algorithm_of_the_library_that_keeps_our_order_and_not_the_other():
    case = Case("qwen3_moe", "rl")
    _, kernels = forced(case, "*=cublaslt1")
    assert any(kernel.startswith("cuBLASLt ") for kernel in kernels)
    log, kernels = forced(case, "*=cublaslt0")
    assert "autotune: cuBLASLt runs 0 of" in log
    assert not any(kernel.startswith("cuBLASLt ") for kernel in kernels)


@pytest.mark.parametrize("case", [GQA, Case("glm_moe_dsa", "rl"), MXFP4], ids=str)
def test_programmatic_dependent_launch(case):
    log, _ = forced(case, "pdl=on")
    assert "autotune: programmatic dependent launch is on" in log


@pytest.mark.quick
def test_timed_choices_and_their_repetition_from_the_log():
    case = Case("glm4_moe", "lm-head-fp32")
    log, timed = run(case, CUDA_EMULATOR_CLOCK_SEED="1")
    flags = re.search(r"to repeat these choices: (.*)", log)[1].split()
    assert run(case, *flags)[1] == timed
    assert run(case, "--autotune=false")[1] != timed


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ("*=16x17", r'--kernel-choices: "\*=16x17": expected cublaslt, a tile for bf16 \(16x16'),
        ("1x2=16x16", r'--kernel-choices: "1x2=16x16": this model\'s GEMMs are \d+x\d+, '),
    ],
)
def test_a_wrong_choice_is_refused_before_the_weights_load(choices, message):
    with pytest.raises(RuntimeError, match=message) as caught:
        forced(GQA, choices)
    assert "loading weights" not in str(caught.value)
