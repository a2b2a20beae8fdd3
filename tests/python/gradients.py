"""Holds the backward ops to fp64, and to the same bits twice. tests/gpu.sh runs this file.

The tolerance is derived from the inputs: it is how far rounding takes torch's autograd from fp64,
on the op's formula in the same type.
"""

import argparse
import contextlib
import functools
import itertools
import math
import sys
import traceback
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn import functional

from lockstep._native import constants
from lockstep.torch._attention import AsAttention, attend
from lockstep.torch._experts import Activation, Experts
from lockstep.torch._functions import Embedding
from lockstep.torch._layout import KeySets, Layout
from lockstep.torch._recurrent import CausalConv, DeltaRule
from lockstep.torch._sparse_attention import SparseAttention, select
from tests.python.cuda_stand_ins import cuda_stand_ins
from tests.python.equality import emulated_kernels

# Ours makes as many roundings in another order, so its error is another sample of the same size.
SPREAD = {torch.bfloat16: 1.5, torch.float32: 4}
# On a GPU, each query's keys and each key's queries must span many blocks, or atomics would repeat.
LENGTHS = {"cpu": (1, 45, 6, 20, 20), "cuda": (1, 2500, 6, 700, 700)}


class Case(NamedTuple):
    inputs: dict[str, torch.Tensor]
    ours: Callable
    formula: Callable


def noise(*shape, scale=1.0):
    return (scale * torch.randn(shape)).bfloat16()


def packed(lengths):
    """The layout, and each token's sequence and position."""
    positions = torch.cat([torch.arange(length) for length in lengths])
    sequences = (positions == 0).cumsum(0)
    return Layout(positions[None], {"position_ids": positions[None]}), sequences, positions


def embedding(lengths, _):
    """A GPU takes the kernel with atomics for many tokens of few ids."""
    ids = torch.randint(5, (2, sum(lengths)))
    return Case(
        {"weight": noise(7, 32)},
        lambda weight: Embedding.apply(ids, weight, 3),
        lambda weight: functional.embedding(ids, weight, 3),
    )


def experts(lengths, _, limit):
    """The first, the last and one other of the experts get no token."""
    tokens, count, hidden, width = sum(lengths), 9, 64, 48
    chosen = torch.tensor([1, 2, 3, 5, 6, 7])[torch.rand(tokens, 6).argsort()[:, :3]]

    def formula(x, weights, gate_up, down):
        gate, up = torch.einsum("th,eoh->teo", x, gate_up).chunk(2, 2)
        inner = functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        rows = torch.einsum("tei,ehi->teh", inner, down)
        return (rows.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)

    def ours(x, weights, gate_up, down):
        return Experts.apply(x, chosen, weights, gate_up, down, None, None, Activation(limit))

    inputs = {"x": noise(tokens, hidden), "weights": noise(tokens, 3)}
    inputs["gate_up"] = noise(count, 2 * width, hidden, scale=hidden**-0.5)
    inputs["down"] = noise(count, hidden, width, scale=width**-0.5)
    return Case(inputs, ours, formula)


def biased_experts(lengths, _):
    """As gpt-oss has them. The first and the last get no token."""
    tokens, count, hidden, width, limit = sum(lengths), 6, 64, 48, 1.5
    chosen = 1 + torch.rand(tokens, 4).argsort()[:, :3]
    activation = Activation(limit, constants.LOCKSTEP_SWIGLU_OAI, interleaved=True)

    def formula(x, weights, gate_up, down, gate_up_bias, down_bias):
        both = torch.baddbmm(gate_up_bias[:, None], x.expand(count, -1, -1), gate_up)
        gate, up = both[..., ::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
        rows = torch.baddbmm(down_bias[:, None], (up + 1) * gate * (1.702 * gate).sigmoid(), down)
        return (rows.transpose(0, 1).take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(
            1
        )

    def ours(x, weights, gate_up, down, **biases):
        return Experts.apply(x, chosen, weights, gate_up.mT, down.mT, *biases.values(), activation)

    inputs = {"x": noise(tokens, hidden), "weights": noise(tokens, 3)}
    inputs["gate_up"] = noise(count, hidden, 2 * width, scale=hidden**-0.5)
    inputs["down"] = noise(count, width, hidden, scale=width**-0.5)
    inputs |= {"gate_up_bias": noise(count, 2 * width), "down_bias": noise(count, hidden)}
    return Case(inputs, ours, formula)


def convolution(lengths, _):
    layout, channels, taps = packed(lengths)[0], 48, 4

    def formula(x, weight):
        padded = (functional.pad(each.T, (taps - 1, 0)) for each in x.split(lengths))
        sums = [functional.conv1d(each, weight[:, None], groups=channels).T for each in padded]
        return functional.silu(torch.cat(sums))

    inputs = {"x": noise(sum(lengths), channels), "weight": noise(channels, taps, scale=0.5)}
    return Case(inputs, lambda x, weight: CausalConv.apply(x, weight, layout), formula)


def delta_rule(lengths, _):
    """The heads range from one that forgets at once to one that remembers hundreds of tokens."""
    layout, tokens, key_heads, heads, key_dim, value_dim = (
        packed(lengths)[0],
        sum(lengths),
        2,
        4,
        32,
        16,
    )
    firsts = set(itertools.accumulate(lengths, initial=0))

    def formula(**inputs):
        dtype = inputs["q"].dtype
        q, k, v, b, a, a_log, dt_bias = (
            each.to(torch.promote_types(dtype, torch.float32)) for each in inputs.values()
        )
        q, k = (x / (x.square().sum(2, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        q, k = (
            x.repeat_interleave(heads // key_heads, 1)[..., None] for x in (q / key_dim**0.5, k)
        )
        decays = (-a_log.exp() * functional.softplus(a + dt_bias)).exp()
        by_token = q, k, v[:, :, None], b.sigmoid()[..., None, None], decays[..., None, None]
        outputs = []
        for token, (query, key, value, beta, decay) in enumerate(zip(*by_token, strict=True)):
            if token in firsts:
                state = v.new_zeros(heads, key_dim, value_dim)
            state = state * decay
            state = state + key * (beta * (value - key.mT @ state))
            outputs.append((query.mT @ state)[:, 0])
        return torch.stack(outputs).to(dtype)

    inputs = {name: noise(tokens, key_heads, key_dim) for name in "qk"}
    inputs |= {
        "v": noise(tokens, heads, value_dim),
        "b": noise(tokens, heads),
        "a": noise(tokens, heads),
    }
    inputs |= {"a_log": torch.linspace(-6, 3, heads).bfloat16(), "dt_bias": noise(heads, scale=0.3)}
    return Case(inputs, lambda **each: DeltaRule.apply(layout, 1e-6, *each.values()), formula)


def gqa(lengths, _, heads, kv_heads, dim, value_dim=0, window=0, sinks=False):
    """With a `value_dim` it is MLA after the keys and values have been expanded."""
    layout, sequences, positions = packed(lengths)
    seen = (sequences[:, None] == sequences) & (positions[:, None] >= positions)
    if window:
        seen &= positions[:, None] - positions < window
    scale = 0.8 * dim**-0.5

    def formula(q, k, v, sinks=None):
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~seen, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], 2)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2)[..., : len(k)], v)

    def ours(q, k, v, sinks=None):
        if value_dim:
            return AsAttention.apply(torch.empty_like(v), q, k, v, scale, layout)
        return attend(q, k, v, scale, layout, window, sinks)

    shapes = {"q": (heads, dim), "k": (kv_heads, dim), "v": (kv_heads, value_dim or dim)}
    inputs = {name: noise(sum(lengths), *shape) for name, shape in shapes.items()}
    return Case(inputs | ({"sinks": noise(heads)} if sinks else {}), ours, formula)


def shared_keys(lengths, dtype, ratio=0, top_k=0, window=0, value_dim=48):
    """A ratio gives it distant keys. A window gives it recent ones, and sinks."""
    layout, sequences, positions = packed(lengths)
    tokens, runs, heads, width, scale = sum(lengths), layout.runs(ratio or 1), 16, 48, 0.12
    inputs, seen, selected = {"q": noise(tokens, heads, width)}, [], None
    if ratio:
        ends = (positions + 1) % ratio == 0
        inputs["distant"] = noise(int(ends.sum()), width)
        visible = (sequences[:, None] == sequences[ends]) & (positions[:, None] >= positions[ends])
        if top_k:
            index = noise(tokens, 16, 16), noise(tokens, 16), noise(int(ends.sum()), 16)
            selected = select(*(each.to(dtype) for each in index), layout, ratio, top_k)
            visible &= (selected[..., None] == positions[ends] // ratio).any(1)
        seen.append(visible)
    if window:
        inputs |= {"recent": noise(tokens, width), "sinks": noise(heads)}
        back = positions[:, None] - positions
        seen.append((sequences[:, None] == sequences) & (back >= 0) & (back < window))
    key_sets = KeySets(layout.runs(), runs, selected, window)

    def formula(q, distant=None, recent=None, sinks=None):
        keys = torch.cat([each for each in (distant, recent) if each is not None])
        scores = (q @ keys.T * scale).masked_fill(~torch.cat(seen, 1)[:, None], -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None].expand(tokens, -1, 1)], 2)
        return scores.softmax(2)[..., : len(keys)] @ keys[:, :value_dim]

    def ours(q, distant=None, recent=None, sinks=None):
        return SparseAttention.apply(q, distant, recent, sinks, key_sets, scale, value_dim)

    return Case(inputs, ours, formula)


CASES = {
    "embedding": embedding,
    "experts": functools.partial(experts, limit=math.inf),
    "clamped experts": functools.partial(experts, limit=1.5),
    "biased experts": biased_experts,
    "causal convolution": convolution,
    "delta rule": delta_rule,
    "GQA": functools.partial(gqa, heads=8, kv_heads=2, dim=128),
    "GQA with wide heads": functools.partial(gqa, heads=2, kv_heads=1, dim=256),
    "GQA with sinks": functools.partial(gqa, heads=16, kv_heads=2, dim=64, sinks=True),
    "sliding GQA with sinks": functools.partial(
        gqa, heads=16, kv_heads=2, dim=64, window=19, sinks=True
    ),
    "MHA": functools.partial(gqa, heads=3, kv_heads=3, dim=80),
    "MLA": functools.partial(gqa, heads=4, kv_heads=4, dim=192, value_dim=128),
    "MLA with wide values": functools.partial(gqa, heads=4, kv_heads=4, dim=48, value_dim=256),
    "MLA too wide to fuse": functools.partial(gqa, heads=2, kv_heads=2, dim=272, value_dim=16),
    "DSA": functools.partial(shared_keys, ratio=1, top_k=9, value_dim=32),
    "sliding window": functools.partial(shared_keys, window=7),
    "CSA": functools.partial(shared_keys, ratio=4, top_k=3, window=7),
    "CSA that selects all": functools.partial(shared_keys, ratio=4, window=7),
    "HCA": functools.partial(shared_keys, ratio=10, window=7),
}


@contextlib.contextmanager
def no_host_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check(name, dtype, device, lengths, around=contextlib.nullcontext):
    """Our forward and backward passes run inside `around()`."""
    torch.manual_seed(0)
    with torch.device(device):
        case = CASES[name](lengths, dtype)
        of_out = noise(*case.formula(**case.inputs).shape)

    def gradients(function, dtype, around=contextlib.nullcontext):
        inputs = {
            key: each.to(dtype, copy=True).requires_grad_() for key, each in case.inputs.items()
        }
        # The allocator hands these out again, so an output that is left unwritten holds NaN.
        poison = [torch.full_like(each, math.nan) for each in inputs.values() for _ in range(4)]
        del poison
        with around():
            function(**inputs).backward(of_out.to(dtype))
        return {key: each.grad.double() for key, each in inputs.items()}

    exact, stock = gradients(case.formula, torch.float64), gradients(case.formula, dtype)
    ours, again = gradients(case.ours, dtype), gradients(case.ours, dtype, around)
    for key, truth in exact.items():
        least = torch.finfo(dtype).eps / 2 * truth.norm()
        tolerance = SPREAD[dtype] * max((stock[key] - truth).norm(), least)
        error = (ours[key] - truth).norm()
        assert error <= tolerance < 0.2 * truth.norm(), f"{key}: {error=}, {tolerance=}"
        assert torch.equal(ours[key], again[key]), f"{key} differs in a second run"


def may_sync(name, dtype):
    """Without its kernel for Hopper and Blackwell, torch's grouped GEMM reads the offsets."""
    has_kernel = dtype == torch.bfloat16 and torch.cuda.get_device_capability()[0] in (9, 10)
    return "experts" in name and not has_kernel


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--emulated", action="store_true")
    emulated, passed = parser.parse_args().emulated, True
    for name, dtype in itertools.product(CASES, [torch.bfloat16] if emulated else SPREAD):
        try:
            if emulated:
                with emulated_kernels(), cuda_stand_ins():
                    check(name, dtype, "cpu", LENGTHS["cpu"])
            else:
                around = contextlib.nullcontext if may_sync(name, dtype) else no_host_sync
                check(name, dtype, "cuda", LENGTHS["cuda"], around)
        except Exception as error:
            traceback.print_exc()
            print(f"FAILED {name} in {dtype}: {error!r}", flush=True)
            passed = False
        else:
            print(f"{name} in {dtype}: near fp64, and equal twice", flush=True)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
