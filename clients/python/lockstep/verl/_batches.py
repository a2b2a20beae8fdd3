"""verl's jagged batches: their packing, their kept sets, and their comparison with the rollout."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lockstep import _ranks, mismatch
from lockstep.torch._comparison import Comparison, Token
from lockstep.torch._kept import IGNORED, PADDING

# The fields that we add to a sample. The first has the step of the weights that sampled each token
# of the response. The second has the size of each token's kept set, and then all the sets.
STEPS, KEPT = "lockstep_steps", "lockstep_kept"
UNKNOWN_STEP = -1


def encode_sets(sets: Sequence[Any]) -> Tensor:
    return torch.from_numpy(np.concatenate([list(map(len, sets)), *sets]).astype(np.int32))


@dataclasses.dataclass(frozen=True)
class Sample:
    """On the CPU. All but `tokens` cover the response, which is the end of them."""

    uid: str
    tokens: Tensor
    trained: Tensor  # A tool's tokens are not, and nor is the padding of a batch.
    logprobs: Tensor  # the rollout's
    steps: Tensor
    kept: Tensor

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.trained)

    def stale(self, step: int | None) -> Tensor:
        """The trained tokens that are known to come from other weights than those of `step`."""
        if step is None:
            return self.trained
        return self.trained & (self.steps != step) & (self.steps != UNKNOWN_STEP)


def samples_of(batch: Any) -> list[Sample]:
    fields = "input_ids", "loss_mask", "rollout_log_probs", STEPS, KEPT
    samples = []
    for uid, session, tokens, mask, logprobs, steps, kept in zip(
        batch["uid"], batch["session_id"], *(batch[f].cpu().unbind() for f in fields), strict=True
    ):
        if not mask.any():  # verl pads a batch with short samples that have another's fields.
            steps = kept = torch.zeros_like(mask)
        samples.append(Sample(f"{uid}_{session}", tokens, mask.bool(), logprobs, steps, kept))
    return samples


def packed(samples: list[Sample]) -> dict[str, Tensor]:
    """The arguments of sequence_logprobs, for one row."""
    tokens = torch.cat([each.tokens for each in samples])
    labels = torch.full_like(tokens, IGNORED)
    width = max(int(each.kept[: len(each.trained)].max()) for each in samples)
    kept = torch.full([len(tokens), width], PADDING, dtype=torch.int32)
    end = 0
    for sample in samples:
        end, length = end + len(sample.tokens), len(sample.trained)
        response = slice(end - length, end)
        labels[response] = tokens[response].masked_fill(~sample.trained, IGNORED)
        sizes, ids = sample.kept[:length], sample.kept[length:]
        kept[response][torch.arange(width) < sizes[:, None]] = ids.int()
    positions = torch.cat([torch.arange(len(each.tokens)) for each in samples])
    arguments = {"input_ids": tokens, "position_ids": positions, "labels": labels, "kept": kept[1:]}
    return {name: tensor[None] for name, tensor in arguments.items()}


def compare(samples: list[Sample], logprobs: Tensor, step: int | None) -> Comparison:
    """`logprobs` has the trainer's for each token's successor. Stale tokens are left out."""
    total = Comparison()
    rows = logprobs.detach().cpu().split([len(each.tokens) for each in samples])
    for sample, row in zip(samples, rows, strict=True):
        fresh = sample.trained & ~sample.stale(step)
        rollout, trainer = sample.logprobs, row[sample.prompt_length - 1 : -1]
        tokens = int(fresh.sum())
        places = (fresh & (rollout.view(torch.int32) != trainer.view(torch.int32))).nonzero()
        if not len(places):
            total += Comparison(tokens)
            continue
        position = int(places[0])
        sequence = sample.tokens[: sample.prompt_length + position + 1].tolist()
        description = (
            f"in sample {sample.uid}, at position {position} of the response (token "
            f"{sequence[-1]}): {rollout[position]:.9g} in the rollout and {trainer[position]:.9g} "
            "in the trainer"
        )
        if sample.steps[position] == UNKNOWN_STEP:
            description += ". No request of the agent loop sampled that token after those before it"
        k3_kl = mismatch.measure([rollout[fresh]], [trainer[fresh]]).k3_kl
        first = Token(description, _ranks.own(), sequence)
        total += Comparison(tokens, len(places), k3_kl * tokens, first)
    return total
