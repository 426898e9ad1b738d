"""Predicting a run's memory and traffic from the shapes of its trees, and choosing settings that fit."""

import bisect
import dataclasses
import functools
import math
import sys
from typing import Any, NamedTuple

import torch

from fnqlora import devices
from fnqlora.core import flat
from fnqlora.core.generation import limits
from fnqlora.data.steps import Division
from fnqlora.models.model import Model
from fnqlora.planner import activations
from fnqlora.planner.bases import BaseSizes
from fnqlora.planner.images import Images
from fnqlora.planner.machine import GIB, GPU_CONTEXT, Machine
from fnqlora.planner.passes import Passes
from fnqlora.planner.workload import Share, Workload
from fnqlora.sharding.spec import Grid

Sizes = dict[str, int]  # bytes, by kind


class Profile(NamedTuple):
    """How a kind of memory behaves."""

    # To try, the fastest first. Below the last, dequantising costs more than recomputing.
    micro_tokens: tuple[int, ...]
    runtime: int  # bytes beside the tensors
    slack: float  # how much more than their size activations take
    headroom: float  # the share of a device that fragmentation leaves usable


# Resident memory counts Python with its libraries, and the holes that freed activations leave in the heap.
_RUNTIME_WITH_GPU_LIBRARIES = GIB
_RUNTIME = _RUNTIME_WITH_GPU_LIBRARIES if devices.TORCH_HAS_GPU_LIBRARIES else int(0.7 * GIB)
_HOST = Profile((768, 384), _RUNTIME, 1.25, 1.0)
# Its products are so much quicker, and its activations smaller, that what each micro-batch costs beside them counts.
_HOST_IN_BFLOAT16 = _HOST._replace(micro_tokens=(2048, 1024, *_HOST.micro_tokens))
_GPU = Profile((8192, 4096, 2048), GPU_CONTEXT, 1.0, 0.92)


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to carry out a run. Bytes are those of one rank."""

    model: Model  # with its remat and offload
    grid: Grid
    machine: Machine  # which need not be this one
    saved: activations.Saved
    micro_tokens: int
    workload: Workload
    automatic: frozenset[str]  # which of micro_tokens and remat are left to `choose`
    keeps_start: bool  # whether there is an adapter to start from, which is kept as the reference
    may_donate: bool  # whether the optimizer can update in place
    may_reserve: bool = True  # whether generation may keep its memory between steps

    def replace(self, **changes: Any) -> "Plan":
        """With other values of its own fields, or of its model's."""
        of_model = {name: changes.pop(name) for name in list(changes) if not hasattr(self, name)}
        of_model = {name: value for name, value in of_model.items() if value != getattr(self.model, name)}
        model = dataclasses.replace(self.model, **of_model) if of_model else self.model
        return dataclasses.replace(self, model=model, **changes)

    @property
    def device(self) -> str:
        return self.machine.device

    @property
    def on_gpu(self) -> bool:
        return devices.is_gpu(self.device)

    @property
    def profile(self) -> Profile:
        return _GPU if self.on_gpu else _HOST_IN_BFLOAT16 if self.model.dtype == torch.bfloat16 else _HOST

    @property
    def share_prefixes(self) -> bool:
        return self.workload.share_prefixes

    def division(self, rank: int) -> Division:
        return Division(self.micro_tokens, self.share_prefixes, self.workload.padded, rank, self.grid.world_size)

    @property
    def work(self) -> Share:
        return self.workload.share(self.grid.world_size, self.micro_tokens)

    @functools.cached_property  # Every step asks.
    def donates(self) -> bool:
        """Whether steps overwrite their state. That takes longer, so it is for an update that would be the peak."""
        large = sum(x.numel() for x in self.model.lora_shapes.values()) > flat.BUCKET
        possible = large and self.may_donate and not self.grid.shards_adapters
        return possible and self._update(donated=False) > sum(self._backward().values())

    @functools.cached_property
    def reserved_for_sampling(self) -> limits.Room | None:
        """The cache that stays from step to step, and the recordings with it, if the plan fits even so."""
        skeleton, placed = self.model.skeleton, self.grid.shard > 1 or self.grid.spec.cpu_offload
        if not (self.may_reserve and self._sampling and skeleton.packed) or skeleton.selects_keys or placed:
            return None
        peak = max(sum(sizes.values()) for sizes in self._phases(self._sampling.room).values())
        return self._sampling.room if sum(self._always().values()) + peak <= self.limit else None

    @functools.cached_property
    def phases(self) -> dict[str, Sizes]:
        """What each part of a run needs on the device beside what is always there."""
        return self._phases(self.reserved_for_sampling)

    @property
    def peak_phase(self) -> str:
        return max(self.phases, key=lambda name: sum(self.phases[name].values()))

    def phase_peaks(self) -> Sizes:
        """With what is always there."""
        return {name: sum(self._always().values()) + sum(sizes.values()) for name, sizes in self.phases.items()}

    def memory(self) -> Sizes:
        """On the device, at the peak."""
        return self._always() | self.phases[self.peak_phase]

    def host_memory(self) -> Sizes:
        """Beside a GPU's. torch rounds each pinned activation up to a power of two."""
        if not self.on_gpu:
            return {}
        model = self.model
        block_input = 1 << (self._passes.block_input(self.work.rows) - 1).bit_length()
        second = self._second_base
        return {
            "base": self._base.offloaded,
            "embedding": self._base.embedding_on_host,
            **({"teacher": second.offloaded + second.embedding_on_host} if second else {}),
            "activations": model.remat * block_input if "activations" in model.offload else 0,
            "checkpoint": self._checkpoint,
            "loading": max(self._base.loading, second.loading if second else 0),
            "runtime": _RUNTIME_WITH_GPU_LIBRARIES,
        }

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory().values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host_memory().values())

    @property
    def offloads(self) -> bool:
        return self.on_gpu and bool(self.grid.spec.cpu_offload or self.model.offload)

    @property
    def limit(self) -> float:
        """The highest peak that fits the budget."""
        return math.inf if self.machine.budget is None else self.machine.budget * self.profile.headroom

    @property
    def fits_device(self) -> bool:
        return self.peak_bytes <= self.limit

    @property
    def fits_host(self) -> bool:
        return self.machine.host is None or self.host_bytes <= self.machine.host

    @property
    def fits(self) -> bool:
        return self.fits_device and self.fits_host

    def traffic(self) -> Sizes:
        """What one rank brings together in a step."""
        passes, taught = self.work.passes, self._teachers_base
        return {
            "base_gathered": self._base.traffic(passes, backward=True),
            **({"teacher_gathered": taught.traffic(passes, backward=False)} if taught else {}),
            "adapters_gathered": self._adapter if self.grid.shards_adapters else 0,
            "gradients_reduced": self._adapter if self.grid.world_size > 1 else 0,
        }

    def _always(self) -> Sizes:
        adapter = self._adapter // (self.grid.world_size if self.grid.shards_adapters else 1)
        memory = {"base": self._base.stored, "adapters": adapter, "optimizer": 2 * adapter}
        memory["starting_adapter"] = self._adapter if self.keeps_start else 0
        if teacher := self.workload.teacher:
            memory["teacher"] = teacher.adapter_bytes + (self._second_base.stored if self._second_base else 0)
        memory["checkpoint"] = 0 if self.on_gpu else self._checkpoint
        memory |= dict.fromkeys(("gradients", "activations", "cache", "gathered"), 0)
        return memory | {"runtime": self.profile.runtime}

    def _phases(self, reserved: limits.Room | None) -> dict[str, Sizes]:
        phases = self._phases_of_the_text(reserved)
        if not len(self.workload.image_sizes):
            return phases
        images = Images(self.model, self.workload.image_sizes)
        items = -(-self.workload.batch_size // self.grid.world_size)
        for name in phases:
            phases[name] |= images.in_a_pass(self.work.rows, items, not self.on_gpu, training=name == "backward")
        return phases if self.model.tower_targets else phases | {"encoding": images.encoding()}

    def _phases_of_the_text(self, reserved: limits.Room | None) -> dict[str, Sizes]:
        phases = {"backward": self._backward(), "update": {"gradients": self._update(self.donates)}}
        if taught := self._teachers_base:  # Its pass comes first, and its head then stays gathered for the model's.
            working = Passes(taught.model, self.workload.saved_by_the_teacher, self.device).evaluation(self.work.rows)
            phases["teaching"] = self._forward(working) | {"gradients": self._adapter, "gathered": taught.gathered}
            phases["backward"]["gathered"] += self._second_base.gathered if self._second_base else 0
        if rows := self.workload.evaluated_rows(self.grid.world_size, self.micro_tokens):
            phases["evaluation"] = self._forward(self._passes.evaluation(rows))
        if self.workload.has_metrics and self.workload.held_out is not None and not self._sampling:
            examples = self.workload.longest_prompts(self.grid.world_size)[-1]  # with their replies
            phases["sampling"] = self._generating(limits.footprint(self.model, examples, 1, 1, self._cell_budget), None)
        if not (most := self._sampling):
            return phases
        if reserved:
            kept = limits.held_bytes(self.model, reserved) + self._passes.sampled_logits(most)
            phases = {name: sizes | {"cache": kept} for name, sizes in phases.items()}
        return phases | {"sampling": self._generating(most, reserved)}

    def _generating(self, most: limits.Footprint, reserved: limits.Room | None) -> Sizes:
        room = reserved or limits.grown(self.model, limits.Room(0, 0, 0), most.room, self._cell_budget)
        return self._forward(self._passes.sampling(most)) | {"cache": limits.held_bytes(self.model, room)}

    @functools.cached_property
    def _sampling(self) -> limits.Footprint | None:
        if not (replies := self.workload.replies):
            return None
        batches = (prompts + replies.preamble for prompts in self.workload.longest_prompts(self.grid.world_size))
        each = replies.samples, replies.max_new_tokens + replies.inserted
        return max(limits.footprint(self.model, prompts, *each, self._cell_budget) for prompts in batches)

    @property
    def _cell_budget(self) -> int:
        unbounded = self.on_gpu and not self.machine.total
        return sys.maxsize if unbounded else limits.cell_budget(self.model, self.machine.total)

    @property
    def _passes(self) -> Passes:
        teacher = self.workload.teacher
        return Passes(self.model, self.saved, self.device, teacher.model if teacher else None)

    @functools.cached_property
    def _adapter(self) -> int:
        return sum(x.nbytes for x in self.model.lora_shapes.values())

    @property
    def _checkpoint(self) -> int:
        """The host has a copy of the whole state while that is written, and training goes on."""
        return 3 * self._adapter

    def _update(self, donated: bool) -> int:
        """A pure step holds its gradients, the new state and a joined copy beside the old. Activations are gone."""
        adapter = self._adapter
        if self.grid.shards_adapters:
            return adapter + 6 * adapter // self.grid.world_size
        if not donated:
            return 10 * adapter
        largest = max(flat.PART, *flat.buckets(self.model, tuple(self.model.lora_shapes)).sizes.values())
        return adapter + max(9 * 4 * largest, adapter * (self.grid.world_size > 1))  # a part, or the all-reduce's copy

    def _backward(self) -> Sizes:
        """Beside the gradient, small leaves have joined and cast copies. Experts cast theirs block by block."""
        model, blocks, adapter = self.model, len(self.model.skeleton.blocks), self._adapter
        stacks = sum(x.nbytes for x in model.lora_shapes.values() if x.ndim == 3)
        copies = 3 * (adapter - stacks) + stacks * (model.dtype.itemsize * (blocks - model.remat) // 4 + 2) // blocks
        copies += 2 * stacks if model.dtype == torch.float16 else 0  # which is unscaled all at once
        copies += adapter if self.grid.shards_adapters else 0
        working = int(self._passes.training(self.work) * self.profile.slack)
        return {"gradients": adapter + copies, "activations": working, "gathered": self._base.gathered}

    def _forward(self, working: float) -> Sizes:
        """A pass without a gradient has a joined and cast copy of the adapter, and gathers one that is sharded."""
        copies = self._adapter * (2 if self.grid.shards_adapters else 1)
        return {"activations": int(working * self.profile.slack) + copies, "gathered": self._base.gathered}

    @functools.cached_property
    def _base(self) -> BaseSizes:
        return BaseSizes(self.model, self.grid, self.on_gpu)

    @functools.cached_property
    def _teachers_base(self) -> BaseSizes | None:
        return BaseSizes(self.workload.teacher.model, self.grid, self.on_gpu) if self.workload.teacher else None

    @property
    def _second_base(self) -> BaseSizes | None:
        """The teacher's, unless that is the model's."""
        return None if self.workload.teacher and self.workload.teacher.shares_the_base else self._teachers_base


def choose(plan: Plan) -> Plan:
    """The fastest plan that fits the device, or else the leanest. What it varies need not have a value yet."""
    varies_size = "micro_tokens" in plan.automatic
    if "remat" in plan.automatic:
        plan = plan.replace(remat=0)
    for size in plan.profile.micro_tokens if varies_size else (plan.micro_tokens,):
        plan = plan.replace(micro_tokens=size)
        if plan.fits_device:
            return _widened(plan) if varies_size else plan
    if "remat" not in plan.automatic:
        return plan
    leanest = plan.replace(remat=len(plan.model.skeleton.blocks))
    if not leanest.fits_device:
        return leanest
    counts = range(leanest.model.remat)
    return plan.replace(remat=bisect.bisect_left(counts, True, key=lambda count: plan.replace(remat=count).fits_device))


def _widened(plan: Plan) -> Plan:
    """Each micro-batch computes a shared prefix again, so a long one is worth larger micro-batches."""
    wider = (plan.replace(micro_tokens=plan.micro_tokens * factor) for factor in (2, 4, 8))
    fitting = [plan, *(candidate for candidate in wider if candidate.fits_device)]
    return next(p for p in fitting if p.work.computed <= 1.15 * fitting[-1].work.computed)
