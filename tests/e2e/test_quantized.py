"""A quantised checkpoint gives the bits of the same checkpoint dequantised to bf16."""

import json
import subprocess
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, FineGrainedFP8Config

from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, edit_config, edit_tensors, random_tokens
from tests.e2e.quantize import BLOCKS, CHANNELS, MXFP4, PLAIN, Format, fuse_experts, quantize
from tests.e2e.test_startup_errors import failure
from tests.harness.daemon import BIN
from tests.parallel.test_faults import refusal

WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
# A matrix is read in several pieces, which end inside blocks.
WIDE = {"hidden_size": 4128, "moe_intermediate_size": 160, "num_experts": 3, "num_hidden_layers": 1}
SECOND_PLAIN = PLAIN + r"|layers\.2\.mlp\.experts"
EXPERT = "model.layers.0.mlp.experts.1.up_proj.weight"
DENSE = "model.layers.1.self_attn.o_proj.weight"


def results(client):
    score = client.score(random_tokens(40), return_routed_experts=True)
    assert torch.tensor(score.logprobs).isfinite().all()
    return bits(score.logprobs), score.routed_experts.tolist(), client.info().weight_hash


def kept(client):
    info = client.info()
    return info.expert_quantization, info.quantized_layers


@pytest.fixture(scope="module")
def fp8(checkpoint, tmp_path_factory):
    return quantize(checkpoint("qwen3_moe"), tmp_path_factory.mktemp("fp8"), BLOCKS)[0]


@pytest.mark.parametrize(
    ("family", "sizes", "form", "name"),
    [
        ("qwen3_moe", {}, BLOCKS, "e4m3 16x32"),
        ("qwen3_moe", {}, replace(CHANNELS, plain="norm"), "e4m3 by channel"),
        ("qwen3_moe", WIDE, Format((128, 128), torch.float16, "weight_scale"), "e4m3 128x128"),
        (
            "qwen3_moe",
            WIDE,
            replace(MXFP4, mxfp4_type=torch.uint8, scale_type=torch.uint8),
            "mxfp4",
        ),
        ("glm_moe_dsa", {}, BLOCKS, "e4m3 16x32"),
        ("qwen3_5_moe", {}, BLOCKS, "e4m3 16x32"),
        ("qwen3_next", {}, BLOCKS, "e4m3 16x32"),
        ("deepseek_v4", {}, Format(scale_name="scale"), "e4m3 16x32"),
        ("deepseek_v4", WHOLE_BLOCKS, MXFP4, "mxfp4"),
    ],
)
def test_every_way_to_load_gives_the_bits_of_the_twin(serve, tmp_path, family, sizes, form, name):
    source = checkpoints.write(tmp_path / "source", family, **sizes)
    quantized, twin = quantize(source, tmp_path, form)
    expected = results(serve(twin))
    assert expected[0] != results(serve(source))[0]
    for flags in [[], ["--expert-parallel-size=2"], ["--tensor-parallel-size=3"]]:
        client = serve(quantized, *flags)
        assert kept(client) == (name, client.info().moe_layers)
        assert results(client) == expected
    client = serve(quantized, env={"LOCKSTEP_DEQUANTIZE": "1"})
    assert (kept(client), results(client)) == (("", 0), expected)
    assert results(serve(quantized, "--dtype=float32")) == results(serve(twin, "--dtype=float32"))


@pytest.mark.parametrize(
    ("family", "sizes", "form"),
    [
        ("qwen3_moe", {"num_attention_heads": 4, "num_key_value_heads": 2}, BLOCKS),
        ("glm_moe_dsa", {"num_attention_heads": 4, "num_key_value_heads": 4}, BLOCKS),
        ("deepseek_v4", {"num_attention_heads": 4, "o_groups": 2}, MXFP4),
    ],
)
def test_transformers_dequantises_to_the_same_weights(serve, tmp_path, family, sizes, form):
    """It takes whole blocks only."""
    sizes = checkpoints.cuda_sizes(family) | WHOLE_BLOCKS | sizes
    source = checkpoints.write(tmp_path / "source", family, **sizes)
    quantized, _ = quantize(source, tmp_path, form)
    model = AutoModelForCausalLM.from_pretrained(
        quantized, dtype=torch.bfloat16, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    theirs = serve(source, "--dynamic-load-weight")
    theirs.update_weights(model.state_dict())
    assert results(serve(quantized)) == results(theirs)


@pytest.mark.parametrize(
    ("sizes", "form"),
    [
        ({}, CHANNELS),
        ({}, Format((32, 32))),
        (WHOLE_BLOCKS, BLOCKS),
        (WHOLE_BLOCKS, replace(MXFP4, scale_name="weight_scale_inv", scale_type=torch.uint8)),
    ],
)
def test_fused_experts(serve, tmp_path, sizes, form):
    source = checkpoints.write(tmp_path / "source", "qwen3_moe", **sizes)
    quantized, twin = quantize(source, tmp_path, form)
    fused = edit_tensors(quantized, tmp_path / "fused", fuse_experts)
    assert results(serve(fused, "--expert-parallel-size=2")) == results(serve(twin))


@pytest.mark.parametrize(
    ("form", "listed"),
    [
        (BLOCKS, ("model.layers.2.mlp.experts", "model.layers.0.mlp.gate", "model.layers.0.ml")),
        (BLOCKS, ("model.layers.2.*",)),
        (CHANNELS, ("model.layers.2.mlp.experts.7.up_proj",)),
        (CHANNELS, (r"re:.*layers\.[2-9]\.mlp\.experts\.\d+\.\w+$", r"re:.*gate$", "re:mlp")),
    ],
)
def test_a_layer_whose_experts_are_not_quantised(serve, checkpoint, tmp_path, form, listed):
    form = replace(form, plain=SECOND_PLAIN, listed=listed)
    quantized, twin = quantize(checkpoint("qwen3_moe"), tmp_path, form)
    client = serve(quantized)
    assert client.info().quantized_layers == 1
    assert results(client) == results(serve(twin))


@pytest.mark.parametrize("form", [BLOCKS, CHANNELS, MXFP4])
def test_dummy_weights(serve, checkpoint, tmp_path, form):
    plain = edit_config(checkpoint("qwen3_moe"), tmp_path / "plain", **WHOLE_BLOCKS)
    folder = edit_config(plain, tmp_path / "quantized", **form.config())
    client = serve(folder, "--load-format=dummy", "--expert-parallel-size=2")
    assert client.info().quantized_layers == 2
    assert results(client) == results(serve(folder, "--load-format=dummy", "--dequantize"))
    assert results(client) == results(
        serve(folder, "--load-format=dummy", "--tensor-parallel-size=2")
    )
    assert results(client)[2] != results(serve(plain, "--load-format=dummy"))[2]


@pytest.mark.parametrize("form", [Format((128, 128)), MXFP4])
def test_gpus_split_a_block_of_scales(serve, tmp_path, form):
    sizes = {"hidden_size": 160, "moe_intermediate_size": 160, "num_hidden_layers": 1}
    sizes = checkpoints.cuda_sizes("qwen3_moe") | sizes
    quantized, twin = quantize(
        checkpoints.write(tmp_path / "m", "qwen3_moe", **sizes), tmp_path, form
    )
    flags = ["--device=cuda", "--num-kv-blocks=8", "--tensor-parallel-size=2"]
    client = serve(quantized, *flags, program="lockstepd-emulated")
    assert kept(client)[1] == 1
    assert results(client) == results(serve(twin, "--arithmetic=hopper"))


def test_the_client_prints_what_is_quantised(serve, fp8):
    command = [BIN / "lockstep", "info", "--server", serve(fp8).daemon.address]
    assert "e4m3 16x32 in 2 layers" in subprocess.check_output(command, text=True)


def test_ranks_must_agree_on_dequantize(fp8):
    assert (
        refusal(fp8, second=["--dequantize"]) == "--dequantize: rank 1 has on, and rank 0 has off"
    )


@pytest.mark.parametrize(
    ("form", "old", "new", "message"),
    [
        (BLOCKS, '"fp8"', '"gptq"', 'quantization_config.quant_method is "gptq"'),
        (BLOCKS, '"e4m3"', '"e5m2"', 'fmt is "e5m2"'),
        (BLOCKS, '"fmt": "e4m3"', '"activation_scheme": "static"', 'activation_scheme is "static"'),
        (BLOCKS, '"fmt": "e4m3"', '"moe_quant_algo": "NVFP4"', 'moe_quant_algo is "NVFP4"'),
        (BLOCKS, "[16, 32]", "null", "weight_block_size is null"),
        (BLOCKS, "[16, 32]", "[16, 0]", "weight_block_size is [16,0]"),
        (BLOCKS, "[16, 32]", "[16, 16]", "a multiple of 32, so add --dequantize"),
        (BLOCKS, "[16, 32]", "[16, 64]", "(quantization_config in config.json)"),
        (BLOCKS, '"quantization_config"', '"other"', "config.json has no quantization_config"),
        (MXFP4, '"fp4"', '"int4"', 'expert_dtype is "int4"'),
        (MXFP4, "", "", "MXFP4 needs hidden_size and moe_intermediate_size to be multiples of 32"),
        (CHANNELS, '"float-', '"pack-', 'format is "pack-quantized"'),
        (CHANNELS, '"float"', '"int"', 'config_groups.group_0.weights.type is "int"'),
        (CHANNELS, '"num_bits": 8', '"num_bits": 4', "num_bits is 4"),
        (CHANNELS, '"num_bits": 8', '"symmetric": false', "symmetric is false"),
        (CHANNELS, '"channel"', '"tensor"', 'strategy is "tensor"'),
        (CHANNELS, '"dynamic": true', '"dynamic": false', "input_activations.dynamic is false"),
        (CHANNELS, '"ignore": []', '"kv_cache_scheme": {"num_bits": 8}', "kv_cache_scheme is"),
    ],
)
def test_another_config_is_refused_by_name(fp8, tmp_path, form, old, new, message):
    path = edit_config(fp8, tmp_path / "bad", **form.config()) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text())).replace(old, new))
    assert message in failure(path.parent)


def change(name, how):
    return lambda tensors: tensors.update({name: how(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(f"{EXPERT}_scale_inv"), f"{EXPERT}_scale_inv: missing"),
        (lambda t: t.pop(f"{DENSE}_scale_inv"), f"{DENSE}_scale_inv: missing"),
        (lambda t: t.pop(DENSE), f"{DENSE}_scale_inv: scales without their tensor"),
        (
            change(DENSE, torch.Tensor.bfloat16),
            f"{DENSE}_scale_inv: scales for a tensor that is not",
        ),
        (change(EXPERT, torch.Tensor.bfloat16), f"{EXPERT}: type BF16, but it is kept quantised"),
        (change(DENSE, lambda x: x.view(torch.float8_e5m2)), "type F8_E5M2, expected F8_E4M3"),
        (change(EXPERT, lambda x: x.view(torch.int8)), "type I8, expected F8_E4M3"),
        (change(f"{EXPERT}_scale_inv", torch.t), "_inv: shape [3, 2], expected [2, 3] (quantiz"),
        (change(f"{EXPERT}_scale_inv", torch.Tensor.int), "_inv: type I32, expected F8_E8M0"),
        (lambda t: t.update({f"{DENSE}_scale": torch.ones(5, 5)}), "under another name too"),
        (lambda t: t.update({"model.norm.weight_scale": torch.ones(1)}), "has no such tensor"),
        (fuse_experts, "gate_up_proj: its halves of 29 rows are not whole blocks of 16"),
    ],
)
def test_bad_tensors_are_refused_before_any_is_read(fp8, tmp_path, edit, message):
    folder = edit_tensors(fp8, tmp_path / "bad", edit)
    command = [BIN / "lockstepd", "--model", folder, "--port=0", "--device=cpu"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert message in run.stderr
    assert "loading weights" not in run.stderr


def test_mxfp4_takes_only_scales_that_are_powers_of_two(tmp_path):
    source = checkpoints.write(tmp_path / "source", "qwen3_moe", **WHOLE_BLOCKS)
    quantized, _ = quantize(source, tmp_path, replace(MXFP4, scale_type=torch.float32))
    assert "scale: type F32, expected F8_E8M0 or U8" in failure(quantized)
