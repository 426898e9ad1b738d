"""Checkpoints written in the background, one at a time."""

from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from fnqlora.core.step import TrainState
from fnqlora.errors import UserError
from fnqlora.runs import checkpoint
from fnqlora.runs.run import Run
from fnqlora.runs.scores import Scores


class Saver:
    def __init__(self, run: Run, fixed: dict[str, Any], keep: int) -> None:
        self.saved: set[int] = run.ranks.broadcast(set(checkpoint.steps(run.checkpoints)))  # or being saved
        self._run, self._fixed, self._keep = run, fixed, keep
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, state: TrainState, scores: Scores) -> None:
        """Every rank calls this. It holds training up only to gather the state, and for an unfinished save."""
        if (step := int(state.step)) in self.saved:
            return
        self.saved.add(step)
        self.poll(block=True)
        leaves = checkpoint.snapshot(state)
        if self._run.ranks.is_main:
            self._pending = self._thread.submit(self._write, step, leaves, scores)

    def poll(self, block: bool = False) -> None:
        """Report a save that has failed. Training goes on, as the next one may succeed."""
        if self._pending and (block or self._pending.done()):
            try:
                self.finish()
            except UserError as error:
                self._run.console.warn(f"{error} Earlier checkpoints are whole, and training goes on.")

    def wait(self) -> None:
        """Until the folder is at rest. An error is left to `finish`."""
        wait([self._pending] if self._pending else [])

    def finish(self) -> None:
        """Wait for the last save, and raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, step: int, leaves: dict[str, Any], scores: Scores) -> None:
        checkpoint.write(self._run.checkpoints, step, leaves, self._fixed)
        checkpoint.prune(self._run.checkpoints, self._keep, self._run.best_checkpoint(scores))
