"""`fnqlora plan`."""

import dataclasses
import json
from typing import Any

import numpy as np

from fnqlora import devices
from fnqlora.cli import values
from fnqlora.cli.flags.plan import PlanFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.console import format_bytes
from fnqlora.io.load import loader
from fnqlora.models import families
from fnqlora.ops import backend
from fnqlora.ops.ranks import ALONE
from fnqlora.planner import savings
from fnqlora.planner.plan import GIB
from fnqlora.train import inputs


def main(flags: PlanFlags) -> None:
    report = summarise(flags)
    CONSOLE.show(*[json.dumps(report, indent=2)] if flags.json else _lines(report))


def summarise(flags: PlanFlags) -> dict[str, Any]:
    cpu, device = start(), devices.choose_for_plan(flags.device)
    stored = values.model_config(flags, shapes_suffice=True)
    assumed = not devices.is_present(device) and flags.dtype == "auto"
    dtype = loader.choose_dtype("bfloat16" if assumed else flags.dtype, device, stored)
    model, _ = values.adapter(flags, loader.as_stored(values.model(flags, stored, cpu, dtype)))
    model = dataclasses.replace(model, backend=backend.for_device(device, dtype, flags.skip_kernels))
    objective = values.objective(flags)
    data: Any = np.full(flags.batch_size, flags.data.max_length * (2 if objective.reads == "pairs" else 1))
    if flags.data.given:
        data, _ = values.datasets(flags.data, values.model_tokenizer(flags), flags.seed, objective.reads, CONSOLE)
    grids = values.grids(flags.placement, flags.devices)
    chosen = values.first_fitting(grids, model, *objective.for_planning(data, flags), ALONE, device)
    idle = loader.idle_settings(model, chosen.grid, recomputes=flags.may_recompute)
    inputs.refuse_new(idle, values.request(flags), None)

    report = {
        "model": model.name,
        "parameters": sum(x.numel() for x in model.skeleton.shapes.values()),
        "trainable_parameters": sum(x.numel() for x in model.lora_shapes.values()),
        "devices": flags.devices,
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "dtype_before_ampere": ("float16" if families.tolerates_float16(stored) else "float32") if assumed else None,
        "placement": str(chosen.grid),
        "assumed_length": None if flags.data.given else flags.data.max_length,
        "micro_tokens": chosen.micro_tokens,
        "largest_micro_batch": chosen.work.rows,
        "remat": chosen.model.remat,
        "blocks": len(model.skeleton.blocks),
        "memory_bytes": chosen.memory(),
        "peak_bytes": chosen.peak_bytes,
        "traffic_bytes": chosen.traffic(),
    }
    if chosen.budget and (flags.memory_gb or chosen.on_gpu):
        advice = None if chosen.fits else CONSOLE.spell(savings.advice(chosen))
        report |= {"memory_gb": flags.memory_gb or round(chosen.budget / GIB, 1), "fits": chosen.fits, "advice": advice}
    return report


def _lines(report: dict[str, Any]) -> list[str]:
    def table(sizes: dict[str, int]) -> list[str]:
        return [f"  {name.replace('_', ' '):18}{format_bytes(size):>12}" for name, size in sizes.items() if size]

    lines = [
        f"{report['model']}: {report['parameters']:,} parameters, {report['trainable_parameters']:,} trainable",
        f"{report['devices']} x {report['device']}, {report['dtype']}: {report['placement']}",
        f"--micro-tokens {report['micro_tokens']} (the largest micro-batch has {report['largest_micro_batch']:,}), "
        f"--remat {report['remat']} of {report['blocks']} blocks",
    ]
    if older := report["dtype_before_ampere"]:
        cure = "which needs the same memory" if older == "float16" else "which needs more: plan with --dtype float32"
        lines.append(f"No GPU is here to ask. One before Ampere, such as a T4, would use {older}, {cure}.")
    if report["assumed_length"]:
        lines.append(f"With no --data.path, every example is taken to have {report['assumed_length']:,} tokens.")
    lines += ["", "Predicted memory on each device", *table(report["memory_bytes"] | {"peak": report["peak_bytes"]})]
    lines += ["", "Traffic of a step, for each rank", *(table(report["traffic_bytes"]) or ["  none"])]
    if "fits" in report:
        verdict = "It fits in {:g} GiB." if report["fits"] else "It does not fit in {:g} GiB."
        lines += ["", f"{verdict.format(report['memory_gb'])} {report['advice'] or ''}".strip()]
    return lines
