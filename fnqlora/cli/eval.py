"""`fnqlora eval`."""

import dataclasses
import json
import math
from typing import Any

from tensordict import TensorDict

from fnqlora import data, settings
from fnqlora.cli import values
from fnqlora.cli.flags import DataFlags, EvalFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.data import report
from fnqlora.data.steps import Division
from fnqlora.errors import UserError
from fnqlora.models.model import Model
from fnqlora.runs.run import Run
from fnqlora.runs.trained import Trained, open_run
from fnqlora.train import answers, evaluation, objectives

_AT_ONCE = 32  # examples
_MICRO_TOKENS = 4096


def main(flags: EvalFlags) -> None:
    trained = open_run(
        Run(flags.run, CONSOLE), flags.step, flags.model, flags.quantize, start(flags.device), flags.dtype
    )
    dataset = _chosen_replies(_dataset(flags.data, trained))
    model, unread = trained.open_base()
    base, division = unread.read(CONSOLE), Division(_MICRO_TOKENS, model.can_share_prefixes, not model.skeleton.packed)
    results = {}
    for name, lora in ("base", None), ("adapter", trained.lora):
        with CONSOLE.counting(f"Scoring the {name}", len(dataset)) as advance:
            loss = evaluation.evaluate(model, base, lora, dataset, objectives.sft(), division, _AT_ONCE, advance)[
                "loss"
            ]
        results[name] = {"loss": loss, "perplexity": math.exp(min(loss, 700))}
        if flags.exact_match:
            results[name]["exact_match"] = _matches(trained, model, base, lora, dataset) / len(dataset)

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
        return data.load(config.path, trained.tokenizer, config, preference=None, progress=True)
    if (saved := trained.record) and saved.from_python and saved.held_out:
        return data.load(trained.run.held_out, trained.tokenizer, data.DataConfig(max_length=config.max_length))
    if saved and not saved.from_python:
        own = settings.from_json(DataFlags, saved.settings["data"])
        reading = {
            name: value
            for name, value in vars(config).items()
            if name not in ("path", "eval_path", "eval_fraction", "extras")
        }
        if own.holds_out:
            own = dataclasses.replace(own, **reading)
            _, held_out = values.datasets(own, trained.tokenizer, saved.settings["seed"], None, CONSOLE)
            assert held_out is not None
            return held_out
    raise UserError(f"{trained.run.path} has no held-out set. Pass --data.path.")


def _chosen_replies(dataset: data.Dataset) -> data.Dataset:
    return dataclasses.replace(dataset, store=dataclasses.replace(dataset.store, index=dataset.store.index[:, :1]))


def _matches(trained: Trained, model: Model, base: Any, lora: TensorDict | None, dataset: data.Dataset) -> int:
    right = 0
    with CONSOLE.counting("Generating", len(dataset)) as advance:
        for first in range(0, len(dataset), _AT_ONCE):
            examples = [dataset[i][0] for i in range(first, min(first + _AT_ONCE, len(dataset)))]
            found = answers.answer(model, base, lora, trained.tokenizer, trained.chat, examples)
            right += sum(answer.given == answer.expected for answer in found)
            advance(len(examples))
    return right
