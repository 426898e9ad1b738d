"""A job's steps and evaluations: from its data to batches, through `train_step`, and again after a failure."""

import functools
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.core import tree
from fnqlora.core.checks import checked_lora
from fnqlora.core.generation import running
from fnqlora.core.optim import GradientTransformation
from fnqlora.core.step import TrainState, train_step
from fnqlora.data import Dataset
from fnqlora.data.steps import Division, step_items
from fnqlora.errors import UserError
from fnqlora.evaluate import figures
from fnqlora.evaluate.judge import Judge, Scores, joined
from fnqlora.evaluate.policy import Policy
from fnqlora.ops.ranks import on_every_rank
from fnqlora.planner import machine
from fnqlora.planner.plan import Plan
from fnqlora.runs import metrics
from fnqlora.train.job import Job
from fnqlora.train.objectives import Items, Work
from fnqlora.train.recovery import Recovery


class Stepper:
    """Unless the objective is on-policy, `thread` prepares each step's batches while the one before it runs."""

    def __init__(self, job: Job, optimizer: GradientTransformation, recovery: Recovery, thread: ThreadPoolExecutor):
        self._job, self._optimizer, self._recovery, self._thread = job, optimizer, recovery, thread
        self._prefetched: dict[tuple[int, Division], Future[Work]] = {}

    def train(self, state: TrainState) -> tuple[TrainState, dict[str, Tensor], Work]:
        job, done = self._job, int(state.step)

        def attempt(plan: Plan) -> tuple[TrainState, dict[str, Tensor], Work]:
            work = self._work(self._policy(plan, state), done, plan.division(job.run.ranks.rank))
            if not plan.reserved_for_sampling:
                running.release(plan.model)
            options: dict[str, Any] = {"loss_fn": work.loss_fn, "donate": plan.donates}
            return *train_step(plan.model, self._optimizer, job.base, state, work.batches, **options), work

        lengths = job.objective.lengths(job.dataset.select(self._items(done)).lengths)
        return self._recovery.attempt(attempt, lengths, training=True)

    def evaluate(self, state: TrainState, dataset: Dataset) -> dict[str, float]:
        objective, ranks, batch_size = self._job.objective, self._job.run.ranks, self._job.config.batch_size

        def attempt(plan: Plan) -> dict[str, float]:
            return objective.evaluate(self._policy(plan, state), dataset, plan.division(ranks.rank), batch_size)

        return ranks.broadcast(self._recovery.attempt(attempt, objective.lengths(dataset.lengths), training=False))

    def judge(self, state: TrainState, judge: Judge) -> dict[str, float]:
        """The mean of each metric. Ranks divide the rows."""
        job, ranks = self._job, self._job.run.ranks
        epoch = int(state.step) * job.config.batch_size / len(job.dataset)

        def attempt(plan: Plan, items: Sequence[int]) -> list[Scores]:
            with ranks.lockstep():
                lora = tree.nest(checked_lora(plan.model, state.lora))
            policy = self._policy(plan, state)._replace(lora=lora)
            answered = judge.answer(policy, items[ranks.rank :: ranks.size])
            return on_every_rank(ranks, lambda: judge.score(policy, epoch, *answered))

        parts = []
        for items in judge.parts(range(len(judge.dataset))):
            lengths = judge.dataset.select(items).lengths
            parts += self._recovery.attempt(functools.partial(attempt, items=items), lengths, training=False)
        return {name: figures.mean(values) for name, values in joined(parts).items()}

    def metrics(self, step: int, results: dict[str, Tensor], work: Work, began: float) -> metrics.Row:
        """The step's one wait for the device."""
        if taken := [name for name in results if name in metrics.OWN or name.startswith("eval_")]:
            raise UserError(f"aux has the key {taken[0]!r}, which the run's metrics use. Rename it in `loss_fn`.")
        values = dict(zip(results, torch.stack([x.float() for x in results.values()]).tolist(), strict=True))
        counts = {name: round(values[name]) for name in ("tokens", "target_tokens")}
        row = {"step": step} | values | counts | {"skipped": bool(values["skipped"])} | dict(work.metrics)
        row["seconds"] = time.perf_counter() - began
        return row | self._job.run.ranks.max_by_name(**machine.peak_memory(self._job.model.device))

    def _policy(self, plan: Plan, state: TrainState) -> Policy:
        job = self._job
        progress = job.config.seed, int(state.step), job.steps
        return Policy(plan.model, job.base, state.lora, job.start, *progress, plan.reserved_for_sampling)

    def _items(self, done: int) -> Items:
        return step_items(len(self._job.dataset), self._job.config.batch_size, self._job.config.seed, done)

    def _work(self, policy: Policy, done: int, division: Division) -> Work:
        prepare: Callable[[int], Work] = functools.partial(self._prepare, policy, division)
        if self._job.objective.on_policy:
            return prepare(done)
        current = self._prefetched.get((done, division)) or self._thread.submit(prepare, done)
        self._prefetched = {(done + 1, division): self._thread.submit(prepare, done + 1)}
        return current.result()

    def _prepare(self, policy: Policy, division: Division, done: int) -> Work:
        work = self._job.objective.work(policy, self._job.dataset, self._items(done), division)
        return work._replace(batches=tree.map(lambda x: devices.pinned(x, policy.model.device), work.batches))
