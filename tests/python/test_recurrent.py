"""Backward through linear attention and sliding windows: what it keeps, and what it keeps apart."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lockstep.torch import _functions, _recurrent
from tests.python import gradients
from tests.python.test_backward_calls import Calls

# One ends with a chunk, one begins with it, one spans several, and several share one.
LENGTHS = (64, 150, 1, 2, 3, 40)


def leaves(name, lengths, dtype=torch.float32):
    case = gradients.CASES[name](lengths, dtype)
    return case, {key: each.to(dtype).requires_grad_() for key, each in case.inputs.items()}


@pytest.mark.parametrize("budget", [1, 1 << 12, 1 << 20])
def test_the_chunked_form_has_the_gradients_of_the_recurrence(monkeypatch, budget):
    monkeypatch.setitem(_recurrent.BLOCK_STATES, "cpu", budget)
    gradients.check("delta rule", torch.float32, "cpu", LENGTHS)


def test_the_convolutions_gradients_may_be_taken_a_few_channels_at_a_time(monkeypatch):
    monkeypatch.setattr(_recurrent, "BLOCK_ELEMENTS", 5 * sum(LENGTHS))
    gradients.check("causal convolution", torch.float32, "cpu", LENGTHS)


def test_the_gated_norm_may_be_taken_a_few_tokens_at_a_time(monkeypatch):
    def outcome():
        torch.manual_seed(0)
        inputs = [torch.randn(shape, requires_grad=True) for shape in [(9, 2, 8), (9, 2, 8), (8,)]]
        out = _functions.gated_norm(*inputs, 1e-6)
        return out, torch.autograd.grad(out, inputs, torch.randn(out.shape))

    whole, of_whole = outcome()
    monkeypatch.setattr(_functions, "BLOCK_ELEMENTS", 70)
    blocks, of_blocks = outcome()
    assert torch.equal(blocks, whole)
    torch.testing.assert_close(of_blocks, of_whole)  # The weight's is summed in another order.


@pytest.mark.parametrize("name", ["causal convolution", "delta rule", "sliding GQA with sinks"])
def test_no_gradient_reaches_another_sequence_or_a_later_token(name):
    case, inputs = leaves(name, LENGTHS)
    out, first = case.ours(**inputs), 0
    by_token = [each for each in inputs.values() if len(each) == len(out)]
    for length in LENGTHS:
        end = first + max(length - 1, 1)
        for each in torch.autograd.grad(out[first:end].sum(), by_token, retain_graph=True):
            assert not each[:first].any()
            assert not each[end:].any()
            assert length < 3 or each[first:end].any()
        first += length


def test_the_delta_rule_saves_no_state_and_backward_makes_one_a_chunk():
    tokens, saved = 1024, []
    case, inputs = leaves("delta rule", [tokens])
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = case.ours(**inputs)
    assert [each.data_ptr() for each in saved] == [each.data_ptr() for each in inputs.values()]
    assert [each.numel() for each in vars(out.grad_fn).values() if torch.is_tensor(each)] == [
        tokens
    ]

    state = inputs["k"].shape[2] * inputs["v"][0].numel()
    with pytest.MonkeyPatch.context() as patch, Calls() as calls:
        patch.setitem(_recurrent.BLOCK_STATES, "cpu", state)
        out.sum().backward()
    states = state * tokens // _recurrent.CHUNK
    assert states in calls.sizes
    assert max(calls.sizes) == max(states, out.numel())


@pytest.mark.parametrize(("name", "block"), [("delta rule", 64), ("sliding GQA with sinks", 19)])
def test_the_arithmetic_of_backward_is_linear_in_the_length(name, block):
    def operations(length):
        case, inputs = leaves(name, [length])
        out = case.ours(**inputs)
        with FlopCounterMode(display=False) as counter:
            out.sum().backward()
        return counter.get_total_flops()

    short, middle, long = (operations(blocks * block) for blocks in (2, 4, 8))
    assert long - middle == 2 * (middle - short) > 0
