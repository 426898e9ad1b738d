"""`fnqlora eval`."""

import dataclasses
import json
import math
import os
from typing import Any

from tensordict import TensorDict

from fnqlora import data, settings
from fnqlora.cli import values
from fnqlora.cli.flags import DataFlags, EvalFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core.checks import check_length
from fnqlora.data import loading, report
from fnqlora.data.shapes import Kind
from fnqlora.data.steps import Division
from fnqlora.errors import UserError
from fnqlora.models.model import Model
from fnqlora.runs.record import OF_THE_ROWS, Record
from fnqlora.runs.trained import Trained
from fnqlora.train import answers, objectives

_AT_ONCE, _ANSWERED_AT_ONCE = 32, 1024  # examples
_MICRO_TOKENS = 4096


def main(flags: EvalFlags) -> None:
    trained = values.trained(flags)
    dataset = _chosen_replies(_with_replies(_dataset(flags.data, trained), flags.data))
    check_length(trained.model, dataset.longest)
    prompted = _with_prompts(dataset, flags.data, trained) if flags.exact_match else dataset
    model, unread = trained.open_base()
    base, division = unread.read(CONSOLE), Division(_MICRO_TOKENS, model.can_share_prefixes, not model.skeleton.packed)
    results = {}
    for name, lora in ("base", None), ("adapter", trained.lora):
        with CONSOLE.counting(f"Scoring the {name}", len(dataset)) as advance:
            scores = objectives.sft().evaluate(
                objectives.Policy(model, base, lora), dataset, division, _AT_ONCE, advance
            )
        loss = scores["loss"]
        results[name] = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if flags.exact_match:
            results[name]["exact_match"] = _matches(trained, model, base, lora, prompted) / len(prompted)

    if flags.json:
        CONSOLE.show(json.dumps({"examples": len(dataset), **results}, indent=2))
        return
    CONSOLE.say(report.size(dataset), *report.tallies(dataset.stats))
    CONSOLE.say(" " * 8 + "".join(f"{column.replace('_', ' '):>13}" for column in results["base"]))
    for name, row in results.items():
        CONSOLE.say(f"{name:8}" + "".join(f"{v:13.1%}" if k == "exact_match" else f"{v:13.4f}" for k, v in row.items()))


def _dataset(config: data.DataConfig, trained: Trained) -> data.Dataset:
    """All of --data.path, or else the run's own held-out set."""
    if config.eval_path or config.eval_fraction:
        raise UserError("eval scores all of --data.path. Leave out --data.eval-path and --data.eval-fraction.")
    if config.path:
        own = trained.record.settings["data"] if trained.record else {}
        if set(map(os.path.abspath, config.path)) <= {*own.get("path", ()), *own.get("eval_path", ())}:
            config = dataclasses.replace(config, encoding=config.encoding or own.get("encoding"))
        return loading.read(config.path, trained.tokenizer, config, _kind(trained), progress=True)
    if (saved := trained.record) and saved.from_python and saved.held_out:
        return data.load(trained.run.held_out, trained.tokenizer, data.DataConfig(max_length=config.max_length))
    if saved and not saved.from_python and settings.from_json(DataFlags, saved.settings["data"]).holds_out:
        return _held_out(config, trained, saved)
    raise UserError(f"{trained.run.path} has no held-out set. Pass --data.path.")


def _held_out(config: data.DataConfig, trained: Trained, saved: Record) -> data.Dataset:
    """A share that was split off is split off again, which needs the very rows that the run had."""
    own = settings.from_json(DataFlags, saved.settings["data"])
    own = dataclasses.replace(own, template=None)  # The run's tokenizer has it, even if its file is gone.
    asked = dataclasses.replace(own, **{name: getattr(config, name) for name in (*OF_THE_ROWS, "template")})
    asked = dataclasses.replace(asked, encoding=config.encoding or own.encoding)
    if own.eval_path and not own.sources:
        held_out = loading.read(own.eval_path, trained.tokenizer, asked.of_the_rows, _kind(trained))
        if asked == own and saved.held_out not in (None, held_out.fingerprint):
            CONSOLE.warn(f"{', '.join(own.eval_path)} has changed since the run scored it.")
        return held_out

    def read(flags: DataFlags) -> Any:
        return values.datasets(flags, trained.tokenizer, saved.settings["seed"], _kind(trained), CONSOLE)

    cure = "so rows that were trained on could be scored. Pass --data.path with rows that were not"
    train, held_out = read(own)
    if train.fingerprint != saved.fixed["data"]:
        raise UserError(f"The data of {trained.run.path}, or how it is read, has changed since it was trained, {cure}.")
    if asked == own:
        return held_out
    _, other = read(asked)
    if len(other.store.index) != len(held_out.store.index):
        raise UserError(f"These data flags keep other rows than the run's did, {cure}.")
    return other


def _kind(trained: Trained) -> Kind | None:
    return "prompts" if trained.notes.get("sampled") else None


def _with_replies(dataset: data.Dataset, config: data.DataConfig) -> data.Dataset:
    """The rows of a GRPO run are scored on their references."""
    if not dataset.holds_prompts:
        return dataset
    if not (rows := dataset.conversations()):
        raise UserError("These rows have no reference to score. A run's held-out reward is in its metrics.jsonl.")
    if len(rows) < len(dataset):
        CONSOLE.warn(f"{len(dataset) - len(rows):,} of the {len(dataset):,} rows have no reference, and are left out.")
    settings = {"max_length": config.max_length, "overlong": config.overlong, "template": config.template}
    return data.load(rows, dataset.tokenizer, data.DataConfig(**settings))  # type: ignore[arg-type]


def _with_prompts(dataset: data.Dataset, config: data.DataConfig, trained: Trained) -> data.Dataset:
    """Where every token is a target, only reading the rows again tells their last replies from their prompts."""
    if not (config.train_on_all and dataset.template):
        return dataset
    return _chosen_replies(_dataset(dataclasses.replace(config, train_on_all=False), trained))


def _chosen_replies(dataset: data.Dataset) -> data.Dataset:
    return dataclasses.replace(dataset, store=dataclasses.replace(dataset.store, index=dataset.store.index[:, :1]))


def _matches(trained: Trained, model: Model, base: Any, lora: TensorDict | None, dataset: data.Dataset) -> int:
    right = 0
    with CONSOLE.counting("Generating", len(dataset)) as advance:
        for first in range(0, len(dataset), _ANSWERED_AT_ONCE):
            examples = [dataset[i][0] for i in range(first, min(first + _ANSWERED_AT_ONCE, len(dataset)))]
            found = answers.answer(model, base, lora, trained.tokenizer, trained.chat, examples, advance=advance)
            right += sum(answer.given == answer.expected for answer in found)
    return right
