"""Doing a step again when it runs out of memory or fails to compile. A step is pure, so nothing has to be undone.

On several ranks the one that failed tells the others at their next check-in, and all change course alike.
"""

import dataclasses
import enum
import gc
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from fnqlora import compat
from fnqlora.run import display, machine, notices, plan
from fnqlora.run.job import Job
from fnqlora.sharding import world

T = TypeVar("T")


class Cause(enum.IntEnum):
    MEMORY = 1
    COMPILER = 2


def attempt(job: Job, work: Callable[[Job], T], lengths: np.ndarray, training: bool) -> tuple[T, Job]:
    """The result of `work`, and the job as it had to be changed. `lengths` are those of the work's examples."""
    while True:
        try:
            result = work(job)
            world.check_in()
            return result, job
        except world.Abandoned as other:
            cause, detail = Cause(other.code), ""
        except Exception as error:
            if not (own := _cause(error)):
                raise
            cause = Cause(world.abandon(own))
            detail = str(error).strip().partition("\n")[0] if own == cause else ""

        gc.collect()  # The failed pass's tensors, and its hooks, are held by cycles through its traceback.
        torch.cuda.empty_cache()
        if cause == Cause.COMPILER:
            job = _without_compiling(job, max(world.everyone(detail)))
        else:
            job = _leaner(job, lengths, training)


def _cause(error: Exception) -> Cause | None:
    if world.strands_others(error):
        return None
    if machine.out_of_memory(error):
        return Cause.MEMORY
    return Cause.COMPILER if compat.is_compiler_error(error) else None


def _without_compiling(job: Job, reason: str) -> Job:
    if not job.model.compile:
        raise RuntimeError(f"Compiling failed outside the model's blocks: {reason}")
    display.warn(f"Compiling failed, so the run goes on without it: {reason}")
    return dataclasses.replace(job, plan=job.plan.but(compile=False))


def _leaner(job: Job, lengths: np.ndarray, training: bool) -> Job:
    """What the user left to the planner gives way first. The change lasts, and is recorded for resuming."""
    options = [(flag, p) for flag, p in plan.retreats(job.plan, lengths) if training or flag != "--remat"]
    if not options:
        raise notices.exhausted(job)
    asked = {"--remat": job.config.remat != "auto", "--micro-tokens": job.config.micro_tokens is not None}
    flag, leaner = min(options, key=lambda option: asked[option[0]])
    chosen = {"remat": leaner.model.remat, "micro_tokens": leaner.micro_tokens}
    value = leaner.model.remat if flag == "--remat" else leaner.micro_tokens
    display.warn(
        f"The {job.model.device.type} device ran out of memory. Trying again, and going on, with {flag} {value}, "
        "which changes the result only by rounding."
    )
    record = dataclasses.replace(job.record, chosen=job.record.chosen | chosen)
    job = dataclasses.replace(job, plan=leaner, record=record)
    job.write_record()
    return job
