"""`fnqlora generate` and `fnqlora eval`."""

import dataclasses
import json
import math
from typing import Any

import jinja2
from tensordict import TensorDict

from fnqlora import data
from fnqlora.core import keys
from fnqlora.core.losses import cross_entropy
from fnqlora.core.step import evaluate
from fnqlora.errors import UserError
from fnqlora.models.model import Model
from fnqlora.run import answers, display, trained
from fnqlora.run.commands import EvalCommand, GenerateCommand
from fnqlora.run.config import from_json

_AT_ONCE = 32  # examples
_MICRO_TOKENS = 4096


def generate(command: GenerateCommand) -> None:
    run = trained.for_inference(command)
    prompt = _prompt(run, command.prompt, command.system)
    model, base = trained.load_base(run)
    options: dict[str, Any] = {"max_new_tokens": command.max_new_tokens}
    options["stop"] = answers.stop_tokens(model, run.tokenizer, run.chat)
    if command.temperature:
        options |= {"key": keys.key(command.seed), "temperature": command.temperature, "top_p": command.top_p}
    for title, lora in [("Base", None), ("Adapter", run.lora)] if command.compare else [("", run.lora)]:
        (answer,) = answers.answers(model, base, lora, run.tokenizer, [prompt], **options)
        display.say(*([f"--- {title}"] if title else []), display.printable(answer))


def eval_(command: EvalCommand) -> None:
    run = trained.for_inference(command)
    dataset = _dataset(command, run)
    model, base = trained.load_base(run)
    results = {}
    with display.counting("Evaluating", 2 * len(dataset)) as advance:
        for name, lora in ("base", None), ("adapter", run.lora):
            total = weight = right = 0.0
            for start in range(0, len(dataset), _AT_ONCE):
                items = range(start, min(start + _AT_ONCE, len(dataset)))
                share, padded = model.can_share_prefixes, not model.skeleton.packed
                batches = data.steps.divide(dataset, items, _MICRO_TOKENS, share, 0, 1, padded)
                sums = evaluate(model, base, lora, batches, cross_entropy)
                total, weight = total + float(sums["loss"] * sums["weight"]), weight + float(sums["weight"])
                if command.exact_match:
                    right += _matches(run, model, base, lora, [answers.question(dataset[i][0]) for i in items])
                advance(len(items))
            results[name] = {"loss": total / weight, "perplexity": math.exp(min(total / weight, 700))}
            results[name] |= {"exact_match": right / len(dataset)} if command.exact_match else {}

    if command.json:
        display.say(json.dumps({"examples": len(dataset), **results}, indent=2))
        return
    display.say(data.report.size(dataset), *data.report.tallies(dataset.stats))
    display.say(" " * 8 + "".join(f"{column.replace('_', ' '):>13}" for column in results["base"]))
    for name, row in results.items():
        display.say(f"{name:8}" + "".join(f"{v:13.1%}" if k == "exact_match" else f"{v:13.4f}" for k, v in row.items()))


def _prompt(run: trained.Trained, prompt: str, system: str | None) -> list[int]:
    if not run.chat:
        if system is not None:
            raise UserError("This adapter was trained without a chat template. Leave --system out.")
        return run.tokenizer(prompt)["input_ids"]
    turns = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
    ]
    try:
        return run.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template refuses this conversation: {error}. Leave --system out.") from error


def _dataset(command: EvalCommand, run: trained.Trained) -> data.Dataset:
    """All of --data.path, or else the run's own held-out set. Of preference pairs, the chosen replies."""
    config = from_json(run.record.settings) if run.record else None
    if command.data.eval_path or command.data.eval_fraction:
        raise UserError("eval scores all of --data.path. Leave out --data.eval-path and --data.eval-fraction.")
    preference = config is not None and config.loss == "dpo"
    if command.data.path:
        dataset = data.load(command.data.path, run.tokenizer, command.data, preference=preference, progress=True)
    elif config is None or (config.data.path and not (config.data.eval_path or config.data.eval_fraction)):
        raise UserError(f"{command.run} has no held-out set. Pass --data.path.")
    else:
        held = {name: getattr(config.data, name) for name in ("path", "eval_path", "eval_fraction")}
        settings = dataclasses.replace(command.data, **held)
        _, held_out = data.prepare(settings, run.tokenizer, seed=config.seed, preference=preference)
        assert held_out is not None
        dataset = held_out
    return dataclasses.replace(dataset, store=dataclasses.replace(dataset.store, index=dataset.store.index[:, :1]))


def _matches(
    run: trained.Trained, model: Model, base: Any, lora: TensorDict | None, questions: list[answers.Question]
) -> int:
    stop = answers.stop_tokens(model, run.tokenizer, run.chat)
    longest = max(len(question.reply) for question in questions) + 4  # the same text may take more tokens
    prompts = [question.prompt for question in questions]
    given = answers.answers(model, base, lora, run.tokenizer, prompts, stop=stop, max_new_tokens=longest)
    return sum(a == answers.text(run.tokenizer, q.reply, stop) for a, q in zip(given, questions, strict=True))
