"""With `arithmetic=`, a model on a CPU has the bits of a GPU daemon."""

import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from lockstep import _native
from lockstep.torch import _devices, align, first_difference, sequence_logprobs, token_logprobs
from tests.e2e.checkpoints import bits, random_tokens
from tests.families import FAMILIES
from tests.python.equality import assert_equal_bits, emulated_kernels, load

GPUS = ["hopper", "ampere"]
TOKENS = random_tokens(40)
IDS = torch.tensor([TOKENS])


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def assert_equal_gradients(first, second):
    assert gradients(first)
    assert all(torch.equal(a, b) for a, b in zip(gradients(first), gradients(second), strict=True))


@pytest.mark.parametrize("arithmetic", GPUS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cpu_model_equals_an_emulated_gpu_and_its_own_recomputation(
    checkpoint, serve, family, arithmetic
):
    folder = checkpoint(family, cuda_sizes=True)
    env = {"CUDA_EMULATOR_ARITHMETIC": arithmetic, "LOCKSTEP_AUTOTUNE": "false"}
    flags = ["--device=cuda", "--enable-rl", "--lm-head-fp32"]
    client = serve(folder, *flags, program="lockstepd-emulated", env=env)
    model = align(load(folder), client, arithmetic=arithmetic)
    model.gradient_checkpointing_enable()

    # Recomputing with the CPU's own arithmetic would seldom move a bit of so small a model.
    used, call = set(), _devices.Device.call

    def watch(device, op, *arguments):
        if op.endswith(("matmul", "attention", "select")):
            used.add(device.arithmetic)
        call(device, op, *arguments)

    with mock.patch.object(_devices.Device, "call", watch):
        loss = assert_equal_bits(model, client, layouts=["packed"], lengths=(1, 20), max_tokens=3)
        (loss + sequence_logprobs(model, IDS).sum()).backward()
    assert used == {arithmetic}


@pytest.mark.parametrize("reentrant", [False, True])
def test_models_with_different_arithmetics_work_side_by_side(checkpoint, serve, reentrant):
    folder = checkpoint("qwen3_moe")
    models, alone, scores = [], [], []
    for arithmetic in [None, *GPUS]:
        client = serve(
            folder, "--enable-rl", "--lm-head-fp32", f"--arithmetic={arithmetic or 'auto'}"
        )
        scores.append(bits(client.score(TOKENS).logprobs))
        alone.append(align(load(folder), client, arithmetic=arithmetic))
        models.append(copy.deepcopy(alone[-1]))
        models[-1].gradient_checkpointing_enable({"use_reentrant": reentrant})
        sequence_logprobs(alone[-1], IDS).sum().backward()
        assert first_difference(models[-1], client, TOKENS) is None
    assert scores[0] != scores[1] != scores[2] != scores[0]

    with ThreadPoolExecutor(len(models)) as pool:
        logprobs = list(pool.map(lambda model: sequence_logprobs(model, IDS), models))
    assert [bits(each[0].tolist()) for each in logprobs] == scores
    sum(each.sum() for each in logprobs).backward()
    for first, second in zip(models, alone, strict=True):
        assert_equal_gradients(first, second)


def test_it_needs_no_server_and_lasts_until_the_next_align(checkpoint, serve):
    folder = checkpoint("llama")
    model = load(folder)
    for arithmetic in ("hopper", None):
        client = serve(
            folder, "--enable-rl", "--lm-head-fp32", f"--arithmetic={arithmetic or 'auto'}"
        )
        align(model, lm_head_fp32=True, arithmetic=arithmetic)
        logprobs = token_logprobs(model(IDS).logits[0, :-1], IDS[0, 1:])
        assert bits(logprobs.tolist()) == bits(client.score(TOKENS).logprobs)


@pytest.mark.parametrize(
    ("server", "options", "message"),
    [
        ("hopper", {}, 'that of cpu is fma; .* pass arithmetic="hopper" to align'),
        ("hopper", {"arithmetic": "ampere"}, "arithmetic is ampere, and the server's is hopper"),
        ("fma", {"arithmetic": "hopper"}, "arithmetic is hopper, and the server's is fma"),
        ("unknown", {"arithmetic": "unknown"}, "'unknown'; expected fma, hopper or ampere"),
        (None, {"arithmetic": "hopper", "dtype": "float32"}, "in float32 tensor cores take no"),
    ],
)
def test_an_arithmetic_that_cannot_agree_is_an_error(checkpoint, client, server, options, message):
    info = server and dataclasses.replace(client.info(), arithmetic=server)
    with pytest.raises((ValueError, RuntimeError), match=message):
        align(load(checkpoint("qwen3_moe")), info, **options)(IDS)


def test_a_choice_that_the_device_or_the_activations_would_ignore_is_an_error(checkpoint):
    folder = checkpoint("llama", cuda_sizes=True)
    model = align(load(folder, torch.float32), arithmetic="ampere")
    with pytest.raises(RuntimeError, match=r"is ampere, and that of cpu in torch\.float32 is fma"):
        model(IDS)
    with emulated_kernels(), pytest.raises(RuntimeError, match=r"is ampere, and .* is hopper"):
        model.bfloat16()(IDS)


@pytest.mark.parametrize("name", [b"unknown", b"Hopper", _native.ffi.NULL])
def test_the_c_abi_refuses_an_arithmetic_that_it_lacks(name):
    with pytest.raises(RuntimeError, match="expected fma, hopper or ampere"):
        _devices.Device(_native.library(), "cpu_as", name, 1)
