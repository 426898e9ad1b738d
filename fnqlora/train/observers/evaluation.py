"""Scoring the held-out set."""

import math
from collections.abc import Callable

from fnqlora.core.step import TrainState
from fnqlora.errors import UserError
from fnqlora.evaluate.judge import Judge
from fnqlora.runs.metrics import Row
from fnqlora.runs.scores import Scores
from fnqlora.train.job import Job
from fnqlora.train.loop import Observer, Step
from fnqlora.train.stepper import Stepper

_EVALUATIONS = 10  # in a run, after the one before its first step
_SHARE = 0.25  # of training's work, that they may add
_FREE = 10_000  # and this much more, in trained tokens, which takes about as long as starting
_SCORED, _GENERATED = 0.4, 1.0  # the work of a token, to that of one that is trained


class Evaluation(Observer):
    """Before the first step, at intervals, and after the last. Without a held-out set it does nothing."""

    def __init__(self, job: Job, stepper: Stepper, judge: Judge | None, log: Callable[[Row], None]) -> None:
        self._job, self._stepper, self._judge, self._log = job, stepper, judge, log
        self._every = job.config.eval_every or _interval(job)
        self.scores: Scores = job.run.ranks.broadcast(job.run.scores())

    def on_start(self, state: TrainState) -> None:
        if state.step == 0:
            self.ensure(state)

    def on_step(self, step: Step) -> None:
        if step.number % self._every == 0 or step.number == self._job.steps:
            self.ensure(step.state)

    def ensure(self, state: TrainState) -> None:
        """That this step has been evaluated."""
        step, held_out = int(state.step), self._job.held_out
        if held_out is None or step in self.scores.rows:
            return
        of_the_loss = self._stepper.evaluate(state, held_out)
        judged = self._stepper.judge(state, self._judge) if self._judge else {}
        if taken := of_the_loss.keys() & judged.keys():
            raise UserError(
                f"`metrics` has one named {min(taken)!r}, which the loss logs already. Rename its function."
            )
        row = {"step": step, **{f"eval_{name}": value for name, value in (of_the_loss | judged).items()}}
        self.scores = self.scores.with_row(row)
        self._log(row)

        first, *others = (*(metric.name for metric in self._job.metrics), self._job.objective.headline)
        rest = "".join(f", {name} {row[f'eval_{name}']:.4f}" for name in others)
        praise = " (the best so far)" if self.scores.best() == step > 0 else ""
        self._job.run.console.show(f"Held-out {first} at step {step}: {row[f'eval_{first}']:.4f}{rest}{praise}")


def _interval(job: Job) -> int:
    """It goes by tokens and not by the clock, so that a run repeats."""
    if job.held_out is None:
        return job.steps
    samples, new_tokens, *_ = job.objective.replies or (1, 0)
    trained = job.steps * job.config.batch_size * samples * (job.dataset.lengths.mean() + new_tokens)
    tokens, sampled = int(job.held_out.lengths.sum()), len(job.held_out) * new_tokens
    cost = samples * (_SCORED * tokens + _GENERATED * sampled / 2)
    if job.metrics:
        cost += _SCORED * tokens + _GENERATED * (int(job.held_out.target_counts.sum()) + sampled)
    if (affordable := max(1, round((_SHARE * trained + _FREE) / cost))) < _EVALUATIONS:
        return math.ceil(job.steps / affordable)
    return max(1, round(job.steps / _EVALUATIONS))
