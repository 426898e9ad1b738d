"""`fnqlora plan`."""

import json
from typing import Any

import numpy as np
import torch

from fnqlora.console import format_bytes
from fnqlora.io import hub, load
from fnqlora.models import families
from fnqlora.run import machine, plan, setup, workload
from fnqlora.run.commands import PlanCommand


def show_plan(config: PlanCommand) -> None:
    machine.configure()
    report = summarise(config)
    print(json.dumps(report, indent=2) if config.json else "\n".join(_lines(report)))


def summarise(config: PlanCommand) -> dict[str, Any]:
    absent_gpu = config.device.startswith("cuda") and not torch.cuda.is_available()
    device = torch.device("cuda") if absent_gpu else load.choose_device(config.device)
    stored = hub.load_config(hub.canonical(config.model), shapes_suffice=True)
    assumed = absent_gpu and config.dtype == "auto"
    dtype = load.choose_dtype("bfloat16" if assumed else config.dtype, device, stored)
    model, _ = setup.adapted(config.lora, setup.describe(config, torch.device("cpu"), dtype, shapes_suffice=True))
    if config.data.path:
        train, _ = setup.load_data(config, setup.load_tokenizer(config))
        work = workload.of_data(config, train, setup.shares_prefixes(config, model), not model.skeleton.packed)
    else:
        length = config.data.max_length * (2 if config.loss == "dpo" else 1)
        work = workload.of_lengths(config, np.full(config.batch_size, length))
    budget = setup.budget(config, device)
    grid = setup.choose_grid(config, model, setup.grids(config, config.devices), device, work, budget)
    chosen = setup.make_plan(config, model, grid, device, work, budget)

    report = {
        "model": model.name,
        "parameters": sum(x.numel() for x in model.skeleton.shapes.values()),
        "trainable_parameters": sum(x.numel() for x in model.lora_shapes.values()),
        "devices": config.devices,
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "dtype_before_ampere": ("float16" if families.tolerates_float16(stored) else "float32") if assumed else None,
        "placement": str(chosen.grid),
        "assumed_length": None if config.data.path else config.data.max_length,
        "micro_tokens": chosen.micro_tokens,
        "largest_micro_batch": chosen.work.rows,
        "remat": chosen.model.remat,
        "blocks": len(model.skeleton.blocks),
        "memory_bytes": chosen.memory(),
        "peak_bytes": chosen.peak_bytes,
        "traffic_bytes": chosen.traffic(),
    }
    if budget and (config.memory_gb or device.type == "cuda"):
        fits, memory_gb = chosen.fits(budget), config.memory_gb or round(budget / plan.GIB, 1)
        report |= {"memory_gb": memory_gb, "fits": fits, "advice": None if fits else plan.advice(chosen, budget)}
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
