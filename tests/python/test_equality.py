"""An aligned model, in train mode and with gradients on, gives the daemon's bits."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Mxfp4Config

import lockstep
from lockstep.torch import align, token_logprobs, weight_hash
from tests.e2e.checkpoints import bits, random_tokens, write
from tests.families import FAMILIES, INDEXER_FAMILIES, QK_NORM_FAMILIES, and_the_rest
from tests.python.equality import (
    assert_equal_bits,
    assert_equal_on_cuda,
    assert_equal_through_training,
    load,
)

LAYOUTS = ["left", "right", "both", "packed"]


@pytest.mark.parametrize("temperature", [0.7, 1.0])
@pytest.mark.parametrize("rl", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_before_and_after_training_and_a_reload(
    checkpoint, serve, tmp_path, family, rl, temperature
):
    flags = [f"--enable-rl={rl}", f"--moe-gate-fp32={rl}", "--dynamic-load-weight"]
    client = serve(checkpoint(family), *flags)
    model = align(load(checkpoint(family)), moe_gate_fp32=rl, rope_fp32=rl)
    assert_equal_bits(model, client, temperature, LAYOUTS, lengths=(1, 61, 9, 510))
    assert_equal_through_training(model, client, temperature)

    model.save_pretrained(tmp_path)
    reloaded = align(load(tmp_path), client)
    assert_equal_bits(reloaded, client, temperature)
    cold = serve(tmp_path, *flags)
    assert_equal_bits(reloaded, cold, temperature)
    info = cold.info()
    assert weight_hash(model, info.precision) == info.weight_hash == client.info().weight_hash


@pytest.mark.quick
@pytest.mark.parametrize(
    "flags",
    [
        ["--high-precision-norm"],
        ["--high-precision-norm", "--enable-rl", "--lm-head-fp32"],
        ["--dtype=float32"],
        ["--moe-gate-fp32"],
    ],
)
@pytest.mark.parametrize("family", QK_NORM_FAMILIES)
def test_with_any_precision_that_a_client_reports(checkpoint, serve, family, flags):
    client = serve(checkpoint(family), *flags)
    assert_equal_bits(align(load(checkpoint(family)), client), client)


def test_mla_without_q_lora_and_with_non_interleaved_rope(serve, tmp_path):
    write(tmp_path, "deepseek_v3", q_lora_rank=None, rope_interleave=False)
    client = serve(tmp_path, "--high-precision-norm")
    assert_equal_bits(align(load(tmp_path), client), client)


@pytest.mark.parametrize("family", INDEXER_FAMILIES)
def test_at_each_length_at_which_a_key_or_a_selection_appears(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(load(checkpoint(family)), client)
    for length in (1, 2, 3, 8, 9, 14, 15):
        model.zero_grad()
        assert_equal_bits(model, client, 1.0, ["packed"], (length, 1), max_tokens=1).backward()
        # DDP needs every gradient, even that of a compressor that had no run to compress.
        for name, parameter in model.named_parameters():
            assert parameter.requires_grad == (".indexer." not in name), name
            assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


@pytest.mark.quick
@pytest.mark.parametrize("family", FAMILIES)
def test_with_fp32_master_weights_under_autocast(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(load(checkpoint(family), torch.float32))
    with torch.autocast("cpu", torch.bfloat16):
        assert_equal_through_training(model, client)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next", "gpt_oss", *INDEXER_FAMILIES])
def test_with_gradient_checkpointing_which_changes_no_gradient(
    checkpoint, serve, family, reentrant
):
    client = serve(checkpoint(family), "--enable-rl")
    plain, checkpointed = (align(load(checkpoint(family)), client) for _ in range(2))
    checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        assert_equal_bits(model, client, layouts=["left"]).backward()
    for first, second in zip(plain.parameters(), checkpointed.parameters(), strict=True):
        assert not first.requires_grad or torch.equal(first.grad, second.grad)


@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v4", "qwen3_5", "gpt_oss"])
def test_a_hole_in_the_mask_is_as_if_its_tokens_were_not_there(checkpoint, serve, family):
    client = serve(checkpoint(family), "--enable-rl")
    model = align(load(checkpoint(family)), client)
    ids = torch.tensor([random_tokens(20)])
    mask = (torch.arange(20) % 7 != 3)[None]
    logprobs = token_logprobs(model(ids, mask).logits[mask][:-1], ids[mask][1:])
    assert bits(logprobs.tolist()) == bits(client.score(ids[mask]).logprobs)


def test_experts_that_stay_in_mxfp4_have_the_bits_and_the_hash_of_their_values(serve, tmp_path):
    FAMILIES["gpt_oss"].golden["gpt_oss_mxfp4"].write(tmp_path)
    client = serve(tmp_path, "--enable-rl")
    options = {"dtype": torch.bfloat16, "quantization_config": Mxfp4Config(dequantize=True)}
    model = align(AutoModelForCausalLM.from_pretrained(tmp_path, **options), client)
    assert weight_hash(model) == client.info().weight_hash
    assert_equal_bits(model, client)


def test_the_check_fails_for_a_stock_model_and_for_another_precision(checkpoint, client):
    folder = checkpoint("qwen3_moe")
    stock = load(folder)
    stock.set_experts_implementation("eager")
    for model in [stock, align(load(folder), rope_fp32=False)]:
        with pytest.raises(AssertionError):
            assert_equal_bits(model, client)


def test_on_the_pretrained_model(pretrained, text_daemon):
    with lockstep.Client(text_daemon.address) as client:
        model = align(load(pretrained), client)
        assert_equal_bits(model, client, 0.7, ["left"], lengths=(3, 12))


@pytest.mark.parametrize(
    ("family", "flags"),
    and_the_rest(
        [
            ("qwen3_moe", ["--enable-rl", "--high-precision-norm", "--lm-head-fp32"]),
            ("glm4_moe", []),
            ("granitemoe", ["--enable-rl"]),
            ("qwen3", ["--dtype=float32"]),
            ("llama", []),
        ],
        ["--enable-rl"],
        among=[name for name in FAMILIES if name not in INDEXER_FAMILIES],
    ),
)
def test_through_the_cuda_path_on_the_emulator(checkpoint, family, flags):
    assert_equal_on_cuda(checkpoint(family, cuda_sizes=True), True, *flags)


@pytest.mark.parametrize(
    ("family", "flags"),
    and_the_rest(
        [("deepseek_v4", ["--enable-rl", "--high-precision-norm"])], [], among=INDEXER_FAMILIES
    ),
)
def test_selections_through_the_cuda_path_on_the_emulator(checkpoint, family, flags):
    assert_equal_on_cuda(checkpoint(family, cuda_sizes=True), True, *flags, length=17)
