"""The grouped GEMMs of backward equal a loop over the groups."""

import itertools

import pytest
import torch

from lockstep.torch import _gemm

pytestmark = pytest.mark.quick
DTYPES = [torch.bfloat16, torch.float32]


def integers(*shape):
    """Sums of their products are exact in bf16, in any order."""
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


@pytest.mark.parametrize("bf16_gemm", [False, True])
@pytest.mark.parametrize(("dtype", "stored"), list(itertools.product(DTYPES, DTYPES)))
@pytest.mark.parametrize("counts", [(0, 5, 0, 1, 18, 0), (1, 0), (0, 0)])
@pytest.mark.parametrize(("outputs", "inputs"), [(37, 21), (1, 3), (32, 48)])
def test_each_group_meets_its_own_rows(
    monkeypatch, bf16_gemm, dtype, stored, counts, outputs, inputs
):
    monkeypatch.setattr(_gemm, "has_bf16_gemm", lambda _: bf16_gemm)
    monkeypatch.setattr(_gemm, "_STRIP", 16)
    offsets = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
    grad, x = integers(sum(counts), outputs), integers(sum(counts), inputs)
    weight = integers(len(counts), outputs, inputs)
    expected_x = torch.cat([g @ w for g, w in zip(grad.split(counts), weight, strict=True)])
    expected_weight = [g.T @ r for g, r in zip(grad.split(counts), x.split(counts), strict=True)]

    grad, x = _gemm.operand(grad, dtype), _gemm.operand(x, dtype)
    assert grad.dtype == (dtype if bf16_gemm else torch.float32)
    of_x = _gemm.grouped_input_gradient(grad, weight.to(stored), offsets, dtype)
    of_weight = _gemm.grouped_weight_gradient(grad, x, offsets, stored)
    assert torch.equal(of_x.float(), expected_x)
    assert of_weight.dtype == stored
    assert torch.equal(of_weight.float(), torch.stack(expected_weight))
