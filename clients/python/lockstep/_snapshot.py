"""The tensors of one update, which must be finite and must stay as they are while they are sent."""

import copy
from collections.abc import Collection, Container, Iterable, Iterator
from typing import Any, TypeVar

from lockstep import _ranks, _tensors
from lockstep._errors import InvalidRequestError, LockstepError

Item = TypeVar("Item")

_NAMES_SHOWN = 8


class Snapshot:
    """Nothing is copied. A checksum of each tensor, taken before and after, shows a change.

    With DTensors each rank checks its own shards, and every rank must make the same calls. The
    ranks in `senders` then send the gathered tensors, each through its own client.
    """

    def __init__(self, pairs: list[tuple[str, Any]], senders: Collection[int] = (0,)) -> None:
        self._watched, self.senders = pairs, senders
        self._start_reading(pairs)
        self._checksums = [_tensors.checksum(tensor) for _, tensor in pairs]
        self.sharded = any(_tensors.is_sharded(tensor) for _, tensor in pairs)

    def _start_reading(self, pairs: list[tuple[str, Any]]) -> None:
        self._pairs = pairs
        self.infos = [_tensors.describe(*pair) for pair in pairs]
        self.tensors = (_tensors.whole(tensor) for _, tensor in pairs)
        self._changed: list[str] | None = None

    def checksums(self) -> dict[str, tuple[int, ...]]:
        """Of each tensor as it was at first: one for each rank's shard."""
        every = _ranks.gather(self._checksums) if self.sharded else [self._checksums]
        names = (name for name, _ in self._watched)
        return dict(zip(names, zip(*every, strict=True), strict=True))

    def only(self, names: Container[str]) -> "Snapshot":
        """One that reads just these tensors. It still fails if any of the others changes."""
        part = copy.copy(self)
        part._start_reading([pair for pair in self._watched if pair[0] in names])
        return part

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return iter(self._pairs)

    def require_finite(self) -> None:
        own = [name for name, tensor in self._pairs if not _tensors.is_finite(tensor)]
        if names := self._on_any_rank(own):
            raise InvalidRequestError(
                f"the weights are unchanged: NaN or infinity in {_listed(names)}",
                "INVALID_ARGUMENT",
            )

    def finish(self) -> list[str]:
        """Ends the reading, and names the tensors that changed during it. It may be repeated."""
        if self._changed is None:
            for _ in self.tensors:  # The other ranks are waiting in these gathers.
                pass
            pairs = zip(self._watched, self._checksums, strict=True)
            own = [name for (name, tensor), old in pairs if _tensors.checksum(tensor) != old]
            self._changed = self._on_any_rank(own)
        return self._changed

    def require_unchanged(self) -> None:
        if names := self.finish():
            raise LockstepError(
                f"{_listed(names)} changed during update_weights, so the update was abandoned. "
                "Send the weights again, and let the call return before the optimizer steps",
                "ABORTED",
            )

    def guarded(self, parts: Iterable[Item]) -> Iterator[Item]:
        """Withholds the last of these copies until the check, since it completes the update."""
        held: list[Item] = []
        for part in parts:
            if held:
                yield held.pop()
            held.append(part)
        self.require_unchanged()
        yield from held

    def _on_any_rank(self, own: list[str]) -> list[str]:
        every = _ranks.gather(own) if self.sharded else [own]
        return list(dict.fromkeys(name for names in every for name in names))


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
