"""What an adapter is, apart from its values."""

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fnqlora.errors import UserError, require_at_most, require_counts, require_positive
from fnqlora.settings import Fixed

ALL_LINEAR, DENSE_LINEAR = "all-linear", "dense-linear"
Patterns = Any  # given as a dict, and kept as pairs, which can be hashed


@dataclasses.dataclass(frozen=True)
class LoraConfig:
    """The adapter: y = W x + (alpha / rank) B A x."""

    rank: Fixed[int] = 8
    """The inner dimension of B A."""
    alpha: Fixed[float | None] = None
    """Scales the adapter's output. The default is twice the rank."""
    dropout: Fixed[float] = 0.0
    """The rate of dropout on the adapter's input."""
    targets: Fixed[tuple[str, ...]] = (ALL_LINEAR,)
    """Whole module names, such as q_proj or layers.0.mlp.up_proj. all-linear is every linear layer of the blocks,
    with a mixture's experts, and dense-linear leaves those out. Add lm_head and embed_tokens for a base model that
    must learn chat tokens."""
    dora: Fixed[bool] = False
    """DoRA: also learn the length of each row of W + B A."""
    rslora: Fixed[bool] = False
    """Rank-stabilised LoRA: scale by alpha / sqrt(rank)."""
    rank_pattern: Fixed[Patterns] = ()
    """Other ranks for some modules, as in PEFT: by a regular expression for the end of a name. The first match wins."""
    alpha_pattern: Fixed[Patterns] = ()
    """Other alphas, likewise."""
    modules_to_save: Fixed[tuple[str, ...]] = ()
    """Tables to train whole: embed_tokens, lm_head or both."""
    ensure_weight_tying: Fixed[bool] = False
    """Keep a tied head and embedding as one table when either is trained whole. Otherwise they part, as in PEFT."""
    trainable_tokens: Fixed[Any] = ()
    """The ids of tokens whose rows are trained, in the embedding and the head. Or a dict of such lists, by table."""
    vocab_size: Fixed[int | None] = None
    """Resizes the vocabulary. The default is the base's, grown to hold `trainable_tokens`. New rows are trained."""
    vision: Fixed[bool] = False
    """Also adapt every linear layer of the vision tower and its projector. Images are then encoded in every step."""

    def __post_init__(self) -> None:
        for name in "targets", "modules_to_save":
            given = getattr(self, name)
            object.__setattr__(self, name, (given,) if isinstance(given, str) else tuple(given))
        object.__setattr__(self, "trainable_tokens", _tokens(self.trainable_tokens))
        require_counts(vocab_size=self.vocab_size)
        if not isinstance(self.rank, int) or self.rank < 1:
            raise UserError(f"`rank` is {self.rank}. Pass a whole number from 1 up, such as 8.")
        require_at_most(65_536, rank=self.rank)
        require_at_most(2**24, vocab_size=self.vocab_size)
        require_positive(alpha=self.alpha)
        if not 0 <= self.dropout < 1:
            raise UserError(f"`dropout` is {self.dropout}. Pass a rate from 0 to below 1.")
        if not self.targets:
            raise UserError(f"`targets` is empty. Name at least one module, or {ALL_LINEAR}.")
        for name, field in ("rank_pattern", "rank"), ("alpha_pattern", "alpha"):
            object.__setattr__(self, name, tuple(dict(getattr(self, name)).items()))
            for pattern, value in getattr(self, name):
                try:
                    _compiled(pattern)
                    LoraConfig(**{field: value})
                except (re.error, TypeError, UserError) as error:
                    raise UserError(f"`{name}` has {pattern!r}: {value!r}, which cannot be used: {error}") from error

    def of_module(self, *names: str) -> "LoraConfig":
        """With the rank and alpha of a module that goes by these names."""
        if not (self.rank_pattern or self.alpha_pattern):
            return self
        rank = _first_match(self.rank_pattern, names) or self.rank
        alpha = _first_match(self.alpha_pattern, names) or self.effective_alpha
        return dataclasses.replace(self, rank=rank, alpha=alpha, rank_pattern=(), alpha_pattern=())

    @property
    def tokens_by_table(self) -> dict[str, tuple[int, ...]] | None:
        """`trainable_tokens`, if it was given as a dict."""
        return dict(self.trainable_tokens) if any(isinstance(x, tuple) for x in self.trainable_tokens) else None

    @property
    def effective_alpha(self) -> float:
        return 2 * self.rank if self.alpha is None else self.alpha

    @property
    def scale(self) -> float:
        return self.effective_alpha / (math.sqrt(self.rank) if self.rslora else self.rank)


def _tokens(given: Any) -> tuple[Any, ...]:
    """Sorted ids, or pairs of a table and those."""

    def ids(tokens: Any) -> tuple[int, ...]:
        found = sorted(set(map(operator.index, tokens)))
        if found and found[0] < 0:
            raise ValueError
        return tuple(found)

    try:
        if isinstance(given, Mapping) or any(isinstance(x, list | tuple) for x in given):
            return tuple((str(table), ids(tokens)) for table, tokens in dict(given).items())
        return ids(given)
    except (TypeError, ValueError):
        raise UserError(f"`trainable_tokens` is {given!r:.80}. Pass a list of token ids, from 0 up.") from None


def matching(target: str, names: Sequence[str]) -> list[str]:
    """The names that end in `target`, at a dot: PEFT's rule."""
    return [name for name in names if f".{name}".endswith(f".{target}")]


def shortest(names: Sequence[str], among: Sequence[str]) -> list[str]:
    """Last components where they select nothing more, such as a vision tower's layers; else full names."""
    chosen = set(names)
    exact = {s for s in {name.rpartition(".")[2] for name in names} if set(matching(s, among)) <= chosen}
    return sorted({short if (short := name.rpartition(".")[2]) in exact else name for name in names})


@functools.lru_cache(maxsize=4096)  # Each plan asks again, and there may be a pattern for each module.
def _first_match(patterns: Patterns, names: tuple[str, ...]) -> Any:
    return next((value for pattern, value in patterns if any(map(_compiled(pattern).fullmatch, names))), None)


@functools.cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({pattern})")
