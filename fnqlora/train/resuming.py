"""Deciding whether a folder's run can be continued, and from which step. Nothing here writes."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from fnqlora import settings
from fnqlora.core import tree
from fnqlora.core.step import TrainState
from fnqlora.data import Dataset
from fnqlora.errors import UserError
from fnqlora.planner.plan import Plan
from fnqlora.runs import checkpoint
from fnqlora.runs.record import Record
from fnqlora.runs.run import Run
from fnqlora.train import fingerprints
from fnqlora.train.config import OptimConfig
from fnqlora.train.job import Job

_ARGUMENTS = {"data": "dataset", "lora.init_from": "lora", "loss": "loss_fn", "optim": "optimizer"}  # by stored name
_CHECKSUMS = ("model", "data", "lora.init_from", "distill.teacher")
_WHILE_TRAINING = ("eval_every", "checkpoint.every", "checkpoint.keep", "log_to", "profile", "metric")
_ITS_SETTINGS = {"model": ("model", "revision"), "data": ("data", "add_tokens")}


def fixed_values(job: Job) -> dict[str, Any]:
    """All that the result depends on but the run's length: the fields marked `Fixed`, and checksums of the inputs."""
    model, start, optimizer = job.model, job.start, job.optimizer
    origin = None if start is None else fingerprints.of_adapter(start)
    resolved = {"alpha": float(model.lora.effective_alpha), "targets": sorted(model.lora.targets), "init_from": origin}
    values = {
        "model": model.fingerprint,
        "data": job.dataset.fingerprint,
        "lora": settings.fixed(model.lora) | resolved,
        "optim": settings.fixed(optimizer) if isinstance(optimizer, OptimConfig) else "your own",
    }
    if job.request.given is None:
        values["arguments"] = _of_arguments(job)
    return settings.to_json(values | settings.fixed(model) | settings.fixed(job.objective) | settings.fixed(job.config))


def _of_arguments(job: Job) -> dict[str, str]:
    """Those of `fit` that no setting describes."""
    found = fingerprints.of_base(job.model, job.base)
    if functions := job.objective.user_functions:
        found |= fingerprints.of_function("loss_fn", functions[0] if len(functions) == 1 else functions)
    if not isinstance(job.optimizer, OptimConfig):
        found |= fingerprints.of_function("optimizer", job.optimizer)
    return found


def began_with(run: Run, dataset: Dataset, held_out: Dataset | None) -> bool:
    saved, of_held_out = run.read(), held_out.fingerprint if held_out else None
    return saved is not None and saved.fixed["data"] == dataset.fingerprint and saved.held_out == of_held_out


def check_same(run: Run, fixed: dict[str, Any], asked: dict[str, Any]) -> Record | None:
    """The run's record, if it has a result to lose. Anything that would change that result is refused."""
    saved = run.read()
    if saved is None or not (saved.finished or checkpoint.steps(run.checkpoints)):
        return None
    _compare(run, saved.fixed, fixed, settings.differences(saved.settings, asked))
    return saved


def starting_point(run: Run, new: Record, given: Collection[str] | None) -> tuple[Record | None, int]:
    """The record of the run to continue and its checkpoint's step, or None and 0 for a fresh start."""
    saved = check_same(run, new.fixed, new.settings)
    step = checkpoint.choose(run.checkpoints, None, run.console.warn)
    if len(set(run.ranks.all_gather(step))) > 1:
        raise UserError(f"The ranks see different checkpoints in {run.checkpoints}. Put `out` on a shared file system.")
    if saved is None:
        return None, 0
    if step is None:
        raise UserError(f"The run in {run.path} is finished and has no checkpoint. Pass its adapter as `lora`.")

    _compare(run, checkpoint.manifest(run.checkpoints, step)["fingerprints"], new.fixed, {})
    if new.steps < saved.steps:
        raise UserError(
            f"The run in {run.path} has {saved.steps} steps, and `max_steps` and `epochs` now give {new.steps}, "
            "which would change its schedule. They can only be raised. To use a checkpoint, run fnqlora export."
        )
    if saved.finished:
        _refuse_without_effect(run, saved, new, step, given)
    if new.steps > saved.steps:
        run.console.say(f"The run grows from {saved.steps} to {new.steps} steps.{_on_the_schedule(new)}")
    run.console.say(f"Resuming from the checkpoint of step {step}.")
    return saved, step


def _refuse_without_effect(run: Run, saved: Record, new: Record, step: int, given: Collection[str] | None) -> None:
    """On a finished run, settings act only if it takes more steps."""
    changed = [name for name in settings.differences(saved.settings, new.settings) if given is None or name in given]
    same_held_out = new.held_out in (None, saved.held_out)
    stopped = same_held_out and _ranks_alike(saved, new) and run.scores().is_out_of_patience(new.settings["patience"])
    if stopped and new.steps > saved.steps:
        raise UserError(f"The run in {run.path} ran out of patience at step {step}. To go on, raise `patience` too.")
    idle = [name for name in changed if name in _WHILE_TRAINING and settings.flatten(new.settings)[name]]
    idle += [name for name in changed if name == "data.eval_path" and not same_held_out]
    if idle and (stopped or step == new.steps):
        cure = "Leave it out, or raise `max_steps`."
        raise UserError(f"The run in {run.path} is finished, so `{idle[0]}` would have no effect. {cure}")


def _ranks_alike(saved: Record, new: Record) -> bool:
    """Whether the figure that now chooses the best step is one that the run has logged."""
    return saved.metrics.get(new.headline) == new.metrics.get(new.headline)


def restore(run: Run, step: int, first_state: Callable[[], TrainState]) -> TrainState:
    like = tree.map(_hollow, first_state())
    stored = checkpoint.read(run.checkpoints, step)
    if stored.keys() != tree.named(like).keys():
        raise UserError(f"{run.path} was trained with another kind of `optimizer`. Pass that, or a new `out`.")
    return checkpoint.place(stored, like)


def _hollow(x: Any) -> Any:
    """Of a leaf's shape and place, without its memory, so that the device never holds two states."""
    return x.new_empty(()).expand(x.shape) if type(x) is Tensor else x


def _compare(run: Run, old: dict[str, Any], new: dict[str, Any], changed_settings: dict[str, tuple[Any, Any]]) -> None:
    def was(name: str, values: tuple[Any, Any]) -> str:
        return f"`{_ARGUMENTS.get(name, name)}` was {values[0]}, now {values[1]}"

    def contents(name: str) -> str:
        detail = ", ".join(
            was(*change) for change in changed_settings.items() if change[0].startswith(_ITS_SETTINGS.get(name, name))
        )
        return f"the contents of `{_ARGUMENTS.get(name, name)}` differ" + (f" ({detail})" if detail else "")

    def cause(name: str) -> str:
        argument, _, checksum = name.removeprefix("arguments.").partition("/")
        if checksum:
            return "the weights of `base` differ" if argument == "base" else f"the code of `{argument}` differs"
        return contents(name) if name in _CHECKSUMS else was(argument, found[name])

    found = settings.differences(old, new)
    if "dtype" in found and "arguments" in old:  # The base then differs too, and the user may have chosen neither.
        began, now = found["dtype"]
        cure = f"Nothing was changed. To resume it, pass `dtype={began!r}` to fq.load."
        raise UserError(f"{run.path} was trained in {began}, and this model is in {now}. {cure}")
    if found:
        raise UserError(
            f"{run.path} cannot be resumed like this: {'; '.join(map(cause, found))}. Nothing was changed. Resume with "
            f"the original settings. To go on with {'other data' if 'data' in found else 'these'}, start a new run "
            f"from this one's adapter: pass `lora={str(run.path)!r}` and a new `out`, without `resume`."
        )


def _on_the_schedule(record: Record) -> str:
    schedule = settings.flatten(record.fixed).get("optim.schedule")
    if schedule == "constant":
        return " The schedule's learning rate is constant, and stays so."
    return f" The schedule's learning rate now reaches 0 at step {record.steps}, so it steps up." if schedule else ""


def with_choices(record: Record, plan: Plan, saved: Record | None, resumed: int) -> tuple[Record, Plan]:
    """On the layout that it had, a run that is continued chooses as it did, so that it gives the same bits."""
    layout = {"ranks": plan.grid.world_size, "device": plan.device, "placement": str(plan.grid)}
    warmup = record.chosen["warmup_steps"]
    if saved:
        warmup, changed = saved.chosen["warmup_steps"], settings.differences(saved.settings, record.settings)
        if "memory_gb" not in changed and not settings.differences(saved.chosen, layout):
            plan = plan.replace(
                **{name: saved.chosen[name] for name in ("micro_tokens", "remat") if name not in changed}
            )
        held_out = record.held_out or saved.held_out
        since = (
            saved.held_out_since if saved.held_out in (None, held_out) and _ranks_alike(saved, record) else resumed + 1
        )
        record = dataclasses.replace(record, held_out=held_out, held_out_since=since, identity=saved.identity)
    chosen = layout | {"warmup_steps": warmup, "micro_tokens": plan.micro_tokens, "remat": plan.model.remat}
    chosen |= {"compile": plan.model.compile, "share_prefixes": plan.share_prefixes}
    return dataclasses.replace(record, chosen=chosen), plan
