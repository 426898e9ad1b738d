"""A model's recorded steps: one for each size of batch and kind of sampling, each checked before it is used."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.errors import first_line, warn
from fnqlora.models.bound import Bound
from fnqlora.ops import verify
from fnqlora.ops.recording import Recorder, Recording, Unrecordable

Step = Callable[[], Tensor]  # gives the logits
DryRun = Callable[[Step], list[Tensor]]  # gives what a step computes for some sequences, and undoes it


class Recordings:
    def __init__(self, bound: Bound) -> None:
        self.made: dict[Hashable, Recording] = {}
        self._bound, self._recorder, self._failure = bound, self._new_recorder(bound), ""

    @property
    def obstacle(self) -> str:
        """Why steps are not recorded, or nothing."""
        if self._recorder is None:
            return "the kernel replay is not in use"
        if not self._bound.all_at_hand or self._bound.model.host_leaves:
            return "its weights are sharded or offloaded"
        return (
            "it runs under autocast or torch.func" if compat.in_autocast() or compat.in_transform() else self._failure
        )

    @property
    def burst(self) -> int:
        return 1 if self._recorder is None or self.obstacle else self._recorder.burst

    def drop(self) -> None:
        """Before something that they use is moved."""
        if self.made:
            self.made, self._recorder = {}, self._new_recorder(self._bound)

    def record(self, key: Hashable, step: Step, dry_run: DryRun) -> None:
        """From idle rows, so that the check shows a value of theirs that the recording has taken for a constant."""
        assert self._recorder is not None
        recorder, model = self._recorder, self._bound.model
        try:
            recording = recorder.record(step)
            found = dry_run(lambda: (recording.replay(), recording.result)[1])
            expected = dry_run(lambda: recorder.run(step))
            _compare(found, expected, 0.0 if recorder.exact else verify.TOLERANCES[model.dtype])
            self.made[key] = recording
        except Exception as error:  # A fault of the step's own comes again when it runs unrecorded.
            self.drop()
            self._failure = str(error) if isinstance(error, Unrecordable) else first_line(error)
            if not isinstance(error, Unrecordable):
                warn(f"Recording a step of {model.name} failed ({self._failure}), so it generates more slowly.")

    @staticmethod
    def _new_recorder(bound: Bound) -> Recorder | None:
        return bound.model.backend.recorder(bound.model.device)


def _compare(found: list[Tensor], expected: list[Tensor], tolerance: float) -> None:
    a, b = ([x.float().nan_to_num(0, 0, 0) for x in side] for side in (found, expected))
    if torch.stack([(x - y).norm() > tolerance * y.norm() for x, y in zip(a, b, strict=True)]).any():
        raise RuntimeError("its replay differs from the step")
