"""From what the user names to datasets."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

import numpy as np

from fnqlora.data import cache, sources, task, template
from fnqlora.data.config import DataConfig
from fnqlora.data.dataset import Dataset
from fnqlora.data.encode import Encoder, Item
from fnqlora.data.report import tallies
from fnqlora.data.stats import Stats
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.errors import UserError


def load(
    source: Any,
    tokenizer: Any,
    config: DataConfig = DataConfig(),  # noqa: B008 (frozen)
    *,
    preference: bool = False,
    progress: bool = False,
) -> Dataset:
    """Reads and tokenises a path, several paths or a list of dicts. Files are tokenised once, into a cache.

    With `preference`, rows are prompt/chosen/rejected and each item is a pair. The paths and the held-out
    share in `config` belong to the command line, and play no part here.

    >>> data = load([{"question": "2 + 2?", "answer": "4"}], tokenizer)
    >>> (example,) = data[0]
    >>> tokenizer.decode(example.input_ids[example.mask])
    '4<|im_end|>'
    """
    found = sources.resolve(source)
    vocabulary = Vocabulary(tokenizer)
    chosen = template.find(config.template, tokenizer, vocabulary)
    encoder = Encoder(chosen, config, preference)

    def build(write: cache.Write) -> tuple[str | None, Stats]:
        items = _at_least_one(encoder.items(found), encoder.stats)
        write(_with_progress(items, encoder.stats) if progress else items)
        return encoder.template_source, encoder.stats

    group = 2 if preference else 1
    digests = [each.digest for each in found]
    if None in digests:
        return cache.in_memory(build, group)
    settings = asdict(replace(config, path=(), eval_path=(), eval_fraction=0.0))
    libraries = version("transformers"), version("tokenizers")
    name = cache.key(digests, vocabulary.digest(), chosen.source, settings, preference, libraries)
    return _renamed(cache.cached(name, build, group), [each.name for each in found])


def prepare(
    config: DataConfig, tokenizer: Any, *, seed: int, preference: bool = False, progress: bool = False
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out set that the `--data.*` flags ask for."""

    def read(source: Any) -> Dataset:
        return load(source, tokenizer, config, preference=preference, progress=progress)

    if config.path:
        train, held_out = read(config.path), None
    elif preference:
        raise UserError("--loss dpo needs --data.path, with the columns 'prompt', 'chosen' and 'rejected'.")
    elif config.prompt is not None or config.shape != "auto":
        raise UserError("--data.prompt and --data.shape describe the columns of a file. Pass --data.path.")
    else:
        train, held_out = (_renamed(load(rows, tokenizer, config), [task.NAME]) for rows in task.generate())

    if config.eval_path:
        return train, read(config.eval_path)
    if not config.eval_fraction:
        return train, held_out
    size = max(1, round(config.eval_fraction * len(train)))
    if size >= len(train):
        fault = f"--data.eval-fraction {config.eval_fraction} of {len(train)} leaves no example to train on."
        raise UserError(f"{fault} Lower it, or pass --data.eval-path.")
    order = np.random.RandomState(seed % 2**32).permutation(len(train))  # NumPy keeps this stream stable.
    return train.select(np.sort(order[size:])), train.select(np.sort(order[:size]))


def _renamed(dataset: Dataset, names: list[str]) -> Dataset:
    return replace(dataset, stats=replace(dataset.stats, sources=names))


def _at_least_one(items: Iterator[Item], stats: Stats) -> Iterator[Item]:
    if (first := next(items, None)) is None:
        lines = [f"No row of {', '.join(stats.sources)} is left to train on.", *tallies(stats)]
        if any("max-length" in reason for reason in stats.dropped):
            lines.append("Raise --data.max-length.")
        if "no target" in stats.dropped:
            lines.append("A conversation needs an assistant turn, or --data.train-on-all.")
        raise UserError("\n".join(lines))
    yield first
    yield from items


def _with_progress(items: Iterable[Item], stats: Stats) -> Iterator[Item]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TimeElapsedColumn

    console = Console(stderr=True)
    columns = "Tokenising", BarColumn(), "{task.completed:,} rows", TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        job = bar.add_task("", total=None)
        for number, item in enumerate(items):
            if number % 256 == 0:
                bar.update(job, completed=stats.rows)
            yield item
