"""From what the user names to datasets."""

import contextlib
import functools
import itertools
import os
from collections.abc import Generator, Iterator, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Any

from fnqlora.console import Console
from fnqlora.data import cache, records, sources, splitting, task, template
from fnqlora.data.config import DataConfig
from fnqlora.data.dataset import Dataset
from fnqlora.data.encode import Encoder
from fnqlora.data.images.processor import Processor
from fnqlora.data.marked import COLUMN as MARK
from fnqlora.data.marked import HOW_TO_MARK, NO_MARK
from fnqlora.data.report import on_bad_replies, tallies
from fnqlora.data.rows import BadColumn, BadRow
from fnqlora.data.shapes import AS_PROMPTS, Kind
from fnqlora.data.stats import Stats
from fnqlora.errors import UserError, warn

_FILES_CHECKED, _ROWS_CHECKED = 20, 10_000
_TASKS, _HELD_OUT_TASKS = 4096, 16  # of an environment that has no data


def load(
    source: Any,
    tokenizer: Any,
    config: DataConfig = DataConfig(),  # noqa: B008 (frozen)
    *,
    preference: bool | None = False,
    prompts: bool | None = False,
    marked: bool = False,
    progress: bool = False,
) -> Dataset:
    """Reads and tokenises a path, several paths, a list of dicts or a `datasets.Dataset`. Files are cached.

    With `preference`, rows are prompt/chosen/rejected and each item is a pair. None leaves that to the columns.
    With `prompts`, for `fq.grpo`, a row needs only a prompt, and its columns are kept for the rewards. None, for
    `fq.distill`, takes a row as a prompt if it has no reply. With `marked`, for `fq.kto`, each reply is good or bad.
    The rows are those of `source`, whatever `config.path` says. A held-out set takes a call of its own.
    The model's context is the tokenizer's `model_max_length`, which `fq.load_tokenizer` sets.

    >>> data = load([{"question": "2 + 2?", "answer": "4"}], tokenizer)
    >>> (example,) = data[0]
    >>> tokenizer.decode(example.input_ids[example.mask])
    '4<|im_end|>'
    """
    if config.eval_path or config.eval_fraction:
        raise UserError(
            "`eval_path` and `eval_fraction` have no effect on fq.data.load. "
            "Leave them out, and load the held-out set with a call of its own."
        )
    dataset = read(source, tokenizer, config, _kind(preference, prompts, marked), progress)
    if idle := idle_settings(config, [dataset]):
        raise UserError(" ".join(idle.values()))
    for line in tallies(dataset.stats):
        if line.startswith("Dropped"):
            warn(line)
    return dataset


def _kind(preference: bool | None, prompts: bool | None, marked: bool) -> Kind | None:
    if bool(preference) + (prompts is None or prompts) + marked > 1:
        raise UserError("Pass only one of `prompts`, `preference` and `marked`.")
    if prompts is None:
        return "examples or prompts"
    if prompts or marked:
        return "prompts" if prompts else "marked examples"
    return None if preference is None else "pairs" if preference else "examples"


def read(
    source: Any, tokenizer: Any, config: DataConfig, kind: Kind | None, progress: bool = False, keep_rows: bool = False
) -> Dataset:
    """A `kind` of None leaves it to the columns whether the rows are pairs."""
    source = list(source) if isinstance(source, Iterator) else source  # which may be read again
    found = sources.resolve(source, config.eval_path)
    chosen = template.find(config.template, tokenizer)
    kind = kind or records.kind_of(found[0], config)
    processor, folders = Processor(tokenizer, config.processor_keywords), [os.path.abspath(x.folder) for x in found]
    extras, as_prompts = (*config.extras, *[MARK] * (kind == "marked examples")), kind in AS_PROMPTS
    form = cache.Form(2 if kind == "pairs" else 1, extras, keep_rows or as_prompts, as_prompts, processor, folders)
    digests = [each.digest and each.digest() for each in found]
    reading = config.of_the_rows
    with contextlib.ExitStack() as stack:  # so that a bar never outlasts an error

        def make() -> tuple[cache.Entries, Stats]:
            stack.close()
            encoder = Encoder(chosen, processor, config, kind, form.rows)
            return stack.enter_context(contextlib.closing(_entries(encoder, found, progress))), encoder.stats

        if None in digests:
            entries, stats = make()
            dataset = cache.in_memory(entries, form, stats)
        else:
            libraries = version("transformers"), version("tokenizers")
            settings = asdict(reading), config.as_in_format_2, processor.settings, kind
            name = cache.key(digests, chosen.vocabulary.digest(), chosen.source, settings, form[:4], libraries)
            dataset = _renamed(cache.cached(name, make, form), [each.name for each in found])
    if kind == "examples or prompts" and not dataset.target_counts.any():
        dataset = replace(read(source, tokenizer, config, "prompts", progress), stats=dataset.stats)
    dataset = dataset.as_tasks() if kind == "tasks" else dataset
    reread = functools.partial(read, source, tokenizer, config, kind, keep_rows=True)
    return replace(dataset, tokenizer=tokenizer, config=reading, reread=reread)


def prepare(
    config: DataConfig,
    tokenizer: Any,
    *,
    seed: int,
    kind: Kind | None = "examples",
    progress: bool = False,
    keep_rows: bool = False,
) -> tuple[Dataset, Dataset | None]:
    """The training set and the held-out set that `config` names, which have no row in common."""

    def read_rows(source: Any) -> Dataset:
        return read(source, tokenizer, config, kind, progress, keep_rows)

    if config.path:
        train, held_out = read_rows(config.path), None
    elif kind == "pairs":
        raise UserError("`preference=True` needs `path`, with the columns 'prompt', 'chosen' and 'rejected'.")
    elif kind == "marked examples":
        raise UserError(f"`marked=True` needs `path`. {HOW_TO_MARK}")
    elif config.prompt is not None or config.shape != "auto":
        raise UserError("`prompt` and `shape` describe the columns of a file. Pass `path`.")
    elif kind == "tasks":
        return _without_rows(read_rows([{"prompt": ""}]), config, tokenizer)
    else:
        train, held_out = (_renamed(read_rows(rows), [task.NAME]) for rows in task.generate())

    if config.eval_path:
        held_out = read(config.eval_path, tokenizer, config.of_the_rows, kind, progress, keep_rows)
    elif config.eval_fraction:
        split = splitting.by_position if config.as_in_format_2 else splitting.split
        train, held_out = split(train, config.eval_fraction, seed)
    return train if config.as_in_format_2 or held_out is None else splitting.without(train, held_out), held_out


def _without_rows(empty: Dataset, config: DataConfig, tokenizer: Any) -> tuple[Dataset, Dataset]:
    """For an environment that sets its own tasks: one empty prompt, many times."""
    if config.eval_fraction:
        raise UserError("`eval_fraction` needs `path`. The environment's own tasks are held out without it.")
    empty = _renamed(empty, ["the environment"])
    if config.eval_path:
        return empty.select([0] * _TASKS), read(config.eval_path, tokenizer, config.of_the_rows, "tasks")
    return empty.select([0] * _TASKS), empty.select([0] * _HELD_OUT_TASKS)


def idle_settings(config: DataConfig, datasets: Sequence[Dataset]) -> dict[str, str]:
    """A message for each setting that has had no effect on any of these, by its name."""
    idle = {}
    found = {name for dataset in datasets for name in dataset.stats.ignored} | set(config.ignore) - config.hidden
    if both := set(config.ignore) & set(config.named):
        idle["ignore"] = f"`ignore` names {min(both)!r}, which a template or `extras` reads. Keep one."
    if missing := [name for name in config.ignore if name not in found]:
        idle["ignore"] = f"`ignore` names {missing[0]!r}, which no row has. Check its spelling, or leave it out."
    if not any(dataset.has_images for dataset in datasets) and config.processor_kwargs is not None:
        idle["processor_kwargs"] = "`processor_kwargs` has no effect, as no row has an image. Leave it out."
    if missing := [name for name in config.image if not any(name in part.stats.image_columns for part in datasets)]:
        idle["image"] = f"`image` names {missing[0]!r}, in which no row has an image. Check its spelling."
    if not any(dataset.template for dataset in datasets):
        idle |= {
            name: f"`{name}` has no effect on text or token ids. Leave it out."
            for name in ("template", "template_kwargs")
            if getattr(config, name) is not None
        }
    if all(dataset.stats.shapes == ["text"] for dataset in datasets):
        idle |= {
            name: f"`{name}` has no effect on plain text, all of which is learned. Leave it out."
            for name in ("train_on_all", "overlong")
            if getattr(config, name) != getattr(DataConfig, name)
        }
    return idle


def with_references(prompts: Dataset, config: DataConfig) -> Dataset | None:
    """Those of the prompts that have a reference, as examples that end in it. They keep their rows."""
    if not (conversations := prompts.conversations()):
        return None
    rows = [row for row in map(prompts.row, range(len(prompts))) if row.reference]
    numbered = [conversation | {"id": number} for number, conversation in enumerate(conversations)]
    examples = read(numbered, prompts.tokenizer, config, "examples", keep_rows=True)
    kept = (rows[row.columns["id"]]._replace(whole=row.whole) for row in map(examples.row, range(len(examples))))
    entries = (cache.Entry(examples[i], (), row, images=examples.images(i)) for i, row in enumerate(kept))
    form = cache.Form(1, (), rows=True, processor=Processor(prompts.tokenizer, config.processor_keywords))
    dataset = cache.in_memory(entries, form, replace(examples.stats, unused={}))
    return replace(dataset, sources=prompts.sources, tokenizer=prompts.tokenizer)


def _renamed(dataset: Dataset, names: list[str]) -> Dataset:
    return replace(dataset, sources=names, stats=replace(dataset.stats, sources=names))


def _entries(encoder: Encoder, found: list[sources.DataSource], progress: bool) -> Generator[Any, None, None]:
    """At least one `Entry`."""
    count, stats = 0, encoder.stats
    with Console(quiet=not progress).counting("Tokenising", None) as advance:
        for entry in encoder.items(found):
            if isinstance(entry, cache.Entry):
                count += 1
                advance()
            yield entry
    if not count:
        lines = [f"No row of {', '.join(stats.sources)} is left to train on.", *tallies(stats), *on_bad_replies(stats)]
        if any("max_length" in reason for reason in stats.dropped):
            lines.append("Raise `max_length`.")
        if stats.image_columns and any("over" in reason for reason in stats.dropped):
            lines.append("Fewer tiles or pixels, set in `processor_kwargs`, give an image fewer tokens.")
        if any("context" in reason for reason in stats.dropped):
            lines.append("Shorten the rows, or pass a `max_length` to cut them at.")
        if NO_MARK in stats.dropped:
            lines.append(HOW_TO_MARK)
        if "no target" in stats.dropped:
            lines.append("A conversation needs an assistant turn, or `train_on_all`.")
        raise UserError("\n".join(lines))


def check_first_rows(config: DataConfig, kind: Kind | None, spare_columns: bool = False) -> None:
    """Finds a missing file or column at once, without a tokenizer. A hub dataset has to be downloaded first."""
    for paths, held_out in (config.path, config.eval_path), (config.eval_path, ()):
        found = [each for name in paths if sources.is_local(name) for each in sources.resolve(name, held_out)]
        for source in found[:_FILES_CHECKED]:
            rows = records.read(source, config, kind or records.kind_of(found[0], config), lambda note: None)
            first = list(itertools.islice(rows, _ROWS_CHECKED if config.skip_bad_rows else 1))
            excused = config.skip_bad_rows and (len(found) > 1 or len(first) == _ROWS_CHECKED)
            if first and isinstance(first[0][1], BadColumn):
                excused = spare_columns
            if first and all(isinstance(row, BadRow) for _, row in first) and not excused:
                raise UserError(f"{source.name}, {first[0][0]}: {first[0][1]}")


def kind_to_score(config: DataConfig, as_trained: Kind | None) -> Kind | None:
    """A run that learned from marks is also scored on rows that have none."""
    local = [each for name in config.path if sources.is_local(name) for each in sources.resolve(name, ())]
    if as_trained != "marked examples" or not local:
        return as_trained
    with contextlib.suppress(UserError):
        for _, row in itertools.islice(records.read(local[0], config, as_trained, lambda note: None), _ROWS_CHECKED):
            if isinstance(row, records.ParsedRow) and row.dropped != NO_MARK:
                return as_trained
    return None


def kind_for_any_use(config: DataConfig) -> Kind | None:
    """Prompts, if the rows can be read as nothing else."""
    try:
        check_first_rows(config, None)
    except UserError:
        with contextlib.suppress(UserError):
            check_first_rows(config, "prompts")
            return "prompts"
        raise
    return None
