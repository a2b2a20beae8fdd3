"""Released families keep their bits, on the CPU and in the CUDA kernels."""

import json

import pytest

from tests.golden import check
from tests.golden.check import CASES, MODELS, Case, assert_golden, read_goldens
from tests.golden.models import num_experts

pytestmark = pytest.mark.quick

GOLDENS = read_goldens()
CASE = Case("glm4_moe", "default")
KEY = f"fma/{CASE}"


def gpu_arithmetic(case):
    return "fma" if case.switch == "float32" else "hopper"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_cpu_gives_the_golden_bits(case):
    assert assert_golden(case).arithmetic == "fma"


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_emulator_gives_the_golden_bits(case):
    # Variants tie on the emulator's clock, so tuning would only take time here.
    untuned = {"LOCKSTEP_AUTOTUNE": "false"}
    outcome = assert_golden(case, "--device=cuda", program="lockstepd-emulated", env=untuned)
    assert outcome.arithmetic == gpu_arithmetic(case)


@pytest.mark.parametrize("model", MODELS)
def test_the_cpu_replays_the_golden_bits_of_hopper(model):
    assert assert_golden(Case(model, "lm-head-fp32"), "--arithmetic=hopper").arithmetic == "hopper"


def test_no_recorded_case_has_been_dropped():
    assert set(GOLDENS) == {
        f"{arithmetic}/{case}" for case in CASES for arithmetic in ("fma", gpu_arithmetic(case))
    }


@pytest.mark.parametrize("arithmetic", ["fma", "hopper"])
@pytest.mark.parametrize("model", MODELS)
def test_each_switch_gives_log_probs_of_its_own(model, arithmetic):
    prefix = f"{arithmetic}/{model}/"
    entries = {k.removeprefix(prefix): v for k, v in GOLDENS.items() if k.startswith(prefix)}
    if not num_experts(MODELS[model].config):  # There is no gate for RL mode to upcast.
        assert entries.pop("rl") == entries["rope-fp32"]
    assert len({each["logprobs"] for each in entries.values()}) == len(entries) > 2
    for switch, hashes in entries.items():
        upcasts_a_weight = switch in ("moe-gate-fp32", "rl", "float32")
        assert (hashes["weight_hash"] != entries["default"]["weight_hash"]) == upcasts_a_weight


@pytest.mark.parametrize("model", MODELS)
def test_the_arithmetic_moves_fp32_logits_and_no_weight(model):
    fma, hopper = (GOLDENS[f"{each}/{model}/lm-head-fp32"] for each in ("fma", "hopper"))
    assert fma["logprobs"] != hopper["logprobs"]
    assert fma["weight_hash"] == hopper["weight_hash"]


def test_a_failure_names_what_moved():
    with pytest.raises(AssertionError, match=f"{KEY}: logprobs is") as caught:
        assert_golden(CASE, "--rope-fp32")
    assert "weight_hash" not in str(caught.value)


def test_recording_adds_entries_and_never_replaces_one(tmp_path, capsys):
    file = tmp_path / "hashes.json"
    command = ["--file", str(file), "--only", "glm4_moe/[df]*"]

    moved = {KEY: GOLDENS[KEY] | {"routes": "0" * 16}}
    file.write_text(json.dumps(moved))
    assert check.main([*command, "--record"]) == 1
    assert f"{KEY}: routes is" in capsys.readouterr().out
    assert read_goldens(file) == moved

    kept = {key: GOLDENS[key] for key in (KEY, "hopper/llama/rl")}
    file.write_text(json.dumps(kept))
    assert check.main(command) == 1
    assert "fma/glm4_moe/float32: no golden hashes" in capsys.readouterr().out
    assert read_goldens(file) == kept

    assert check.main([*command, "--record"]) == 0
    assert read_goldens(file) == kept | {"fma/glm4_moe/float32": GOLDENS["fma/glm4_moe/float32"]}
