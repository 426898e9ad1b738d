"""`fnqlora plan`."""

import dataclasses
import json
from typing import Any

import numpy as np
import torch

from fnqlora import devices
from fnqlora.cli import values
from fnqlora.cli.flags.plan import PlanFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.console import format_bytes
from fnqlora.io.load import loader
from fnqlora.models import families
from fnqlora.models.model import Model
from fnqlora.ops import backend
from fnqlora.planner import advice, machine
from fnqlora.planner.machine import GIB, Machine
from fnqlora.planner.plan import Plan
from fnqlora.planner.workload import Workload
from fnqlora.train import inputs, planning


def main(flags: PlanFlags) -> None:
    report = summarise(flags)
    CONSOLE.show(*[json.dumps(report, indent=2)] if flags.json else _lines(report))


def summarise(flags: PlanFlags) -> dict[str, Any]:
    cpu, gpu = start(), flags.named_gpu
    device = devices.choose_for_plan(flags.device, gpu.capability if gpu else None)
    stored = values.model_config(flags, shapes_suffice=True)
    dtype = values.dtype(flags, stored, device)
    model, first_adapter = values.adapter(flags, loader.as_stored(values.model(flags, stored, cpu, dtype)))
    model = dataclasses.replace(model, backend=backend.for_device(device, dtype, flags.skip_kernels))
    grids, work = values.grids(flags.placement, flags.devices), _workload(flags, model)
    plan = planning.make_plan(model, grids, work, flags, _machine(flags, device), first_adapter is not None)
    idle = loader.idle_settings(model, plan.grid, recomputes=flags.may_recompute)
    inputs.refuse_new(idle, values.request(flags), None)

    dtype_before_ampere = None
    if flags.dtype == "auto" and not (gpu or devices.is_present(device)):
        dtype_before_ampere = "float16" if families.tolerates_float16(stored) else "float32"
    report = {
        "model": model.name,
        "parameters": sum(x.numel() for x in model.skeleton.shapes.values()),
        "trainable_parameters": sum(x.numel() for x in model.lora_shapes.values()),
        "devices": flags.devices,
        "devices_per_node": flags.local_ranks,
        "device": device.type,
        "gpu": gpu.name if gpu else None,
        "dtype": str(dtype).removeprefix("torch."),
        "dtype_before_ampere": dtype_before_ampere,
        "kernels": list(model.backend.kernels),
        "placement": str(plan.grid),
        "assumed_length": None if flags.data.given else flags.data.window(model.context),
        "micro_tokens": plan.micro_tokens,
        "largest_micro_batch": plan.work.rows,
        "remat": plan.model.remat,
        "blocks": len(model.skeleton.blocks),
        "peak_phase": plan.peak_phase,
        "phase_bytes": plan.phase_peaks(),
        "memory_bytes": plan.memory(),
        "peak_bytes": plan.peak_bytes,
        "offloads": plan.offloads,
        "host_memory_bytes": {name: size * flags.local_ranks for name, size in plan.host_memory().items()},
        "host_bytes": plan.host_bytes * flags.local_ranks,
        "traffic_bytes": plan.traffic(),
    }
    return report | _verdict(flags, plan)


def _workload(flags: PlanFlags, model: Model) -> Workload:
    objective = values.objective(flags)
    if not flags.data.given:
        lengths = np.full((flags.batch_size, 2 if objective.reads == "pairs" else 1), flags.data.window(model.context))
        return planning.workload(model, objective.for_run(model, [], CONSOLE), lengths, None, flags)
    tokenizer = values.model_tokenizer(flags)
    dataset, held_out = values.training_data(flags, tokenizer, objective, CONSOLE)
    inputs.check_images(model, dataset, held_out)
    objective = objective.for_run(model, list(filter(None, (dataset, held_out))), CONSOLE)
    return planning.workload(model, objective, dataset, held_out, flags)


def _machine(flags: PlanFlags, device: torch.device) -> Machine:
    """This one, unless the flags describe another."""
    if devices.is_present(device):
        # Each rank will have a GPU of its own, though this machine may have fewer.
        alone = machine.of_this_process(device, flags.memory_gb, 1 if devices.is_gpu(device) else flags.local_ranks)
        host = machine.host_share(flags.local_ranks)
        return alone._replace(host=host, local_ranks=flags.local_ranks)
    gpu = flags.named_gpu
    budget = flags.memory_gb * GIB if flags.memory_gb else None
    total = gpu.memory_gb * GIB if gpu else budget
    return Machine(device.type, budget or total, total=total, local_ranks=flags.local_ranks)


def _verdict(flags: PlanFlags, plan: Plan) -> dict[str, Any]:
    """A CPU's budget is only a preference, so by default its verdict goes by all that is free."""
    budget = plan.machine.budget if flags.memory_gb or plan.on_gpu else plan.machine.free
    if budget is None:
        return {}
    limit = budget * plan.profile.headroom
    fits = plan.peak_bytes <= limit and plan.fits_host
    verdict = {"memory_gb": flags.memory_gb or round(budget / GIB, 1), "fits": fits, "fits_host": plan.fits_host}
    if fits:
        return verdict | {"advice": None, "advised": None}
    cure = advice.find(plan, limit)
    advised = {
        "flags": CONSOLE.spell(cure.arguments),
        "peak_bytes": cure.plan.peak_bytes,
        "host_bytes": cure.plan.host_bytes * flags.local_ranks,
    }
    return verdict | {"advice": CONSOLE.spell(str(cure)), "advised": advised if cure.fits else None}


def _lines(report: dict[str, Any]) -> list[str]:
    lines = [
        f"{report['model']}: {report['parameters']:,} parameters, {report['trainable_parameters']:,} trainable",
        f"{report['devices']} x {report['gpu'] or report['device']}, {report['dtype']}: {report['placement']}",
        f"--micro-tokens {report['micro_tokens']} (the largest micro-batch has {report['largest_micro_batch']:,}), "
        f"--remat {report['remat']} of {report['blocks']} blocks",
    ]
    if older := report["dtype_before_ampere"]:
        lines.append(f"This is for an Ampere. An older GPU, such as a T4, would use {older}. Name yours with --gpu.")
    if report["assumed_length"]:
        lines.append(f"With no --data.path, every example is taken to have {report['assumed_length']:,} tokens.")

    lines += ["", f"Predicted memory on each device, at its peak in {report['peak_phase']}"]
    lines += _table(report["memory_bytes"] | {"peak": report["peak_bytes"]})
    others = {name: size for name, size in report["phase_bytes"].items() if name != report["peak_phase"]}
    lines += ["", "At other times", *_table(others)]
    on_each_node = " on each node" if report["devices"] > 1 else ""
    if report["host_bytes"]:
        shared = f"{on_each_node} of {report['devices_per_node']} devices" if on_each_node else ""
        lines += ["", f"Predicted host memory{shared}"]
        lines += _table(report["host_memory_bytes"] | {"total": report["host_bytes"]})
    lines += ["", "Traffic of a step, for each rank", *(_table(report["traffic_bytes"]) or ["  none"])]

    if "fits" in report:
        host = f"{format_bytes(report['host_bytes'])} of host memory{on_each_node}"
        if report["fits"]:
            verdict = f"It fits in {report['memory_gb']:g} GiB" + (f", given {host}." if report["offloads"] else ".")
        elif report["fits_host"]:
            verdict = f"It does not fit in {report['memory_gb']:g} GiB. {report['advice']}"
        else:
            verdict = f"It does not fit, as this machine lacks {host}. {report['advice']}"
        lines += ["", verdict]
    return lines


def _table(sizes: dict[str, int]) -> list[str]:
    return [f"  {name.replace('_', ' '):18}{format_bytes(size):>12}" for name, size in sizes.items() if size]
