"""The C ABI refuses shapes that would take a kernel outside its tensors."""

import pytest
import torch

from lockstep._native import RopeForm, RoutingRule, StreamRule, constants
from lockstep.torch import _kernels
from lockstep.torch._layout import KeySets, Layout, Runs
from tests.python.equality import emulated_kernels

pytestmark = pytest.mark.quick

TOKENS, PAIRS = (Runs([4], ratio, torch.device("cpu")) for ratio in (1, 2))
EVERY = KeySets(TOKENS, TOKENS, None)
z = torch.zeros
LAYOUT = Layout(z(1, 4), {})


def attend(keys, recent=None, key_sets=EVERY, value_dim=16, width=16):
    return _kernels.sparse_attention(z(4, 2, width), keys, recent, None, key_sets, 1.0, value_dim)


def read(streams, coefficients, rule):
    return _kernels.read_streams(
        z(4, streams, 16), z(4, coefficients), z(3), z(coefficients), 1, rule
    )


def rope(first):
    return _kernels.rope(
        z(4, 1, 16), TOKENS.positions, z(4, 8), True, RopeForm(first), torch.float32
    )


def route(scoring, given):
    return _kernels.route(z(4, 8), None, given, RoutingRule(scoring, 1, 1, 1, 1, 1), torch.float32)


def delta(q=(4, 2, 16), k=(4, 2, 16), v=(4, 4, 16), b=(4, 4), a=(4, 4), layout=LAYOUT):
    return _kernels.delta_rule([*map(z, (q, k, v, b, a)), z(b[1]), z(b[1])], layout)


def convolve(taps, **batch):
    batch = _kernels._recurrences(LAYOUT)._replace(**batch)
    x, out = _kernels._Rows(z(4, 8)), _kernels._Rows(z(4, 8))
    _kernels._run("causal_conv", x, z(8, taps), taps, batch, out)


REFUSED = {
    "gated_norm: .*differ in shape": lambda: _kernels.gated_norm(z(4, 8), z(4, 16), z(8), 1),
    "gated_norm: the width": lambda: _kernels.gated_norm(z(4, 8), z(4, 8), z(3), 1),
    "sigmoid_gate: .*differ in type": lambda: _kernels.sigmoid_gate(z(4, 8), z(4, 8).bfloat16()),
    "swiglu: the form": lambda: _kernels.swiglu(z(4, 8), z(4, 8), 1, 2),
    "attention: the window": lambda: _kernels.attention(*z(3, 4, 1, 8), None, 1, -1, LAYOUT),
    "causal_conv: .*2 to 8 taps": lambda: convolve(9),
    "causal_conv: stores need rows": lambda: convolve(4, stores=_kernels._address(z(4))),
    "causal_conv: a row of the states must be 24 values": lambda: convolve(
        4, states=_kernels._Rows(z(1, 32)).convert()
    ),
    "delta_rule: two matrices differ in shape": lambda: delta(a=(4, 2)),
    "delta_rule: v and b must have": lambda: delta(v=(3, 4, 16)),
    "delta_rule: b needs a column": lambda: delta(v=(4, 3, 16), b=(4, 3), a=(4, 3)),
    "delta_rule: the sequences cannot cover": lambda: delta(layout=Layout(z(1, 3), {})),
    "rope: .*within the head": lambda: rope(10),
    "swiglu: the limit": lambda: _kernels.swiglu(z(4, 8), z(4, 8), 0),
    "block_matmul: the widths": lambda: _kernels.block_linear(z(4, 2, 8), z(3, 5, 8)),
    "merge_lora: the factors do not fit": lambda: _kernels._run(
        "merge_lora",
        2,
        *map(_kernels._Rows, (z(4, 8), z(4, 2), z(2, 8))),
        1,
        _kernels._Rows(z(4, 8)),
    ),
    "route: these scores need a bias": lambda: route(constants.LOCKSTEP_SQRT_SOFTPLUS, None),
    "route: a table needs": lambda: route(constants.LOCKSTEP_SOFTMAX, z(4, 1)),
    "pool: .*twice that": lambda: _kernels.pool(z(4, 24), z(4, 24), z(2, 24), PAIRS, 8),
    "pool: .*differ in shape": lambda: _kernels.pool(z(4, 4), z(4, 8), z(2, 8), PAIRS, 8),
    "select: the keys": lambda: _kernels.select(z(4, 2, 8), z(4, 2), z(2, 4), PAIRS, TOKENS, 1),
    "select: the weights": lambda: _kernels.select(z(4, 2, 8), z(3, 2), z(2, 8), PAIRS, TOKENS, 1),
    "select: .*at most 256 heads": lambda: _kernels.select(
        z(4, 257, 8), z(4, 257), z(2, 8), PAIRS, TOKENS, 1
    ),
    "sparse_attention: the keys must have the type": lambda: attend(z(4, 16).bfloat16()),
    "sparse_attention: .*no wider": lambda: attend(z(4, 16), value_dim=32),
    "sparse_attention: .*need each other": lambda: attend(z(4, 16), z(4, 16)),
    "sparse_attention: .*no key": lambda: attend(z(2, 16), key_sets=EVERY._replace(runs=PAIRS)),
    "read_streams: there must be from 1 to 8": lambda: read(9, 99, StreamRule(9, 1)),
    "read_streams: the streams do not fit": lambda: read(3, 8, StreamRule(2, 1)),
    "read_streams: the coefficients": lambda: read(2, 7, StreamRule(2, 1)),
    "read_streams: sinkhorn_rounds": lambda: read(2, 8, StreamRule(2, 0)),
    "write_streams: the coefficients": lambda: _kernels.write_streams(z(4, 2, 8), z(4, 8), z(4, 2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_on_any_device(message):
    with pytest.raises(RuntimeError, match=message):
        REFUSED[message]()


def test_what_only_a_gpu_cannot_take():
    refused = {
        "multiples of": lambda: attend(z(4, 16), value_dim=8),
        "no kernel for keys of 1024": lambda: attend(z(4, 1024), width=1024),
        "delta_rule: .*multiples of": lambda: delta(v=(4, 4, 4)),
        "delta_rule: .*no kernel for keys of 2048": lambda: delta(q=(4, 1, 2048), k=(4, 1, 2048)),
        "first rotated channel": lambda: rope(3),
    }
    for call in refused.values():
        call()
    with emulated_kernels():
        for message, call in refused.items():
            with pytest.raises(RuntimeError, match=message):
                call()
