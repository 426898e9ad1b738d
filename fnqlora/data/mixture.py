"""Several datasets as one, each as often as its weight says."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fnqlora import checksums
from fnqlora.data import cache
from fnqlora.data.dataset import Dataset
from fnqlora.data.images.processor import Processor
from fnqlora.data.stats import Stats, Tally, joined
from fnqlora.errors import UserError


def mix(
    sources: Sequence[Dataset], weights: Sequence[float], held_out: Sequence[Dataset], seed: int
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out set. An epoch has each item of a source `weight` times.

    For a weight's fraction, the seed chooses the items. Held-out items count once.
    """
    whole = _concatenate([*sources, *held_out])
    random, start = np.random.RandomState(seed % 2**32), 0
    chosen, stats = [], []
    for number, (source, weight) in enumerate(zip(sources, weights, strict=True), 1):
        count = max(1, round(weight * len(source)))
        chosen.append(start + np.sort(np.resize(random.permutation(len(source)), count)))
        note = f"source {number} has weight {weight:g}: an epoch takes {count:,} examples from its {len(source):,}"
        stats.append(replace(source.stats, file_notes=source.stats.file_notes | {note: Tally(1, 0, "")}))
        start += len(source)
    removed = sum((collections.Counter(source.removed) for source in sources), collections.Counter[str]())
    train = replace(whole, stats=joined(stats), removed=removed).select(np.concatenate(chosen))
    read_apart = [part.stats for part in held_out if all(part.stats is not source.stats for source in sources)]
    headers = [names for part in held_out for names in part.stats.headers]
    rest = replace(whole, stats=replace(joined(read_apart), headers=headers, marked=train.stats.marked))
    rest = rest.select(np.arange(start, len(whole)))
    return train, rest if held_out else None


def _concatenate(parts: Sequence[Dataset]) -> Dataset:
    """Through the cache, so that the tokens stay on disk."""
    first = parts[0]
    templates = {part.template for part in parts} - {None}
    if len(templates) > 1:
        raise UserError("The sources have different chat templates, and a model learns one. Set `template` once.")
    for part in parts:
        if (part.holds_pairs, list(part.extras)) != (first.holds_pairs, list(first.extras)):
            both = f"{first.stats.sources[0]} and {part.stats.sources[0]}"
            raise UserError(f"{both} cannot be mixed. All sources or none must hold pairs, with the same `extras`.")
    seeing = [part.config for part in parts if part.has_images] or [first.config]
    if any(config.processor_keywords != seeing[0].processor_keywords for config in seeing):
        raise UserError("The sources have different `processor_kwargs`, and a model learns under one. Set them once.")
    processor = Processor(first.tokenizer, seeing[0].processor_keywords)
    all_have_rows, all_are_prompts = all(p.store.rows for p in parts), all(p.holds_prompts for p in parts)
    form = cache.Form(len(first[0]), tuple(first.extras), all_have_rows, all_are_prompts, processor)
    rows = [(len(p.sources), checksums.of_bytes([p.store.rows[0].data])) for p in parts if p.store.rows]
    contents = [(part.fingerprint, part.template, checksums.of_bytes([part.keys.tobytes()])) for part in parts]
    name = cache.key(contents, rows, [part.store.image_places for part in parts])
    stats = Stats(template_source=next(iter(templates), None))
    whole = cache.cached(name, lambda: (_entries(parts, all_have_rows), stats), form)
    whole = replace(whole, config=replace(whole.config, processor_kwargs=seeing[0].processor_kwargs))
    names = [source for part in parts for source in part.sources]
    return replace(whole, sources=names, tokenizer=first.tokenizer, reread=functools.partial(_with_rows, parts))


def _with_rows(parts: Sequence[Dataset]) -> Dataset:
    return _concatenate([part.with_rows() for part in parts])


def _entries(parts: Sequence[Dataset], with_rows: bool) -> Iterator[cache.Entry]:
    sources_before = 0
    for part in parts:
        columns, keys = list(part.extras.values()), part.keys
        for i, item in enumerate(part):
            row = part.row(i) if with_rows else None
            row = row and row._replace(source=sources_before + row.source)
            yield cache.Entry(item, [column[i] for column in columns], row, int(keys[i, 0]), part.images(i))
        sources_before += len(part.sources)
