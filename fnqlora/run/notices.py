"""What a run tells its user: what it chose, how to resume it, and how to make it fit."""

import contextlib
import math
import os
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from fnqlora.core import tree
from fnqlora.errors import UserError
from fnqlora.run import display, plan, record, setup
from fnqlora.run.job import Job
from fnqlora.sharding import world


def announce(job: Job) -> None:
    model, chosen = job.model, job.record.chosen
    display.say(
        repr(model),
        f"{job.record.steps:,} steps of {job.config.batch_size} examples into {job.folder}: {chosen['placement']}",
        f"  micro-batches of up to {chosen['micro_tokens']:,} tokens, remat {model.remat} of "
        f"{len(model.skeleton.blocks)} blocks, compile {'on' if model.compile else 'off'}, shared prefixes "
        f"{'on' if chosen['share_prefixes'] else 'off'}, predicted peak {tree.format_bytes(job.plan.peak_bytes)}",
    )
    if model.unties:
        display.warn(
            "The head and the embedding are tied, and the adapter makes them differ, so it cannot be merged "
            "into one tied weight. fnqlora export unties them; PEFT's own merge would be wrong."
        )
    budget = setup.budget(job.config, model.device)
    if budget and (job.config.memory_gb or model.device.type == "cuda") and not job.plan.fits(budget):
        display.warn(f"This run may not fit in {tree.format_bytes(budget)}. {plan.advice(job.plan, budget)}")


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
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        # The prediction was too low, so aim well under it.
        budget = min(setup.budget(job.config, job.model.device) or math.inf, 0.8 * job.plan.peak_bytes)
        raise UserError(
            f"The {job.model.device.type} device ran out of memory. {plan.advice(job.plan, budget)}\n"
            f"Add flags to: {resume_command(job)}"
        ) from error
