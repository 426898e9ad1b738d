"""What a reader is asked, and how it opens a file."""

import gzip
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

CHUNK = 1 << 18

PlacedRows = Iterator[tuple[str, Any]]


class ReadOptions(NamedTuple):
    headers: Sequence[Collection[str]]  # the columns that each possible shape needs
    encoding: str | None
    note: Callable[[str], None]  # tells the user something about the file

    def fit(self, names: Collection[str]) -> Collection[str]:
        """The most columns that one shape needs and finds among `names`, or none."""
        return max((needs for needs in self.headers if all(name in names for name in needs)), key=len, default=())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")
