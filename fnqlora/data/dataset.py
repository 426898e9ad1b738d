"""Tokenised examples, stored end to end."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from fnqlora import checksums
from fnqlora.data import companions, marked
from fnqlora.data.config import DataConfig
from fnqlora.data.rows import Fields, as_plain, fold
from fnqlora.data.stats import Stats
from fnqlora.errors import UserError
from fnqlora.models.vision.image import Image


class Example(NamedTuple):
    input_ids: np.ndarray
    mask: np.ndarray  # True where the token is a target, which the first never is


class KeptRow(NamedTuple):
    """What is kept of a row beside its tokens, for rewards and for predictions."""

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None
    as_messages: bool  # whether the row had its prompt so, and not as text
    reference: str | None
    columns: dict[str, Any]
    source: int  # an index into `Dataset.sources`
    place: str
    # The ids and the mask of its replies alone, where the example is cut or has other targets too.
    whole: tuple[list[int], list[bool]] | None = None

    @property
    def keywords(self) -> dict[str, Any] | None:
        """Its own, for the chat template."""
        return companions.keywords_of(Fields(self.columns))

    def as_exchange(self) -> dict[str, Any]:
        """Of a prompt: a row whose completion is its reference."""
        keywords = {name: value for name, value in self.columns.items() if fold(name) == "chat_template_kwargs"}
        reply = {"role": "assistant", "content": self.reference}
        return {"prompt": self.messages, "completion": [reply], "tools": self.tools} | keywords

    def to_bytes(self) -> bytes:
        """Those of prompts are part of a stored run's fingerprint."""
        return json.dumps(self if self.whole else self[:-1], default=as_plain).encode()


@dataclass(frozen=True, eq=False)
class Store:
    """The arrays behind a dataset and all its views."""

    ids: np.ndarray  # (tokens,) int32
    mask: np.ndarray  # (tokens,) bool
    index: np.ndarray  # (items, sequences of an item, 3): start, length, number of targets
    keys: np.ndarray  # (items, 2) uint64: hashes of the row's content, and of the first example's tokens
    digest: str
    extras: dict[str, np.ndarray]  # (items,) float32, by column
    rows: tuple[np.ndarray, np.ndarray] | None  # each `KeptRow`'s bytes, and where they end
    prompts: bool
    # (items, 5): images, their tokens, their pixels' values, the largest one's, and a hash of their content
    image_facts: np.ndarray | None = None
    image_places: str = ""  # a checksum of where they lie


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """A sequence of items. An item is the examples that stay together: one, or a preference pair.

    In a dataset of prompts it is one example without targets.
    """

    store: Store
    positions: np.ndarray  # of this view's items in the store
    template: str | None  # the Jinja source that was used; None for plain text and token ids
    stats: Stats
    tokenizer: Any = None  # that made the tokens
    config: DataConfig = field(default_factory=DataConfig)  # how the rows were read
    sources: Sequence[str] = ()  # the names of those that the store's rows are from
    removed: Mapping[str, int] = field(default_factory=dict)  # how many items this view lacks, by reason
    reread: Callable[[], "Dataset"] | None = None  # gives the whole store again, with its rows
    find_images: Callable[[int], tuple[Image, ...]] | None = None  # by position in the store

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, item: int) -> tuple[Example, ...]:
        store = self.store
        spans = [slice(start, start + length) for start, length, _ in store.index[self.positions[item]]]
        return tuple(Example(np.array(store.ids[span], np.int64), np.array(store.mask[span])) for span in spans)

    def __iter__(self) -> Iterator[tuple[Example, ...]]:
        return (self[item] for item in range(len(self)))

    def __repr__(self) -> str:
        return f"Dataset({len(self):,} items, {self.lengths.sum():,} tokens, {' + '.join(self.stats.shapes)})"

    @property
    def lengths(self) -> np.ndarray:
        """The tokens of each item."""
        return np.asarray(self.store.index[self.positions, :, 1].sum(axis=1))

    @property
    def longest(self) -> int:
        """The tokens of the longest example."""
        return int(self.store.index[self.positions, :, 1].max())

    @property
    def target_counts(self) -> np.ndarray:
        """The target tokens of each item."""
        return np.asarray(self.store.index[self.positions, :, 2].sum(axis=1))

    @property
    def keys(self) -> np.ndarray:
        return np.asarray(self.store.keys[self.positions])

    @property
    def extras(self) -> dict[str, np.ndarray]:
        """Each item's value in the columns that `DataConfig.extras` named."""
        return {name: column[self.positions] for name, column in self.store.extras.items()}

    @property
    def holds_pairs(self) -> bool:
        return self.store.index.shape[1] == 2

    @property
    def holds_prompts(self) -> bool:
        return self.store.prompts

    def as_tasks(self) -> "Dataset":
        """Of prompts. An environment makes a task of a row's columns, so rows are equal only if all of those are."""
        whole = replace(self, positions=np.arange(len(self.store.keys)))
        cells = (whole.row(item).columns.items() for item in range(len(whole)))
        rows = (sorted((fold(name), str(value)) for name, value in each if value is not None) for each in cells)
        keys = np.array([int(checksums.of_json(row)[:16], 16) for row in rows], np.uint64)
        return replace(self, store=replace(self.store, keys=np.stack([keys, keys], 1)))

    def without_bad_replies(self) -> "Dataset":
        """For what takes replies to be right."""
        return self.remove(self.extras[marked.COLUMN] == 0, "marked as bad") if self.stats.marked else self

    @property
    def has_images(self) -> bool:
        return self.store.image_facts is not None

    @property
    def image_facts(self) -> np.ndarray:
        facts = self.store.image_facts
        return np.zeros((len(self), 5), np.int64) if facts is None else facts[self.positions]

    def images(self, item: int) -> tuple[Any, ...]:
        """Those of each of the item's examples, for `fq.pack` and `fq.generate`. No pixel is read yet."""
        return self.find_images(int(self.positions[item])) if self.find_images else ()

    def with_images(self, change: Callable[[Image], Image]) -> "Dataset":
        if (find := self.find_images) is None:
            return self
        return replace(self, find_images=lambda position: tuple(map(change, find(position))))

    def with_rows(self) -> "Dataset":
        """The same items, with their rows. Those are large, and so are read again if they were not kept."""
        if self.store.rows is not None:
            return self
        if self.reread is None or (store := self.reread().store).digest != self.store.digest:
            raise UserError(
                f"The rows of {', '.join(self.sources)} have changed since they were read. Load them again."
            )
        return replace(self, store=store)

    def row(self, item: int) -> KeptRow:
        """Of a dataset of prompts, or of one that was asked to keep its rows."""
        assert self.store.rows is not None
        (text, ends), position = self.store.rows, self.positions[item]
        return KeptRow(*json.loads(text[ends[position - 1] if position else 0 : ends[position]].tobytes()))

    def whole(self, item: int) -> Example:
        """Of a dataset that keeps its rows: the first example, never cut, with its replies as the targets."""
        whole = self.row(item).whole
        return Example(np.array(whole[0], np.int64), np.array(whole[1], bool)) if whole else self[item][0]

    def place(self, item: int) -> str:
        """The file and the line of its row."""
        return self.place_of(self.row(item))

    def place_of(self, row: KeptRow) -> str:
        return f"{self.sources[row.source]}, {row.place}"

    def token_rows(self, item: int) -> Iterator[dict[str, Any]]:
        """Each of its examples, as a row that reads back the same."""
        shown = {"images": [image.picture.as_text() for image in self.images(item)]} if self.has_images else {}
        return ({"input_ids": ids.tolist(), "mask": mask.astype(int).tolist(), **shown} for ids, mask in self[item])

    def conversations(self) -> list[dict[str, Any]]:
        """Of a dataset of prompts: those that have a reference, as rows that end in it."""
        rows = ((self.row(item), [image.picture for image in self.images(item)]) for item in range(len(self)))
        return [row.as_exchange() | ({"images": shown} if shown else {}) for row, shown in rows if row.reference]

    @property
    def fingerprint(self) -> str:
        """A hash of the token ids, masks, images and extras, and of which items this view holds in which order."""
        return checksums.of_bytes([self.store.digest.encode(), self.positions.astype("<i8").tobytes()])

    def select(self, indices: Sequence[int] | np.ndarray) -> "Dataset":
        """A view of some items, in the order given. No tokens are copied."""
        positions = self.positions[np.asarray(indices)] if len(indices) else self.positions[:0]
        return replace(self, positions=positions)

    def remove(self, which: np.ndarray, reason: str) -> "Dataset":
        """A view without the items where `which` is true, which counts them."""
        if not which.any():
            return self
        removed = {**self.removed, reason: self.removed.get(reason, 0) + int(which.sum())}
        return replace(self, positions=self.positions[~which], removed=removed)
