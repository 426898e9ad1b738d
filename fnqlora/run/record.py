"""`config.json`: what a run was asked to do, what it chose, and what it ran on."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any

from fnqlora.errors import UserError
from fnqlora.run.config import TrainConfig, as_flags, from_json

FORMAT = 1
NAME, SWEEP = "config.json", "sweep.json"


@dataclasses.dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # the flags
    defining: dict[str, Any]  # all that the result depends on but the run's length, data and model as hashes
    chosen: dict[str, Any]  # the layout, and the values of the flags that were left to the planner
    steps: int
    chat: bool  # whether the data went through a chat template
    finished: bool = False
    format: int = FORMAT


def read(folder: Path) -> Record | None:
    """The record of the run in `folder`, if it holds one."""
    stored = _read(folder / NAME)
    return None if stored is None else Record(**stored)


def resumed_flags(folder: Path, kind: Any) -> Any:
    """The stored flags of a run or a sweep, less a layout that was meant for another number of ranks."""
    stored = _read(folder / (NAME if kind is TrainConfig else SWEEP))
    if stored is None:
        return None
    config = dataclasses.replace(from_json(stored["settings"], kind), profile=False)
    if stored["chosen"]["ranks"] != int(os.environ.get("WORLD_SIZE", 1)):
        placement = dataclasses.replace(config.placement, shard=None, replicate=None)
        config = dataclasses.replace(config, placement=placement)
    return config


def check_same(folder: Path, saved: Record, defining: dict[str, Any], settings: dict[str, Any]) -> None:
    """Refuse to continue a run with anything that would change its result."""
    was, now = as_flags(saved.defining), as_flags(json.loads(json.dumps(defining)))
    flags_were, flags_now = as_flags(saved.settings), as_flags(json.loads(json.dumps(settings)))
    differences = []
    for flag in was:
        if was[flag] == now[flag]:
            continue
        if flag not in ("--model", "--data", "--lora.init-from"):
            differences.append(f"{flag} was {was[flag]}, now {now[flag]}")
            continue
        related = [f for f in flags_were if f.startswith(flag) and flags_were[f] != flags_now[f]]
        detail = ", ".join(f"{f} was {flags_were[f]}, now {flags_now[f]}" for f in related)
        differences.append(f"the contents of {flag} differ" + (f" ({detail})" if detail else ""))
    if differences:
        raise UserError(
            f"{folder} cannot be resumed like this: {'; '.join(differences)}. Nothing was changed. "
            "Resume with the original settings, or pass a new --out."
        )


def _read(path: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(path.read_bytes())
        version = int(stored["format"]) if "settings" in stored else None
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    if version is not None and version > FORMAT:
        raise UserError(f"{path} has the newer format {version}; this fnqlora reads {FORMAT}. Upgrade fnqlora.")
    return None if version is None else stored
