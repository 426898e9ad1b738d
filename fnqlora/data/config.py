"""How rows become examples."""

import contextlib
import json
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

from fnqlora.data.column_templates import column_of, placeholders
from fnqlora.data.rows import fold, without_indices
from fnqlora.errors import UserError, require_counts
from fnqlora.settings import fields_of

ShapeName = Literal[
    "auto", "messages", "sharegpt", "alpaca", "prompt-completion", "question-answer", "text", "token-ids"
]
WINDOW = 2048  # tokens of plain text, by default. A model's whole context would not fit in memory.
_KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("prompt", "completion", "encoding"), (str | None, "text")),
    **dict.fromkeys(("ignore", "extras", "image"), (Iterable, "the names of columns")),
    "template": (str | os.PathLike | None, "a name or a path"),
    "eval_fraction": (numbers.Real, "a number"),
}


@dataclass(frozen=True)
class DataConfig:
    """Where the data is, and how its rows become examples."""

    path: tuple[str, ...] = ()
    """Files, folders or a hub dataset (owner/name[:subset][@split]). With none, a small built-in task."""
    eval_path: tuple[str, ...] = ()
    """Held-out data, read in the same way."""
    eval_fraction: float = 0.0
    """About this share of the rows is held out, chosen by their content and the seed."""
    max_length: int | None = None
    """The most tokens in one example. The default is the model's context, and for windows of plain text 2048."""
    overlong: Literal["cut", "drop"] = "cut"
    """What happens to a row over --data.max-length. Without that flag, none is ever cut."""
    prompt: str | None = None
    """The user's turn, as a template over columns, such as "{text}" or "{ticket.body}"."""
    completion: str | None = None
    """The assistant's turn, as a template over columns, such as "{category}"."""
    shape: ShapeName = "auto"
    """How to read columns that fit more than one shape."""
    template: str | None = None
    """A chat template in place of the model's own: chatml, plain or a Jinja file."""
    train_on_all: bool = False
    """Make every token a target, the prompt's too."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""
    extras: tuple[str, ...] = ()
    """Numeric columns that a loss of your own reads from batch.extras."""
    encoding: str | None = None
    """Of text files that are not UTF-8 and have no byte-order mark, such as cp1252."""
    ignore: tuple[str, ...] = ()
    """Columns that are meant to go unread."""
    template_kwargs: str | None = None
    """Keywords for the chat template as JSON, such as '{"enable_thinking": false}'."""
    image: tuple[str, ...] = ()
    """The columns that hold a row's images. The default is one with a usual name, such as image or file_name."""
    processor_kwargs: str | None = None
    """Keywords for the model's image processor as JSON, such as '{"do_image_splitting": false}'."""

    as_in_format_2: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, kinds in _KINDS.items():
            if not isinstance(value := getattr(self, name), kinds[0]):
                raise UserError(f"`{name}` is {value!r:.80}. Pass {kinds[1]}.")
        for name in ("path", "eval_path"):
            value = getattr(self, name)
            paths = [value] if isinstance(value, str | os.PathLike) else value or ()
            object.__setattr__(self, name, tuple(map(os.fspath, paths)))
        object.__setattr__(self, "extras", (self.extras,) if isinstance(self.extras, str) else tuple(self.extras))
        ignore = (self.ignore,) if isinstance(self.ignore, str) else self.ignore
        object.__setattr__(self, "ignore", tuple(without_indices(fold(name)) for name in ignore))
        object.__setattr__(self, "image", tuple(map(fold, [self.image] if isinstance(self.image, str) else self.image)))
        for name in ("template_kwargs", "processor_kwargs"):
            if isinstance(getattr(self, name), Mapping):
                with contextlib.suppress(TypeError, ValueError):  # which `_parsed` then refuses
                    object.__setattr__(self, name, json.dumps(getattr(self, name)))
        if self.template is not None:
            object.__setattr__(self, "template", os.fspath(self.template))

        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise UserError(f"`encoding` is {self.encoding!r}. Pass one that Python knows, as cp1251.") from None
        require_counts(max_length=self.max_length)
        if self.max_length == 1:
            raise UserError(f"`max_length` must be at least 2, not {self.max_length}.")
        if not 0 <= self.eval_fraction < 1:
            raise UserError(f"`eval_fraction` must be at least 0 and below 1, not {self.eval_fraction}.")
        if self.eval_path and self.eval_fraction:
            raise UserError("Pass `eval_path` or `eval_fraction`, not both.")
        if self.overlong not in ("cut", "drop"):
            raise UserError(f"`overlong` must be cut or drop, not {self.overlong!r}.")
        if self.shape not in (shapes := get_args(ShapeName)):
            raise UserError(f"`shape` must be one of {', '.join(shapes)}, not {self.shape!r}.")
        if self.completion is not None and self.prompt is None:  # The user's turn is then the image alone.
            object.__setattr__(self, "prompt", "")
        if both := set(self.image) & {*self.ignore, *placeholders(self.completion)}:
            raise UserError(f"`image` names {min(both)!r}, as `ignore` or `completion` does. Keep one.")
        if self.prompt is not None and self.shape != "auto":
            raise UserError("Pass `shape` or `prompt`, not both.")
        _ = self.keywords, self.processor_keywords

    @property
    def keywords(self) -> dict[str, Any]:
        return _parsed("template_kwargs", self.template_kwargs, '{"enable_thinking": false}')

    @property
    def processor_keywords(self) -> dict[str, Any]:
        """They may be nested as transformers has them."""
        found = _parsed("processor_kwargs", self.processor_kwargs, '{"do_image_splitting": false}')
        return found.pop("images_kwargs") | found if isinstance(found.get("images_kwargs"), dict) else found

    def window(self, context: int | None) -> int:
        """The tokens in an example of plain text, for a model of this context."""
        return self.max_length or min(WINDOW, context or WINDOW)

    @property
    def named(self) -> tuple[str, ...]:
        """The fields that the templates and `extras` read."""
        return (*placeholders(self.prompt), *placeholders(self.completion), *map(fold, self.extras))

    @property
    def hidden(self) -> frozenset[str]:
        """What counts as absent. A column that a template reaches into stays, and the rest of it goes unread."""
        return frozenset(self.ignore) - set(map(column_of, self.named))

    @property
    def of_the_rows(self) -> "DataConfig":
        """How rows are read, without which ones."""
        kind = Format2Config if self.as_in_format_2 else DataConfig
        return replace(kind(**fields_of(self, DataConfig)), path=(), eval_path=(), eval_fraction=0.0)


@dataclass(frozen=True)
class Format2Config(DataConfig):
    """For a stored run whose record had format 1 or 2, which must get the very examples that it had.

    Those had no companion fields, went through the template as they were, and were split by position.
    """

    as_in_format_2: ClassVar[bool] = True


def _parsed(name: str, text: str | None, example: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(found := json.loads(text or "{}", parse_constant=int), dict):
            json.dumps(found, ensure_ascii=False).encode()  # which refuses a broken character
            return found
    raise UserError(f"`{name}` is {text!r:.80}. Pass a JSON object, such as '{example}'.")
