"""Layouts of a daemon's ranks."""

from typing import NamedTuple


class Layout(NamedTuple):
    tp: int = 1
    ep: int | None = None

    @property
    def ranks(self) -> int:
        return max(self.tp, self.ep or 1)

    @property
    def flags(self) -> list[str]:
        experts = [f"--expert-parallel-size={self.ep}"] if self.ep else []
        return [f"--tensor-parallel-size={self.tp}", *experts]

    def __str__(self) -> str:
        return f"tp{self.tp}" + (f"-ep{self.ep}" if self.ep else "")


def layouts_of(ranks: int) -> list[Layout]:
    """All that have that many ranks and exchange something, as even one rank can."""
    with_experts = [Layout(tp, ranks) for tp in range(1, ranks + 1) if ranks % tp == 0]
    return [Layout(ranks), *with_experts] if ranks > 1 else with_experts
