"""From what the user names to datasets."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from fnqlora.console import Console
from fnqlora.data import cache, shapes, sources, task, template
from fnqlora.data.config import DataConfig
from fnqlora.data.dataset import Dataset
from fnqlora.data.encode import Encoder
from fnqlora.data.report import tallies
from fnqlora.data.rows import fold
from fnqlora.data.stats import Stats
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.errors import UserError


def load(
    source: Any,
    tokenizer: Any,
    config: DataConfig = DataConfig(),  # noqa: B008 (frozen)
    *,
    preference: bool | None = False,
    progress: bool = False,
) -> Dataset:
    """Reads and tokenises a path, several paths or a list of dicts. Files are tokenised once, into a cache.

    With `preference`, rows are prompt/chosen/rejected and each item is a pair. None leaves that to the columns.
    The paths and the held-out share in `config` belong to the command line, and play no part here.

    >>> data = load([{"question": "2 + 2?", "answer": "4"}], tokenizer)
    >>> (example,) = data[0]
    >>> tokenizer.decode(example.input_ids[example.mask])
    '4<|im_end|>'
    """
    found = sources.resolve(source)
    vocabulary = Vocabulary(tokenizer)
    chosen = template.find(config.template, tokenizer, vocabulary)
    preference = _holds_pairs(found[0], config) if preference is None else preference
    encoder = Encoder(chosen, config, preference)

    def build(write: cache.Write) -> tuple[str | None, Stats]:
        items = _at_least_one(encoder.items(found), encoder.stats)
        with Console(quiet=not progress).counting("Tokenising", None) as advance:
            while some := list(itertools.islice(items, 256)):
                write(some)
                advance(len(some))
        return encoder.template_source, encoder.stats

    group = 2 if preference else 1
    digests = [each.digest for each in found]
    reading = replace(config, path=(), eval_path=(), eval_fraction=0.0)
    if None in digests:
        dataset = cache.in_memory(build, group, config.extras)
    else:
        libraries = version("transformers"), version("tokenizers")
        name = cache.key(digests, vocabulary.digest(), chosen.source, asdict(reading), preference, libraries)
        dataset = _renamed(cache.cached(name, build, group, config.extras), [each.name for each in found])
    return replace(dataset, tokenizer=tokenizer, config=reading)


def prepare(
    config: DataConfig, tokenizer: Any, *, seed: int, preference: bool | None = False, progress: bool = False
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out set that `config` names."""

    def read(source: Any) -> Dataset:
        return load(source, tokenizer, config, preference=preference, progress=progress)

    if config.path:
        train, held_out = read(config.path), None
    elif preference:
        raise UserError("`preference=True` needs `path`, with the columns 'prompt', 'chosen' and 'rejected'.")
    elif config.prompt is not None or config.shape != "auto":
        raise UserError("`prompt` and `shape` describe the columns of a file. Pass `path`.")
    else:
        train, held_out = (_renamed(load(rows, tokenizer, config), [task.NAME]) for rows in task.generate())

    if config.eval_path:
        return train, read(config.eval_path)
    if not config.eval_fraction:
        return train, held_out
    size = max(1, round(config.eval_fraction * len(train)))
    if size >= len(train):
        fault = f"`eval_fraction={config.eval_fraction}` of {len(train)} leaves no example to train on."
        raise UserError(f"{fault} Lower it, or pass `eval_path`.")
    order = np.random.RandomState(seed % 2**32).permutation(len(train))  # NumPy keeps this stream stable.
    return train.select(np.sort(order[size:])), train.select(np.sort(order[:size]))


def _renamed(dataset: Dataset, names: list[str]) -> Dataset:
    return replace(dataset, stats=replace(dataset.stats, sources=names))


def _at_least_one(items: Iterator[cache.Entry], stats: Stats) -> Iterator[cache.Entry]:
    if (first := next(items, None)) is None:
        lines = [f"No row of {', '.join(stats.sources)} is left to train on.", *tallies(stats)]
        if any("max_length" in reason for reason in stats.dropped):
            lines.append("Raise `max_length`.")
        if "no target" in stats.dropped:
            lines.append("A conversation needs an assistant turn, or `train_on_all`.")
        raise UserError("\n".join(lines))
    yield first
    yield from items


def _holds_pairs(source: sources.Source, config: DataConfig) -> bool:
    if config.completion is not None or config.shape != "auto" or config.train_on_all:
        return False
    known = {"chosen", "rejected", *(name for shape in shapes.SHAPES for name in shape.needs)}
    first_rows = (row for _, row in itertools.islice(source.read(known, lambda note: None), 10))
    return {"chosen", "rejected"} <= set(map(fold, next((row for row in first_rows if isinstance(row, Mapping)), ())))
