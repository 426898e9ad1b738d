"""A picture as a row gives it: a path, bytes, a data URL or Pillow's own object. None is ever fetched."""

import base64
import contextlib
import dataclasses
import functools
import os
import re
import unicodedata
import urllib.parse
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fnqlora.data.images import decoding
from fnqlora.data.rows import DATA_URL, BadRow, is_list, kind

MAX_BYTES = 2**27
SUFFIXES = (".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".pgm")
_UNREADABLE_SUFFIXES = (".heic", ".heif", ".jp2", ".jxl", ".dcm")
_URL = re.compile(r"(?i)[a-z][a-z\d+.-]+://")
_MAGIC = re.compile(rb"(?s)\x89PNG\r\n|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0{4}|....ftypavif")
_BASE64 = re.compile(r"(iVBORw0KGgo|/9j/|R0lGOD|UklGR)[\w+/=\s]{40,}")  # how PNG, JPEG, GIF and WebP begin


@dataclasses.dataclass(frozen=True, eq=False)
class Picture:
    name: str  # for messages
    path: Path | None  # unless it is inside the data
    read: Callable[[], bytes]

    def as_text(self) -> str:
        """From which it can be read again."""
        return str(self.path) if self.path else f"{DATA_URL}*;base64,{base64.b64encode(self.read()).decode()}"


def of(value: Any, field: str, folder: Path | None) -> Picture:
    """Paths are relative to `folder`. Without one, none is allowed."""
    if isinstance(value, Mapping):  # as Hugging Face's datasets store one, or OpenAI's messages
        value = next((value[key] for key in ("bytes", "path", "url") if value.get(key)), value)
    if isinstance(value, Picture):
        return value
    if decoding.is_decoded(value):
        value = decoding.encoded(value, f"the image in field {field!r}")
    if isinstance(value, str) and (value[:5].lower() == "data:" or _BASE64.fullmatch(value)):
        value = _from_base64(value, field)
    if isinstance(value, bytes | bytearray):
        return Picture(f"the image in field {field!r}", None, functools.partial(bytes, value))
    if not isinstance(value, str | os.PathLike):
        raise BadRow(f"field {field!r} is {kind(value)}, where an image belongs. Give a path, bytes or a data URL.")
    if folder is None:
        raise BadRow(
            f"field {field!r} is no data URL, and nothing is fetched or opened. Send data:image/png;base64,..."
        )
    return at(_path(str(value).strip(), field, folder))


def at(path: Path) -> Picture:
    return Picture(f"the image {path}", path, functools.partial(_read, path))


def is_data_url(text: str) -> bool:
    return text[: len(DATA_URL)].lower() == DATA_URL


def is_inside(value: Any) -> bool:
    """Whether it is an image itself, and not the name of one."""
    if isinstance(value, Mapping):
        return (
            bool(value)
            and value.keys() <= {"bytes", "path"}
            and looks_like_one(value.get("bytes") or value.get("path"))
        )
    if isinstance(value, str):
        return is_data_url(value) or bool(_BASE64.fullmatch(value))
    if isinstance(value, bytes | bytearray):
        return bool(_MAGIC.match(value))
    return isinstance(value, Picture) or decoding.is_decoded(value)


def looks_like_one(value: Any) -> bool:
    """Or like a list of them."""
    if is_list(value):
        return isinstance(value, list | tuple) and any(map(looks_like_one, value))
    if isinstance(value, str | os.PathLike):
        name = str(value)[-2000:].strip(" \"']").lower()
        if name.endswith(suffixes := SUFFIXES + _UNREADABLE_SUFFIXES) or name.partition("?")[0].endswith(suffixes):
            return "\n" not in name
    return isinstance(value, bytes | bytearray) or is_inside(value)


def is_a_file(value: Any, folder: Path) -> bool:
    """Whether it is the path of one that begins as an image does."""
    with contextlib.suppress(BadRow, OSError):
        if isinstance(value, str) and os.path.isfile(path := _path(value.strip(), "", folder)):
            with path.open("rb") as file:
                return is_inside(file.read(16))
    return False


def without_content(value: Any, keep_urls: bool = False) -> Any:
    """A row's columns, to be kept or written, with a word in the place of each image that lies inside them."""
    if isinstance(value, Mapping):
        return {name: without_content(item, keep_urls) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_content(item, keep_urls) for item in value]
    is_content = isinstance(value, bytes | bytearray) or is_inside(value)
    return "(an image)" if is_content and not (keep_urls and isinstance(value, str)) else value


def _from_base64(text: str, field: str) -> bytes:
    try:
        return base64.b64decode("".join(text.rpartition(",")[2].split()) + "==", altchars=b"-_")
    except ValueError as error:
        raise BadRow(f"field {field!r} is not valid base64 ({error}). Encode the image again.") from None


def _path(text: str, field: str, folder: Path) -> Path:
    if text.lower().startswith(("file:///", "file://localhost/")):
        text = urllib.parse.unquote(urllib.parse.urlsplit(text).path)
    if _URL.match(text):
        raise BadRow(f"field {field!r} is a URL, and nothing is fetched. Download {text!r:.200}, and give its path.")
    if not text or "\0" in text or len(text) > 4000:
        raise BadRow(f"field {field!r} is {text!r:.80}, which is no path of an image.")
    path = Path(os.path.abspath(folder / os.path.expanduser(text)))
    return path if os.path.exists(path) else _as_on_windows(folder, text) or path


def _as_on_windows(folder: Path, text: str) -> Path | None:
    """With backslashes, and with no regard to letter case, if only one file is meant."""
    path = folder.absolute()
    for part in Path(text.replace("\\", "/")).parts:
        found = [part] if os.path.exists(path / part) else _names_in(path).get(_folded(part), [])
        if len(found) != 1:
            return None
        path = path / found[0]
    return Path(os.path.abspath(path))


def _names_in(folder: Path) -> dict[str, list[str]]:
    return _listing(folder, folder.stat().st_mtime_ns) if os.path.isdir(folder) and os.access(folder, os.R_OK) else {}


@functools.lru_cache(maxsize=16)
def _listing(folder: Path, changed: int) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name in os.listdir(folder):
        names.setdefault(_folded(name), []).append(name)
    return names


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _read(path: Path) -> bytes:
    if not os.path.isfile(path):
        raise BadRow(f"the image {path} is missing. Check its path, which in a data file is relative to that file.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadRow(f"the image {path} is over the limit of {MAX_BYTES >> 20} MiB. Save it smaller.")
        return path.read_bytes()
    except OSError as error:
        raise BadRow(f"the image {path} cannot be read: {error.strerror}.") from None
