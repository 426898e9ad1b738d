"""`config.json`: what a run was asked to do, what it chose, and what it ran on."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from fnqlora.errors import UserError
from fnqlora.io import files

FORMAT = 2  # Format 1 lacks some settings, and the fields below that have defaults for it.


@dataclasses.dataclass(frozen=True)
class Record:
    settings: dict[str, Any]  # as they were asked for
    fixed: dict[str, Any]  # all that the result depends on but the run's length, with data and model as checksums
    chosen: dict[str, Any]  # the layout, and the settings that were left to the planner
    steps: int
    chat: bool  # whether the data went through a chat template
    finished: bool = False
    from_python: bool = False  # whether it was given values that no flag can name
    held_out: str | None = None  # the fingerprint of the held-out set
    held_out_since: int = 0  # Earlier evaluations were of another set.


def read(path: Path) -> Record | None:
    """None if there is no such file, or it is something else's, such as a model's."""
    try:
        stored = json.loads(path.read_bytes())
        if "settings" not in stored:
            return None
        if (version := int(stored.pop("format"))) <= FORMAT:
            return Record(**{"fixed": stored.pop("defining", {}), "steps": 0, "chat": False} | stored)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    raise UserError(f"{path} has the newer format {version}; this fnqlora reads {FORMAT}. Upgrade fnqlora.")


def write(path: Path, record: Record) -> None:
    stored = {"defining" if name == "fixed" else name: value for name, value in dataclasses.asdict(record).items()}
    files.write_json(path, stored | {"format": FORMAT})
