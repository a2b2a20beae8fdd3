"""Each backward op by itself, on a CPU's path and on a GPU's."""

import contextlib
import threading

import pytest
import torch

from lockstep.torch import _attention
from lockstep.torch._deterministic import deterministic
from tests.python import gradients
from tests.python.cuda_stand_ins import aten, cuda_stand_ins

LENGTHS = gradients.LENGTHS["cpu"]


@pytest.mark.parametrize("budget", [1500, 100_000])
@pytest.mark.parametrize("path", [contextlib.nullcontext, cuda_stand_ins], ids=["cpu", "cuda"])
@pytest.mark.parametrize("dtype", gradients.SPREAD, ids=str)
@pytest.mark.parametrize("name", gradients.CASES)
def test_it_is_as_near_to_fp64_as_autograd_is(monkeypatch, name, dtype, path, budget):
    monkeypatch.setitem(_attention.BLOCK_SCORES, "cpu", budget)
    with path():
        gradients.check(name, dtype, "cpu", LENGTHS)


def test_every_sequence_may_be_too_short_for_a_distant_key():
    case = gradients.CASES["HCA"]((3, 1, 9), torch.float32)
    inputs = {name: each.float().requires_grad_() for name, each in case.inputs.items()}
    ours, stock = (
        torch.autograd.grad(function(**inputs).square().sum(), list(inputs.values()))
        for function in (case.ours, case.formula)
    )
    assert not len(inputs["distant"])
    torch.testing.assert_close(ours, stock)


def test_a_gpu_differentiates_packed_sequences_in_one_fused_call():
    case = gradients.CASES["GQA"](LENGTHS, torch.bfloat16)
    out = case.ours(**{name: each.requires_grad_() for name, each in case.inputs.items()})
    with cuda_stand_ins() as mode:
        out.sum().backward()
    assert mode.calls[aten._flash_attention_backward.default] == 1
    assert mode.calls.total() < 20


@pytest.mark.parametrize("before", [0, 1, 2])
def test_the_deterministic_mode_is_restored_after_threads_and_errors(before):
    seen, start = [], threading.Barrier(4)

    def fail():
        start.wait()
        for _ in range(50):
            with contextlib.suppress(ZeroDivisionError), deterministic():
                torch.ones(1000).sum()  # It lets another thread run.
                seen.append(torch.get_deterministic_debug_mode())
                raise ZeroDivisionError

    torch.set_deterministic_debug_mode(before)
    try:
        threads = [threading.Thread(target=fail) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert (seen, torch.get_deterministic_debug_mode()) == ([2] * 200, before)
    finally:
        torch.set_deterministic_debug_mode(0)
