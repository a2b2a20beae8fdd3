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

from lockstep.torch._attention import AsAttention, attend
from lockstep.torch._experts import Experts
from lockstep.torch._functions import Embedding
from lockstep.torch._layout import KeySets, Layout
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
        return Experts.apply(x, chosen, weights, gate_up, down, limit)

    inputs = {"x": noise(tokens, hidden), "weights": noise(tokens, 3)}
    inputs["gate_up"] = noise(count, 2 * width, hidden, scale=hidden**-0.5)
    inputs["down"] = noise(count, hidden, width, scale=width**-0.5)
    return Case(inputs, ours, formula)


def gqa(lengths, _, heads, kv_heads, dim, value_dim=0):
    """With a `value_dim` it is MLA after the keys and values have been expanded."""
    layout, sequences, positions = packed(lengths)
    seen = (sequences[:, None] == sequences) & (positions[:, None] >= positions)
    scale = 0.8 * dim**-0.5

    def formula(q, k, v):
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))
        scores = (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~seen, -math.inf)
        return torch.einsum("hqk,khd->qhd", scores.softmax(2), v)

    def ours(q, k, v):
        if value_dim:
            return AsAttention.apply(torch.empty_like(v), q, k, v, scale, layout)
        return attend(q, k, v, scale, layout)

    shapes = {"q": (heads, dim), "k": (kv_heads, dim), "v": (kv_heads, value_dim or dim)}
    inputs = {name: noise(sum(lengths), *shape) for name, shape in shapes.items()}
    return Case(inputs, ours, formula)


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
    "GQA": functools.partial(gqa, heads=8, kv_heads=2, dim=128),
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
