"""Observers that end a run early: when it no longer improves, on a signal, and when it diverges."""

import torch

from fnqlora.errors import UserError
from fnqlora.ops.ranks import Ranks
from fnqlora.train.job import Job
from fnqlora.train.loop import Observer, Step
from fnqlora.train.observers.evaluation import Evaluation

_MAX_SKIPPED = 5  # steps in a row


class Diverged(UserError):
    pass


class Patience(Observer):
    """Its state is the evaluations, which the metrics keep, so it resumes."""

    def __init__(self, evaluation: Evaluation, limit: int | None) -> None:
        self._evaluation, self._limit = evaluation, limit

    def should_stop(self) -> bool:
        return self._evaluation.scores.is_out_of_patience(self._limit)


class Signals(Observer):
    """Stops after the step during which any rank's list of signals grew."""

    def __init__(self, ranks: Ranks, received: list[int]) -> None:
        self._ranks, self._received, self._stop = ranks, received, False

    def on_step(self, step: Step) -> None:
        self._stop = bool(self._ranks.all_reduce_max(len(self._received)))

    def should_stop(self) -> bool:
        return self._stop


class Divergence(Observer):
    """Tells of steps that were skipped, learned nothing or overflowed, and raises if the skips go on."""

    def __init__(self, job: Job) -> None:
        self._job, self._skipped = job, 0

    def on_step(self, step: Step) -> None:
        console, model, metrics = self._job.run.console, self._job.model, step.metrics
        self._skipped = self._skipped + 1 if metrics["skipped"] else 0
        if self._skipped >= min(_MAX_SKIPPED, self._job.steps):
            cure = "Lower `learning_rate`, or compute in float32."
            cure = cure if metrics["weight"] else "The weight that `loss_fn` gave was 0."
            raise Diverged(
                f"The loss or the gradient was not finite in {self._skipped} steps in a row, up to step {step.number}. "
                f"None of them reached the adapter. {cure}"
            )
        if self._skipped:
            cause = "its loss or gradient is not finite" if metrics["weight"] else "its weight is 0"
            console.warn(f"Step {step.number} was skipped: {cause}.")
        elif model.dtype == torch.float16 and metrics["loss_scale"] < model.loss_scale:
            console.say(f"Step {step.number} overflowed float16, and was done again at a lower loss scale.")
        if step.number == 1 and metrics["grad_norm"] == 0:
            console.warn(f"The first step has no gradient. {self._job.objective.without_gradient}")
