"""Each precision switch, through the daemon's real flags and environment."""

import re
import subprocess
from dataclasses import asdict

import numpy as np
import pytest
import torch

from tests.e2e import checkpoints
from tests.e2e.checkpoints import VOCAB, bits, edit_tensors, random_tokens
from tests.e2e.formulas import Formulas
from tests.families import MOE_FAMILIES
from tests.harness.daemon import BIN, Daemon

RL = Formulas(moe_gate_fp32=True, rope_fp32=True)
TOKENS = random_tokens(9)


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    """It is stored in fp32, and its gate has values that bf16 does not hold."""
    folder = tmp_path_factory.mktemp("one_layer")
    checkpoints.write(folder / "bf16", "qwen3_moe", num_hidden_layers=1)

    def upcast(tensors):
        tensors.update({name: tensor.float() for name, tensor in tensors.items()})
        tensors["model.layers.0.mlp.gate.weight"] *= 1.003

    return edit_tensors(folder / "bf16", folder / "model", upcast)


def served_logits(daemon):
    return torch.tensor(daemon.score(TOKENS, return_logits=True).logits).reshape(-1, VOCAB)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("flags", "env", "expected"),
    [
        ([], {}, Formulas()),
        (["--moe-gate-fp32"], {}, Formulas(moe_gate_fp32=True)),
        ([], {"LOCKSTEP_MOE_GATE_FP32": "yes"}, Formulas(moe_gate_fp32=True)),
        (["--rope-fp32"], {}, Formulas(rope_fp32=True)),
        ([], {"LOCKSTEP_ROPE_FP32": "On"}, Formulas(rope_fp32=True)),
        (["--high-precision-norm"], {}, Formulas(high_precision_norm=True)),
        (["--swa-high-precision-norm"], {}, Formulas(high_precision_norm=True)),
        ([], {"LOCKSTEP_HIGH_PRECISION_NORM": "1"}, Formulas(high_precision_norm=True)),
        (
            ["--rope-fp32=TRUE"],
            {"LOCKSTEP_SWA_HIGH_PRECISION_NORM": "1"},
            Formulas(rope_fp32=True, high_precision_norm=True),
        ),
        (["--lm-head-fp32"], {}, Formulas(lm_head_fp32=True)),
        ([], {"LOCKSTEP_LM_HEAD_FP32": "true"}, Formulas(lm_head_fp32=True)),
        (["--enable-rl"], {}, RL),
        ([], {"FD_ENABLE_RL": "1"}, RL),
        ([], {"FD_ENABLE_RL": "True\r"}, RL),
        ([], {"LOCKSTEP_ENABLE_RL": "1"}, RL),
        ([], {"FD_ENABLE_RL": "0", "LOCKSTEP_ROPE_FP32": ""}, Formulas()),
        (["--moe-gate-fp32=false"], {"FD_ENABLE_RL": "1"}, Formulas(rope_fp32=True)),
        (["--enable-rl", "--rope-fp32", "off"], {}, Formulas(moe_gate_fp32=True)),
        (["--enable-rl=false"], {"FD_ENABLE_RL": "1"}, Formulas()),
        (["--rope-fp32=no"], {"LOCKSTEP_ROPE_FP32": "1"}, Formulas()),
        (["--dynamic-load-weight"], {}, Formulas()),
    ],
)
def test_logits_follow_the_stated_formula(one_layer, flags, env, expected):
    with Daemon(one_layer, *flags, env=env) as daemon:
        logits = served_logits(daemon)
        reported = daemon.call("GetServerInfo").precision
    switches = asdict(expected)
    assert {name: getattr(reported, name) for name in switches} == switches

    def agrees(formulas):
        return torch.equal(logits, formulas.logits(one_layer, TOKENS[:-1]))

    assert agrees(expected)
    for name, on in switches.items():
        assert not agrees(Formulas(**(switches | {name: not on}))), name


def test_float32_comes_from_the_flag_or_the_environment(one_layer):
    model = checkpoints.load_in_transformers(one_layer, torch.float64)
    exact = checkpoints.transformers_logprobs(model, TOKENS)
    for flags, env, dtype in [
        (["--dtype", "float32"], {}, "float32"),
        ([], {"LOCKSTEP_DTYPE": "float32"}, "float32"),
        (["--dtype=bfloat16"], {"LOCKSTEP_DTYPE": "float32"}, "bfloat16"),
    ]:
        with Daemon(one_layer, *flags, env=env) as daemon:
            assert daemon.call("GetServerInfo").precision.dtype == dtype
            error = np.abs(daemon.score(TOKENS).logprobs - exact).max()
        assert (error < 1e-4) == (dtype == "float32")


@pytest.mark.parametrize(
    ("family", "router"),
    [
        ("qwen3_moe", "mlp.gate"),
        ("glm4_moe", "mlp.gate"),
        ("granitemoe", "block_sparse_moe.router.layer"),
    ],
)
@pytest.mark.parametrize("tie_in", ["weight", "logits"])
def test_the_route_follows_the_gate_flag_when_two_experts_tie_in_bf16(
    tmp_path, family, router, tie_in
):
    options = {"num_hidden_layers": 1, "num_experts_per_tok": 1, "first_k_dense_replace": 0}
    plain = checkpoints.write(tmp_path / "plain", family, n_group=1, topk_group=1, **options)

    def tie(tensors):
        # The router then sees a vector of ones.
        layer = "model.layers.0."
        tensors["model.embed_tokens.weight"].fill_(1)
        tensors[layer + "post_attention_layernorm.weight"].fill_(1)
        for name, tensor in tensors.items():
            if "o_proj" in name or "correction_bias" in name:
                tensor.zero_()
        gate = torch.zeros(tensors[f"{layer}{router}.weight"].shape)
        gate[[2, 5], 0] = 1
        # Expert 5 leads by 2^-10, which bf16 loses in the weight or else in the sum.
        gate[5, 0 if tie_in == "weight" else 1] += 2**-10
        tensors[f"{layer}{router}.weight"] = gate if tie_in == "weight" else gate.bfloat16()

    folder = edit_tensors(plain, tmp_path / "tied", tie)
    fp32_by_default = family == "glm4_moe" or tie_in == "weight"
    for flags, env, expert in [
        ([], {}, 5 if fp32_by_default else 2),
        (["--moe-gate-fp32=false"], {}, 2),
        (["--moe-gate-fp32"], {}, 5),
        ([], {"FD_ENABLE_RL": "1"}, 5),
        (["--moe-gate-fp32=false"], {"FD_ENABLE_RL": "1"}, 2),
    ]:
        with Daemon(folder, *flags, env=env) as daemon:
            assert list(daemon.score([1, 2, 3]).routed_experts) == [expert, expert]


def test_the_correction_bias_stays_fp32_without_the_gate_flag(checkpoint, tmp_path):
    def tie(tensors):
        for layer in (1, 2):
            tensors[f"model.layers.{layer}.mlp.gate.weight"].zero_()
            bias = torch.ones(12)
            bias[[5, 6, 7]] += 2**-12
            tensors[f"model.layers.{layer}.mlp.gate.e_score_correction_bias"] = bias

    bf16_gate = "--moe-gate-fp32=false"
    with Daemon(edit_tensors(checkpoint("glm4_moe"), tmp_path / "tied", tie), bf16_gate) as daemon:
        assert list(daemon.score([1, 2]).routed_experts) == [5, 6, 7, 5, 6, 7]


def gate_is_fp32(folder, *flags):
    """The daemon and its dry run must agree, and neither has anything to warn of."""
    command = [BIN / "lockstepd", "--model", folder, "--dry-run", *flags]
    report = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    with Daemon(folder, *flags) as daemon:
        served = daemon.call("GetServerInfo").precision.moe_gate_fp32
        assert " warning " not in daemon.log
    assert re.search(r"\.(?:gate|router)\.weight .* (\w+)\n", report)[1] == (
        "F32" if served else "BF16"
    )
    return served


@pytest.mark.parametrize("family", [name for name in MOE_FAMILIES if name != "granitemoe"])
def test_the_gate_is_fp32_by_default_where_transformers_routes_in_fp32(checkpoint, family):
    model = checkpoints.make_model(family).bfloat16()
    x = torch.ones(1, model.config.hidden_size, dtype=torch.bfloat16)
    mlp = model.model.layers[2].mlp
    logits = (mlp.router if family == "gpt_oss" else mlp.gate)(x)[0]
    assert gate_is_fp32(checkpoint(family)) == (logits.dtype == torch.float32)


def test_the_gate_is_fp32_by_default_where_it_is_stored_in_fp32(checkpoint, one_layer, tmp_path):
    def upcast_and_rename(tensors):
        tensors["router"] = tensors.pop("model.layers.2.mlp.gate.weight").float()

    (tmp_path / "mapping.aoa").write_text("router -> model.layers.2.mlp.gate.weight\n")
    mapping = f"--aoa-config={tmp_path}/mapping.aoa"
    folder = edit_tensors(checkpoint("qwen3_moe"), tmp_path / "model", upcast_and_rename)
    assert gate_is_fp32(folder, mapping)
    assert not gate_is_fp32(folder, mapping, "--moe-gate-fp32=false")
    assert not gate_is_fp32(one_layer)


def test_dynamic_load_weight_says_that_it_leaves_a_bf16_gate(checkpoint):
    for family, count in [("qwen3_moe", 1), ("glm4_moe", 0)]:
        with Daemon(checkpoint(family), "--dynamic-load-weight") as daemon:
            assert len(re.findall(" warning .*--moe-gate-fp32", daemon.log)) == count


def test_bf16_switches_do_nothing_in_float32(one_layer):
    every = ["--enable-rl", "--high-precision-norm", "--lm-head-fp32"]
    with (
        Daemon(one_layer, "--dtype=float32") as off,
        Daemon(one_layer, "--dtype=float32", *every) as on,
    ):
        assert bits(off.score(TOKENS).logprobs) == bits(on.score(TOKENS).logprobs)
