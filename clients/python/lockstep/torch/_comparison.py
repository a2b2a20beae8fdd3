"""What a trainer finds when it compares its log-probs with the rollout's, and the error for it."""

import dataclasses
from typing import Self

from torch import nn

from lockstep import _ranks, mismatch
from lockstep._client import Client
from lockstep.torch._difference import first_difference
from lockstep.torch._served import reshard

_NO_DIFFERENCE = (
    "Every value agrees up to the logits when that sequence runs alone and without gradients. So "
    "the difference needs the batch, its padding or training mode, or it came after the logits, or "
    "it did not repeat."
)


@dataclasses.dataclass(frozen=True)
class Token:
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
    first: Token | None = None

    def __add__(self, other: Self) -> "Comparison":
        return Comparison(
            self.tokens + other.tokens,
            self.differing + other.differing,
            self.k3_kl + other.k3_kl,
            self.first or other.first,
        )

    def __str__(self) -> str:
        first = f" The first is {self.first.description}." if self.first else ""
        return (
            f"{self.differing} of {self.tokens} sampled tokens have other log-probs in the trainer "
            f"than in the rollout.{first}"
        )

    def metrics(self) -> dict[str, float]:
        if not self.tokens:
            return {}
        return {
            "lockstep/equal_bits": 1 - self.differing / self.tokens,
            "lockstep/k3_kl": self.k3_kl / self.tokens,
        }

    def require_equal(self, model: nn.Module, client: Client, causes: str) -> None:
        """Every rank must call this, since an error's message takes a forward pass."""
        if self.first:
            raise mismatch.MismatchError(f"{self} {_origin(self.first, model, client)} {causes}")


def _origin(token: Token, model: nn.Module, client: Client) -> str:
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
