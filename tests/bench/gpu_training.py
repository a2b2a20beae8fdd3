"""Times an aligned model's training step on a GPU against stock transformers.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.gpu_training

The model is that of tests.bench.training, in bf16 on both sides. It prints a line of JSON.
"""

import argparse
import copy
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from lockstep.torch import align
from tests.bench.training import TARGET, loss_of, make_model


def timed(work: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[Any, float]:
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = work(*arguments, **options)
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def compare_steps(stock: Any, args: argparse.Namespace) -> dict[str, float | bool]:
    """The sides take turns on the same tokens, after two rounds that warm up."""
    sides = {"stock": stock, "aligned": align(copy.deepcopy(stock))}
    times: dict[str, list[tuple[float, float]]] = {side: [] for side in sides}
    for _ in range(2 + args.steps):
        ids = torch.randint(stock.config.vocab_size, (args.rows, args.columns), device=stock.device)
        losses = []
        for side, model in sides.items():
            loss, forward = timed(loss_of, model, ids, aligned=side == "aligned")
            times[side].append((forward, forward + timed(loss.backward)[1]))
            losses.append(loss.item())
            model.zero_grad()
        if not abs(losses[0] - losses[1]) <= 0.02:
            raise SystemExit(f"the two sides compute other losses: {losses}")

    figures = {
        f"{side}_{part}_ms": 1e3 * statistics.median(each[index] for each in times[side][2:])
        for side in sides
        for index, part in enumerate(["forward", "step"])
    }
    ratio = figures["aligned_step_ms"] / figures["stock_step_ms"]
    return figures | {"ratio": ratio, "target": TARGET, "met": ratio <= TARGET}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--rows", type=int, default=2)
    parser.add_argument("--columns", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--experts", default="grouped_mm", help="transformers' implementation")
    args = parser.parse_args()
    with torch.device("cuda"):
        model = make_model(torch.bfloat16, args)
    print(json.dumps({"training step": compare_steps(model, args)}), flush=True)


if __name__ == "__main__":
    main()
