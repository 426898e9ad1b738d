"""What a run tells its user: what it chose, how to resume it, and how to make it fit."""

import contextlib
import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

from fnqlora.console import format_bytes
from fnqlora.errors import UserError
from fnqlora.run import display, machine, plan, record
from fnqlora.run.job import Job
from fnqlora.sharding import world


def announce(job: Job) -> None:
    model, chosen = job.model, job.record.chosen
    display.say(
        repr(model),
        f"{job.record.steps:,} steps of {job.config.batch_size} examples into {job.folder}: {chosen['placement']}",
        f"  micro-batches of up to {chosen['micro_tokens']:,} tokens, remat {model.remat} of "
        f"{len(model.skeleton.blocks)} blocks, compile {'on' if model.compile else 'off'}, shared prefixes "
        f"{'on' if chosen['share_prefixes'] else 'off'}, predicted peak {format_bytes(job.plan.peak_bytes)}",
    )
    if model.unties:
        display.warn(
            "The head and the embedding are tied, and the adapter makes them differ, so it cannot be merged "
            "into one tied weight. fnqlora export unties them; PEFT's own merge would be wrong."
        )
    budget = job.shared.budget
    if budget and (job.config.memory_gb or model.device.type == "cuda") and not job.plan.fits(budget):
        display.warn(f"This run may not fit in {format_bytes(budget)}. {plan.advice(job.plan, budget)}")


def exhausted(job: Job) -> UserError:
    """For when doing a step again can save no more memory."""
    all_blocks = job.model.remat == len(job.model.skeleton.blocks)
    tried = f"--remat {'all' if all_blocks else job.model.remat} and one example at a time"
    return _out_of_memory(job, f", even with {tried}")


def resume_command(job: Job) -> str:
    out = str(job.config.out)
    script = sys.argv[0] if sys.argv[0].endswith("train.py") else None
    command = "sweep" if Path(out, record.SWEEP).exists() else "train"
    if world.size() == 1:
        start = ["python", script] if script else ["fnqlora", command]
    else:
        start = ["torchrun", "--nproc-per-node", str(world.local_size())]
        if world.size() > world.local_size():
            address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
            start += ["--nnodes", str(world.size() // world.local_size()), "--rdzv-backend", "c10d"]
            start += ["--rdzv-endpoint", address]
        start += [script] if script else ["-m", "fnqlora", command]
    return shlex.join([*start, "--resume", "--out", out])


@contextlib.contextmanager
def advice_when_out_of_memory(job: Job) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not machine.out_of_memory(error):
            raise
        raise _out_of_memory(job) from error


def _out_of_memory(job: Job, despite: str = "") -> UserError:
    budget = min(job.shared.budget or math.inf, 0.8 * job.plan.peak_bytes)  # The prediction was too low.
    return UserError(
        f"The {job.model.device.type} device ran out of memory{despite}. {plan.advice(job.plan, budget)}\n"
        f"Add flags to: {resume_command(job)}"
    )
