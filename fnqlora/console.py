"""What the user sees: bars on a terminal, plain lines elsewhere, and never a control code."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from fnqlora.errors import escape


@dataclasses.dataclass(frozen=True)
class Console:
    quiet: bool = False  # on every rank but the first
    spell: Callable[[str], str] = str  # rewrites the arguments that a message names, as the command line does
    expendable: bool = False  # whether a full disk or a closed pipe is passed over, as it is while training

    def show(self, *lines: str) -> None:
        """For a user's or a model's text, which is not respelled."""
        self.write("\n".join(lines) + "\n")

    def write(self, text: str) -> None:
        """Likewise, without ending the line."""
        self._print(text, sys.stdout)

    def write_aside(self, text: str) -> None:
        """Likewise, for what is no part of a command's result."""
        self._print(text, sys.stderr)

    def say(self, *lines: str) -> None:
        self.show(*map(self.spell, lines))

    def warn(self, message: str) -> None:
        self._print(f"Warning: {self.spell(message)}\n", sys.stderr)

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """For what is not worth a run: its failure is a warning."""
        try:
            yield
        except Exception as error:
            self.warn(f"{what} failed, and the run does without it: {error}")

    def bar(self, transient: bool) -> Progress:
        """Its tasks have the field `status`."""
        columns = "{task.description}", BarColumn(24), MofNCompleteColumn(), TextColumn("{task.fields[status]}")
        hidden = self.quiet or not sys.stdout.isatty()
        return Progress(*columns, transient=transient, disable=hidden, refresh_per_second=2)

    @contextlib.contextmanager
    def counting(self, label: str, total: int | None) -> Iterator[Callable[..., None]]:
        """A bar that vanishes when done, and the function that advances it."""
        with self.bar(transient=True) as bar:
            task = bar.add_task(label, total=total, status="")
            yield lambda count=1: bar.advance(task, count)

    @contextlib.contextmanager
    def reporting(self, label: str, total: int) -> Iterator[Callable[[], None]]:
        """`counting` for long work. Off a terminal it prints a line for each tenth."""
        counts = itertools.count(1)
        with self.counting(label, total) as advance:

            def step() -> None:
                advance()
                if (count := next(counts)) * 10 % total < 10 and not sys.stdout.isatty():
                    self.show(f"{label}: {count:,}/{total:,}")

            yield step

    def _print(self, text: str, stream: TextIO) -> None:
        if not self.quiet:
            with contextlib.suppress(*[OSError] * self.expendable):
                print(printable(text), end="", file=stream, flush=True)


def printable(text: str) -> str:
    """Escapes what a terminal would obey, and what it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    return escape(text).encode(encoding, "backslashreplace").decode(encoding)


def format_bytes(count: float) -> str:
    power = min(3, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.{min(power, 2)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
