"""`config.json`: what a run was asked to do, what it chose, and what it ran on."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError
from fnqlora.io import files

FORMAT = 3  # See `_migrated`. Format 1 also lacks some settings, and the fields below that have defaults for it.
OF_THE_ROWS = (
    *("max_length", "overlong", "prompt", "completion", "shape", "train_on_all", "skip_bad_rows", "ignore"),
    *("image", "processor_kwargs"),
)
NAME = "config.json"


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
    held_out_since: int = 0  # Earlier evaluations were of another set, or by another metric.
    common: list[str] = dataclasses.field(default_factory=list)  # see `Stats.common`
    shapes: list[str] = dataclasses.field(default_factory=list)  # that the rows were read as
    revision: str | None = None  # the commit of a hub model
    identity: str | None = None  # tells it from an earlier run at the same path
    adapter_step: int | None = None  # the best, which `adapter/` holds if the run has metrics or ran out of patience
    longest_reply: int = 0  # the most targets in an example of a conversation
    metrics: dict[str, str] = dataclasses.field(default_factory=dict)  # by name, what tells each from others
    labels: list[str] = dataclasses.field(default_factory=list)  # the training replies, if they are few and short
    classifies: bool = False  # whether those repeat
    images: dict[str, Any] | None = None  # their `columns` and their placing. None if no row has one.
    reads: Kind | None = None  # what the objective read the rows as
    teacher_revision: str | None = None
    sampled: bool = False  # whether it trained on replies of its own

    @property
    def headline(self) -> str:
        """The held-out figure that says which step is the best."""
        return next(iter(self.metrics), "reward" if "grpo" in self.fixed else "loss")

    @property
    def notes(self) -> dict[str, Any]:
        """What its adapter carries, so that it is used as it was trained. No path is among them."""
        sources = [self.settings["data"] | source for source in self.settings["data"].get("sources") or [{}]]
        data = sources[0] if len(sources) == 1 else self.settings["data"]
        data = data | {"processor_kwargs": next(filter(None, (x.get("processor_kwargs") for x in sources)), None)}
        system, tools = self.common or ("", "")
        return {
            "model": self.fixed.get("model"),
            "random_weights": self.settings["random_weights"],
            "quantize": self.settings["quantize"],
            "matmul": self.settings["matmul"],
            "dtype": self.fixed.get("dtype"),
            "chat": self.chat,
            **({"sampled": True} if self.sampled else {}),  # after the template's own generation prompt
            **({"reads": self.reads} if self.reads not in (None, "examples", "pairs") else {}),
            "system": system,
            "tools": json.loads(tools or "null"),
            "prompts": list(dict.fromkeys(source["prompt"] for source in sources)),
            "longest_reply": self.longest_reply,
            **({"labels": self.labels} if self.classifies else {}),  # Replies that do not repeat are private.
            **({} if self.images is None else {"images": self.images}),
            "shapes": self.shapes or [data["shape"]],
            "data": {name: data[name] for name in OF_THE_ROWS if name in data},
        }


def read(path: Path) -> Record | None:
    """None if there is no such file, or it is something else's, such as a model's."""
    try:
        stored = json.loads(path.read_bytes())
        if "settings" not in stored:
            return None
        if (version := int(stored.pop("format"))) <= FORMAT:
            return _migrated(stored, version, path.parent)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is damaged: {error}. Restore it from a copy.") from error
    raise UserError(f"{path} has the newer format {version}; this fnqlora reads {FORMAT}. Upgrade fnqlora.")


def in_file(path: Path) -> Record | None:
    """Of a file of settings, which may be YAML instead."""
    with contextlib.suppress(UserError):  # It is no JSON.
        return read(path) if path.suffix == ".json" else None
    return None


def _migrated(stored: dict[str, Any], version: int, folder: Path) -> Record:
    """From what any release stored."""
    if stored["settings"].get("compile") == "auto":  # which never compiled
        stored["settings"]["compile"] = "off"
    stored["settings"].setdefault("metric", [])
    for values in filter(None, (stored["settings"], stored.get("defining"))):
        values.setdefault("matmul", "float")
        values.get("lora", {}).setdefault("vision", False)
    if "grpo" in stored.get("defining", {}):
        stored["sampled"] = True
        stored["defining"]["grpo"] = {"tools": [], "environment": None} | stored["defining"]["grpo"]
    if version < 3 and "data" in stored["settings"] and not stored.get("from_python"):
        # Its rows were read and split by other rules, and its adapter was started on any base.
        stored["settings"]["data"]["format_2_fingerprints"] = _fingerprints(stored, folder)
        stored["settings"]["lora"]["allow_other_base"] = bool(stored["settings"]["lora"].get("init_from"))
    return Record(**{"fixed": stored.pop("defining", {}), "steps": 0, "chat": False} | stored)


def _fingerprints(stored: dict[str, Any], folder: Path) -> list[str]:
    """Format 1 has none of the held-out set, and a sweep has those of its runs."""
    if of_training := stored.get("defining", {}).get("data"):
        return [of_training, stored["held_out"] or ""] if "held_out" in stored else [of_training]
    runs = filter(None, map(read, sorted(folder.glob(f"*/{NAME}"))))
    return next((run.settings["data"].get("format_2_fingerprints", []) for run in runs), [])


def write(path: Path, record: Record) -> None:
    stored = {"defining" if name == "fixed" else name: value for name, value in dataclasses.asdict(record).items()}
    files.write_json(path, stored | {"format": FORMAT})


def of(folder: Path) -> Record | None:
    """Of a run, or of the run whose adapter this is."""
    saved = read(folder / NAME)
    return read(folder.resolve().parent / NAME) if saved is None and folder.resolve().name == "adapter" else saved


def notes_of(folder: Path) -> dict[str, Any]:
    """How a run or an adapter was trained, as far as that is known."""
    return saved.notes if (saved := of(folder)) else files.read_notes(folder)


def kind_of_rows(notes: dict[str, Any]) -> Kind | None:
    """What to read data for, to score what has these notes. A GRPO run's rows may be bare prompts."""
    return notes.get("reads") or ("prompts" if notes.get("sampled") else None)
