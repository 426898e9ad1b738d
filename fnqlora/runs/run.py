"""A run's folder. Every rank may read it, and the first writes."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from fnqlora import settings
from fnqlora.console import Console
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.ops.ranks import ALONE, Ranks
from fnqlora.runs import checkpoint, metrics, record, scores
from fnqlora.runs.scores import Scores

_LOCK = ".lock"


class Request(NamedTuple):
    """The settings that a run was started with, as its record and its report show them."""

    settings: dict[str, Any]
    defaults: dict[str, Any]
    given: tuple[str, ...] | None = None  # the dotted names that flags or a file set. None is a call from Python.


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    console: Console = dataclasses.field(default_factory=Console)
    ranks: Ranks = ALONE
    claimed: bool = False

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def adapter(self) -> Path:
        return self.path / "adapter"

    @property
    def tokenizer(self) -> Path:
        return self.path / "tokenizer"

    @property
    def held_out(self) -> Path:
        """The tokens of a held-out set that no file holds."""
        return self.path / "held_out.jsonl"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    def read(self) -> record.Record | None:
        return record.read(self.path / record.NAME)

    def write(self, new: record.Record) -> None:
        if self.ranks.is_main:
            record.write(self.path / record.NAME, new)

    def logger(
        self, resumed: int, sinks: Sequence[str], saved: record.Record
    ) -> contextlib.AbstractContextManager[Callable[[metrics.Row], None]]:
        if not self.ranks.is_main:
            return contextlib.nullcontext(lambda row: None)
        return metrics.logger(self.path, resumed, sinks, saved, self.console)

    def sample_logger(self, resumed: int) -> Callable[[int, Sequence[metrics.Row]], None]:
        if not self.ranks.is_main:
            return lambda step, rows: None
        return metrics.sample_logger(self.path, resumed, self.console)

    def scores(self) -> Scores:
        return scores.read(self.path)

    def summary(self, saved: record.Record, step: int | None = None) -> dict[str, Any]:
        """For a model card: the settings, and the held-out result at a step, by default the last. It has no path."""
        rows, fixed = metrics.read(self.path), settings.flatten(saved.fixed)
        step = max((row["step"] for row in rows), default=saved.steps) if step is None else step
        shown = {name: value for name, value in fixed.items() if not _is_a_checksum(name) and value not in (None, [])}
        found = self.scores()
        scored = [row for number, row in found.rows.items() if number <= step]
        held_out = [[row["step"], row[f"eval_{found.headline}"]] for row in (*scored[:1], *scored[1:][-1:])]
        return {"step": step, "settings": shown, "held_out": {found.headline: held_out}}

    def best_checkpoint(self, found: Scores) -> int | None:
        """Not the best step only if that one's checkpoint could not be written, or was lost."""
        return found.best(checkpoint.steps(self.checkpoints))

    def default_step(self, saved: record.Record) -> int | None:
        """The best, if the run has metrics or ran out of patience. None is the last."""
        found = self.scores()
        is_best = saved.metrics or found.is_out_of_patience(saved.settings.get("patience"))
        return self.best_checkpoint(found) if is_best else None

    @contextlib.contextmanager
    def claim(self, resume: bool, marker: str = record.NAME) -> Iterator["Run"]:
        """Lock the folder against other processes. It must be empty, or with `resume` hold the file `marker`."""
        with contextlib.ExitStack() as stack:
            refusal = None
            try:
                if self.ranks.is_main and not self.claimed:
                    stack.enter_context(_locked(self.path, resume, marker))
            except UserError as error:
                refusal = error
            if refusal := self.ranks.broadcast(refusal):
                raise refusal
            yield dataclasses.replace(self, claimed=True)


def _is_a_checksum(name: str) -> bool:
    """Among the fixed values."""
    return name in ("model", "data", "lora.init_from") or name.startswith("arguments.")


@contextlib.contextmanager
def _locked(path: Path, resume: bool, marker: str) -> Iterator[None]:
    try:
        if path.is_dir() and _contents(path) and record.read(path / marker) is None:
            raise UserError(f"{path} holds other files, and is never overwritten. Pass another `out`.")
        path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path / _LOCK, blocking=False)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is training in {path}. Wait for it, or pass another `out`.") from None
    except OSError as error:
        raise UserError(f"The run's folder cannot be made: {error}. Pass another `out`.") from error
    try:
        if not resume and _contents(path):
            raise UserError(f"{path} holds another run. Pass `resume=True` to continue it, or another `out`.")
        yield
    finally:
        unused = not _contents(path)
        lock.release()
        if unused:  # bad input leaves nothing behind
            with contextlib.suppress(OSError):
                (path / _LOCK).unlink(missing_ok=True)
                path.rmdir()


def _contents(path: Path) -> list[Path]:
    return [p for p in path.iterdir() if p.name != _LOCK and not p.name.startswith(files.PARTIAL)]
