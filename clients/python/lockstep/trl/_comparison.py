"""Compares the log-probs of a batch of TRL's with those that its tokens were sampled with."""

from typing import Any

import torch
from torch import Tensor

from lockstep import _ranks, mismatch
from lockstep.torch._comparison import Comparison, Token

CAUSES = (
    "Likely causes: a hook or noise that changes the forward pass (neftune_noise_alpha), a "
    "callback that changes the weights between sampling and the loss, or a daemon that came back "
    "with another config.json, other precision flags or another kind of GPU. "
    "`python -m lockstep.check` compares the two sides, and allow_mismatch=True trains on."
)


def sampled_mask(batch: dict[str, Any]) -> Tensor:
    """The tokens that are trained on. A tool's tokens were not sampled."""
    mask: Tensor = batch["completion_mask"] * batch.get("tool_mask", 1)
    return mask.bool()


def compare(batch: dict[str, Any], logprobs: Tensor, rank: int) -> Comparison:
    """Over all ranks. Each must call this, and all get the same result."""
    return sum(_ranks.gather(_compare_own(batch, logprobs, rank)), Comparison())


def _compare_own(batch: dict[str, Any], trainer: Tensor, rank: int) -> Comparison:
    sampled, rollout = sampled_mask(batch), batch["sampling_per_token_logps"]
    tokens = int(sampled.sum())
    places = (sampled & (rollout.view(torch.int32) != trainer.view(torch.int32))).nonzero()
    if not len(places):
        return Comparison(tokens)
    row, position = places[0].tolist()
    description = (
        f"in sample {batch['rollout_index'][row]} of rank {rank} at step "
        f"{batch['rollout_step'][row]}, at position {position} of the completion (token "
        f"{batch['completion_ids'][row, position]}): {rollout[row, position]:.9g} in the rollout "
        f"and {trainer[row, position]:.9g} in the trainer"
    )
    prompt = batch["prompt_ids"][row][batch["prompt_mask"][row].bool()]
    sequence = prompt.tolist() + batch["completion_ids"][row, : position + 1].tolist()
    k3_kl = mismatch.measure([rollout[sampled]], [trainer[sampled]]).k3_kl
    return Comparison(tokens, len(places), k3_kl * tokens, Token(description, rank, sequence))
