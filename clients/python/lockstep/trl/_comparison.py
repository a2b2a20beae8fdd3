"""Compares the log-probs of a batch of TRL's with those that its tokens were sampled with."""

import dataclasses
from typing import Any, Self

import torch
from torch import Tensor, nn

from lockstep import Client, _ranks, mismatch
from lockstep.torch import first_difference
from lockstep.torch._served import reshard

_CAUSES = (
    "Likely causes: a hook or noise that changes the forward pass (neftune_noise_alpha), a "
    "callback that changes the weights between sampling and the loss, or a daemon that came back "
    "with another config.json, other precision flags or another kind of GPU. "
    "`python -m lockstep.check` compares the two sides, and allow_mismatch=True trains on."
)
_NO_DIFFERENCE = (
    "Every value agrees up to the logits when that sequence runs alone and without gradients. So "
    "the difference needs the batch, its padding or training mode, or it came after the logits, or "
    "it did not repeat."
)


@dataclasses.dataclass(frozen=True)
class _Token:
    """One whose log-probs differ."""

    description: str
    rank: int
    sequence: list[int]  # from the start of its prompt, up to and with the token


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Sums over sampled tokens, so that ranks and batches each count by their tokens."""

    tokens: int = 0
    differing: int = 0
    k3_kl: float = 0.0
    first: _Token | None = None

    def __add__(self, other: Self) -> "Comparison":
        return Comparison(
            self.tokens + other.tokens,
            self.differing + other.differing,
            self.k3_kl + other.k3_kl,
            self.first or other.first,
        )

    def require_equal(self, model: nn.Module, client: Client) -> None:
        """Every rank must call this, since an error's message takes a forward pass."""
        if self.first:
            raise mismatch.MismatchError(
                f"{self.differing} of {self.tokens} sampled tokens have other log-probs in the "
                f"trainer than in the rollout. The first is {self.first.description}. "
                f"{_origin(self.first, model, client)} {_CAUSES}"
            )


def _origin(token: _Token, model: nn.Module, client: Client) -> str:
    """Where in the forward pass the difference begins, as far as the token's rank can find out."""
    own, origin = _ranks.own() == token.rank, ""
    traced = f"The sample's first {len(token.sequence)} tokens, with its prompt's,"
    if reshard(model) or own:  # The other ranks need only take part in the gathers.
        try:
            found = first_difference(model, client, token.sequence[: None if own else 1])
        except Exception as error:  # The mismatch is what matters.
            origin = f"{traced} could not be traced: {error!r}."
        else:
            origin = f"{traced} were traced on both sides. {found or _NO_DIFFERENCE}"
    return _ranks.gather(origin)[token.rank]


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
    return Comparison(tokens, len(places), k3_kl * tokens, _Token(description, rank, sequence))
