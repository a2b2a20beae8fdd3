"""Teaches a small random MoE to sort digits by GRPO, against a live daemon, on a CPU.

It runs twice, with `align` and without, and shows each run's importance ratios. It needs
`lockstepd` and this package with its `torch` extra, and for --lora also PEFT.
"""

import argparse
import contextlib
import dataclasses
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

import lockstep
from lockstep import mismatch
from lockstep.torch import align, record_routes, sequence_logprobs, token_logprobs, update_weights

DIGITS = 4
EQUALS = 10  # the token that ends a prompt
PROMPTS, GROUP = 32, 8
CLIP = 0.2


@dataclasses.dataclass
class Run:
    rewards: list[float] = dataclasses.field(default_factory=list)
    worst_ratios: list[float] = dataclasses.field(default_factory=list)  # largest |ratio - 1|
    # The arguments of mismatch.measure, over all steps.
    record: tuple[list[Any], ...] = dataclasses.field(default_factory=lambda: ([], [], [], []))


def make_policy() -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "qwen3_moe",
        vocab_size=16,
        hidden_size=96,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        num_experts=16,
        num_experts_per_tok=4,
        moe_intermediate_size=32,
        norm_topk_prob=True,
        max_position_embeddings=64,
    )
    model_class: Any = transformers.AutoModelForCausalLM
    return model_class.from_config(config, experts_implementation="eager").train()


def with_lora(policy: Any) -> Any:
    """A random model has no features to build on, so its embedding and head get adapters too."""
    import peft

    config = peft.LoraConfig(
        r=8,
        lora_alpha=8,
        target_modules=["embed_tokens", "q_proj", "k_proj", "v_proj", "o_proj", "lm_head"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return peft.get_peft_model(policy, config)


@contextlib.contextmanager
def serve(policy: Any, lockstepd: str) -> Iterator[lockstep.Client]:
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as stderr:
        policy.save_pretrained(folder)
        command = [lockstepd, "--model", folder, "--enable-rl", "--device=cpu", "--port=0"]
        with subprocess.Popen(command, stderr=stderr) as daemon:
            try:
                while not (serving := re.search(r"serving on (\S+) ", log.read_text())):
                    if daemon.poll() is not None:
                        raise SystemExit(log.read_text())
                    time.sleep(0.05)
                with lockstep.Client(serving[1]) as client:
                    yield client
            finally:
                daemon.terminate()


def score(policy: Any, ids: torch.Tensor, aligned: bool) -> Any:
    """The log-probs and entropies of the answers."""
    if aligned:
        return sequence_logprobs(policy, ids, logits_to_keep=DIGITS, return_entropy=True)
    with torch.autocast("cpu", torch.bfloat16):
        logits = policy(ids, use_cache=False).logits[:, -DIGITS - 1 : -1]
    distribution: Any = torch.distributions.Categorical(logits=logits.float())
    return token_logprobs(logits, ids[:, -DIGITS:]), distribution.entropy()


def train(policy: Any, client: lockstep.Client, steps: int, lr: float, name: str) -> Run:
    run, random = Run(), np.random.default_rng(0)
    optimizer = torch.optim.AdamW(policy.parameters(), lr=lr, betas=(0.9, 0.99))
    for step in range(steps):
        questions = random.integers(10, size=(PROMPTS, DIGITS))
        groups = client.generate_batch(
            [[*question, EQUALS] for question in questions.tolist()],
            n=GROUP,
            max_tokens=DIGITS,
            seed=step,
            return_routed_experts=True,
        )
        samples = [sample for group in groups for sample in group.completions]
        ids = torch.tensor(
            [g.prompt_token_ids + s.token_ids for g in groups for s in g.completions]
        )
        rollout = torch.tensor(np.array([sample.logprobs for sample in samples]))

        # The reward is the share of digits in their right places.
        answers = ids[:, -DIGITS:].view(PROMPTS, GROUP, DIGITS)
        rewards = (answers == torch.tensor(np.sort(questions))[:, None]).float().mean(2)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)

        with record_routes(policy) as routes:
            logprobs, entropy = score(policy, ids, name == "aligned")
        ratios, advantages = (logprobs - rollout).exp(), advantages.view(-1, 1)
        gain = torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages)
        torch.autograd.backward(-(gain + 0.1 * entropy).mean())
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        update_weights(policy, client, version=step + 1)

        run.rewards.append(rewards.mean().item())
        run.worst_ratios.append((ratios - 1).abs().max().item())
        new: Any = (
            rollout,
            logprobs.detach(),
            [sample.routed_experts for sample in samples],
            routes,
        )
        for kept, values in zip(run.record, new, strict=True):
            kept.append(np.concatenate(list(map(np.asarray, values))))
        if step % 25 == 0 or step == steps - 1:
            print(
                f"{name}, step {step}: reward {run.rewards[-1]:.2f}, "
                f"largest |ratio - 1| {run.worst_ratios[-1]:.3g}",
                flush=True,
            )
    return run


def plot(runs: dict[str, Run], path: str) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    rewards, ratios = figure.subplots(1, 2)
    for name, run in runs.items():
        rewards.plot(run.rewards, label=name, linewidth=1)
        ratios.plot(run.worst_ratios, linewidth=1)
    rewards.set(xlabel="Step", ylabel="Mean reward", ylim=(0, 1))
    rewards.legend()
    ratios.set(xlabel="Step", ylabel="Largest |importance ratio - 1|")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lockstepd", default="lockstepd", help="the daemon's program")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lora", action="store_true", help="train adapters on a frozen model")
    parser.add_argument("--plot", default="grpo.png")
    args = parser.parse_args()

    runs = {}
    for name in ("aligned", "stock"):
        policy = make_policy()
        with serve(policy, args.lockstepd) as client:
            if args.lora:
                policy = with_lora(policy)
            if name == "aligned":
                align(policy, client)
            runs[name] = train(policy, client, args.steps, 2e-3 if args.lora else 3e-4, name)

    print(mismatch.table({name: mismatch.measure(*run.record) for name, run in runs.items()}))
    for name, run in runs.items():
        print(
            f"{name}: reward {np.mean(run.rewards[:10]):.2f} -> {np.mean(run.rewards[-10:]):.2f}, "
            f"largest |ratio - 1| {max(run.worst_ratios):.3g}"
        )
    plot(runs, args.plot)


if __name__ == "__main__":
    main()
