"""The MTP head's logits against transformers, and in each form that checkpoints give it."""

import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from tests.e2e.checkpoints import (
    bits,
    edit_tensors,
    load_in_transformers,
    random_tokens,
)
from tests.e2e.quantize import BLOCKS, CHANNELS, PLAIN, Format, fuse_experts, quantize
from tests.families import MTP_FAMILIES
from tests.golden.models import VOCAB
from tests.harness.daemon import BUILD
from tests.mtp import heads
from tests.python.multimodal import write_multimodal

CHUNK, DEPTH = 8, 3


def texts(count, chunks):
    """With seed 1, two of a router's scores are 1e-7 apart, and rounding would decide."""
    return [random_tokens(chunks * CHUNK + DEPTH, seed) for seed in range(2, 2 + count)]


def ours(folder, sequences, dtype="bfloat16", device="cpu"):
    """[sequences, chunks, rows, vocabulary], with the rows that mtp_driver.cc lists."""
    done = subprocess.run(
        [BUILD / "tests/bin/mtp_driver", folder, device, dtype, str(CHUNK), str(DEPTH)],
        input="".join(" ".join(map(str, each)) + "\n" for each in sequences).encode(),
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    return np.frombuffer(done.stdout, np.float32).reshape(len(sequences), -1, CHUNK + DEPTH, VOCAB)


@torch.no_grad()
def theirs(folder, family, sequences, dtype):
    """The same rows."""
    model, head = heads.load(folder, family, dtype)
    ids, chunks = torch.tensor(sequences), []
    with heads.our_ties():
        states = model.model(ids[:, :-DEPTH]).last_hidden_state
        for end in range(CHUNK, states.shape[1] + 1, CHUNK):
            hidden = states[:, :end]
            for depth in range(DEPTH):
                out = heads.run_head(model, head, ids[:, 1 : end + depth + 1], hidden)
                hidden = torch.cat([hidden, out[:, -1:]], 1)
            rows = torch.cat([out[:, end - CHUNK :], states[:, end - 1 : end]], 1)
            chunks.append(model.lm_head(rows))
    return torch.stack(chunks, 1).double().numpy()


def error_ratios(folder, family, sequences, logits):
    """Ours over that of transformers in bf16, for the first draft and for the later ones."""
    exact = theirs(folder, family, sequences, torch.float64)
    rounded = theirs(folder, family, sequences, torch.bfloat16)

    def error(values, rows):
        return np.abs(values - exact)[:, :, rows].mean()

    depths = slice(CHUNK), slice(CHUNK, -1)
    return [float(error(logits, rows) / error(rounded, rows)) for rows in depths]


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_fp32_logits_are_within_1e_4_of_fp64(with_head, family, record_property):
    sequences = texts(2, chunks=5)
    expected = theirs(with_head(family), family, sequences, torch.float64)
    error = np.abs(ours(with_head(family), sequences, "float32") - expected).max()
    record_property("largest_error", float(error))
    assert error < 1e-4
    assert expected.std() > 0.5


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_bf16_error_is_at_most_a_quarter_above_transformers_own(with_head, family, record_property):
    # A flipped route is a rare, large error, so the means need many rows to settle.
    sequences = texts(128, chunks=3)
    ratios = error_ratios(with_head(family), family, sequences, ours(with_head(family), sequences))
    record_property("error_ratios", ratios)
    assert max(ratios) <= 1.25


@pytest.mark.parametrize("family", ["glm4_moe", "deepseek_v32", "qwen3_5_moe"])
def test_emulated_cuda_is_as_close(with_head, family, record_property):
    folder, sequences = with_head(family, cuda_sizes=True), texts(128, chunks=2)
    expected = theirs(folder, family, sequences[:1], torch.float64)
    error = np.abs(ours(folder, sequences[:1], "float32", "cuda") - expected).max()
    assert error < 1e-4

    # The CPU gives the same bits sooner, for the many rows that a ratio needs.
    logits = ours(folder, sequences, device="hopper")
    assert bits(ours(folder, sequences[:1], device="cuda")) == bits(logits[:1])
    ratios = error_ratios(folder, family, sequences, logits)
    record_property("errors", [float(error), *ratios])
    assert max(ratios) <= 1.25


@pytest.mark.parametrize("family", heads.LOADED_BY_TRANSFORMERS)
def test_the_first_draft_is_that_of_generate_with_use_mtp(with_head, family, monkeypatch):
    """This pins what the other tests assume: which hidden state and which token the head takes."""
    model = load_in_transformers(with_head(family), torch.float32)
    heads.expect_head(model)
    drafted, forward = [], MtpModel.forward

    def recorded(*args, **options):
        drafted.append(forward(*args, **options))
        return drafted[-1]

    monkeypatch.setattr(MtpModel, "forward", recorded)
    prompt = torch.tensor([random_tokens(CHUNK)])
    [tokens] = model.generate(prompt, use_mtp=True, do_sample=False, max_new_tokens=DEPTH).tolist()
    logits = ours(with_head(family), [tokens], "float32")[0, 0, CHUNK - 1]
    assert np.abs(logits - drafted[0][1].flatten().numpy()).max() < 1e-4


def assert_same_logits(first, second):
    assert bits(ours(first, texts(1, chunks=2))) == bits(ours(second, texts(1, chunks=2)))


def test_copies_of_the_embedding_and_further_layers_are_passed_over(with_head, tmp_path):
    def add(tensors):
        for name in ("3.embed_tokens", "3.shared_head.head", "4.eh_proj"):
            tensors[f"model.layers.{name}.weight"] = torch.ones(VOCAB, 78)

    folder = with_head("glm4_moe")
    assert_same_logits(edit_tensors(folder, tmp_path / "more", add), folder)


@pytest.mark.parametrize("fused", [False, True])
def test_a_head_is_read_beside_a_vision_tower(tmp_path, fused):
    """Qwen3.5 has the head's experts apart, and Qwen3.6 has them fused."""
    text = heads.write(tmp_path / "text", "qwen3_5_moe")
    whole = write_multimodal(tmp_path / "whole", "qwen3_5_moe")
    tensors = load_file(text / "model.safetensors")
    head = {name: tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    head["mtp.layers.1.input_layernorm.weight"] = torch.ones(3)
    if fused:
        fuse_experts(head)

    def add(released):
        # Rounding gives its few fp32 tensors the text model's values.
        released.update({name: tensor.bfloat16() for name, tensor in released.items()} | head)

    assert_same_logits(edit_tensors(whole, tmp_path / "released", add), text)


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("deepseek_v3", Format(plain=PLAIN + "|eh_proj")),
        ("glm4_moe", CHANNELS),
        ("qwen3_5_moe", BLOCKS),
        ("qwen3_5_moe", Format(plain=PLAIN + "|^mtp", listed=("mtp",))),
    ],
)
def test_an_fp8_head_gives_the_bits_of_its_dequantised_twin(with_head, tmp_path, family, form):
    assert_same_logits(*quantize(with_head(family), tmp_path, form))
