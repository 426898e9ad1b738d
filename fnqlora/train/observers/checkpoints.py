"""When to save: at intervals, at the best evaluation, at the end, and after a crash."""

import time
from collections.abc import Callable

from fnqlora.core.step import TrainState
from fnqlora.core.views import StateLost
from fnqlora.runs.run import Run
from fnqlora.runs.saver import Saver
from fnqlora.train.loop import Observer, Step
from fnqlora.train.observers.evaluation import Evaluation
from fnqlora.train.observers.stopping import Diverged

_SECONDS = 600  # between checkpoints, by default


class Checkpoints(Observer):
    """It comes after `evaluation`. The last checkpoint is still being written when the loop ends."""

    def __init__(
        self, run: Run, saver: Saver, every: int | None, evaluation: Evaluation, first_state: Callable[[], TrainState]
    ) -> None:
        self._run, self._saver, self._every = run, saver, every
        self._evaluation, self._first_state = evaluation, first_state
        self._saved_at = time.monotonic()

    def on_step(self, step: Step) -> None:
        self._saver.poll()
        best, evaluated = self._evaluation.scores.best(), step.number in self._evaluation.scores.rows
        if evaluated and best == 0 and 0 not in self._saver.saved:  # The start is saved once it proves hard to beat.
            self._save(self._first_state())
        if self._due(step.number) or best == step.number:
            self._save(step.state)

    def on_end(self, state: TrainState, error: BaseException | None) -> None:
        if error is None:
            self._save(state)
        elif _leaves_a_state(error) and state.step and self._run.ranks.size == 1:  # Others might not join the gather.
            with self._run.console.attempting("Saving the last step"):
                self._save(state)
                self._saver.finish()

    def _due(self, step: int) -> bool:
        if self._every:
            return step % self._every == 0
        return bool(self._run.ranks.all_reduce_max(time.monotonic() - self._saved_at > _SECONDS))

    def _save(self, state: TrainState) -> None:
        self._saved_at = time.monotonic()
        self._saver.save(state, self._evaluation.scores)


def _leaves_a_state(error: BaseException) -> bool:
    """A run that diverged, or whose state is half written, has nothing worth keeping."""
    return isinstance(error, Exception) and not isinstance(error, Diverged | StateLost)
