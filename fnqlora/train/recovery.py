"""Doing a step again when it runs out of memory or cannot be compiled. Until it succeeds, a step changes nothing.

On several ranks the one that failed tells the others at their next barrier, and all change course alike.
"""

import contextlib
import dataclasses
import enum
import gc
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from fnqlora import compat, devices
from fnqlora.core.generation import running
from fnqlora.errors import UserError
from fnqlora.ops.backend import KernelError
from fnqlora.planner import advice, savings
from fnqlora.planner.plan import Plan
from fnqlora.runs import checkpoint
from fnqlora.runs.run import Run
from fnqlora.sharding import world
from fnqlora.train.config import FitConfig

T = TypeVar("T")
_AIM = 0.8  # After running out, the share of the predicted tensors that advice has to get below.


class OutOfMemory(UserError):
    """`resumable` says whether the run can be resumed with the settings that the message advises."""

    def __init__(self, message: str, resumable: bool = False) -> None:
        super().__init__(message)
        self.resumable = resumable


class Cause(enum.IntEnum):
    MEMORY = 1
    COMPILER = 2
    KERNEL = 3


class Recovery:
    """Holds the plan, as failures have changed it."""

    def __init__(self, run: Run, plan: Plan, config: FitConfig) -> None:
        self.plan, self._run = plan, run
        self._asked = {"remat": config.remat != "auto", "micro_tokens": config.micro_tokens is not None}

    def attempt(self, work: Callable[[Plan], T], lengths: np.ndarray, training: bool) -> T:
        """`lengths` are those of the work's examples."""
        ranks = self._run.ranks
        while True:
            try:
                result = work(self.plan)
                ranks.barrier()
                return result
            except world.Aborted as other:
                cause = Cause(other.code)
                detail: tuple[str, ...] = ()
            except Exception as error:
                if not (found := _cause(error)):
                    raise
                cause = Cause(ranks.abort(found))
                detail = _detail(error) if found == cause else ()

            running.release(self.plan.model)
            gc.collect()  # The failed pass's tensors, and its hooks, are held by cycles through its traceback.
            devices.empty_cache(self.plan.model.device)
            if cause == Cause.COMPILER:
                self._stop_compiling(*max(ranks.all_gather(detail)))
            elif cause == Cause.KERNEL:
                self._leave_out(*max(ranks.all_gather(detail)))
            else:
                self._use_less_memory(lengths, training)

    @contextlib.contextmanager
    def advising(self) -> Iterator[None]:
        """Where memory runs out and nothing can be done again, the error says what would fit."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise self._out_of_memory() from error

    def _stop_compiling(self, reason: str) -> None:
        if not self.plan.model.compile:
            raise RuntimeError(f"Compiling failed outside the model's blocks: {reason}")
        self._run.console.warn(f"Compiling failed, so the run goes on without it: {reason}")
        self.plan = self.plan.replace(compile=False)

    def _leave_out(self, kernel: str, reason: str) -> None:
        if kernel not in self.plan.model.backend.kernels:  # It is another model's, which a loss uses.
            raise KernelError(kernel, reason)
        self._run.console.warn(f"The fast path for {kernel} failed ({reason}), so the run goes on without it.")
        self.plan = self.plan.replace(backend=self.plan.model.backend.without([kernel]))

    def _use_less_memory(self, lengths: np.ndarray, training: bool) -> None:
        """What the user left to the planner gives way first. The change lasts, and is recorded for resuming."""
        if self.plan.workload.replies and self.plan.may_reserve:
            self.plan = self.plan.replace(may_reserve=False)
            return
        options = [(name, plan) for name, plan in savings.retreats(self.plan, lengths) if training or name != "remat"]
        if not options:
            recomputing = "with `remat='all'` and" if training else "scoring"
            raise self._out_of_memory(f", even {recomputing} one example at a time")
        name, self.plan = min(options, key=lambda option: self._asked[option[0]])
        chosen = {"remat": self.plan.model.remat, "micro_tokens": self.plan.micro_tokens}
        self._run.console.warn(
            f"The {self.plan.device} device ran out of memory. Trying again, and going on, with "
            f"`{name}={chosen[name]}`, which changes the result only by rounding."
        )
        with self._run.console.attempting("Recording that"):
            if record := self._run.read():
                self._run.write(dataclasses.replace(record, chosen=record.chosen | chosen))

    def _out_of_memory(self, despite: str = "") -> OutOfMemory:
        """The prediction was too low, so advice aims below it, and leaves nothing for the planner to choose again."""
        plan, run = self.plan, self._run
        runtime = plan.profile.runtime
        limit = min(plan.limit, runtime + _AIM * (plan.peak_bytes - runtime))
        problem = f"The {plan.device} device ran out of memory{despite}."
        has_record, has_checkpoint = run.read() is not None, bool(checkpoint.steps(run.checkpoints))

        cure = advice.find(plan, limit, pin=True, keep_result=has_checkpoint)
        if has_checkpoint and not cure.fits:
            problem += " No setting that resuming accepts is predicted to save enough."
            cure = advice.find(plan.replace(keeps_start=True), limit, pin=True)
        if not cure.fits:
            return OutOfMemory(
                f"{problem} End other programs that hold its memory, or use more devices. "
                "A smaller `rank` or model needs a new run.",
                resumable=has_record,
            )
        if has_record and cure.keeps_result:
            return OutOfMemory(f"{problem} {cure}", resumable=True)
        start = f", and with `lora={str(run.path)!r}` to go on from this one" if has_checkpoint else ""
        return OutOfMemory(f"{problem} {cure}\nThat needs a new run: start it like this one, in a new `out`{start}.")


def _cause(error: Exception) -> Cause | None:
    if world.strands_others(error):
        return None
    if devices.is_out_of_memory(error):
        return Cause.MEMORY
    if isinstance(error, KernelError):
        return Cause.KERNEL
    return Cause.COMPILER if compat.is_compiler_error(error) else None


def _detail(error: Exception) -> tuple[str, ...]:
    return (error.kernel, error.cause) if isinstance(error, KernelError) else (str(error).strip().partition("\n")[0],)
