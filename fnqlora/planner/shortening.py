"""What a lower `max_length` would make of a run's data."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from fnqlora.data import Dataset
from fnqlora.planner.workload import Workload, lengths_of

_ROUND = 64  # Where any length would do, it is a multiple of this.


class Shortened(NamedTuple):
    workload: Workload
    settings: dict[str, Any]
    cost: str  # in words
    exact: bool  # Otherwise the workload is the worst that the settings can give.


def max_lengths(workload: Workload) -> list[int]:
    """Those that change the data and leave some of it, in rising order."""
    longest = [lengths_of(part).max(1) for part in _parts(workload)]
    highest = max(int(lengths.max()) for lengths in longest)
    if not isinstance(workload.data, Dataset) or _has_text(workload):
        return list(range(_ROUND, highest, _ROUND))
    lowest = max(2, *(int(lengths.min()) for lengths in longest))
    return [length for length in np.unique(np.concatenate(longest)).tolist() if lowest <= length < highest]


def shorten(workload: Workload, max_length: int) -> Shortened:
    data, held_out = workload.data, workload.held_out
    cutting = {"max_length": max_length}
    dropping = cutting | {"overlong": "drop"}
    if not isinstance(data, Dataset):
        assumed = dataclasses.replace(workload, data=np.minimum(data, max_length))
        return Shortened(assumed, cutting, "if examples are shorter", exact=True)

    full = np.full((workload.batch_size, len(data[0])), max_length)
    worst = dataclasses.replace(workload, data=full, held_out=None if held_out is None else full)
    if _has_text(workload) and _shapes(workload) == {"text"}:
        return Shortened(worst, cutting, "splitting the text into shorter windows", exact=False)
    if _has_text(workload):
        return Shortened(worst, dropping, "dropping longer examples and splitting text finer", exact=False)

    parts = [part for part in _parts(workload) if isinstance(part, Dataset)]
    kept = [part.select(np.flatnonzero(lengths_of(part).max(1) <= max_length)) for part in parts]
    count = sum(map(len, parts))
    cost = f"dropping {count - sum(map(len, kept)):,} of {count:,} {'pairs' if data.holds_pairs else 'examples'}"
    if len(data.stats.sources) > 1:  # A mixture would be drawn again.
        return Shortened(worst, dropping, cost, exact=False)
    fewer = dataclasses.replace(workload, data=kept[0], held_out=None if held_out is None else kept[1])
    return Shortened(fewer, dropping, cost, exact=True)


def _parts(workload: Workload) -> list[Dataset | np.ndarray]:
    return [part for part in (workload.data, workload.held_out) if part is not None]


def _shapes(workload: Workload) -> set[str]:
    return {shape for part in _parts(workload) if isinstance(part, Dataset) for shape in part.stats.shapes}


def _has_text(workload: Workload) -> bool:
    return "text" in _shapes(workload)
