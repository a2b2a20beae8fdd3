"""Times each kernel beside PyTorch's, which may sum in any order: the price of exactness.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.exactness_price [--device cuda]

On a GPU, PyTorch's GEMMs are cuBLASLt's unconstrained ones, and ours are the trainer's kernels,
without the cuBLASLt algorithms that the daemon may admit. Before a case is timed, every output of
both sides is held to an fp64 result. A case that fails is reported, and the others still run.
"""

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from lockstep import _native
from lockstep.torch import _kernels
from tests.bench import exact
from tests.bench.shape import QWEN, Shape

BEYOND_CACHE = 128 << 20  # bytes that the weights or keys of a run rotate through
MOST_CALLS = 16

Side = Callable[[Tensor], Tensor]


@dataclass
class Case:
    name: str
    make: Callable[[], Tensor]  # the input that comes from memory
    ours: Side
    theirs: Side
    in_fp64: Callable[[Tensor], exact.Bounded]  # of each side's first call


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def dense(name: str, rows: int, outputs: int, inputs: int) -> Case:
    x = noise(rows, inputs)
    return Case(
        f"{name}, {rows} rows",
        partial(noise, outputs, inputs),
        lambda weight: _kernels.linear(x, weight, None, x.dtype),
        lambda weight: functional.linear(x, weight),
        partial(exact.linear, x),
    )


def experts(shape: Shape, tokens: int, outputs: int, inputs: int) -> Case:
    """Calls take turns among several choices of experts, which the cache cannot hold."""
    choices = torch.rand(MOST_CALLS, tokens, shape.experts).topk(shape.top_k).indices.int()
    offsets = [_kernels.dispatch(chosen, shape.experts)[0] for chosen in choices]
    starts, ends = itertools.cycle(offsets), itertools.cycle([each[1:].clone() for each in offsets])
    x = noise(tokens * shape.top_k, inputs)
    return Case(
        f"experts {inputs} to {outputs}, {tokens} tokens",
        partial(noise, shape.experts, outputs, inputs),
        lambda weight: _kernels.grouped_linear(x, weight, next(starts), None),
        lambda weight: functional.grouped_mm(x, weight.mT, offs=next(ends)),
        lambda weight: exact.grouped_linear(x, weight, offsets[0].tolist()),
    )


def attention(shape: Shape, sequences: int, queries: int, keys: int) -> Case:
    """`queries` is 1 or `keys`."""
    q = noise(sequences, queries, shape.heads, shape.head_dim)
    spans = torch.tensor([[i * queries, queries, keys, i] for i in range(sequences)]).int()
    first_keys = torch.arange(sequences).int() * keys

    def ours(kv: Tensor) -> Tensor:
        out = torch.empty_like(q)
        batch = _native.Sequences(
            *map(_kernels._address, (spans, first_keys)), sequences, queries, keys
        )
        *inputs, rows = (_kernels._Rows(each.flatten(2)) for each in (q, kv[0], kv[1], out))
        _kernels._run("attention", *inputs, shape.head_dim, shape.head_dim**-0.5, batch, rows, None)
        return out

    def theirs(kv: Tensor) -> Tensor:
        by_head = q.transpose(1, 2), kv[0].transpose(1, 2), kv[1].transpose(1, 2)
        out = functional.scaled_dot_product_attention(
            *by_head, is_causal=queries > 1, enable_gqa=True
        )
        return out.transpose(1, 2)

    make = partial(noise, 2, sequences, keys, shape.kv_heads, shape.head_dim)
    name = f"attention, {sequences} x {queries} queries, {keys} keys"
    return Case(name, make, ours, theirs, lambda kv: exact.attention(q, kv[0], kv[1]))


def rowwise(shape: Shape, rows: int) -> Iterator[Case]:
    weight, gate = torch.ones(shape.hidden).bfloat16(), torch.randn(shape.experts, shape.hidden)
    upcast = weight.float()

    def norm(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        _kernels._run(
            "rms_norm", _kernels._Rows(x), upcast, len(upcast), 1e-6, False, _kernels._Rows(out)
        )
        return out

    yield Case(
        f"RMSNorm, {rows} rows",
        partial(noise, rows, shape.hidden),
        norm,
        lambda x: functional.rms_norm(x, [shape.hidden], weight, 1e-6),
        lambda x: exact.rms_norm(x, 1e-6),
    )
    yield Case(
        f"fp32 gate, {rows} rows",
        partial(noise, rows, shape.hidden),
        lambda x: _kernels.router_logits(x, gate, torch.float32),
        lambda x: functional.linear(x.float(), gate),
        lambda x: exact.linear(x, gate),
    )


def log_probs(shape: Shape, rows: int) -> Case:
    temperatures, tokens = torch.ones(rows), torch.zeros(rows).int()
    return Case(
        f"log-probs, {rows} rows",
        partial(noise, rows, shape.vocabulary),
        lambda logits: _kernels.log_probs(logits, temperatures, tokens),
        lambda logits: logits.log_softmax(1, dtype=torch.float32)[:, 0],
        exact.first_log_prob,
    )


def cases(shape: Shape, context: int, grouped: bool) -> Iterator[Case]:
    q_width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    for rows in 1, 64, 4 * context:
        yield dense("q, k and v", rows, q_width + 2 * kv_width, shape.hidden)
        yield dense("attention output", rows, shape.hidden, q_width)
        if grouped:
            yield experts(shape, rows, 2 * shape.expert_width, shape.hidden)
            yield experts(shape, rows, shape.hidden, shape.expert_width)
        yield from rowwise(shape, rows)
    for rows in 1, 64:
        yield dense("head", rows, shape.vocabulary, shape.hidden)
        yield log_probs(shape, rows)
        yield attention(shape, rows, 1, context)
    yield attention(shape, 4, context, context)


def timer(side: Side, inputs: list[Tensor]) -> Callable[[], float]:
    """Seconds a call. A GPU replays a graph, so that Python is not timed."""

    def run() -> None:
        for each in inputs:
            side(each)

    replay, wait = run, torch.cpu.synchronize
    if inputs[0].is_cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            run()
        replay, wait = graph.replay, torch.cuda.synchronize

    def seconds() -> float:
        wait()
        start = time.perf_counter()
        for _ in range(4):
            replay()
        wait()
        return (time.perf_counter() - start) / (4 * len(inputs))

    return seconds


def check(case: Case) -> None:
    """Raises ArithmeticError if any output of either side is wrong."""
    given = case.make()
    expected = case.in_fp64(given)
    expected.require(case.ours(given), "Lockstep")
    # cuBLASLt may split K and add the parts in bf16, which rounds at the size of a typical output.
    theirs = case.theirs(given)
    slack = 4 * torch.finfo(theirs.dtype).eps * expected.value.square().mean().sqrt()
    exact.Bounded(expected.value, expected.bound + slack).require(theirs, "torch")


def compare(case: Case) -> tuple[float, float]:
    """The seconds of our call and of theirs."""
    check(case)
    copies = min(BEYOND_CACHE // case.make().nbytes + 1, MOST_CALLS)
    made = itertools.cycle(case.make() for _ in range(copies))
    inputs = list(itertools.islice(made, MOST_CALLS))
    a, b = timer(case.ours, inputs), timer(case.theirs, inputs)
    times = [(a(), b(), b(), a()) for _ in range(2)]
    mine = statistics.median(each for turn in times for each in (turn[0], turn[3]))
    return mine, statistics.median(each for turn in times for each in turn[1:3])


def report(chosen: Iterable[Case], as_json: bool) -> bool:
    """Prints a line for each case, and returns whether all were right."""
    right = True
    if not as_json:
        print(f"{'microseconds':48}{'Lockstep':>12}{'torch':>12}{'ratio':>8}")
    for case in chosen:
        try:
            mine, other = (1e6 * seconds for seconds in compare(case))
        except (ArithmeticError, RuntimeError) as error:
            print(f"FAILED {case.name}: {error}", flush=True)
            right = False
            continue
        figures = {"lockstep_us": mine, "torch_us": other, "ratio": mine / other}
        row = f"{case.name:48}{mine:12.1f}{other:12.1f}{mine / other:8.2f}"
        print(json.dumps({case.name: figures}) if as_json else row, flush=True)
    return right


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--model", type=Path, default=QWEN)
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--json", action="store_true", help="print an object for each case")
    args = parser.parse_args()
    torch.set_default_device(args.device)
    if args.device == "cuda":
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.cuda.set_stream(torch.cuda.Stream())  # The default one cannot be captured.
    # On other GPUs grouped_mm reads its offsets back, which a graph cannot.
    grouped = args.device == "cpu" or torch.cuda.get_device_capability()[0] in {9, 10}
    return 0 if report(cases(Shape(args.model), args.context, grouped), args.json) else 1


if __name__ == "__main__":
    sys.exit(main())
