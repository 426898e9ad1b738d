"""`metrics.jsonl`, and the optional services that get the same rows."""

import contextlib
import functools
import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fnqlora import checksums
from fnqlora.console import Console
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.runs.record import Record

NAME, SAMPLES = "metrics.jsonl", "samples.jsonl"
OWN = ("step", "seconds", "peak_memory_bytes", "peak_reserved_bytes")  # what the loop adds to a step's metrics
Row = dict[str, Any]


def read(folder: Path, name: str = NAME) -> list[Row]:
    """The rows, less a last one that a crash cut short."""
    rows = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / name).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return rows


def check_installed(sinks: Sequence[str]) -> None:
    for sink in sinks:
        if importlib.util.find_spec(sink) is None:
            raise UserError(f"`log_to={sink!r}` needs that package. Run: pip install {sink}")


@contextlib.contextmanager
def logger(
    folder: Path, resumed: int, sinks: Sequence[str], record: Record, console: Console
) -> Iterator[Callable[[Row], None]]:
    """The function that logs a row, and never raises. Rows after the step `resumed` are dropped: they come again."""
    file = _File(folder / NAME, resumed, console)
    writers: dict[str, Callable[[Row], None]] = {}

    def log(row: Row) -> None:
        file.add({name: value if math.isfinite(value) else None for name, value in row.items()})
        for sink in list(writers):
            with console.attempting(f"Logging to {sink}"):
                write = writers.pop(sink)
                write(row)
                writers[sink] = write

    stack = contextlib.ExitStack()
    try:
        for sink in sinks:
            with console.attempting(f"Logging to {sink}"):
                writers[sink] = stack.enter_context(_SINKS[sink](folder, resumed, record))
        yield log
    finally:
        file.flush()
        with console.attempting("Closing a log"):
            stack.close()


def sample_logger(folder: Path, resumed: int, console: Console) -> Callable[[int, Sequence[Row]], None]:
    """The function that logs a step's sampled replies. Their file is made with the first."""
    file = functools.cache(lambda: _File(folder / SAMPLES, resumed, console))

    def log(step: int, rows: Sequence[Row]) -> None:
        for row in rows:
            file().add({"step": step} | row)

    return log


class _File:
    """Rows that cannot be written wait in memory, and are tried again with the next."""

    def __init__(self, path: Path, resumed: int, console: Console) -> None:
        self._path, self._console, self._warned = path, console, False
        kept = [row for row in read(path.parent, path.name) if row["step"] <= resumed] if resumed else []
        self._waiting = [json.dumps(row) + "\n" for row in kept]
        self._length: int | None = None  # of the whole rows in the file. None until it has been written anew.
        self.flush()

    def add(self, row: Row) -> None:
        self._waiting.append(json.dumps(row) + "\n")
        self.flush()

    def flush(self) -> None:
        text = "".join(self._waiting)  # ASCII
        try:
            if self._length is None:
                files.write_text(self._path, text)
            else:
                with self._path.open("a", newline="") as stream:
                    if stream.tell() > self._length:  # half a row, from a write that failed
                        stream.truncate(self._length)
                    stream.write(text)
            self._waiting, self._length = [], (self._length or 0) + len(text)
        except (OSError, UserError) as error:
            if not self._warned:
                cause = error.__cause__ or error
                self._console.warn(f"{self._path} cannot be written ({cause}). Training goes on, and its rows wait.")
            self._warned = True


@contextlib.contextmanager
def _tensorboard(folder: Path, resumed: int, record: Record) -> Iterator[Callable[[Row], None]]:
    from torch.utils.tensorboard import SummaryWriter

    def write(row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with SummaryWriter(str(folder / "tensorboard"), purge_step=resumed + 1 if resumed else 0) as writer:
        yield write


@contextlib.contextmanager
def _wandb(folder: Path, resumed: int, record: Record) -> Iterator[Callable[[Row], None]]:
    import wandb

    identity = record.identity or checksums.of_bytes([bytes(folder.resolve())])[:16]  # as format 1 had it
    with wandb.init(name=folder.name, id=identity, resume="allow", dir=folder, config=record.settings) as run:
        run.define_metric("*", step_metric="step")
        yield run.log


_SINKS = {"tensorboard": _tensorboard, "wandb": _wandb}
