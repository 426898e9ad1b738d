"""Refusing the values that a run cannot train with."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora import settings
from fnqlora.console import Console
from fnqlora.core import optim, tree
from fnqlora.core.checks import check_length, check_tokens, checked_base, checked_lora
from fnqlora.data import Dataset, marked, splitting, unread
from fnqlora.data.encode import over_the_context
from fnqlora.data.rows import fold
from fnqlora.data.shapes import AS_PROMPTS
from fnqlora.errors import UserError
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.judge import Judge, answerable
from fnqlora.evaluate.rewards import Reward
from fnqlora.io.load import loader
from fnqlora.models.model import Model
from fnqlora.models.vision import sight
from fnqlora.ops import formats
from fnqlora.runs import trained
from fnqlora.runs.record import Record
from fnqlora.runs.run import Request, Run
from fnqlora.sharding.spec import Grid
from fnqlora.train.config import FitConfig, OptimConfig
from fnqlora.train.job import Job
from fnqlora.train.objectives import Objective


def starting_adapter(
    model: Model, lora: TensorDict | str | os.PathLike[str] | None, console: Console
) -> TensorDict | None:
    if isinstance(lora, str | os.PathLike):
        path = Path(lora).expanduser()
        its_model, lora = trained.starting_adapter(Run(path, console), model)
        if any(config.scale != model.configs[name].scale for name, config in its_model.configs.items()):
            raise UserError(
                f"The adapter in {path} has another rank or alpha. Take the model that fq.load_adapter gives."
            )
    if not isinstance(lora, Mapping | TensorDict | None):
        raise UserError(f"`lora` is a {type(lora).__name__}. Pass an adapter's tree, as fq.load_adapter gives it.")
    return None if lora is None else tree.map(torch.Tensor.detach, tree.nest(checked_lora(model, lora)))


def check_formats(model: Model, base: Any) -> None:
    """A run records the model's format, and eval and export go by that."""
    for name, leaf in checked_base(model, base).leaves.items():
        if (found := formats.of(leaf).NAME) != (expected := formats.of(model.base_shapes[name]).NAME):
            raise UserError(
                f"The base leaf {name} is stored as {found}, but the model has it as {expected}. "
                "Pass the model and the base that one call of fq.load gave."
            )


def check_dataset(name: str, dataset: Any) -> None:
    if not isinstance(dataset, Dataset) or not len(dataset):
        raise UserError(f"`{name}` is {dataset!r:.80}. Pass one that fq.data.load made, with at least one item.")


def check_data(job: Job) -> None:
    model, dataset, held_out = job.model, job.dataset, job.held_out
    parts = {"dataset": dataset} if held_out is None else {"dataset": dataset, "held_out": held_out}
    for name, part in parts.items():
        check_part(job, name, part)
    if job.config.patience and held_out is None:
        raise UserError("`patience` counts evaluations, and nothing is held out. Pass `held_out`.")
    context = model.context
    if context and (longest := dataset.longest) > context:
        job.run.console.warn(
            f"An example has {longest:,} tokens, but the model was made for {context:,}. Lower `max_length`."
        )


def check_part(job: Job, name: str, part: Dataset) -> None:
    model, objective, dataset = job.model, job.objective, job.dataset
    check_dataset(name, part)
    if objective.reads not in (None, "pairs", *AS_PROMPTS) and part.holds_pairs:
        raise UserError(f"`{name}` holds preference pairs. Pass a `loss_fn` for them, such as fq.dpo_loss().")
    if part.holds_prompts and objective.reads not in (*AS_PROMPTS, "examples or prompts"):
        raise UserError(f"`{name}` holds only prompts. Pass loss_fn=fq.grpo(...), or load it without prompts=True.")
    if not part.holds_prompts and objective.reads != "examples or prompts" and not part.target_counts.all():
        raise UserError(f"Some of `{name}` is only a prompt. Pass loss_fn=fq.distill(...), or leave prompts=None out.")
    if part.stats.marked and not objective.reads_column(marked.COLUMN):
        raise UserError(f"`{name}` has replies that are marked good or bad. Pass loss_fn=fq.kto().")
    if objective.reads in AS_PROMPTS and not part.holds_prompts:
        raise UserError(f"This loss needs `{name}` as prompts. Load it with fq.data.load(..., prompts=True).")
    if part.holds_pairs != dataset.holds_pairs or dataset.extras.keys() - part.extras.keys():
        raise UserError("`held_out` must be read as `dataset` was: with the same `extras`, and as pairs or not.")
    check_images(model, part)
    check_tokens(model, torch.tensor(int(part.store.ids.max())))
    check_length(model, part.longest)
    check_fields(objective, part)
    objective.check(model, part)


def check_images(model: Model, *parts: Dataset | None) -> None:
    if any(part and part.has_images for part in parts):
        sight.check(model)


def judge_of(model: Model, objective: Objective, held_out: Dataset | None, metrics: Sequence[Reward]) -> Judge | None:
    """That scores the metrics, if there are any. It refuses rows that they cannot score."""
    if not metrics:
        return None
    if held_out is None:
        raise UserError("`metrics` are scored on held-out rows, and there are none. Pass `held_out`.")
    if taken := {"loss", objective.headline} & {metric.name for metric in metrics}:
        raise UserError(f"`metrics` has one named {min(taken)!r}, which the loss logs already. Rename its function.")
    rows, room = answerable(held_out, model.context, "metrics"), objective.replies and objective.replies.max_new_tokens
    return Judge(rows, ReplyFormat.of_data(model, held_out), metrics, room=room, agent=objective.agent)


def check_fields(objective: Objective, dataset: Dataset) -> None:
    """Those that are a fault unless the loss or a reward reads them."""
    for key, (_, source, place) in dataset.stats.unless_read.items():
        column, _, fault = key.partition("\n")
        if not objective.reads_column(column):
            cure = f"If it is meant to go unread, pass {unread.ignoring([column], dataset.config.ignore)}."
            cure = "Or train with a loss of your own that reads it." if column in map(fold, dataset.extras) else cure
            raise UserError(f"{dataset.stats.sources[source]}, {place}: {fault}. {cure}")


def to_train_on(
    model: Model, objective: Objective, dataset: Dataset, held_out: Dataset | None
) -> tuple[Dataset, Dataset | None]:
    """What the command line sees to as it reads: no example is over the model's context, or on both sides."""
    dataset = _within_the_context(model, dataset)
    if held_out is None:
        return dataset, None
    if objective.reads == "tasks" and dataset.holds_prompts and held_out.holds_prompts:
        dataset, held_out = dataset.as_tasks(), held_out.as_tasks()
    return splitting.without(dataset, held_out), _within_the_context(model, held_out)


def _within_the_context(model: Model, dataset: Dataset) -> Dataset:
    if dataset.config.max_length or not model.context or dataset.longest <= model.context:
        return dataset
    over = dataset.store.index[dataset.positions, :, 1].max(axis=1) > model.context
    if over.all() or "text" in dataset.stats.shapes:
        raise UserError(
            f"An example has {dataset.longest:,} tokens, and {model.name} was made for {model.context:,}. Load the "
            f"data with the tokenizer that fq.load_tokenizer gives, or with `max_length={model.context}`."
        )
    return dataset.remove(over, over_the_context(model.context))


def check_settings(job: Job, saved: Record | None) -> list[str]:
    faults = faulty_settings(job.model, job.grid, job.config, job.optimizer, job.steps, bool(job.held_out))
    faults |= idle_without_images(job.model, job.dataset) if job.start is None else {}
    return refuse_new(faults, job.request, saved)


def idle_without_images(model: Model, dataset: Dataset) -> dict[str, str]:
    if dataset.has_images or not model.tower_targets:
        return {}
    name = "vision" if model.lora.vision else "targets"
    return {f"lora.{name}": f"`{name}` adapts the vision tower, and no row has an image. Leave the tower out."}


def faulty_settings(
    model: Model, grid: Grid, config: FitConfig, optimizer: Any, steps: int, held_out: bool
) -> dict[str, str]:
    """Those that would have no effect, or a ruinous one: a message for each, by its name in a run's record."""
    faults = loader.idle_settings(model, grid, recomputes=config.may_recompute)
    if config.eval_every and not held_out:
        faults["eval_every"] = "`eval_every` has no effect, as nothing is held out. Pass `held_out`, or leave it out."
    if isinstance(optimizer, OptimConfig) and (message := optim.implausible_rate(optimizer.lr)):
        faults["optim.lr"] = message
    if isinstance(optimizer, OptimConfig) and (optimizer.warmup_steps or 0) >= steps:
        faults["optim.warmup_steps"] = (
            f"`warmup_steps` is not below the run's {steps} steps, so the rate would never reach its peak. Lower it."
        )
    return faults


def refuse_new(faults: dict[str, str], request: Request, saved: Record | None) -> list[str]:
    """The messages of the others. What a run has stored passes, so that it resumes and repeats on any machine."""
    new = set(faults if request.given is None else request.given)
    if saved:
        new &= settings.differences(saved.settings, request.settings).keys()
    if messages := [message for name, message in faults.items() if name in new]:
        raise UserError(" ".join(messages))
    return list(faults.values())
