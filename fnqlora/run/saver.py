"""Checkpoints written in the background, one at a time."""

import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fnqlora.core.step import TrainState
from fnqlora.errors import UserError
from fnqlora.io import checkpoint
from fnqlora.run import display
from fnqlora.run.config import CheckpointConfig
from fnqlora.sharding import world

_SECONDS = 600


class Saver:
    def __init__(self, path: Path, config: CheckpointConfig, fingerprints: dict[str, Any], step: int) -> None:
        self._path, self._config, self._fingerprints = path, config, fingerprints
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None
        self._step, self._time = step, time.monotonic()

    def due(self, step: int) -> bool:
        every = self._config.every
        return step % every == 0 if every else time.monotonic() - self._time > _SECONDS

    def save(self, state: TrainState) -> None:
        """Every rank calls this. It holds training up only to gather the state, and for an unfinished save."""
        if int(state.step) == self._step:
            return
        self._step, self._time = int(state.step), time.monotonic()
        leaves = checkpoint.snapshot(state)
        self.poll(wait=True)
        if world.rank() == 0:
            self._pending = self._thread.submit(self._write, self._step, leaves)

    def poll(self, wait: bool = False) -> None:
        """Report a save that has failed. Training goes on, as the next one may succeed."""
        if self._pending and (wait or self._pending.done()):
            try:
                self.finish()
            except UserError as error:
                display.warn(f"{error} Earlier checkpoints are whole, and training goes on.")

    def finish(self) -> None:
        """Wait for the last save, and raise its error."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _write(self, step: int, leaves: dict[str, Any]) -> None:
        checkpoint.write(self._path, step, leaves, self._fingerprints)
        checkpoint.prune(self._path, self._config.keep)
