"""Route replay, the mismatch report, and lockstep.check."""

import dataclasses
import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from lockstep import Client, check, mismatch
from lockstep.torch import _devices, align, fully_shard, record_routes, replay_routes
from tests.e2e import checkpoints
from tests.e2e.checkpoints import load_in_transformers, random_tokens
from tests.families import MOE_FAMILIES, SHARED_KEY_FAMILIES
from tests.python.equality import arrange
from tests.python.multimodal import write_multimodal

SEQUENCES = [random_tokens(length, seed=length) for length in (12, 5)]


def own_routes(model, inputs):
    with record_routes(model) as routes:
        logits = model(**inputs, use_cache=False).logits
    return routes, logits


@pytest.mark.parametrize("layout", ["left", "packed"])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_replay_forces_the_experts_and_trains_the_router(checkpoint, family, layout):
    model = load_in_transformers(checkpoint(family), torch.float32)
    inputs, _ = arrange(SEQUENCES, layout)
    routes, logits = own_routes(model, inputs)
    with replay_routes(model, routes):
        torch.testing.assert_close(own_routes(model, inputs)[1], logits)

    # In another order they are overridden, so their weights are computed by the spec's rule.
    with replay_routes(model, [each[..., ::-1].copy() for each in routes]):
        torch.testing.assert_close(own_routes(model, inputs)[1], logits, atol=1e-4, rtol=1e-4)

    others = [np.zeros_like(each) + np.arange(each.shape[2]) for each in routes]
    with replay_routes(model, others):
        used, changed = own_routes(model, inputs)
    assert [each.tolist() for each in used] == [each.tolist() for each in others]
    assert (changed - logits).abs().max() > 0.1
    changed[-1, -3].square().sum().backward()
    for name, parameter in model.named_parameters():
        if name.endswith(("mlp.gate.weight", "router.weight")):
            assert parameter.grad[:2].abs().sum(1).min() > 0, name
    assert torch.equal(own_routes(model, inputs)[1], logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_replaying_an_aligned_models_own_routes_moves_no_bit(family, dtype):
    model = align(checkpoints.make_model(family), dtype=dtype, moe_gate_fp32=False)
    inputs, _ = arrange(SEQUENCES, "left")
    routes, logits = own_routes(model, inputs)
    with replay_routes(model, routes):
        assert torch.equal(model(**inputs).logits, logits)


def test_replay_refuses_routes_that_do_not_fit_and_a_late_backward(checkpoint):
    model = load_in_transformers(checkpoint("qwen3_moe"), torch.float32).train()
    inputs, _ = arrange(SEQUENCES, "right")
    routes, _ = own_routes(model, inputs)
    for bad, message in [
        (routes[::-1], r"sequences of \[12, 5\] tokens"),
        ([each[:, :1] for each in routes], "2 MoE layers"),
        ([each * 0 for each in routes], "distinct experts"),
        ([None, None], "return_routed_experts"),
    ]:
        with pytest.raises(ValueError, match=message), replay_routes(model, bad):
            model(**inputs)

    model.gradient_checkpointing_enable()
    with replay_routes(model, routes):
        model(**inputs).logits.sum().backward()
        late = model(**inputs).logits.sum()
    with pytest.raises(RuntimeError, match="inside replay_routes"):
        late.backward()


def test_the_figures_follow_their_definitions():
    routes = np.array([[[0, 1], [2, 3]]] * 2)
    other = np.array([[[1, 0], [2, 4]], [[0, 1], [5, 4]]])
    result = mismatch.measure(
        [[-1.0, -2.0], [-3.0, -4.0]], torch.tensor([[-1, -1.5], [-4, -4]]), [routes], [other]
    )
    assert (result.mean_gap, result.largest_gap, result.equal_bits) == (0.375, 1, 0.5)
    assert result.k3_kl == pytest.approx((math.exp(0.5) - 1.5 + math.exp(-1)) / 4)
    assert result.router_disagreement.tolist() == [0, 0.75]
    cells = mismatch.table({"x": result}).splitlines()[2].replace("|", " ").split()
    assert cells == ["x", "0.13", "0.38", "1", "50.00%", "37.50%"]
    with pytest.raises(ValueError, match=r"logprobs\[0\]"):
        mismatch.measure([[0.0]], [[0.0, 0.0]])


@pytest.fixture
def run_check(monkeypatch, capsys):
    def run(folder, address, *flags):
        arguments = ["check", "--model", folder, "--server", address, "--max-tokens=24", *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        return check.main(), "".join(capsys.readouterr())

    return run


def test_check_shows_each_remedy_doing_better(tmp_path, serve, run_check):
    sizes = checkpoints.cuda_sizes("qwen3_moe") | {"num_hidden_layers": 5}
    folder = checkpoints.write(tmp_path, "qwen3_moe", **sizes)
    address = serve(folder, "--enable-rl").daemon.address
    status, text = run_check(folder, address, "--plot", tmp_path / "gap.png")
    assert status == 0, text
    rows = [line.replace("|", " ").split() for line in text.splitlines()[2:5]]
    stock, replayed, aligned = ([float(cell.strip("%")) for cell in row[1:]] for row in rows)
    assert stock[0] > replayed[0] > 0
    assert stock[4] > replayed[4] == 0
    assert aligned == [0, 0, 0, 100, 0]
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("family", SHARED_KEY_FAMILIES)
def test_check_runs_the_families_whose_heads_share_a_key(tmp_path, serve, run_check, family):
    # Stock MLA needs head_dim to be qk_rope_head_dim.
    sizes = checkpoints.cuda_sizes(family) | {"head_dim": 16}
    folder = checkpoints.write(tmp_path, family, **sizes)
    address = serve(folder, "--enable-rl", "--high-precision-norm").daemon.address
    status, text = run_check(folder, address, "--high-precision-norm", "-n1")
    assert (status, "Differs" in text, "replayed" in text) == (0, False, True), text


def test_check_runs_a_folder_with_a_vision_tower(tmp_path, serve, run_check):
    folder = write_multimodal(tmp_path, "qwen3_5_moe", **checkpoints.cuda_sizes("qwen3_5_moe"))
    status, text = run_check(folder, serve(folder, "--enable-rl").daemon.address, "-n1")
    assert (status, "Differs" in text, "replayed" in text) == (0, False, True), text


def test_check_names_what_differs(checkpoint, serve, run_check, tmp_path):
    folder = checkpoint("llama")
    client = serve(folder, "--enable-rl", "--rope-fp32=false")
    status, text = run_check(folder, client.daemon.address)
    assert status == 1
    assert "Differs: rope_fp32 is true in the trainer and false on the server;" in text
    assert "The first value that differs is layers.0.attn.q at position 1." in text
    assert run_check(folder, client.daemon.address, "--no-rope-fp32")[0] == 0

    other = checkpoints.edit_config(folder, tmp_path / "other", rms_norm_eps=0.5)
    status, text = run_check(other, client.daemon.address, "--no-rope-fp32")
    assert status == 1
    assert "Differs: rms_norm_eps is 0.5 in the trainer and 1e-06 on the server;" in text

    client.update_weights({"model.norm.weight": torch.ones(78)}, partial=True)
    assert "Differs: weight_hash" in run_check(folder, client.daemon.address, "--no-rope-fp32")[1]
    assert run_check(checkpoint("qwen3"), client.daemon.address)[0] == 2


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"num_experts_per_tok": 2}, "num_experts_per_tok is 2"),
        ({"num_experts": 8}, "num_experts is 8"),
        ({"num_hidden_layers": 3}, "num_hidden_layers is 3"),
        ({"mlp_only_layers": [0, 1, 2]}, 'mlp_layer_types[0] is "dense"'),
    ],
)
def test_check_names_a_field_that_gives_routes_another_shape(
    checkpoint, serve, run_check, tmp_path, change, field
):
    client = serve(checkpoint("qwen3_moe", cuda_sizes=True), "--enable-rl")
    folder = checkpoints.write(
        tmp_path, "qwen3_moe", **checkpoints.cuda_sizes("qwen3_moe") | change
    )
    status, text = run_check(folder, client.daemon.address, "-n1")
    assert (status, f"Differs: {field} in the trainer" in text) == (1, True), text


def test_check_replays_a_gpus_arithmetic_only_when_asked(checkpoint, serve, run_check):
    folder = checkpoint("llama")
    address = serve(folder, "--enable-rl", "--lm-head-fp32", "--arithmetic=hopper").daemon.address
    status, text = run_check(folder, address, "-n1", "--lm-head-fp32")
    assert (status, "--arithmetic hopper to lockstep.check" in text) == (1, True), text
    status, text = run_check(folder, address, "-n1", "--lm-head-fp32", "--arithmetic=hopper")
    assert (status, "\n0 of 96 aligned log-probs differ" in text) == (0, True), text


def test_check_takes_gpt_oss_in_mxfp4(tmp_path, serve, run_check):
    folder = checkpoints.write_mxfp4(tmp_path, "gpt_oss")
    status, text = run_check(folder, serve(folder, "--enable-rl").daemon.address, "-n1")
    assert status == 0, text


def test_check_fails_on_unknown_arithmetics_though_every_bit_agrees(checkpoint, serve, run_check):
    client = serve(checkpoint("llama"), "--enable-rl")
    info = dataclasses.replace(client.info(), arithmetic="unknown")
    with (
        mock.patch.object(Client, "info", return_value=info),
        mock.patch.object(_devices, "arithmetic", return_value="unknown"),
    ):
        status, text = run_check(checkpoint("llama"), client.daemon.address, "-n1")
    assert status == 1
    assert "Differs: the server's arithmetic is unknown, and that of cpu is unknown" in text
    assert "\n0 of 96 aligned log-probs differ" in text


@pytest.mark.parametrize(
    "unserved",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        {"hidden_act": "gelu"},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_a_stock_model_replays_though_the_daemon_would_refuse_its_config(checkpoint, unserved):
    model = load_in_transformers(checkpoint("qwen3_moe"), torch.float32)
    model.config.update(unserved)
    ids = torch.arange(9)[None]
    with record_routes(model) as own:
        model(ids)
    others = [(each + 1) % model.config.num_experts for each in own]
    with replay_routes(model, others), record_routes(model) as replayed:
        model(ids)
    assert (replayed[0] == others[0]).all()


def test_part_of_a_model_is_not_sharded_without_its_fp32_groups(checkpoint):
    model = align(AutoModelForCausalLM.from_pretrained(checkpoint("qwen3_moe")))
    with pytest.raises(TypeError, match="takes a whole aligned model"):
        fully_shard(model.model.layers[-1])
