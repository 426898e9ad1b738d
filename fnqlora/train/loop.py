"""The training loop, for any objective and layout. All that happens between steps is an observer's doing."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from fnqlora.core.step import TrainState
from fnqlora.train.stepper import Stepper


def _only_for_callbacks(*_: Any, **__: Any) -> Any:
    raise NotImplementedError


class Step(NamedTuple):
    """One that has been taken."""

    number: int  # from 1
    state: TrainState  # after it. The next step may overwrite this.
    metrics: Mapping[str, Any]  # its row of metrics.jsonl, the same on every rank but for the time
    samples: Sequence[dict[str, Any]]  # some text to look at
    # The rest are given to a user's callbacks.
    held_out: Mapping[str, float] = {}  # eval_loss and the like, if this step was evaluated
    log: Callable[..., None] = _only_for_callbacks  # `log(name=number)` adds a row to the run's metrics.
    # `evaluate()` gives `held_out` at any step, and counts like the run's own. `evaluate(dataset)` only gives the loss.
    evaluate: Callable[..., Mapping[str, float]] = _only_for_callbacks


class Observer:
    """What happens between steps. Subclass it for `fit`'s `callbacks`.

    Every rank has the same observers, in the same order, so they may use collectives.
    """

    def on_start(self, state: TrainState) -> None:
        pass

    def on_step(self, step: Step) -> None:
        pass

    def should_stop(self) -> bool:
        """Asked before each step. All ranks must answer alike, but for a user's callbacks."""
        return False

    def on_end(self, state: TrainState, error: BaseException | None) -> None:
        """With the newest state, and the error if one ended the loop."""


def loop(stepper: Stepper, state: TrainState, steps: int, observers: Sequence[Observer]) -> TrainState:
    """Train until `steps` have been taken in all, or an observer asks to stop."""
    with contextlib.ExitStack() as stack:
        for observer in observers:
            observer.on_start(state)
            stack.push(lambda _, error, __, observer=observer: observer.on_end(state, error))  # type: ignore[misc]

        while state.step < steps and not any(observer.should_stop() for observer in observers):
            began = time.perf_counter()
            state, results, work = stepper.train(state)
            metrics = stepper.metrics(int(state.step), results, work, began)
            for observer in observers:
                observer.on_step(Step(int(state.step), state, metrics, work.samples))
    return state
