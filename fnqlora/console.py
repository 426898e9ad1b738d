"""What the user sees: bars on a terminal, plain lines elsewhere, and never a control code."""

import contextlib
import dataclasses
import re
import sys
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")  # The last two reorder text.


@dataclasses.dataclass(frozen=True)
class Console:
    quiet: bool = False  # on every rank but the first
    spell: Callable[[str], str] = str  # rewrites the arguments that a message names, as the command line does

    def show(self, *lines: str) -> None:
        """For a user's or a model's text, which is not respelled."""
        if not self.quiet:
            print(printable("\n".join(lines)), flush=True)

    def say(self, *lines: str) -> None:
        self.show(*map(self.spell, lines))

    def warn(self, message: str) -> None:
        if not self.quiet:
            print(f"Warning: {printable(self.spell(message))}", file=sys.stderr, flush=True)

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


def printable(text: str) -> str:
    """Escapes what a terminal would obey, and what it cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def format_bytes(count: float) -> str:
    power = min(3, max(0, int(count).bit_length() - 1) // 10)
    return f"{count / 1024**power:.{min(power, 2)}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"
