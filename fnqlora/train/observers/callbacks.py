"""A user's observers, and what they can do to a run."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any

from fnqlora.core.step import TrainState
from fnqlora.data import Dataset
from fnqlora.errors import UserError
from fnqlora.runs.metrics import Row
from fnqlora.train import inputs
from fnqlora.train.job import Job
from fnqlora.train.loop import Observer, Step
from fnqlora.train.observers.evaluation import Evaluation
from fnqlora.train.stepper import Stepper

_METHODS = ("on_start", "on_step", "should_stop", "on_end")


def checked_callbacks(callbacks: Any) -> tuple[Any, ...]:
    listed = tuple(callbacks) if isinstance(callbacks, Iterable) else (callbacks,)
    for each in listed:
        if isinstance(each, type) or not (callable(each) or _is_an_observer(each)):
            raise UserError(
                f"`callbacks` has {each!r:.80}. Pass a function of the step, or an instance of a subclass of "
                f"fq.Observer, whose methods are {', '.join(_METHODS)}."
            )
        if stray := [name for name in dir(each) if name.startswith("on_") and name not in _METHODS]:
            name = type(each).__name__
            raise UserError(f"The callback {name} has {stray[0]}, which is never called. Use {', '.join(_METHODS)}.")
    return listed


class Callbacks(Observer):
    """It comes after `evaluation`, and before the checkpoints. If any rank's callback asks to stop, all do."""

    def __init__(self, job: Job, stepper: Stepper, evaluation: Evaluation, log: Callable[[Row], None]) -> None:
        self._job, self._stepper, self._evaluation, self._log = job, stepper, evaluation, log
        self._stop = False

    def on_start(self, state: TrainState) -> None:
        self._call("on_start", state)
        self._ask_to_stop(False)

    def on_step(self, step: Step) -> None:
        log, evaluate = functools.partial(self._add_row, step), functools.partial(self._evaluate, step)
        step = step._replace(metrics=dict(step.metrics), held_out=self._held_out(step), log=log, evaluate=evaluate)
        returned = [
            each.on_step(step) if hasattr(each, "on_step") else _call_plain(each, step) for each in self._job.callbacks
        ]
        self._ask_to_stop(any(map(_is_true, returned)))
        if self._stop:
            self._evaluation.ensure(step.state)

    def should_stop(self) -> bool:
        return self._stop

    def on_end(self, state: TrainState, error: BaseException | None) -> None:
        self._call("on_end", state, error)

    def _call(self, method: str, *arguments: Any) -> list[Any]:
        return [getattr(each, method)(*arguments) for each in self._job.callbacks if hasattr(each, method)]

    def _ask_to_stop(self, asked: bool) -> None:
        if self._job.callbacks:
            self._stop = bool(self._job.run.ranks.all_reduce_max(asked or any(self._call("should_stop"))))

    def _held_out(self, step: Step) -> dict[str, float]:
        row = self._evaluation.scores.rows.get(step.number, {})
        return {name: value for name, value in row.items() if name != "step"}

    def _evaluate(self, step: Step, dataset: Dataset | None = None) -> dict[str, float]:
        if dataset is None and self._job.held_out is None:
            raise UserError(
                "A callback asks to evaluate, and nothing is held out. Pass it a dataset, or fit `held_out`."
            )
        if dataset is None:
            self._evaluation.ensure(step.state)
            return self._held_out(step)
        inputs.check_part(self._job, "held_out", dataset)
        return {f"eval_{name}": value for name, value in self._stepper.evaluate(step.state, dataset).items()}

    def _add_row(self, step: Step, values: Any = (), /, **named: Any) -> None:
        row = {"step": step.number}
        for name, value in dict(values, **named).items():
            if name in step.metrics or str(name).startswith("eval_"):
                raise UserError(f"A callback logs {name!r}, which is a name of the run's own. Use another.")
            row[str(name)] = value.item() if getattr(value, "ndim", None) == 0 else value
            if not isinstance(row[str(name)], numbers.Real):
                raise UserError(f"A callback logs {value!r:.80} as {name!r}. Pass a number.")
        self._log(row)


def _is_an_observer(callback: Any) -> bool:
    return any(hasattr(callback, name) for name in _METHODS)


def _call_plain(callback: Any, step: Step) -> Any:
    return None if _is_an_observer(callback) else callback(step)


def _is_true(value: Any) -> bool:
    """Python's, NumPy's or torch's. A count, as `file.write` returns, is not."""
    return (value.item() if getattr(value, "ndim", None) == 0 else value) is True
