"""`metrics.jsonl`, and the optional services that get the same rows."""

import contextlib
import importlib.util
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fnqlora import checksums
from fnqlora.errors import UserError
from fnqlora.io import files

NAME = "metrics.jsonl"
OWN = ("step", "seconds", "peak_memory_bytes", "peak_reserved_bytes")  # what the loop adds to a step's metrics
Row = dict[str, Any]


def read(folder: Path) -> list[Row]:
    """The rows, less a last one that a crash cut short."""
    rows = []
    with contextlib.suppress(FileNotFoundError):
        for line in (folder / NAME).read_bytes().splitlines():
            with contextlib.suppress(ValueError):
                rows.append(json.loads(line))
    return rows


def check_installed(sinks: Sequence[str]) -> None:
    for sink in sinks:
        if importlib.util.find_spec(sink) is None:
            raise UserError(f"`log_to={sink!r}` needs that package. Run: pip install {sink}")


@contextlib.contextmanager
def logger(
    folder: Path, resumed: int, sinks: Sequence[str], settings: Row, first: bool
) -> Iterator[Callable[[Row], None]]:
    """The function that logs a row, on the first rank. Rows after the step `resumed` are dropped: they come again."""
    if not first:
        yield lambda row: None
        return
    kept = [row for row in read(folder) if row["step"] <= resumed] if resumed else []
    files.write_text(folder / NAME, "".join(json.dumps(row) + "\n" for row in kept))
    with contextlib.ExitStack() as stack:
        writers = [stack.enter_context(_SINKS[sink](folder, resumed, settings)) for sink in sinks]

        def log(row: Row) -> None:
            finite = {name: value if math.isfinite(value) else None for name, value in row.items()}
            with (folder / NAME).open("a") as stream:
                stream.write(json.dumps(finite) + "\n")
            for write in writers:
                write(row)

        yield log


@contextlib.contextmanager
def _tensorboard(folder: Path, resumed: int, settings: Row) -> Iterator[Callable[[Row], None]]:
    from torch.utils.tensorboard import SummaryWriter

    def write(row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with SummaryWriter(str(folder / "tensorboard"), purge_step=resumed + 1 if resumed else 0) as writer:
        yield write


@contextlib.contextmanager
def _wandb(folder: Path, resumed: int, settings: Row) -> Iterator[Callable[[Row], None]]:
    import wandb

    identity = checksums.of_bytes([bytes(folder.resolve())])[:16]
    with wandb.init(name=folder.name, id=identity, resume="allow", dir=folder, config=settings) as run:
        run.define_metric("*", step_metric="step")
        yield run.log


_SINKS = {"tensorboard": _tensorboard, "wandb": _wandb}
