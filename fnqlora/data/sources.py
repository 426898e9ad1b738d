"""What the user names (files, folders, a hub dataset, a list of dicts) as sources of rows."""

import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora import checksums
from fnqlora.data.images import folders
from fnqlora.data.readers import FORMATS, arrow, read
from fnqlora.data.readers.common import PlacedRows, ReadOptions, suffix
from fnqlora.errors import UserError

HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")
KINDS = f"{', '.join(FORMATS)}, each also with .gz"
_SPLITS = dict.fromkeys(("train", "training"), "train")
_SPLITS |= dict.fromkeys(("test", "testing", "holdout", "heldout"), "test")
_SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "validation")
_FILLERS = ("of", "set", "Set")  # as in train-00000-of-00002


class DataSource(NamedTuple):
    name: str
    digest: Callable[[], str] | None  # of the content. None for rows in memory, which are not cached.
    read: Callable[[ReadOptions], PlacedRows]
    folder: Path = Path()  # that the paths of its images are relative to


def resolve(source: Any, held_out: Sequence[str] = ()) -> list[DataSource]:
    """A folder may hold another split, if that is among the paths `held_out`."""
    if isinstance(source, str | os.PathLike):
        source = [source]
    if isinstance(source, Mapping) or not isinstance(source, Iterable) or hasattr(source, "to_records"):
        kinds = "a path, several paths, a list of dicts or one split of a datasets.Dataset"
        raise UserError(f"Data is {kinds}, not {type(source).__name__}.")
    if hasattr(getattr(source, "features", None), "arrow_schema"):
        return [DataSource("the dataset", None, partial(arrow.read_dataset, source))]
    items = list(source)
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        return [found for item in items for found in _named(os.fspath(item), held_out)]
    return [DataSource("the list", None, lambda _: ((f"row {number}", row) for number, row in enumerate(items, 1)))]


def is_local(name: str) -> bool:
    path = Path(os.path.expanduser(name))
    return os.path.isdir(path.parent) or suffix(path) in FORMATS or not HUB_NAME.fullmatch(name)


def _named(name: str, held_out: Sequence[str]) -> list[DataSource]:
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return _folder(path, held_out)
    if os.path.isfile(path):
        return [_pictures(path.parent, [path], {}) if folders.is_a_picture(path) else _file(path)]
    if not is_local(name) and (match := HUB_NAME.fullmatch(name)):
        return [_hub(name, match["name"], match["subset"], match["split"] or "train")]
    near = difflib.get_close_matches(path.name, os.listdir(path.parent) if os.path.isdir(path.parent) else [], n=1)
    hint = f"Did you mean {path.parent / near[0]}?" if near else "Check the path."
    raise UserError(f"There is no data file or folder {name!r}. {hint}")


def _folder(folder: Path, held_out: Sequence[str]) -> list[DataSource]:
    every = _visible(folder, filter(Path.is_file, sorted(folder.rglob("*"))))
    known = [path for path in every if suffix(path) in FORMATS]
    exported = {_stem(path) for path in known if suffix(path) != ".xlsx"}  # A workbook of that name is their source.
    files = [path for path in known if suffix(path) != ".xlsx" or _stem(path) not in exported]
    in_links = _visible(folder, folders.linked(folder))
    shown = list(filter(folders.is_a_picture, sorted({*every, *in_links})))
    apart = [Path(os.path.expanduser(name)).resolve() for name in held_out]
    if shown and (captions := folders.captions(files, shown)) is not None:
        kept = [path for path in shown if not any(map(path.resolve().is_relative_to, apart))] or shown
        _refuse_several_splits(folder, sorted({path.parent / "*.*" for path in kept}))
        return [_pictures(folder, kept, captions, _left_out(folder, {*every, *in_links} - {*shown, *files}))]
    if not files:
        raise UserError(f"The folder {folder} holds no data file ({KINDS}), and no picture.")
    texts = [path for path in files if suffix(path) == ".txt"]
    if 0 < len(texts) < len(files):  # more likely a README or a licence than data
        raise UserError(f"The folder {folder} holds both rows and plain text ({texts[0]}). Name the files.")
    if len(shown) > len(texts) > 0:
        raise UserError(
            f"The folder {folder} holds pictures, and text that is no caption of one. Move or name the text."
        )
    _refuse_several_splits(folder, [path for path in files if not any(map(path.resolve().is_relative_to, apart))])
    left_out = _left_out(folder, set(every) - {*files, *([] if texts else shown)})
    return [_file(files[0], left_out), *map(_file, files[1:])]


def _visible(folder: Path, paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)]


def _left_out(folder: Path, paths: set[Path]) -> str:
    names = [repr(str(path.relative_to(folder))) for path in sorted(paths)]
    return f"{len(names):,} of its folder's files are not read: {', '.join(names[:5])}" if names else ""


def _pictures(folder: Path, shown: list[Path], captions: dict[Path, Path], note: str = "") -> DataSource:
    def digest() -> str:
        names = [str(path.relative_to(folder)) for path in (*shown, *captions)]
        return checksums.of_json([names, list(map(checksums.of_file, captions.values())), note])

    def rows(options: ReadOptions) -> PlacedRows:
        if note:
            options.note(note)
        return folders.rows(folder, shown, captions, options)

    return DataSource(str(folder), digest, rows, folder)


def _stem(path: Path) -> Path:
    return path.with_name(path.name.lower().removesuffix(".gz")).with_suffix("")


def _refuse_several_splits(folder: Path, files: list[Path]) -> None:
    """Two files are of different splits if that is all that their names differ in, or if it is a whole name."""
    unlike = {_split_of(path.relative_to(folder)): path for path in files}
    held_out = {name: path for name, path in unlike.items() if name.split not in (None, "train")}
    for (first, path), (second, other) in itertools.product(held_out.items(), unlike.items()):
        by_name = first.whole and (second.whole or not first.rest)
        if first.split != second.split and (by_name or first.rest == second.rest):
            raise UserError(
                f"The folder {folder} holds several splits, such as {path} and {other}, which must not be mixed. "
                "Name the files to train on in `path`, and those to hold out in `eval_path`."
            )


class _Name(NamedTuple):
    split: str | None
    whole: bool  # whether the split is all of a file's or a subfolder's name, but for numbers
    rest: tuple[str, ...]  # its other words


def _split_of(path: Path) -> _Name:
    parts = [*path.parts[:-1], *path.name.removesuffix(".gz").split(".")[:-1]]
    words = [
        [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", part) if word not in _FILLERS] for part in parts
    ]
    every = [word for part_words in words for word in part_words]
    split = next((_SPLITS[word] for word in every if word in _SPLITS), None)
    whole = any(len(part_words) == 1 and part_words[0] in _SPLITS for part_words in words)
    return _Name(split, whole, tuple(word for word in every if word not in _SPLITS))


def _file(path: Path, note: str = "") -> DataSource:
    def digest() -> str:
        try:
            return checksums.of_file(path) + suffix(path) + note
        except OSError as error:
            raise UserError(f"{path} cannot be read: {error.strerror}.") from None

    def rows(options: ReadOptions) -> PlacedRows:
        if note:
            options.note(note)
        if options.encoding and suffix(path) in (".parquet", ".xlsx"):
            options.note("`encoding` has no effect on this kind of file")
        return read(path, options)

    if suffix(path) not in FORMATS:
        raise UserError(f"{path} is not a kind of file that can be read. Save it as one of {KINDS}.")
    return DataSource(str(path), digest, rows, path.parent)


def _hub(given: str, name: str, subset: str | None, split: str) -> DataSource:
    try:
        import datasets
    except ImportError:
        cure = "To read it as a hub dataset, install the extra: pip install 'fnqlora[datasets]'"
        raise UserError(f"There is no data file or folder {given!r}. {cure}") from None
    try:
        table = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # The library's errors share no base class.
        raise UserError(
            f"{given!r} is no file or folder, and did not load as a hub dataset: {error}\n"
            "Write owner/name[:subset][@split], and log in with `hf auth login` if the dataset is gated."
        ) from None

    def digest() -> str:
        return f"{[checksums.of_file(Path(file['filename'])) for file in table.cache_files]}@{split}"

    return DataSource(given, digest if table.cache_files else None, partial(arrow.read_dataset, table))
