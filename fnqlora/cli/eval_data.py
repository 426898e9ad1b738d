"""The rows that `fnqlora eval` scores."""

import dataclasses
import os

import numpy as np

from fnqlora import data, settings
from fnqlora.cli import values
from fnqlora.cli.flags.inference import EvalFlags
from fnqlora.cli.flags.training import DataFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.data import loading
from fnqlora.errors import UserError
from fnqlora.runs.record import OF_THE_ROWS, Record, kind_of_rows
from fnqlora.runs.trained import Trained


def with_replies(dataset: data.Dataset, config: data.DataConfig, needed: bool) -> data.Dataset | None:
    """Of a preference pair, the chosen reply. The rows of a GRPO run are scored on their references."""
    if not dataset.holds_prompts:
        dataset = dataset.without_bad_replies()
        dataset = dataset.remove(dataset.target_counts == 0, "no reference")
        if not len(dataset):
            raise UserError("None of these rows has a good reply to score. Pass a --data.path that has.")
        return dataclasses.replace(dataset, store=dataclasses.replace(dataset.store, index=dataset.store.index[:, :1]))
    kept = {name: getattr(config, name) for name in ("max_length", "overlong", "template")}
    reading = data.DataConfig(**kept, processor_kwargs=dataset.config.processor_kwargs)
    if (scored := loading.with_references(dataset, reading)) is None and not needed:
        return None
    if scored is None:
        raise UserError("These rows have no reference to score. A run's held-out results are in its metrics.jsonl.")
    unscored = {"no reference": len(dataset) - len(dataset.conversations())}
    unscored |= {f"with its reference, {reason}": tally.rows for reason, tally in scored.stats.dropped.items()}
    stats = dataclasses.replace(dataset.stats, cut=scored.stats.cut)
    return dataclasses.replace(scored, stats=stats, removed={reason: rows for reason, rows in unscored.items() if rows})


def read(flags: EvalFlags, trained: Trained, keep_rows: bool) -> data.Dataset:
    """All of --data.path, or else the run's own held-out set."""
    config = flags.data
    if config.eval_path or config.eval_fraction:
        raise UserError("eval scores all of --data.path. Leave out --data.eval-path and --data.eval-fraction.")
    if config.path:
        kind = flags.kind_of_rows(kind_of_rows(trained.notes))
        stored = trained.record.settings["data"] if trained.record else {}
        if set(map(os.path.abspath, config.path)) <= {*stored.get("path", ()), *stored.get("eval_path", ())}:
            config = dataclasses.replace(config, encoding=config.encoding or stored.get("encoding"))
        return loading.read(config.path, trained.tokenizer, config, kind, True, keep_rows)
    if (saved := trained.record) and saved.from_python and saved.held_out:
        held_out_config = data.DataConfig(max_length=config.max_length, processor_kwargs=config.processor_kwargs)
        return loading.read(trained.run.held_out, trained.tokenizer, held_out_config, "examples", keep_rows=keep_rows)
    if saved and not saved.from_python and settings.from_json(DataFlags, saved.settings["data"]).holds_out:
        return _held_out(config, trained, saved, keep_rows)
    raise UserError(f"{trained.run.path} has no held-out set. Pass --data.path.")


def _held_out(config: data.DataConfig, trained: Trained, saved: Record, keep_rows: bool) -> data.Dataset:
    """A share that was split off is split off again, which needs the very rows that the run had."""
    as_trained = settings.from_json(DataFlags, saved.settings["data"])
    # The run's tokenizer has its template, even if that file is gone.
    as_trained = dataclasses.replace(as_trained, template=None, encoding=config.encoding or as_trained.encoding)
    changes = {name: getattr(config, name) for name in (*OF_THE_ROWS, "template")}
    changes["template_kwargs"] = config.template_kwargs or as_trained.template_kwargs
    asked, kind = dataclasses.replace(as_trained, **changes), kind_of_rows(trained.notes)
    reading = trained.tokenizer, saved.settings["seed"], kind, CONSOLE
    rules = values.rules_of(as_trained, *reading)
    if as_trained.eval_path and not as_trained.sources:
        rows = rules(**vars(asked.of_the_rows))
        held_out = loading.read(as_trained.eval_path, trained.tokenizer, rows, kind, keep_rows=keep_rows)
        if asked == as_trained and saved.held_out not in (None, held_out.fingerprint):
            CONSOLE.warn(f"{', '.join(as_trained.eval_path)} has changed since the run scored it.")
        return held_out

    cure = "so rows that were trained on could be scored. Pass --data.path with rows that were not"
    train, scored = values.datasets(as_trained, *reading, keep_rows, rules)
    if scored is None or train.fingerprint != saved.fixed["data"]:
        raise UserError(f"The data of {trained.run.path}, or how it is read, has changed since it was trained, {cure}.")
    if asked == as_trained:
        return scored
    _, other = values.datasets(asked, *reading, keep_rows, rules)
    if other is None or not np.isin(other.keys[:, 0], scored.keys[:, 0]).all():
        raise UserError(f"These data flags keep other rows than the run's did, {cure}.")
    return other
