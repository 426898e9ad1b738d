"""From a job to a finished run folder. Whatever can be refused is, before anything is read or written."""

import contextlib
import dataclasses
import functools
import json
import secrets
import signal
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fnqlora import devices
from fnqlora.core import keys, optim, tree
from fnqlora.core.generation import running
from fnqlora.core.lora import init_lora
from fnqlora.core.step import TrainState, init_state
from fnqlora.data import steps
from fnqlora.data.images.features import FeatureCache
from fnqlora.evaluate import labels
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.judge import Judge
from fnqlora.io.load.loader import UnreadBase
from fnqlora.planner.plan import Plan
from fnqlora.runs import metrics
from fnqlora.runs.record import Record
from fnqlora.runs.saver import Saver
from fnqlora.sharding import move
from fnqlora.sharding.base import place_adapter
from fnqlora.train import fingerprints, inputs, notices, optimizers, outputs, planning, process, resuming, untrained
from fnqlora.train.job import Job
from fnqlora.train.loop import loop
from fnqlora.train.observers.callbacks import Callbacks
from fnqlora.train.observers.checkpoints import Checkpoints
from fnqlora.train.observers.evaluation import Evaluation
from fnqlora.train.observers.reporting import Metrics, Profiler, Progress
from fnqlora.train.observers.stopping import Divergence, Patience, Signals
from fnqlora.train.recovery import Recovery
from fnqlora.train.stepper import Stepper


class Stopped(KeyboardInterrupt):
    """Ctrl-C or SIGTERM came during a run, which has saved its last step."""

    def __init__(self, number: int, step: int, finished: bool) -> None:
        super().__init__(f"{signal.Signals(number).name}. Saved step {step}: resume=True goes on from there.")
        self.number, self.step, self.finished = number, step, finished


def run_job(job: Job) -> TrainState:
    run, features = job.run, FeatureCache()
    inputs.check_data(job)
    held_out = job.held_out and features.serving(job.held_out)
    job = dataclasses.replace(job, dataset=features.serving(job.dataset), held_out=held_out)
    judge = inputs.judge_of(job.model, job.objective, job.held_out, job.metrics)
    metrics.check_installed(job.config.log_to)
    with run.claim(job.resume), running.released(job.model):
        record, plan, resumed = _decide(job)
        if not resumed:
            planning.check_fits(plan)
        notices.announce(job, plan)
        recovery = Recovery(run, plan, job.config)
        with recovery.advising():
            _encode_images(job, features, plan, resumed)
            if isinstance(job.base, UnreadBase):
                job = dataclasses.replace(job, base=job.base.read(run.console))
            job = dataclasses.replace(job, objective=job.objective.loaded(job.grid, run.console))
            if warning := untrained.warning(job.model, job.base, job.dataset):
                run.console.warn(warning)
            optimizer = optimizers.build(job.optimizer, record.chosen["warmup_steps"], job.steps)
            first_state = functools.partial(_first_state, job, optimizer)
            state = resuming.restore(run, resumed, first_state) if resumed else first_state()
            outputs.begin(job, record, resumed)
            saver = Saver(run, record.fixed, job.config.checkpoint.keep)
            with process.deferring_signals(run.console.quiet) as signals:
                with run.logger(resumed, job.config.log_to, record) as log:
                    state, finished = _train(job, optimizer, state, recovery, saver, judge, log, signals)
                job = dataclasses.replace(job, model=recovery.plan.model)
                outputs.end(job, record, saver, state if finished else None)
                number = run.ranks.all_reduce_max(max(signals, default=0))  # No rank leaves before the files are whole.

    if finished:
        notices.conclude(job, int(state.step))
    if number:
        raise Stopped(number, int(state.step), finished)
    return state


def _decide(job: Job) -> tuple[Record, Plan, int]:
    """The run's record and plan, and the step that it resumes from, or 0."""
    plan, found, stats = planning.of_job(job), _labels(job), job.dataset.stats
    record = Record(
        settings=job.request.settings,
        fixed=resuming.fixed_values(job),
        chosen={"warmup_steps": optimizers.warmup_steps(job.optimizer, job.steps)},
        steps=job.steps,
        chat=job.dataset.template is not None,
        from_python=job.request.given is None,
        held_out=job.held_out.fingerprint if job.held_out else None,
        common=_common(job),
        shapes=stats.shapes,
        longest_reply=_longest_reply(job),
        revision=job.model.revision,
        identity=secrets.token_hex(8),
        metrics={metric.name: fingerprints.of_metric(metric) for metric in job.metrics},
        labels=found.labels,
        classifies=found.repeat,
        images={"columns": stats.image_columns, **stats.placing} if job.dataset.has_images else None,
        reads=job.objective.reads,
        teacher_revision=job.objective.teacher.model.revision if job.objective.teacher else None,
        sampled=job.objective.replies is not None,
    )
    saved, resumed = resuming.starting_point(job.run, record, job.request.given)
    for message in inputs.check_settings(job, saved):
        job.run.console.warn(message)
    return *resuming.with_choices(record, plan, saved, resumed), resumed


def _encode_images(job: Job, features: FeatureCache, plan: Plan, resumed: int) -> None:
    """Those that the steps to come will reach. Each node may have a cache of its own."""
    if not (job.dataset.has_images or (job.held_out and job.held_out.has_images)):
        return
    size, config, ranks = len(job.dataset), job.config, job.run.ranks
    ahead = range(resumed, job.steps)[: 2 * steps.steps_per_epoch(size, config.batch_size)]  # a whole epoch among them
    reached = {int(item) for step in ahead for item in steps.step_items(size, config.batch_size, config.seed, step)}
    parts = [(job.dataset, sorted(reached)), *([(job.held_out, range(len(job.held_out)))] if job.held_out else [])]
    features.fill(job.model, parts, job.run.console, (ranks.rank % plan.machine.local_ranks, plan.machine.local_ranks))
    ranks.barrier()


def _common(job: Job) -> list[str]:
    """With the tools that every episode was shown, so that the adapter is prompted with them."""
    common, agent = job.dataset.stats.common, job.objective.agent
    return [common[0], json.dumps(agent.schemas)] if common and agent and agent.schemas else common


def _labels(job: Job) -> labels.Found:
    if job.dataset.template is None or job.dataset.tokenizer is None or job.objective.agent:
        return labels.Found([], False)
    return labels.find(job.dataset, ReplyFormat.of_data(job.model, job.dataset))


def _longest_reply(job: Job) -> int:
    if replies := job.objective.replies:
        return replies.max_new_tokens
    return int(job.dataset.store.index[job.dataset.positions, 0, 2].max()) if job.dataset.template else 0


def _first_state(job: Job, optimizer: optim.GradientTransformation, on_host: bool = False) -> TrainState:
    for_adapter, for_dropout = keys.split(keys.key(job.config.seed))
    if job.start is None:
        lora = init_lora(for_adapter, job.model, job.base)
    else:  # a copy, since steps may overwrite it
        lora = place_adapter(tree.copy(job.start), job.grid, job.model.device)
    return init_state(move.gather(lora) if on_host else lora, optimizer, for_dropout)


def _train(
    job: Job, optimizer: optim.GradientTransformation, state: TrainState, recovery: Recovery, saver: Saver,
    judge: Judge | None, log: Callable[[metrics.Row], None], signals: list[int],
) -> tuple[TrainState, bool]:  # fmt: skip
    """The last state, which is being saved, and whether the run is finished. If not, a signal has stopped it."""
    run, config, model = job.run, job.config, recovery.plan.model
    has_holes = (model.remat or model.tower_targets) and not devices.is_gpu(model.device)
    trimming = process.trimming(recovery.plan.peak_bytes) if has_holes else contextlib.nullcontext()
    with trimming, process.gc_frozen(), ThreadPoolExecutor(1) as thread:
        stepper = Stepper(job, optimizer, recovery, thread)
        evaluation = Evaluation(job, stepper, judge, log)
        patience, callbacks = Patience(evaluation, config.patience), Callbacks(job, stepper, evaluation, log)
        first_state = functools.partial(_first_state, job, optimizer, on_host=True)
        observers = [
            Metrics(run, log),
            Progress(run.console, job.steps, job.objective.headline),
            *([Profiler(run, job.steps)] if config.profile and run.ranks.is_main else []),
            Divergence(job),
            evaluation,
            patience,
            callbacks,
            Checkpoints(run, saver, config.checkpoint.every, evaluation, first_state),
            Signals(run.ranks, signals),
        ]
        state = loop(stepper, state, job.steps, observers)
    return state, int(state.step) == job.steps or patience.should_stop() or callbacks.should_stop()
