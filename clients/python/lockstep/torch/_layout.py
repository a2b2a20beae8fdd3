import bisect
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.torch._packing import find_sequences


class Layout:
    """Which of a batch's [rows, columns] tokens form which sequences, as the daemon saw them.

    Padding belongs to none. A sequence begins with each row and wherever `inputs`, the decoder's
    arguments, mark one. It counts its own positions from 0. This is not a dataclass, because FSDP
    casts those.
    """

    def __init__(self, tokens: Tensor, inputs: Mapping[str, Any]) -> None:
        self._runs: dict[int, Runs] = {}
        self._shape = tokens.shape[:2]
        with torch.device("cpu"):  # whatever the default is
            self._find(tokens, inputs)

    def _find(self, tokens: Tensor, inputs: Mapping[str, Any]) -> None:
        real, begins = find_sequences(self._shape, inputs)
        starts = begins.nonzero()[:, 0].tolist()
        self.lengths = [end - start for start, end in itertools.pairwise([*starts, len(real)])]
        sequences = list(enumerate(zip(starts, self.lengths, strict=True)))
        spans = [(start, n, n, i) for i, (start, n) in sequences]
        recurrences = [(start, n, -1, 0) for _, (start, n) in sequences]
        tables = torch.tensor([spans, recurrences], dtype=torch.int32).view(2, -1, 4)
        # The `sequences` of a lockstep_sequences, and of a lockstep_recurrences.
        self.spans, self.recurrences = _upload(tables, tokens.device)
        # Where each sequence begins among the packed tokens, and where the last ends: cu_seqlens.
        self.offsets = _upload(torch.tensor([*starts, len(real)], dtype=torch.int32), tokens.device)

        positions = torch.zeros(self._shape.numel(), dtype=torch.int32)
        if starts:
            positions[real] = torch.cat([torch.arange(n, dtype=torch.int32) for n in self.lengths])
        self.positions = _upload(positions, tokens.device)
        # Indices into the flattened batch, or None if there is no padding.
        self.real = None if len(real) == len(positions) else _upload(real, tokens.device)

    def indices(self) -> tuple[Tensor, ...]:
        """Of each sequence's tokens, in the flattened batch."""
        every = torch.arange(len(self.positions), device=self.positions.device)
        return torch.split(every if self.real is None else self.real, self.lengths)

    def pack(self, x: Tensor) -> Tensor:
        """From [rows, columns, width] to [tokens, width], without the padding."""
        rows = x.flatten(0, 1)
        return rows if self.real is None else rows.index_select(0, self.real)

    def unpack(self, x: Tensor) -> Tensor:
        """The inverse of `pack`. Padding gets zeros."""
        if self.real is not None:
            x = x.new_zeros(len(self.positions), x.shape[1]).index_put((self.real,), x)
        return x.view(*self._shape, x.shape[1])

    def runs(self, ratio: int = 1) -> "Runs":
        """Those of ratio 1 are the tokens."""
        if ratio not in self._runs:
            with torch.device("cpu"):
                self._runs[ratio] = Runs(self.lengths, ratio, self.positions.device)
        return self._runs[ratio]


class Runs:
    """The whole runs of `ratio` tokens in packed sequences. Each becomes one key."""

    def __init__(self, lengths: list[int], ratio: int, device: torch.device) -> None:
        self.ratio, self.longest = ratio, max(lengths, default=0)
        sizes = torch.tensor(lengths, dtype=torch.long)
        counts = sizes // ratio
        first_runs, first_tokens = counts.cumsum(0) - counts, sizes.cumsum(0) - sizes
        sequences = torch.repeat_interleave(counts)
        begins = (torch.arange(len(sequences)) - first_runs[sequences]) * ratio
        members = (first_tokens[sequences] + begins)[:, None] + torch.arange(ratio)

        # By run: its sequence, and its last token's position there.
        self.sequences = _upload(sequences.int(), device)
        self.positions = _upload((begins + ratio - 1).int(), device)
        # The packed tokens that are in a run, and where each sequence begins among them.
        self.members = _upload(members.flatten(), device)
        self.starts = _upload((first_runs * ratio).int(), device)
        self._first_runs: list[int] = first_runs.tolist()
        self._first_tokens: list[int] = first_tokens.tolist()

    def visible(self, token: int) -> range:
        """The runs of a packed token's sequence that are complete there. It asks no device."""
        sequence = bisect.bisect_right(self._first_tokens, token) - 1
        first, position = self._first_runs[sequence], token - self._first_tokens[sequence]
        return range(first, first + (position + 1) // self.ratio)


class KeySets(NamedTuple):
    """Which keys each token attends to, where all heads share them."""

    tokens: Runs
    runs: Runs  # of the distant keys
    selected: Tensor | None  # None takes every distant key that is complete
    window: int = 0  # of the recent keys


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for all the work that the GPU has queued."""
    pinned = tensor.pin_memory() if device.type == "cuda" else tensor
    return pinned.to(device, non_blocking=True)
