"""Qwen3.5's multimodal folders and gpt-oss's MXFP4 ones load as they are published."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    Mxfp4Config,
)

from tests.e2e import checkpoints
from tests.e2e.checkpoints import bits, edit_config, edit_tensors, random_tokens
from tests.e2e.test_dry_run import report, shapes
from tests.e2e.test_quantized import kept, results
from tests.e2e.test_startup_errors import failure
from tests.families.gpt_oss import MXFP4

VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
EXPERTS = "model.layers.0.mlp.experts."


def outcome(client):
    return bits(client.score(random_tokens(40)).logprobs), client.info().weight_hash


def with_vision_tower(text_folder, family, **options):
    text = AutoModelForCausalLM.from_pretrained(text_folder, dtype=torch.bfloat16)
    text_config = text.config.to_dict()
    config = AutoConfig.for_model(family, text_config=text_config, vision_config=VISION, **options)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    return model


@pytest.mark.parametrize(("family", "tied"), [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_a_multimodal_folder_serves_its_text_model(serve, tmp_path, family, tied):
    text = checkpoints.write(tmp_path / "text", family, tie_word_embeddings=tied)
    model = with_vision_tower(text, family, tie_word_embeddings=tied)
    model.save_pretrained(tmp_path / "whole", save_original_format=False)  # Experts are fused.
    mtp = {"mtp.fc.weight": torch.ones(3), "mtp.layers.0.mlp.gate.weight": torch.ones(3)}
    folder = edit_tensors(tmp_path / "whole", tmp_path / "released", lambda t: t.update(mtp))
    names = load_file(folder / "model.safetensors")
    assert "model.language_model.norm.weight" in names
    assert any(name.startswith("model.visual.") for name in names)
    served = {
        n: list(t.shape) for n, t in names.items() if not n.startswith(("mtp", "model.visual"))
    }
    assert shapes(report(folder)) == served

    alone, released = serve(text, "--enable-rl"), serve(folder, "--enable-rl")
    expected = outcome(alone)
    assert outcome(released) == expected
    assert released.info().numerics_fingerprint == alone.info().numerics_fingerprint
    assert (released.info().model_type, list(released.info().eos_token_ids)) == (family, [7])
    text_config = model.config.text_config.to_dict() | {"tie_word_embeddings": False}
    outside = edit_config(folder, tmp_path / "outside", text_config=text_config)
    assert outcome(serve(outside, "--enable-rl")) == expected
    # What a trainer saves of it has a text model's config, and the release's names.
    AutoModelForCausalLM.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    assert "model.language_model.norm.weight" in load_file(tmp_path / "saved/model.safetensors")
    for source in (text, tmp_path / "saved"):
        released.update_weights_from_disk(source)
    alone.update_weights(model.state_dict())
    assert outcome(released) == outcome(alone) == expected


@pytest.mark.parametrize("name", ["A_log", "dt_bias", "linear_attn.norm.weight"])
def test_deltanets_fp32_tensors_are_not_downcast(serve, checkpoint, tmp_path, name):
    def nudge(tensors):  # by less than bf16 can hold
        tensors.update({n: t.float() * 1.001 for n, t in tensors.items() if n.endswith(name)})

    folder = edit_tensors(checkpoint("qwen3_next"), tmp_path / "fp32", nudge)
    assert results(serve(folder))[0] != results(serve(checkpoint("qwen3_next")))[0]


def in_mxfp4(source, target, seed=0):
    """With random codes and scales in place of the experts' matrices."""
    torch.manual_seed(seed)

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            tensors[f"{name}_scales"] = torch.randint(119, 123, shape, dtype=torch.uint8)

    edit_tensors(source, target / "tensors", quantize)
    return edit_config(target / "tensors", target / "mxfp4", **MXFP4)


@pytest.fixture(scope="module")
def oss(tmp_path_factory):
    """In bf16 and in MXFP4. An expert's gate_up_proj is read in several pieces."""
    folder = tmp_path_factory.mktemp("oss")
    sizes = {"hidden_size": 2080, "intermediate_size": 160, "num_local_experts": 4}
    plain = checkpoints.write(folder / "bf16", "gpt_oss", **sizes, num_hidden_layers=2)
    return plain, in_mxfp4(plain, folder)


def test_mxfp4_gives_the_bits_of_the_weights_that_transformers_dequantises(serve, oss, tmp_path):
    plain, quantized = oss
    model = AutoModelForCausalLM.from_pretrained(
        quantized, dtype=torch.bfloat16, quantization_config=Mxfp4Config(dequantize=True)
    )
    theirs = serve(plain, "--dynamic-load-weight", "--expert-parallel-size=2")
    theirs.update_weights(model.state_dict())
    expected = results(theirs)
    client = serve(quantized, "--dequantize")
    assert (kept(client), results(client)) == (("", 0), expected)
    for flags in [[], ["--expert-parallel-size=3"], ["--tensor-parallel-size=2"]]:
        client = serve(quantized, "--dynamic-load-weight", *flags)
        assert (kept(client), results(client)) == (("mxfp4", 2), expected)
        client.update_weights_from_disk(in_mxfp4(plain, tmp_path / f"new{flags}", seed=1))
        assert results(client) != expected
        client.update_weights(load_file(quantized / "model.safetensors"))
        assert results(client) == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.pop(EXPERTS + "down_proj_scales"), "down_proj_scales: missing"),
        (lambda t: t.pop(EXPERTS + "down_proj_blocks"), "scales without their tensor"),
        (
            lambda t: t.update({EXPERTS + "down_proj": t.pop(EXPERTS + "down_proj_blocks")}),
            "down_proj: type U8, expected BF16, F16 or F32",
        ),
        (
            lambda t: t.update({(n := EXPERTS + "down_proj_blocks"): t[n].flatten(2)}),
            "shape [4, 2080, 80], expected [4, 2080, 5, 16]",
        ),
    ],
)
def test_a_broken_mxfp4_tensor_is_named(oss, tmp_path, edit, message):
    assert message in failure(edit_tensors(oss[1], tmp_path / "broken", edit))


def test_mxfp4_tensors_need_their_config(oss, tmp_path):
    folder = edit_config(oss[1], tmp_path / "plain", quantization_config=...)
    assert "config.json has no quantization_config" in failure(folder)
