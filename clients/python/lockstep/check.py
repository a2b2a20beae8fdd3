"""Samples from a daemon, and compares a stock, a route-replaying and an aligned trainer with it.

Exits with 1 if the aligned trainer differs in any bit or setting, and with 2 if it cannot run.
"""

import argparse
import contextlib
import dataclasses
import os
import random
import sys
from pathlib import Path
from typing import Any

from lockstep import _trainer_requirements  # noqa: F401

# isort: split
import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from lockstep import Client, Completion, LockstepError, Precision, ServerInfo, _results, mismatch
from lockstep._api import DEFAULT_ADDRESS
from lockstep.torch import (
    align,
    first_difference,
    record_routes,
    replay_routes,
    token_logprobs,
    weight_hash,
)
from lockstep.torch._agreement import numerics_difference
from lockstep.torch._devices import ARITHMETICS
from lockstep.torch._mxfp4 import dequantize_on_load
from lockstep.torch._plan import DTYPES, Plan, arithmetic_difference

PROMPTS = [
    "The proof proceeds by induction on",
    "def merge(left, right):",
    "Once upon a time, in a town by the sea,",
    "Question: Why is the sky blue?\nAnswer:",
]
SWITCHES = [field.name for field in dataclasses.fields(Precision) if field.type is bool]
_UNEXPLAINED = (
    "Every value up to the logits agrees when the daemon computes it again. Run `lockstep verify`, "
    "which compares the daemon's samples with its own scores."
)

Sample = tuple[list[int], Completion]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m lockstep.check", description=__doc__)
    parser.add_argument("--model", required=True, help="the checkpoint that the daemon serves")
    parser.add_argument("--server", action="append", help="repeat it for replicas")
    parser.add_argument("--api-key-file", type=Path)
    parser.add_argument("--tls", action="store_true")
    parser.add_argument("--tls-ca-file")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--arithmetic", choices=ARITHMETICS, help="a CPU computes that GPU's bits")
    parser.add_argument("--prompt", action="append", help="may be repeated")
    parser.add_argument("-n", type=int, default=2, help="samples of each prompt")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--plot", help="an image file to write")
    trainer = parser.add_argument_group("the trainer's precision, by default that of RL mode")
    trainer.add_argument("--dtype", choices=DTYPES, default=Precision.dtype)
    for name in SWITCHES:
        flag, default = "--" + name.replace("_", "-"), getattr(Precision, name)
        trainer.add_argument(flag, action=argparse.BooleanOptionalAction, default=default)
    return parser.parse_args()


def roll_out(client: Client, info: ServerInfo, args: argparse.Namespace) -> list[Sample]:
    ids = [random.Random(i).choices(range(info.vocab_size), k=8) for i in range(len(PROMPTS))]
    groups = client.generate_batch(
        args.prompt or (PROMPTS if info.has_tokenizer else ids),
        n=args.n,
        max_tokens=args.max_tokens,
        temperature=args.temperature,
        seed=0,
        ignore_eos=True,
        return_routed_experts=True,
    )
    return [(group.prompt_token_ids, each) for group in groups for each in group.completions]


@torch.no_grad()
def compare(
    model: Any, samples: list[Sample], temperature: float, *, routed: bool, replay: bool = False
) -> mismatch.Mismatch:
    logprobs = []
    routes = [completion.routed_experts for _, completion in samples]
    recorded: list[Any] = []
    for prompt, completion in samples:
        ids = torch.tensor([prompt + completion.token_ids], device=model.device)
        with contextlib.ExitStack() as stack:
            if replay:
                stack.enter_context(replay_routes(model, [completion.routed_experts]))
            own = stack.enter_context(record_routes(model)) if routed else []
            logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1]
        recorded += own
        logprobs.append(token_logprobs(logits, ids[0, len(prompt) :], temperature))
    rollout = [completion.logprobs for _, completion in samples]
    return mismatch.measure(rollout, logprobs, *((routes, recorded) if routed else ()))


def routes_are_comparable(plan: Plan, info: ServerInfo) -> bool:
    moes = [layer.ffn for layer in plan.spec.layers if layer.ffn.type == "moe"]
    served = [(info.num_experts, info.experts_per_token)] * info.moe_layers
    return bool(moes) and [(moe.experts, moe.rule.top_k) for moe in moes] == served


def differences(model: Any, plan: Plan, dtype: torch.dtype, info: ServerInfo) -> list[str]:
    found = [
        numerics_difference(plan, info),
        arithmetic_difference(info.arithmetic, model.device, dtype, plan.chosen_arithmetic),
        *_results.differences(info, weight_hash=weight_hash(model, info.precision)),
    ]
    return [each for each in found if each]


def connect(args: argparse.Namespace) -> Client:
    key = args.api_key_file and args.api_key_file.read_text("utf-8-sig")
    servers = args.server or [os.environ.get("LOCKSTEP_SERVER") or DEFAULT_ADDRESS]
    address = servers if len(servers) > 1 else servers[0]
    return Client(address, api_key=key, tls=args.tls, ca_file=args.tls_ca_file)


def explain(model: Any, client: Client, samples: list[Sample], aligned: mismatch.Mismatch) -> str:
    """Where the first sample that differs begins to."""
    ends = np.cumsum([len(completion.token_ids) for _, completion in samples])
    index = int(np.searchsorted(ends, np.flatnonzero(aligned.gaps != 0)[0], side="right"))
    prompt, completion = samples[index]
    found = first_difference(model, client, (prompt + completion.token_ids)[:-1])
    return f"Sample {index}: {found or _UNEXPLAINED}"


def check(client: Client, args: argparse.Namespace) -> bool:
    precision = Precision(dtype=args.dtype, **{name: getattr(args, name) for name in SWITCHES})
    info = client.info()
    samples = roll_out(client, info, args)
    config = AutoConfig.from_pretrained(args.model)
    dequantize_on_load(config)
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, config=config, dtype=DTYPES[args.dtype]
    )
    model.to(args.device)
    plan = Plan.make(model.config, precision, info.arithmetic, args.arithmetic)
    for name in ("model_type", "vocab_size"):
        if (own := getattr(plan.spec, name)) != getattr(info, name):
            raise ValueError(f"{name} is {own} in --model and {getattr(info, name)} on the server")

    for name, norm in model.named_modules():
        if name.endswith("norm"):  # Stock DeepSeek-V4 loads them in fp32, and then cannot run.
            norm.to(DTYPES[args.dtype])
    routed = routes_are_comparable(plan, info)
    results = {"stock": compare(model, samples, args.temperature, routed=routed)}
    if routed:
        results["replayed"] = compare(model, samples, args.temperature, routed=True, replay=True)
    align(model, arithmetic=args.arithmetic, **dataclasses.asdict(precision))
    results["aligned"] = aligned = compare(model, samples, args.temperature, routed=routed)

    print(mismatch.table(results), end="\n\n")
    found = differences(model, plan, DTYPES[args.dtype], info)
    for difference in found:
        print(f"Differs: {difference}")
    print(f"{(aligned.gaps != 0).sum()} of {aligned.gaps.size} aligned log-probs differ.")
    if (aligned.gaps != 0).any():
        try:
            print(explain(model, client, samples, aligned))
        except LockstepError as error:  # The verdict stands without it.
            print(f"Tracing failed: {error}")
    if args.plot:
        mismatch.plot(results, args.plot)
    return aligned.equal_bits == 1 and not found


def main() -> int:
    args = parse_arguments()
    try:
        with connect(args) as client:
            return 0 if check(client, args) else 1
    except (LockstepError, OSError, TypeError, ValueError, RuntimeError) as error:
        print(f"lockstep.check: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
