"""What the user sees: bars on a terminal, plain lines elsewhere, and only from rank 0."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fnqlora.sharding import world


def say(*lines: str) -> None:
    if world.rank() == 0:
        print(*lines, sep="\n", flush=True)


def warn(message: str) -> None:
    if world.rank() == 0:
        print(f"Warning: {message}", file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """A model's or a user's text, without the control characters that a terminal would obey."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


@contextlib.contextmanager
def counting(label: str, total: int) -> Iterator[Callable[..., None]]:
    """A bar that vanishes when done, and the function that advances it."""
    with _bar(transient=True) as bar:
        task = bar.add_task(label, total=total, status="")
        yield lambda count=1: bar.advance(task, count)


@contextlib.contextmanager
def training(start: int, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """The function that shows each step's row of metrics."""
    recent: list[dict[str, Any]] = []
    every = max(1, steps // 1000)

    def show(row: dict[str, Any]) -> None:
        recent[:] = [*recent[-19:], row] if row["step"] != start + 2 else [row]  # the first step warms up
        seconds = sum(r["seconds"] for r in recent)
        left = datetime.timedelta(seconds=round(seconds / len(recent) * (steps - row["step"])))
        speed = sum(r["tokens"] for r in recent) / seconds
        status = f"loss {row['loss']:.4f}  {speed:,.0f} tokens/s  {left} left"
        bar.update(task, completed=row["step"], status=status)
        if bar.disable and (row["step"] % every == 0 or row["step"] == steps):
            say(f"step {row['step']}/{steps}  {status}")

    with _bar(transient=False) as bar:
        task = bar.add_task("Training", total=steps, completed=start, status="")
        yield show


def _bar(transient: bool) -> Progress:
    columns = "{task.description}", BarColumn(24), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
    hidden = world.rank() != 0 or not sys.stdout.isatty()
    return Progress(*columns, transient=transient, disable=hidden, refresh_per_second=2)
