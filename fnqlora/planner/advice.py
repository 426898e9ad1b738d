"""The settings that make a run fit. Each is planned as a run that was given it would be, so the figures agree."""

import bisect
import dataclasses
import math
from collections.abc import Iterator
from typing import Any

from fnqlora.console import format_bytes
from fnqlora.planner import activations, shortening
from fnqlora.planner.plan import Plan, choose

Settings = dict[str, Any]  # by the names of their arguments

_CHANGE_THE_RESULT = "quantize", "max_length"
_SMALLEST_MICRO_BATCH = 256


@dataclasses.dataclass(frozen=True)
class Advice:
    """If it does not fit, it is the leanest that was found."""

    settings: Settings
    plan: Plan  # what they give
    fits: bool
    shortened: shortening.Shortened | None = None

    @property
    def keeps_result(self) -> bool:
        return self.settings.keys().isdisjoint(_CHANGE_THE_RESULT)

    @property
    def arguments(self) -> str:
        return "`" + ", ".join(f"{name}={value!r}" for name, value in self.settings.items()) + "`"

    def __str__(self) -> str:
        size = format_bytes(self.plan.peak_bytes)
        if self.shortened and not self.shortened.exact:
            size = f"at most {size}"
        if self.plan.offloads:
            size += f" and {host_memory(self.plan)}"
        if self.fits:
            cost = f", {self.shortened.cost}," if self.shortened else ""
            return f"It is predicted to fit in {size}{cost} with: {self.arguments}"
        subject = f"Even with {self.arguments} it" if self.settings else "It"
        smaller = "model" if self.plan.keeps_start else "`rank` or model"
        if self.plan.workload.teacher:
            smaller = f"`distill.teacher`, {smaller}"
        if self.plan.workload.replies:
            smaller = f"`{'distill' if self.plan.workload.teacher else 'grpo'}.max_new_tokens`, {smaller}"
        return f"{subject} needs {size}. Use more memory or devices, or a smaller {smaller}."


def host_memory(plan: Plan) -> str:
    """In words."""
    size = format_bytes(plan.host_bytes * plan.machine.local_ranks)
    return f"{size} of host memory" + (" on each node" if plan.grid.world_size > 1 else "")


def room(plan: Plan) -> str:
    """In words, the memory that a plan does not fit in."""
    machine = plan.machine
    if plan.fits_device:
        return f"the {format_bytes((machine.host or 0) * machine.local_ranks)} of host memory that is free"
    return format_bytes(machine.budget or 0)


def find(plan: Plan, limit: float | None = None, pin: bool = False, keep_result: bool = False) -> Advice:
    """What to add to the settings that gave `plan`.

    Args:
        limit: the highest peak that fits, if that is not the plan's own.
        pin: name `micro_tokens` and `remat` too, where the planner would choose them for another limit.
        keep_result: only what changes the result by rounding, which is what resuming accepts.
    """
    limit = plan.limit if limit is None else limit
    advice = _save(plan, limit, pin, keep_result)
    if advice.fits or keep_result or not (shortened := _shorten(advice.plan, limit)):
        return advice
    shorter = plan.replace(workload=shortened.workload)
    pin = pin or not shortened.exact
    found = _save(shorter if pin else choose(shorter), limit, pin, keep_result)
    return Advice(found.settings | shortened.settings, found.plan, True, shortened) if found.fits else advice


def _save(plan: Plan, limit: float, pin: bool, keep_result: bool) -> Advice:
    """Take each saving in turn, until it fits."""
    first = plan.replace(automatic=frozenset()) if pin else plan
    plan = first
    settings: Settings = {}
    for change in _savings(first):
        if _fits(plan, limit):
            break
        if keep_result and not change.keys().isdisjoint(_CHANGE_THE_RESULT):
            continue
        leaner = _changed(plan, change)
        if _is_better(leaner, plan, limit):
            plan = leaner
            settings |= change
    if not _fits(plan, limit):
        return Advice(settings, plan, fits=False)

    if "micro_tokens" in settings:  # A later saving may have made it needless, and offload makes it slow.
        automatic = plan.automatic | (first.automatic & {"micro_tokens"})
        as_before = choose(plan.replace(micro_tokens=first.micro_tokens, automatic=automatic))
        if _fits(as_before, limit):
            plan = as_before
            del settings["micro_tokens"]
    if pin:
        settings["remat"] = "all" if plan.model.remat == len(plan.model.skeleton.blocks) else plan.model.remat
        settings["micro_tokens"] = plan.micro_tokens
    if plan.grid.world_size > 1:  # The command line would choose a layout again.
        settings |= {"shard": plan.grid.shard, "replicate": plan.grid.replicate}
    return Advice(settings, plan, fits=True)


def _savings(plan: Plan) -> Iterator[Settings]:
    """The cheapest in time first."""
    if plan.model.quantize == "none":
        yield {"quantize": "int8"}
    if plan.model.quantize != "nf4":
        yield {"quantize": "nf4"}
    yield {"reshard_after_forward": True}
    yield {"remat": "all"}
    if (ranks := plan.grid.world_size) > 1:
        yield {"shard": ranks, "replicate": 1}
        yield {"adapters": "shard"}
    micro_tokens = plan.micro_tokens
    while micro_tokens > _SMALLEST_MICRO_BATCH:
        micro_tokens //= 2
        yield {"micro_tokens": micro_tokens}
    if plan.on_gpu:
        yield {"offload": tuple(sorted({"activations", *plan.model.offload}))}
        if plan.replace(offload=("embedding",)).model.host_leaves:
            yield {"offload": ("activations", "embedding")}
        yield {"cpu_offload": True}
    yield {"units": "*"}


def _changed(plan: Plan, change: Settings) -> Plan:
    plan = plan.replace(automatic=plan.automatic - change.keys())
    if "remat" in change:
        plan = plan.replace(remat=len(plan.model.skeleton.blocks))
    elif all(hasattr(plan.grid.spec, name) for name in change):
        plan = plan.replace(grid=dataclasses.replace(plan.grid.spec, **change).resolve(plan.grid.world_size))
    else:
        plan = plan.replace(**change)
    if "quantize" in change:
        plan = plan.replace(saved=activations.trace(plan.model))
    return choose(plan)


def _fits(plan: Plan, limit: float) -> bool:
    return plan.peak_bytes <= limit and plan.fits_host


def _is_better(new: Plan, old: Plan, limit: float) -> bool:
    """Whether less is in excess. Offload is of no use if it overfills the host, or has nothing to act on."""
    if "activations" in set(new.model.offload) - set(old.model.offload) and not new.model.remat:
        return False
    return _excess(new, limit) < _excess(old, limit)


def _excess(plan: Plan, limit: float) -> tuple[float, float]:
    """On the host, and over all phases on the device: lowering one that is not yet the peak is progress too."""
    host = math.inf if plan.machine.host is None else plan.machine.host
    return max(0, plan.host_bytes - host), sum(max(0, peak - limit) for peak in plan.phase_peaks().values())


def _shorten(leanest: Plan, limit: float) -> shortening.Shortened | None:
    """To the highest `max_length` with which the leanest plan fits."""

    def too_long(max_length: int) -> bool:
        work = shortening.shorten(leanest.workload, max_length).workload
        smallest = min(leanest.micro_tokens, _SMALLEST_MICRO_BATCH)
        return not _fits(leanest.replace(workload=work, micro_tokens=smallest), limit)

    candidates = shortening.max_lengths(leanest.workload)
    if not candidates or too_long(candidates[0]):
        return None
    fitting = bisect.bisect_left(candidates, True, key=too_long)
    return shortening.shorten(leanest.workload, candidates[fitting - 1])
