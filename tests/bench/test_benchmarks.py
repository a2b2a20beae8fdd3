"""The benchmarks' own arithmetic, and a rehearsal of those for a GPU. No time is asserted."""

import dataclasses
import json
import re
import subprocess
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.bench import exactness_price, gpu_targets, speculation
from tests.bench.loads import Decode, Loads
from tests.bench.shape import GPT_OSS, QWEN, QWEN3_5, RELEASES, Shape, write_cut
from tests.harness.daemon import BIN, Daemon
from tests.http_api import repeating_model
from tests.python.equality import emulated_kernels


@pytest.fixture
def tiny(tmp_path):
    sizes = {"hidden_size": 32, "head_dim": 16, "moe_intermediate_size": 16, "vocab_size": 64}
    return write_cut(tmp_path, num_attention_heads=4, num_experts=16, **sizes)


def run_module(name, *arguments):
    command = [sys.executable, "-m", f"tests.bench.{name}", *map(str, arguments)]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("release", RELEASES)
def test_a_shape_counts_the_matrices_that_transformers_makes(release):
    folder = RELEASES[release]
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    def size(matrix):
        if folder == GPT_OSS and matrix.ndim == 3:
            return matrix.numel() // 2 + matrix.numel() // 32
        return 2 * matrix.numel()

    matrices = [each for each in model.parameters() if each.ndim > 1]
    assert Shape(folder).weight_bytes == sum(map(size, matrices))


def test_only_full_attention_costs_more_at_a_longer_context():
    for folder, full_layers, q_width, kv_width in (
        (QWEN3_5, 10, 4096, 512),
        (GPT_OSS, 12, 4096, 512),
    ):
        shape = Shape(folder)
        more_bytes = shape.step_bytes(0, 2000, 1) - shape.step_bytes(0, 1000, 1)
        assert more_bytes == 1000 * full_layers * 2 * 2 * kv_width
        more_flops = shape.step_flops(1, 2000, 1) - shape.step_flops(1, 1000, 1)
        assert more_flops == 1000 * full_layers * 2 * 2 * q_width


def test_a_linear_layer_holds_its_state_and_no_more_at_any_context(tmp_path):
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    thin = {"hidden_size": 32, "vocab_size": 64, "num_experts": 8, "num_hidden_layers": 1}
    folder = write_cut(tmp_path, QWEN3_5, **heads, **thin)
    with Daemon(folder, "--load-format=dummy") as daemon:
        loads = Loads(BIN / "lockstep", daemon.address, daemon.http_address)
        held = [loads.decode(1, context, 8).kv_bytes for context in (16, 2000)]
    state = Shape(folder).cache_bytes(1, 1)
    # The step that leaves a snapshot behind holds that too.
    assert set(held) <= {state, 2 * state}


def test_more_streams_read_more_experts(tiny):
    with Daemon(tiny, "--load-format=dummy") as daemon:
        loads = Loads(BIN / "lockstep", daemon.address, daemon.http_address)
        assert loads.decode(1, 4, 8).experts == 4 * 8
        assert 4 * 8 < loads.decode(8, 4, 8).experts <= 4 * 16


def test_a_groups_prompt_is_held_and_counted_once(tiny):
    with Daemon(tiny, "--load-format=dummy", "--block-size=1") as daemon:
        loads = Loads(BIN / "lockstep", daemon.address, daemon.http_address)
        step = loads.decode(6, 200, 8, samples=3)
        computed = daemon.metric("iteration_tokens_total_sum")
        sampled = daemon.metric("generation_tokens_total")
    assert step.keys == pytest.approx(2 * 200 + 6 * (step.context - 200))
    assert 2 * 199 - 6 <= computed - sampled < 3 * 200


class SteadyLoads:
    """A GPU that reads 58 GB of experts or one token's, and takes the given time over a step."""

    def __init__(self, seconds, prefill_rate):
        self.seconds, self.prefill_rate = seconds, prefill_rate

    def verify(self):
        pass

    def prefill(self, tokens, prompts):
        return self.prefill_rate

    def decode(self, streams, prompt, steps, samples=1):
        experts = 48 * (8 if streams == 1 else 128)
        keys = streams // samples * prompt + streams * steps / 2
        return Decode(streams, self.seconds[streams], 0, experts, prompt + steps / 2, keys, 0, {})


@pytest.mark.parametrize(("pace", "verdict"), [(1.01, "met"), (0.99, "MISSED")])
def test_each_load_is_held_to_its_target_and_to_the_bytes_that_it_must_read(pace, verdict):
    # Attention, the routers and the head; an expert; a token's keys and values.
    fixed = 2 * (48 * 2048 * (2 * 4096 + 2 * 512 + 128) + 151936 * 2048)
    expert, key = 2 * 3 * 2048 * 768, 2 * 2 * 48 * 512
    read = {
        1: fixed + 48 * 8 * expert + (16 + 384) * key,
        64: fixed + 48 * 128 * expert + 64 * 2048 * key,
        256: fixed + 48 * 128 * expert + (32 * 2048 + 256 * 64) * key,
    }
    seconds = {1: 1 / (300 * pace), 64: read[64] / (0.85 * pace * 2e12), 256: 0.05}
    loads = SteadyLoads(seconds, 50_000 * pace)
    one, prefill, many, groups = gpu_targets.measure(loads, Shape(QWEN), gpu_targets.Sizes(), 2e12)
    for speed, streams in (one, 1), (many, 64), (groups, 256):
        assert speed.figures()["bound"] == pytest.approx(streams * 2e12 / read[streams])
        assert speed.figures()["tokens_per_second"] == pytest.approx(streams / seconds[streams])
    for speed in one, prefill, many:
        assert str(speed).endswith(verdict)
        assert speed.figures()["met"] == (verdict == "met")
    assert "met" not in groups.figures()


def test_every_load_runs_on_a_daemon(tiny):
    with Daemon(tiny, "--load-format=dummy") as daemon:
        where = BIN / "lockstep", daemon.address, daemon.http_address
        report = run_module("gpu_targets", *where, "--model", tiny, "--context=130")
    loads = re.findall(r"^(.*): [1-9]\d* tokens/s", report, re.M)
    assert loads == ["1 stream", "prefill", "64 streams", "32 groups of 8 samples"]


def test_every_case_of_speculation_runs(tmp_path):
    folder = repeating_model.write(tmp_path)
    models = "--model", folder, "--groups-model", folder
    report = run_module("speculation", *models, "--rounds=1", "--tokens=24", "--threads=1")
    assert re.findall(r"^(\w+): .* times as fast", report, re.M) == speculation.CASES


def test_speculation_is_not_timed_against_a_daemon_with_other_bits(tiny):
    request = {"prompt_token_ids": [1, 2], "sampling": {"seed": 1, "max_tokens": 8}}
    with (
        Daemon(tiny, "--load-format=dummy") as one,
        Daemon(tiny, "--load-format=dummy", "--lm-head-fp32") as other,
    ):
        speculation.compare(one, one, [request])
        with pytest.raises(ArithmeticError):
            speculation.compare(one, other, [request])


def test_every_kernel_has_a_counterpart_that_computes_the_same(tiny):
    table = run_module("exactness_price", "--device=cpu", "--model", tiny, "--context=8")
    assert len(re.findall(r"\d\.\d\d$", table, re.M)) == 25


def spoiled(side, change):
    def run(given):
        out = side(given).contiguous()
        out.view(-1)[-1] = change(out.view(-1)[-1], out.float().square().mean().sqrt())
        return out

    return run


@pytest.mark.parametrize("side", ["ours", "theirs"])
@pytest.mark.parametrize(
    "change",
    [lambda *_: torch.nan, lambda *_: torch.inf, lambda value, typical: value + typical / 8],
    ids=["nan", "inf", "off"],
)
def test_one_wrong_output_fails_its_case(tiny, side, change):
    torch.manual_seed(0)
    for case in exactness_price.cases(Shape(tiny), 8, grouped=True):
        wrong = dataclasses.replace(case, **{side: spoiled(getattr(case, side), change)})
        name = "Lockstep" if side == "ours" else "torch"
        with pytest.raises(ArithmeticError, match=f"^1 of {name}'s"):
            exactness_price.check(wrong)


def test_a_gemm_of_real_depth_that_loses_a_term_fails_and_the_next_case_is_timed(capsys):
    torch.manual_seed(0)
    right = exactness_price.dense("right", 4, 16, 4096)
    short = dataclasses.replace(
        right,
        name="short",
        ours=lambda weight: right.ours(weight.index_fill(1, torch.tensor(7), 0)),
    )
    assert not exactness_price.report([short, right], as_json=True)
    failure, figures = capsys.readouterr().out.splitlines()
    assert failure.startswith("FAILED short: ")
    assert json.loads(figures)["right, 4 rows"].keys() == {"lockstep_us", "torch_us", "ratio"}


def test_the_bounds_admit_a_tensor_cores_sums_at_real_depths():
    torch.manual_seed(0)
    shape = Shape(QWEN)
    shape.heads, shape.kv_heads = 8, 1
    with emulated_kernels():
        exactness_price.check(exactness_price.dense("output", 16, 64, 4096))
        exactness_price.check(exactness_price.attention(shape, 1, 1, 2048))
        exactness_price.check(exactness_price.attention(shape, 1, 70, 70))
