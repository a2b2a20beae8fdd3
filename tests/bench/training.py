"""Times a forward and backward pass of an aligned model on a CPU, against stock transformers.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.training

The model has Qwen3-30B-A3B's layer shape, with 16,384 tokens and random weights. Each side runs in
a process of its own, twice, in the order A B C C B A.
"""

import argparse
import multiprocessing
import platform
import statistics
import time
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from lockstep.torch import align, token_logprobs
from tests.bench import memory
from tests.bench.shape import QWEN

SIDES = {"stock fp32": torch.float32, "aligned bf16": torch.bfloat16, "stock bf16": torch.bfloat16}


@dataclass
class Step:
    forward: float
    backward: float
    peak_bytes: int
    loss: float


def make_model(dtype: torch.dtype, args: argparse.Namespace) -> Any:
    config = transformers.AutoConfig.from_pretrained(
        QWEN, num_hidden_layers=args.layers, vocab_size=16384
    )
    config.name_or_path = ""  # There is no checkpoint for align to read the gates from.
    with no_init_weights():
        model_class: Any = transformers.AutoModelForCausalLM
        model = model_class.from_config(config, dtype=dtype, experts_implementation=args.experts)
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        gain = 1 if "embed" in name else parameter.shape[-1] ** -0.5
        noise = (gain * torch.randn(parameter.shape[-2:])).bfloat16()  # Experts may be alike.
        parameter.data[:] = 1 if "norm" in name else noise
    return model.train()


def run(side: str, args: argparse.Namespace) -> list[Step]:
    model = make_model(SIDES[side], args)
    if side.startswith("aligned"):
        align(model)
    steps = []
    for _ in range(1 + args.steps):
        ids = torch.randint(model.config.vocab_size, (args.rows, args.columns))
        memory.peak()
        start = time.perf_counter()
        logits = model(ids, use_cache=False).logits[:, :-1]
        if side.startswith("aligned"):
            loss = -token_logprobs(logits, ids[:, 1:]).mean()
        else:
            loss = -logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).float().mean()
        middle = time.perf_counter()
        del logits
        torch.autograd.backward(loss)
        steps.append(Step(middle - start, time.perf_counter() - middle, memory.peak(), loss.item()))
        model.zero_grad()
    return steps[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="fp32 needs 5 GB for each")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--columns", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="after one that warms up")
    parser.add_argument("--experts", default="grouped_mm", help="transformers' implementation")
    args = parser.parse_args()

    results: dict[str, list[Step]] = {side: [] for side in SIDES}
    for side in [*SIDES, *reversed(SIDES)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            results[side] += pool.apply(run, (side, args))
        if abs(results[side][0].loss - results["stock fp32"][0].loss) > 0.02:
            raise SystemExit(f"{side} computes another loss: {results}")

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, ",
        end="",
    )
    print(f"transformers {transformers.__version__}; {vars(args)}")
    seconds, peaks = {}, {}
    for side, steps in results.items():
        seconds[side] = statistics.median(step.forward + step.backward for step in steps)
        peaks[side] = max(step.peak_bytes for step in steps)
        print(
            f"{side:12}  forward {statistics.median(step.forward for step in steps):.2f} s, "
            f"both {seconds[side]:.2f} s; peak GB by step:",
            *(f"{step.peak_bytes / 1e9:.2f}" for step in steps),
        )
    print(f"time over stock fp32:   {seconds['aligned bf16'] / seconds['stock fp32']:.2f}")
    print(f"memory over stock bf16: {peaks['aligned bf16'] / peaks['stock bf16']:.2f}")


if __name__ == "__main__":
    main()
