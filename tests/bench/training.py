"""Times a forward and backward pass of an aligned model on a CPU, against stock transformers.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.training

The model has Qwen3-30B-A3B's layer shape, with 16,384 tokens and random weights. Each side runs in
a process of its own, twice, in the order A B C C B A. On a CPU without bf16 instructions a step of
stock bf16 can take an hour, so that side is given up once it is many times slower than stock fp32.
"""

import argparse
import multiprocessing
import platform
import statistics
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers
from transformers.initialization import no_init_weights

from lockstep.torch import align, token_logprobs
from tests.bench import memory
from tests.bench.shape import QWEN

SIDES = {"stock fp32": torch.float32, "aligned bf16": torch.bfloat16, "stock bf16": torch.bfloat16}
TARGET = 1.25


@dataclass
class Step:
    forward: float
    backward: float
    peak_bytes: int
    loss: float

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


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


def loss_of(model: Any, ids: torch.Tensor, aligned: bool) -> torch.Tensor:
    logits: torch.Tensor = model(ids, use_cache=False).logits[:, :-1]
    if aligned:
        return -token_logprobs(logits, ids[:, 1:]).mean()
    return -logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).float().mean()


def train(side: str, args: argparse.Namespace, parent: Connection) -> None:
    """Sends None when the model is ready, and then each step."""
    model = make_model(SIDES[side], args)
    if side.startswith("aligned"):
        align(model)
    parent.send(None)
    for _ in range(1 + args.steps):
        ids = torch.randint(model.config.vocab_size, (args.rows, args.columns))
        memory.peak()
        start = time.perf_counter()
        loss = loss_of(model, ids, aligned=side.startswith("aligned"))
        middle = time.perf_counter()
        torch.autograd.backward(loss)
        parent.send(Step(middle - start, time.perf_counter() - middle, memory.peak(), loss.item()))
        model.zero_grad()


def run(side: str, args: argparse.Namespace, limit: float | None) -> list[Step]:
    """The steps after the first, or none if any takes longer than `limit` seconds."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=train, args=(side, args, writer))
    process.start()
    writer.close()
    try:
        reader.recv()
        steps = []
        for _ in range(1 + args.steps):
            if not reader.poll(limit):
                return []
            steps.append(reader.recv())
        return steps[1:]
    except EOFError:
        process.join()
        raise SystemExit(f"{side} ended with the status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()


def median_seconds(steps: list[Step]) -> float:
    return statistics.median(step.seconds for step in steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=2, help="fp32 needs 5 GB for each")
    parser.add_argument("--rows", type=int, default=4)
    parser.add_argument("--columns", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3, help="after one that warms up")
    parser.add_argument("--experts", default="grouped_mm", help="transformers' implementation")
    parser.add_argument(
        "--patience",
        type=float,
        default=4,
        help="gives stock bf16 up if a step takes this many times as long as one of stock fp32",
    )
    args = parser.parse_args()

    results: dict[str, list[Step]] = {side: [] for side in SIDES}
    given_up = ""
    for side in [*SIDES, *reversed(SIDES)]:
        if side not in results:
            continue
        limit = None
        if side == "stock bf16":
            limit = args.patience * median_seconds(results["stock fp32"])
        if not (steps := run(side, args, limit)):
            given_up = f"{side:12}  given up: a step had not ended after {limit:.2f} s"
            del results[side]
            continue
        results[side] += steps
        if not abs(steps[0].loss - results["stock fp32"][0].loss) <= 0.02:
            raise SystemExit(f"{side} computes another loss: {results}")

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}, ",
        end="",
    )
    print(f"transformers {transformers.__version__}; {vars(args)}")
    seconds = {side: median_seconds(steps) for side, steps in results.items()}
    peaks = {side: max(step.peak_bytes for step in steps) for side, steps in results.items()}
    for side, steps in results.items():
        print(
            f"{side:12}  forward {statistics.median(step.forward for step in steps):.2f} s, "
            f"both {seconds[side]:.2f} s; peak GB by step:",
            *(f"{step.peak_bytes / 1e9:.2f}" for step in steps),
        )
    if given_up:
        print(given_up)
    stock = [side for side in results if side.startswith("stock")]
    faster, smaller = min(stock, key=seconds.__getitem__), min(stock, key=peaks.__getitem__)
    ratio = seconds["aligned bf16"] / seconds[faster]
    verdict = "met" if ratio <= TARGET else "MISSED"
    print(f"time over {faster}, the faster stock model: {ratio:.2f} (at most {TARGET}: {verdict})")
    print(f"memory over {smaller}: {peaks['aligned bf16'] / peaks[smaller]:.2f}")


if __name__ == "__main__":
    main()
