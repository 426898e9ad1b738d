"""Predicting a run's memory and traffic from the shapes of its trees, and choosing settings that fit."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fnqlora.console import format_bytes
from fnqlora.core import tree
from fnqlora.models.layers import MLP_SLICE
from fnqlora.models.model import Model
from fnqlora.ops import logprobs
from fnqlora.run.activations import Saved
from fnqlora.run.workload import Work, Workload
from fnqlora.sharding.base import units_of
from fnqlora.sharding.spec import REST, Grid

GIB = 2**30
# Micro-batch sizes to try, the fastest first. Below the last, dequantising costs more than recomputing.
_MICRO_TOKENS = {"cpu": (768, 384), "cuda": (8192, 4096, 2048)}
# Python with its libraries on the CPU; the CUDA context, which no allocator statistic shows, on a GPU.
RUNTIME = {"cpu": int((1.0 if torch.version.cuda else 0.7) * GIB), "cuda": int(0.6 * GIB)}
_HOST_SLACK = 1.25  # resident memory also counts the holes that freed activations leave in the heap
_HEADROOM = {"cpu": 1.0, "cuda": 0.92}  # the share of a device that fragmentation leaves usable


@dataclasses.dataclass(frozen=True)
class Plan:
    """One way to carry out a run. Bytes are those of one device."""

    model: Model  # with its remat and offload
    grid: Grid
    device: str  # "cpu" or "cuda": the one planned for, which this machine need not have
    saved: Saved
    micro_tokens: int
    workload: Workload

    def but(self, **model_settings: Any) -> "Plan":
        return dataclasses.replace(self, model=dataclasses.replace(self.model, **model_settings))

    @property
    def work(self) -> Work:
        return self.workload(self.grid.world_size, self.micro_tokens)

    def memory(self) -> dict[str, int]:
        """The bytes at the peak, by kind."""
        model, ranks = self.model, self.grid.world_size if self.grid.shards_adapters else 1
        adapter = tree.nbytes(model.lora_shapes)
        base, gathered = self._base()
        memory = {"base": base, "adapters": adapter // ranks, "optimizer": 2 * adapter // ranks}
        # A pure step holds its gradients, the new state and a joined copy beside the old. Activations are gone by then.
        update = {"gradients": adapter + (9 if ranks == 1 else 6) * adapter // ranks, "activations": 0, "gathered": 0}
        backward = {"gradients": (4 if ranks == 1 else 5) * adapter, "activations": self._activations()}
        backward["gathered"] = gathered
        return memory | max(backward, update, key=lambda m: sum(m.values())) | {"runtime": RUNTIME[self.device]}

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory().values())

    def fits(self, budget: float | None) -> bool:
        return budget is None or self.peak_bytes <= budget * _HEADROOM[self.device]

    def traffic(self) -> dict[str, int]:
        """The bytes that one rank brings together in a step."""
        spec, adapter = self.grid.spec, tree.nbytes(self.model.lora_shapes)
        passes = self.work.passes
        sizes, blocks = self._units(), {site.name for site in self.model.skeleton.blocks}
        again = {u: passes * (1 + (u in blocks)) for u in sizes if u != REST and spec.reshard_after_forward}
        return {
            "base_gathered": sum(size * again.get(unit, 1) for unit, size in sizes.items()),
            "adapters_gathered": adapter if self.grid.shards_adapters else 0,
            "gradients_reduced": adapter if self.grid.world_size > 1 else 0,
        }

    def _units(self) -> dict[str, int]:
        shapes = self.model.base_shapes
        return {u: tree.nbytes([shapes[n] for n in names]) for u, names in units_of(self.model, self.grid)[1].items()}

    def _base(self) -> tuple[int, int]:
        """What is stored, and the most that is gathered at once."""
        model, units, on_gpu = self.model, self._units(), self.device == "cuda"
        kept = tree.nbytes({n: x for n, x in model.base_shapes.items() if not (on_gpu and n in model.host_leaves)})
        share = 0 if on_gpu and self.grid.spec.cpu_offload else sum(units.values()) // self.grid.shard
        stored = kept - sum(units.values()) + share
        if not units:
            return stored, 0
        rest, copies = units.pop(REST, 0), 2 if self.grid.shard > 1 else 1  # FSDP copies out of a buffer
        block = max(units.get(site.name, 0) for site in model.skeleton.blocks)
        passing = max(copies * max(units.values()), (1 + copies) * block)
        return stored, rest + (passing if self.grid.spec.reshard_after_forward else sum(units.values()) + block)

    def _activations(self) -> int:
        model, rows, item = self.model, self.work.rows, self.model.dtype.itemsize
        vocabulary, width = model.skeleton.head_shape
        sliced = self.saved.mlp * (rows > MLP_SLICE)
        blocks = [rows * (size - sliced) for size in self.saved.blocks]
        on_host = self.device == "cuda" and "activations" in model.offload
        inputs = 0 if on_host else model.remat * rows * width * item
        # One block's gradients in flight, and its activations if they are recomputed.
        working = (max(blocks) + MLP_SLICE * sliced) * (1.5 if model.remat else 0.5)
        largest = max(model.skeleton.shapes[f"{name}.weight"].numel() for name in model.skeleton.block_linears)
        dense = 2 * largest * item if self.device == "cuda" else 0  # two projections at once, or DoRA's in float32
        working += 3 * rows * width * item if model.lora.dropout else 0  # a copy for each of q, k and v
        tile_rows, tile_columns = logprobs.tile_shape(torch.device(self.device), rows)
        per_logit = 20 if model.skeleton.head.name in model.targets else 10
        logits = per_logit * min(rows, tile_rows) * min(vocabulary, tile_columns)
        kept = sum(blocks[model.remat :]) + inputs
        peak = kept + max(working + dense, rows * self.saved.outside + logits)
        return int(peak * (1 if self.device == "cuda" else _HOST_SLACK))


def choose(plan: Plan, budget: float | None, *, micro_tokens: bool, remat: bool) -> Plan:
    """The fastest plan that fits, varying only what is named; or else the leanest."""
    sizes = _MICRO_TOKENS[plan.device] if micro_tokens else (plan.micro_tokens,)
    for size in sizes:
        plan = dataclasses.replace(plan, micro_tokens=size)
        if plan.fits(budget):
            return _widened(plan, budget) if micro_tokens else plan
    low, high = (0, len(plan.model.skeleton.blocks)) if remat else (plan.model.remat,) * 2
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if plan.but(remat=middle).fits(budget) else (middle + 1, high)
    return plan.but(remat=high)


def _widened(plan: Plan, budget: float | None) -> Plan:
    """Each micro-batch computes a shared prefix again, so a long one is worth larger micro-batches."""
    wider = (dataclasses.replace(plan, micro_tokens=plan.micro_tokens * factor) for factor in (2, 4, 8))
    fitting = [plan, *(candidate for candidate in wider if candidate.fits(budget))]
    return next(p for p in fitting if p.work.computed <= 1.15 * fitting[-1].work.computed)


def retreats(plan: Plan, lengths: np.ndarray) -> Iterator[tuple[str, Plan]]:
    """Ways to need less memory for examples of these lengths, each with its flag, the cheapest in time first."""
    blocks = len(plan.model.skeleton.blocks)
    total, longest, ranks = int(lengths.sum()), int(lengths.max()), plan.grid.world_size
    share = longest if len(lengths) <= ranks else min(total, total // ranks + longest)  # the most that a rank gets
    rows = min(plan.micro_tokens, share)
    halved = dataclasses.replace(plan, micro_tokens=max(rows // 2, 1))
    divisible = rows > longest  # An example is never split.
    if divisible and halved.micro_tokens >= _MICRO_TOKENS[plan.device][-1]:
        yield "--micro-tokens", halved
    if plan.model.remat < blocks:
        yield "--remat", plan.but(remat=min(blocks, plan.model.remat + -(-blocks // 4)))
    if divisible:
        yield "--micro-tokens", halved


def advice(plan: Plan, budget: float) -> str:
    """The flags that make a plan fit, the cheapest in time first."""
    flags: list[str] = []
    for flag, leaner in _savings(plan):
        if leaner.peak_bytes < plan.peak_bytes:
            flags = [f for f in flags if f.split()[0] != flag.split()[0]] + [flag]
            plan = leaner
        if flags and plan.fits(budget):
            return f"It is predicted to fit in {format_bytes(plan.peak_bytes)} with: {' '.join(flags)}"
    return (
        (f"Even with {' '.join(flags)} it" if flags else "It")
        + f" needs {format_bytes(plan.peak_bytes)}. Use more devices, a smaller --data.max-length or "
        "--lora.rank, or a smaller model."
    )


def _savings(plan: Plan) -> Iterator[tuple[str, Plan]]:
    """Each plan has the savings of those before it."""

    def placed(**changes: Any) -> Plan:
        spec = dataclasses.replace(plan.grid.spec, **changes)
        return dataclasses.replace(plan, grid=spec.resolve(plan.grid.world_size))

    yield "--quantize nf4", (plan := plan.but(quantize="nf4"))
    yield "--placement.reshard-after-forward", (plan := placed(reshard_after_forward=True))
    yield "--remat all", (plan := plan.but(remat=len(plan.model.skeleton.blocks)))
    if (ranks := plan.grid.world_size) > 1:
        yield f"--placement.shard {ranks} --placement.replicate 1", (plan := placed(shard=ranks, replicate=1))
        yield "--placement.adapters shard", (plan := placed(adapters="shard"))
    while plan.micro_tokens > 256:
        plan = dataclasses.replace(plan, micro_tokens=plan.micro_tokens // 2)
        yield f"--micro-tokens {plan.micro_tokens}", plan
    if plan.device == "cuda":
        yield "--offload activations embedding", (plan := plan.but(offload=("activations", "embedding")))
        yield "--placement.cpu-offload", (plan := placed(cpu_offload=True))
    if plan.grid.gathers:
        yield "--placement.units '*'", placed(units=("*",))
