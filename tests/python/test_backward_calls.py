"""What a training step asks of torch: how many calls, and how many of them wait for a GPU."""

import collections

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.torch import _gemm, align
from tests.e2e.checkpoints import make_model, random_tokens

aten = torch.ops.aten


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.counts[function] += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("bf16_gemm", [False, True])
def test_the_calls_of_backward_do_not_grow_with_the_experts(monkeypatch, bf16_gemm):
    monkeypatch.setattr(_gemm, "has_bf16_gemm", lambda _: bf16_gemm)

    def count(experts):
        model = align(make_model("qwen3_moe", num_experts=experts).bfloat16())
        loss = model(torch.tensor([random_tokens(90)])).logits.sum()
        with Calls() as calls:
            loss.backward()
        return calls.counts

    few = count(4)
    assert few[aten._grouped_mm.default] == 2 * 4  # in two MoE layers
    assert count(64) == few
