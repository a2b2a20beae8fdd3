"""How far a trainer's log-probs and routes are from the rollout's."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray


class MismatchError(RuntimeError):
    """A trainer's log-probs differ from the rollout's, under the weights that sampled it."""


@dataclasses.dataclass(frozen=True, eq=False)
class Mismatch:
    gaps: NDArray[np.float64]  # the trainer's log-prob less the rollout's, for each token
    equal_bits: float  # the share of tokens
    # For each MoE layer, the share of the rollout's chosen experts that the trainer did not choose.
    router_disagreement: NDArray[np.float64] | None

    @property
    def k3_kl(self) -> float:
        """Schulman's estimate of KL(rollout || trainer): the mean of r - 1 - log r."""
        return float(np.mean(np.expm1(self.gaps) - self.gaps))

    @property
    def mean_gap(self) -> float:
        return float(np.abs(self.gaps).mean())

    @property
    def largest_gap(self) -> float:
        return float(np.abs(self.gaps).max())


def measure(
    rollout_logprobs: Iterable[Any],
    trainer_logprobs: Iterable[Any],
    rollout_routes: Iterable[Any] | None = None,
    trainer_routes: Iterable[Any] | None = None,
) -> Mismatch:
    """Each argument has one array or tensor a sequence, with no padding."""
    rollout, trainer = _joined("logprobs", rollout_logprobs, trainer_logprobs, np.float32)
    equal = float(np.mean(rollout.view(np.uint32) == trainer.view(np.uint32)))
    gaps = trainer.astype(np.float64) - rollout
    if rollout_routes is None and trainer_routes is None:
        return Mismatch(gaps, equal, None)
    if rollout_routes is None or trainer_routes is None:
        raise ValueError("give the routes of both sides, or of neither")
    rollout, trainer = _joined("routes", rollout_routes, trainer_routes, np.int32)
    agreed = (rollout[..., None] == trainer[..., None, :]).any(-1)
    return Mismatch(gaps, equal, 1 - agreed.mean((0, 2)))


def _joined(what: str, rollout: Iterable[Any], trainer: Iterable[Any], dtype: Any) -> list[Any]:
    def array(values: Any) -> Any:
        if hasattr(values, "detach"):
            values = values.detach().cpu().float()
        return np.atleast_1d(np.asarray(values).astype(dtype))

    sides = [[array(each) for each in side] for side in (rollout, trainer)]
    if len(sides[0]) != len(sides[1]):
        raise ValueError(f"{what}: {len(sides[0])} sequences against {len(sides[1])}")
    for i, (first, second) in enumerate(zip(*sides, strict=True)):
        if first.shape != second.shape:
            raise ValueError(f"{what}[{i}]: the shape {first.shape} against {second.shape}")
    if not any(each.size for each in sides[0]):
        raise ValueError(f"{what}: there are no tokens")
    return [np.concatenate(side) for side in sides]


def table(results: Mapping[str, Mismatch]) -> str:
    """In Markdown, with a second table by layer if there are routes."""
    rows = [["Trainer", "k3 KL", "Mean gap", "Largest gap", "Equal bits", "Routes that differ"]]
    layers = {}
    for name, result in results.items():
        gaps = [f"{gap:.2g}" for gap in (result.k3_kl, result.mean_gap, result.largest_gap)]
        routes = result.router_disagreement
        share = "" if routes is None else _percent(routes.mean())
        rows.append([name, *gaps, _percent(result.equal_bits), share])
        if routes is not None:
            layers[name] = map(_percent, routes)
    if not layers:
        return _markdown([row[:-1] for row in rows])
    by_layer = [[str(i), *shares] for i, shares in enumerate(zip(*layers.values(), strict=True))]
    return f"{_markdown(rows)}\n\n{_markdown([['MoE layer', *layers], *by_layer])}"


def _percent(share: float) -> str:
    """Only none reads as 0%, and only all as 100%."""
    return f"{share:.0%}" if share in (0, 1) else f"{min(max(share, 1e-4), 1 - 1e-4):.2%}"


def _markdown(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def plot(results: Mapping[str, Mismatch], path: str | os.PathLike[str]) -> None:
    """Plots the tail of the gaps, and the routers' disagreement by layer. It needs matplotlib."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    tail, layers = figure.subplots(1, 2)
    sizes = np.logspace(-7, 1, 200)
    for name, result in results.items():
        above = 1 - np.searchsorted(np.sort(np.abs(result.gaps)), sizes, "right") / result.gaps.size
        [line] = tail.semilogx(sizes, 100 * above, label=name)
        if result.router_disagreement is not None:
            layers.plot(100 * result.router_disagreement, "o-", color=line.get_color())
    tail.set(xlabel="Log-prob gap", ylabel="Tokens with a larger gap (%)")
    tail.legend()
    layers.set(xlabel="MoE layer", ylabel="Routes that differ (%)")
    layers.locator_params(axis="x", integer=True)
    figure.savefig(os.fspath(path))
