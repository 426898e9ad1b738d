"""`fnqlora eval`."""

import contextlib
import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from fnqlora import data, settings
from fnqlora.cli import values
from fnqlora.cli.flags.inference import EvalFlags
from fnqlora.cli.flags.training import DataFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core.checks import check_length
from fnqlora.data import loading, reasoning, report, template
from fnqlora.data.steps import Division
from fnqlora.errors import UserError
from fnqlora.io.export import predictions
from fnqlora.runs.record import OF_THE_ROWS, Record, kind_of_rows
from fnqlora.runs.trained import Trained
from fnqlora.train import answers, objectives

_AT_ONCE, _ANSWERED_AT_ONCE = 32, 1024  # examples
_MICRO_TOKENS, _TOKENS_TO_READ = 4096, 256
_SHOWN, _WIDTH = 3, 100  # wrong answers, and characters of each text


def main(flags: EvalFlags) -> None:
    trained, generates = values.trained(flags), flags.exact_match or flags.predictions is not None
    dataset = _examples(flags.data, trained, keep_rows=generates)
    check_length(trained.model, dataset.longest)
    prompted = _answerable(dataset, trained.model.context) if generates else dataset
    if flags.predictions and prompted.stats.shapes == ["text"]:
        raise UserError("Plain text has no prompts to answer. Leave --predictions out.")
    model, unread = trained.open_base()
    base, division = unread.read(CONSOLE), Division(_MICRO_TOKENS, model.can_share_prefixes, not model.skeleton.packed)
    results, wrong = {}, []  # type: ignore[var-annotated]
    for name, lora in [("base", None)] * flags.base + [("adapter", trained.lora)]:
        policy = objectives.Policy(model, base, lora)
        with CONSOLE.counting(f"Scoring the {name}", len(dataset)) as advance:
            loss = objectives.sft().evaluate(policy, dataset, division, _AT_ONCE, advance)["loss"]
        results[name] = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if generates:
            right, wrong = _matches(trained, policy, prompted, flags.predictions if lora is not None else None)
            results[name]["exact_match"] = right / len(prompted)

    if flags.json:
        CONSOLE.show(json.dumps({"examples": len(dataset), **report.as_json(prompted), **results}, indent=2))
        return
    CONSOLE.say(report.size(dataset), *report.tallies(dataset.stats), *report.removals(prompted))
    CONSOLE.say(" " * 8 + "".join(f"{column.replace('_', ' '):>13}" for column in results["adapter"]))
    for name, row in results.items():
        CONSOLE.say(f"{name:8}" + "".join(f"{v:13.1%}" if k == "exact_match" else f"{v:13.4f}" for k, v in row.items()))
    if wrong:
        CONSOLE.show("", "The adapter's first wrong answers:", *wrong)
    if flags.predictions:
        CONSOLE.show(f"Each row is in {flags.predictions}, with its prediction.")


def _examples(config: data.DataConfig, trained: Trained, keep_rows: bool) -> data.Dataset:
    """Of a preference pair, the chosen reply. The rows of a GRPO run are scored on their references."""
    dataset = _dataset(config, trained, keep_rows)
    if not dataset.holds_prompts:
        return dataclasses.replace(dataset, store=dataclasses.replace(dataset.store, index=dataset.store.index[:, :1]))
    reading = data.DataConfig(max_length=config.max_length, overlong=config.overlong, template=config.template)
    if (scored := loading.with_references(dataset, reading)) is None:
        raise UserError("These rows have no reference to score. A run's held-out reward is in its metrics.jsonl.")
    unscored = {"no reference": len(dataset) - len(dataset.conversations())}
    unscored |= {f"with its reference, {reason}": tally.rows for reason, tally in scored.stats.dropped.items()}
    stats = dataclasses.replace(dataset.stats, cut=scored.stats.cut)
    return dataclasses.replace(scored, stats=stats, removed={reason: rows for reason, rows in unscored.items() if rows})


def _answerable(dataset: data.Dataset, context: int | None) -> data.Dataset:
    """Those that have a reply, and fit the model with all of it."""
    examples = map(dataset.whole, range(len(dataset)))
    unfit = np.array([len(mask) > (context or math.inf) or not mask.any() for _, mask in examples])
    if unfit.all():
        raise UserError("No row has a reply that fits the model's context whole. Leave --exact-match out.")
    return dataset.remove(unfit, "from exact match, having no reply that fits the model's context whole")


def _dataset(config: data.DataConfig, trained: Trained, keep_rows: bool) -> data.Dataset:
    """All of --data.path, or else the run's own held-out set."""
    if config.eval_path or config.eval_fraction:
        raise UserError("eval scores all of --data.path. Leave out --data.eval-path and --data.eval-fraction.")
    if config.path:
        kind = kind_of_rows(trained.notes)
        stored = trained.record.settings["data"] if trained.record else {}
        if set(map(os.path.abspath, config.path)) <= {*stored.get("path", ()), *stored.get("eval_path", ())}:
            config = dataclasses.replace(config, encoding=config.encoding or stored.get("encoding"))
        return loading.read(config.path, trained.tokenizer, config, kind, True, keep_rows)
    if (saved := trained.record) and saved.from_python and saved.held_out:
        held_out_config = data.DataConfig(max_length=config.max_length)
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


def _matches(
    trained: Trained, policy: objectives.Policy, dataset: data.Dataset, to: Path | None
) -> tuple[int, list[str]]:
    """How many replies are right, and the first that are wrong, in words."""
    right, wrong = 0, []  # type: ignore[var-annotated]
    replies = answers.ReplyFormat.of(policy.model, trained.tokenizer, trained.chat)
    # A wrong answer is cut short, unless someone will read it, or the model may reason before it answers.
    room = _TOKENS_TO_READ if to or _may_reason(trained) else 0
    spellings = dict(reversed(dataset.stats.headers))
    with contextlib.ExitStack() as stack:
        advance = stack.enter_context(CONSOLE.counting("Generating", len(dataset)))
        progress = stack.enter_context(predictions.writing(to)) if to else None
        for first in range(0, len(dataset), _ANSWERED_AT_ONCE):
            items = range(first, min(first + _ANSWERED_AT_ONCE, len(dataset)))
            examples, rows = list(map(dataset.whole, items)), list(map(dataset.row, items))
            tools = [row.tools for row in rows]
            found = answers.answer(*policy[:3], replies, examples, advance=advance, min_tokens=room, tools=tools)
            for item, row, answer in zip(items, rows, found, strict=True):
                right += answer.correct
                if not answer.correct and len(wrong) < _SHOWN:
                    wrong.append(_describe_error(dataset, item, answer))
                if progress is not None:
                    # A row that is no conversation has its prompt's text instead.
                    columns = row.columns if row.messages else {"prompt": answer.prompt}
                    progress.add({spellings.get(name, name): x for name, x in columns.items()}, _verdict(answer))
    return right, wrong


def _may_reason(trained: Trained) -> bool:
    return trained.chat and reasoning.has_a_place(template.settled(trained.tokenizer))


def _verdict(answer: answers.Answer) -> dict[str, Any]:
    calls = {"reference_tool_calls": answer.expected.tool_calls} if answer.expected.tool_calls else {}
    return predictions.fields(answer.given) | {"reference": answer.expected.content, **calls, "correct": answer.correct}


def _describe_error(dataset: data.Dataset, item: int, answer: answers.Answer) -> str:
    turns = reversed(dataset.row(item).messages)
    asked = next((turn["content"] for turn in turns if turn["role"] == "user"), answer.prompt)
    texts = asked, answers.as_text(answer.expected), answers.as_text(answer.given)
    asked, expected, given = (repr(text[:_WIDTH] + "..." * (len(text) > _WIDTH)) for text in texts)
    return f"  {dataset.place(item)}: {asked}\n    expected {expected}\n    got      {given}"
