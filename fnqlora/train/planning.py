"""From the loop's settings to a plan, with what they leave open filled in."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from fnqlora.console import format_bytes
from fnqlora.core import optim
from fnqlora.data import Dataset
from fnqlora.errors import UserError
from fnqlora.io.load.loader import count_remat
from fnqlora.models.model import Model
from fnqlora.planner import activations, advice, machine
from fnqlora.planner.machine import Machine
from fnqlora.planner.plan import Plan, choose
from fnqlora.planner.workload import Workload
from fnqlora.sharding.spec import Grid
from fnqlora.train.config import FitConfig, OptimConfig
from fnqlora.train.job import Job
from fnqlora.train.objectives import Objective

# With these two taken out, no prediction in docs/performance.md is above its measured peak.
_ERROR = 1.15
_FURTHER_ERROR_OF_ACTIVATIONS = 1.5


def of_job(job: Job) -> Plan:
    """The same on every rank."""
    ranks, config = job.run.ranks, job.config
    work = workload(job.model, job.objective, job.dataset, job.held_out, config)
    memory = machine.measure(job.model.device, config.memory_gb, ranks)
    may_donate = isinstance(job.optimizer, OptimConfig) or optim.is_elementwise(job.optimizer)
    plan = make_plan(job.model, [job.grid], work, config, memory, job.start is not None, may_donate)
    return plan.replace(**ranks.broadcast({"micro_tokens": plan.micro_tokens, "remat": plan.model.remat}))


def workload(
    model: Model, objective: Objective, data: Dataset | np.ndarray, held_out: Dataset | None, config: FitConfig
) -> Workload:
    """`data` may be just the lengths of its examples."""
    share, padded = _shares_prefixes(model, objective, config), not model.skeleton.packed
    generated = objective.replies, bool(config.metric), objective.teacher
    return Workload(data, held_out, config.batch_size, config.seed, config.total_steps, share, padded, *generated)


def make_plan(
    model: Model, grids: Sequence[Grid], work: Workload, config: FitConfig, memory: Machine,
    keeps_start: bool = False, may_donate: bool = True,
) -> Plan:  # fmt: skip
    """On the first of `grids` where it fits, or else on the last."""
    left_open = {"micro_tokens": config.micro_tokens is None, "remat": config.remat == "auto"}
    automatic = frozenset(name for name, is_open in left_open.items() if is_open)
    if "remat" not in automatic:
        model = dataclasses.replace(model, remat=count_remat(config.remat, len(model.skeleton.blocks)))
    saved = activations.trace(model)
    first = Plan(model, grids[0], memory, saved, config.micro_tokens or 0, work, automatic, keeps_start, may_donate)
    for grid in grids:
        plan = choose(first.replace(grid=grid))
        if plan.fits:
            break
    return plan


def check_fits(plan: Plan) -> None:
    """Refuse a run that needs more than there is, by more than the planner may be wrong."""
    free, host = plan.machine.free, plan.machine.host
    if free is not None and _unavoidable_bytes(plan) > _ERROR * free:
        problem = f"{format_bytes(plan.peak_bytes)} on the {plan.device} device, and {format_bytes(free)} is free"
    elif host is not None and plan.host_bytes - plan.host_memory().get("loading", 0) > _ERROR * host:
        problem = f"{advice.host_memory(plan)}, and {format_bytes(host * plan.machine.local_ranks)} is free"
    else:
        return
    limit = plan.limit if free is None else free * plan.profile.headroom
    raise UserError(f"This run needs {problem}. {advice.find(plan, limit, pin=plan.limit > limit)}")


def _unavoidable_bytes(plan: Plan) -> float:
    """A host that runs out has the process killed. A GPU says so, and then the step is tried in less."""
    plan = plan.replace(may_reserve=False)
    if plan.on_gpu:
        work = plan.workload
        if work.replies:  # which may all be short
            work = dataclasses.replace(work, replies=work.replies._replace(max_new_tokens=1))
        plan = plan.replace(remat=len(plan.model.skeleton.blocks), micro_tokens=1, workload=work)
    working = plan.memory()["activations"]
    rest = plan.peak_bytes - working
    if plan.model.skeleton.recurrent and "fla" in plan.model.backend.kernels:  # They keep less than is traced.
        return rest
    return rest + working / _FURTHER_ERROR_OF_ACTIVATIONS


def _shares_prefixes(model: Model, objective: Objective, config: FitConfig) -> bool:
    """Only the user can say that a loss of theirs gives the same result when prefixes are shared."""
    if config.share_prefixes == "on" and model.lora.dropout:
        raise UserError("`share_prefixes='on'` would change the result under `dropout`. Leave one of them out.")
    if config.share_prefixes == "on" and not model.can_share_prefixes:
        raise UserError(f"`share_prefixes='on'` would change the results of {model.name}. Leave it out.")
    if config.share_prefixes == "auto":
        return objective.knows_shared_prefixes and model.can_share_prefixes and not model.lora.dropout
    return config.share_prefixes == "on"
