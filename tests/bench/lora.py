"""Measures how much of a LoRA update survives its one rounding to bf16, step by step.

    PYTHONPATH=build/python .venv/bin/python -m tests.bench.lora --model NAME

It trains adapters on the attention's projections with AdamW, on a new piece of docs/ at each step.
"""

import argparse
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep
from lockstep.torch import align, sequence_logprobs
from lockstep.torch._served import served_tensors
from tests.harness.daemon import ROOT


def report(model: torch.nn.Module, step: int) -> None:
    rounded, exact = (
        served_tensors(model, lockstep.Precision(dtype=dtype), "report")[1]
        for dtype in ("bfloat16", "float32")
    )
    sums = torch.zeros(6, dtype=torch.float64)
    for name, tensor in rounded.items():
        if tensor.is_merged:
            base = tensor.sources[0].float()
            served, meant = tensor.whole().float() - base, exact[name].whole() - base
            terms = (served != 0, served * meant, served.square(), meant.square(), base.square())
            sums += torch.tensor([base.numel(), *(each.sum(dtype=torch.float64) for each in terms)])
    count, moved, product, served_norm, meant_norm, base_norm = sums.tolist()
    print(
        f"| {step} | {(meant_norm / base_norm) ** 0.5:.1e} | {moved / count:.1%} "
        f"| {product / meant_norm:.2f} | {product / (served_norm * meant_norm) ** 0.5:.2f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()

    torch.manual_seed(0)
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"]
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=targets)
    model = align(peft.get_peft_model(model, config))
    text = (ROOT / "docs/architecture.md").read_text()
    ids = AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0)

    print("| Step | Size of the update | Weights moved | Projection | Cosine |")
    for step, piece in enumerate(ids.split(args.tokens, 1)[: args.steps], 1):
        (-sequence_logprobs(model, piece).mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.bit_count() == 1:
            report(model, step)


if __name__ == "__main__":
    main()
