"""A sweep's folder: its runs, their order, and its winner."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fnqlora.errors import UserError
from fnqlora.runs import record, scores

NAME = "sweep.json"
AXES = {"lrs": "optim.lr", "ranks": "lora.rank", "alphas": "lora.alpha", "dropouts": "lora.dropout"}
_LEAST = {"lora.rank": 1, "lora.dropout": 0}
Point = dict[str, Any]  # a value for each setting that is swept, by its dotted name


class Result(NamedTuple):
    name: str  # of the run's folder
    value: float  # NaN if the run has diverged, or is not finished
    step: int | None


def grid(settings: Mapping[str, Any]) -> dict[str, Point]:
    """By the name of its run's folder."""
    axes = {name: dict.fromkeys(settings[axis]) for axis, name in AXES.items() if settings.get(axis)}
    points = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    return {"-".join(f"{name.partition('.')[2]}{value}" for name, value in point.items()): point for point in points}


def is_by_best(settings: Mapping[str, Any]) -> bool:
    """Otherwise a run counts at its last step. With patience it may end past its best."""
    return bool(settings.get("patience") or settings.get("metric"))


def ranking(folder: Path, settings: Mapping[str, Any]) -> list[Result]:
    """The best first."""

    def ranked(name: str) -> tuple[tuple[float, float], Result]:
        saved, found = record.read(folder / name / record.NAME), scores.read(folder / name)
        step = found.best() if is_by_best(settings) else max(found.rows, default=None)
        if step is None or not (saved and saved.finished):
            return (math.inf, math.inf), Result(name, math.nan, None)
        return found.rank(step), Result(name, found.value(step), step)

    return [result for _, result in sorted(map(ranked, grid(settings)))]


def ranked_runs(folder: Path) -> tuple[list[Result], Literal["best"] | None] | None:
    """If it is a sweep's: its ranking, and the step that its runs were ranked by."""
    if (sweep := record.read(folder / NAME)) is None:
        return None
    results = ranking(folder, sweep.settings)
    if results[0].step is None:
        raise UserError(f"No run of the sweep {folder} has finished. Continue it with fnqlora sweep `resume=True`.")
    return results, "best" if is_by_best(sweep.settings) else None


def edges(settings: Mapping[str, Any], winner: str) -> list[str]:
    """A sentence for each setting in which better may lie beyond the values that were tried."""
    points, found = grid(settings), []
    for name, value in points[winner].items():
        tried = sorted({point[name] for point in points.values()})
        if len(tried) > 1 and value in (tried[0], tried[-1]) and value != _LEAST.get(name):
            end, further = ("highest", "higher") if value == tried[-1] else ("lowest", "lower")
            found.append(
                f"The winner is at the edge of the grid: `{name}` {value} is the {end} tried. Try {further} too."
            )
    return found
