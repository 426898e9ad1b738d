"""`fnqlora train`."""

import contextlib
import dataclasses
import itertools
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from tensordict import TensorDict

from fnqlora import data
from fnqlora.cli import startup, values
from fnqlora.cli.flags.training import TrainFlags
from fnqlora.core.checks import check_length
from fnqlora.data import report, task
from fnqlora.errors import UserError
from fnqlora.evaluate import answers, rewards
from fnqlora.evaluate.policy import Policy
from fnqlora.io.load import loader
from fnqlora.planner import machine
from fnqlora.runs import metrics
from fnqlora.runs.record import Record
from fnqlora.runs.run import Run
from fnqlora.sharding import world
from fnqlora.sharding.base import units_of
from fnqlora.train import inputs, planning, untrained
from fnqlora.train.job import Job
from fnqlora.train.objectives import Objective
from fnqlora.train.recovery import OutOfMemory
from fnqlora.train.running import Stopped, run_job

_SHOWN = 3


class SharedInputs(NamedTuple):
    """What the runs of a sweep have in common."""

    base: loader.UnreadBase
    dataset: data.Dataset
    held_out: data.Dataset | None
    objective: Objective
    tokens: Sequence[int]  # whose rows the base has never learned, and the adapter trains
    metrics: tuple[rewards.Reward, ...]


def main(flags: TrainFlags) -> None:
    run, device = open_folder(flags, Path(flags.model).name)
    with run.claim(flags.resume) as run, saying_how_to_resume("train", run, more_to_do=False):
        shared = prepare(flags, run, device, run.read())
        state, held_out = run_job(job(flags, run, shared)), shared.held_out
        built_in = not (flags.data.given or flags.data.eval_path or flags.data.eval_fraction or flags.data.train_on_all)
        if built_in and held_out and not (flags.random_weights or held_out.holds_prompts):
            _show_answers(run, shared.base, state.lora, held_out)


def open_folder(flags: TrainFlags, label: str) -> tuple[Run, torch.device]:
    """Configure this process, join the other ranks, and name the run's folder."""
    metrics.check_installed(flags.log_to)
    device = startup.start(flags.device, flags.deterministic)
    flags.placement.resolve(world.size())  # to refuse a wrong one before waiting for other ranks
    ranks = world.join(device)
    path = Path(flags.out) if flags.out else ranks.broadcast(_new_folder(label) if ranks.is_main else None)
    console = dataclasses.replace(startup.CONSOLE, quiet=not ranks.is_main, expendable=True)
    return Run(path, console, ranks), device


def prepare(flags: TrainFlags, run: Run, device: torch.device, saved: Record | None) -> SharedInputs:
    """The quickest to refuse first. `saved` is the record of a run to continue."""
    flags = values.pinned(flags, saved)
    model_config = values.model_config(flags, shapes_suffice=flags.random_weights)
    dtype = loader.common_dtype(run.ranks, values.dtype(flags, model_config, device, saved))
    model = dataclasses.replace(values.model(flags, model_config, device, dtype), ranks=run.ranks)
    model, start = values.adapter(flags, model)
    objective, options = values.objective(flags), values.grids(flags.placement, run.ranks.size)
    judged = rewards.resolve(flags.metric, "metric")
    units_of(model, options[-1])

    dataset, held_out = values.training_data(flags, values.model_tokenizer(flags), objective, run.console)
    if not flags.data.given:
        tasks = "what the environment's reset returns" if flags.reads == "tasks" else "a built-in task"
        run.console.say(f"No --data.path was given, so this run trains on {tasks}.")
    if flags.data.given or flags.reads != "tasks":
        run.console.say(*report.summary(dataset), *report.of_held_out(dataset, held_out))
    config = values.fit_config(flags)
    steps = config.total_steps(len(dataset))
    faults = inputs.faulty_settings(model, options[-1], config, flags.optim, steps, bool(held_out))
    faults |= {} if flags.lora.init_from else inputs.idle_without_images(model, dataset)
    inputs.refuse_new(faults, values.request(flags), saved)
    check_length(model, dataset.longest)  # before the weights are downloaded
    inputs.check_images(model, dataset, held_out)
    objective = objective.for_run(model, list(filter(None, (dataset, held_out))), run.console)
    objective.check(model, dataset)
    inputs.judge_of(model, objective, held_out, judged)
    if flags.random_weights:
        run.console.warn("RANDOM WEIGHTS: this is a dry run, and its adapter is of no use with the real model.")

    as_before = saved and saved.settings["memory_gb"] == flags.memory_gb and saved.chosen["placement"]
    options = [grid for grid in options if str(grid) == as_before] or options
    _, base = loader.open_base(model, options[0], flags.random_weights, run.console.warn)
    values.check_base_of_start(flags, base)
    objective = objective.opened(base.model, run.console)
    if len(options) > 1:
        work = planning.workload(base.model, objective, dataset, held_out, config)
        memory = machine.measure(device, config.memory_gb, run.ranks)
        base.grid = planning.make_plan(base.model, options, work, config, memory, keeps_start=start is not None).grid
    tokens = () if flags.lora.init_from else _untrained_tokens(base, dataset, run, saved)
    return SharedInputs(base, dataset, held_out, objective, tokens, judged)


def _untrained_tokens(base: loader.UnreadBase, dataset: data.Dataset, run: Run, saved: Record | None) -> Sequence[int]:
    """A base model may lack its own template's end of a turn, and would never learn to stop."""
    if saved and saved.fixed["data"] == dataset.fingerprint and saved.fixed["model"] == base.model.fingerprint:
        return saved.fixed["lora"].get("trainable_tokens", ())
    tokens = run.ranks.broadcast(untrained.in_the_files(base, dataset) if run.ranks.is_main else None)
    try:
        values.with_trained_rows(base.model, tokens)
    except UserError:  # The adapter's other settings rule it out, which leaves a warning.
        return ()
    if tokens:
        run.console.show(f"The base has not learned {untrained.names(dataset, tokens)}, so their rows are trained too.")
    return tokens


def job(flags: TrainFlags, run: Run, shared: SharedInputs) -> Job:
    base, dataset, held_out, objective, tokens, judged = shared
    model, start = values.adapter(flags, base.model)
    model = values.with_trained_rows(model, tokens)
    request, config = values.request(flags), values.fit_config(flags)
    return Job(
        run, request, model, base, start, dataset, held_out, objective, flags.optim, config, flags.resume, judged
    )


@contextlib.contextmanager
def saying_how_to_resume(command: str, run: Run, more_to_do: bool) -> Iterator[None]:
    try:
        yield
    except OutOfMemory as error:
        if not error.resumable:
            raise
        raise OutOfMemory(f"{error}\nAdd flags to: {_resume_command(command, run)}", resumable=True) from error
    except Stopped as stopped:
        if more_to_do or not stopped.finished:
            run.console.show(f"Saved step {stopped.step}. To go on, run:", f"  {_resume_command(command, run)}")
            raise SystemExit(128 + stopped.number) from None


def _resume_command(command: str, run: Run) -> str:
    script = sys.argv[0] if sys.argv[0].endswith("train.py") else None
    if run.ranks.size == 1:
        start = ["python", script] if script else ["fnqlora", command]
    else:
        start = ["torchrun", "--nproc-per-node", str(world.local_size())]
        if (nodes := run.ranks.size // world.local_size()) > 1:
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            start += ["--nnodes", str(nodes), "--rdzv-backend", "c10d", "--rdzv-endpoint", address]
        start += [script] if script else ["-m", "fnqlora", command]
    return shlex.join([*start, "--resume", "--out", str(run.path)])


def _new_folder(label: str) -> Path:
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    for attempt in itertools.count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        with contextlib.suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


def _show_answers(run: Run, base: loader.UnreadBase, lora: TensorDict, held_out: data.Dataset) -> None:
    """What the built-in task has taught the model."""
    replies = answers.ReplyFormat.of_data(base.model, held_out)
    asked = [question for i in range(_SHOWN) for question in answers.questions(replies, held_out[i][0])]
    room = answers.room_to_match(max(len(question.reference) for question in asked))
    before, after = (answers.answer(Policy(base.model, base.read(), x), replies, asked, room) for x in (None, lora))
    run.console.show("", "Held-out sentences, before and after training:")
    for row, *pair in zip(task.generate()[1], before, after, strict=False):
        old, new = (" ".join(answer.given.content.split()) for answer in pair)
        verdict = "right" if new == row["completion"] else "wrong"
        run.console.show(f"  {row['prompt']}", f"    before: {old}", f"    after:  {new}  ({verdict})")
