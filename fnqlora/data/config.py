"""How rows become examples."""

import os
from dataclasses import dataclass, replace
from typing import Literal, get_args

from fnqlora.errors import UserError
from fnqlora.settings import fields_of

ShapeName = Literal[
    "auto", "messages", "sharegpt", "alpaca", "prompt-completion", "question-answer", "text", "token-ids"
]


@dataclass(frozen=True)
class DataConfig:
    """Where the data is, and how its rows become examples."""

    path: tuple[str, ...] = ()
    """Files, folders or a hub dataset (owner/name[:subset][@split]). With none, a small built-in task."""
    eval_path: tuple[str, ...] = ()
    """Held-out data, read in the same way."""
    eval_fraction: float = 0.0
    """The share of the data to hold out, chosen by the seed."""
    max_length: int = 2048
    """The most tokens in one example. Plain text is split into windows of this length."""
    overlong: Literal["cut", "drop"] = "cut"
    """What happens to a longer row: keep its first tokens, or leave it out."""
    prompt: str | None = None
    """The user's turn, as a template over columns, such as "{text}"."""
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
    """Of the text files, such as cp1251. By default UTF-8, UTF-16, UTF-32 and Windows-1252 are recognised."""

    def __post_init__(self) -> None:
        for name in ("path", "eval_path"):
            value = getattr(self, name)
            paths = [value] if isinstance(value, str | os.PathLike) else value or ()
            object.__setattr__(self, name, tuple(map(os.fspath, paths)))
        object.__setattr__(self, "extras", (self.extras,) if isinstance(self.extras, str) else tuple(self.extras))
        if self.template is not None:
            object.__setattr__(self, "template", os.fspath(self.template))

        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, ValueError):
                raise UserError(f"`encoding` is {self.encoding!r}. Pass one that Python knows, as cp1251.") from None
        if self.max_length < 2:
            raise UserError(f"`max_length` must be at least 2, not {self.max_length}.")
        if not 0 <= self.eval_fraction < 1:
            raise UserError(f"`eval_fraction` must be at least 0 and below 1, not {self.eval_fraction}.")
        if self.eval_path and self.eval_fraction:
            raise UserError("Pass `eval_path` or `eval_fraction`, not both.")
        if self.overlong not in ("cut", "drop"):
            raise UserError(f"`overlong` must be cut or drop, not {self.overlong!r}.")
        if self.shape not in (shapes := get_args(ShapeName)):
            raise UserError(f"`shape` must be one of {', '.join(shapes)}, not {self.shape!r}.")
        if self.completion is not None and self.prompt is None:
            raise UserError("`completion` needs `prompt`, such as `prompt='{text}'`.")
        if self.prompt is not None and self.shape != "auto":
            raise UserError("Pass `shape` or `prompt`, not both.")

    @property
    def of_the_rows(self) -> "DataConfig":
        """How rows are read, without which ones."""
        return replace(DataConfig(**fields_of(self, DataConfig)), path=(), eval_path=(), eval_fraction=0.0)
