"""Where the flags of `train` become values: a model, an adapter, an objective, datasets and a layout."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from fnqlora import data, settings
from fnqlora.cli.flags import DataFlags, LoraFlags, TrainFlags
from fnqlora.console import Console
from fnqlora.data import loading, mixture
from fnqlora.errors import UserError
from fnqlora.io import hub, load, tokenizer
from fnqlora.io.adapter import load_adapter
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.ops.ranks import Ranks
from fnqlora.planner.plan import Plan
from fnqlora.sharding.spec import Grid, Placement
from fnqlora.train import objectives, planning
from fnqlora.train.config import FitConfig

_DEMO_STEPS = 30


def model_config(flags: TrainFlags, shapes_suffice: bool) -> Any:
    return hub.load_config(hub.canonical(flags.model), shapes_suffice=shapes_suffice)


def model(flags: TrainFlags, config: Any, device: torch.device, dtype: torch.dtype) -> Model:
    compile = flags.compile == "on"  # auto is off: it is slower on CPUs, and unmeasured on GPUs.
    name, lora = hub.canonical(flags.model), LoraConfig(**settings.fields_of(flags.lora, LoraConfig))
    return load.describe(name, config, lora, flags.quantize, device, dtype, compile=compile, offload=flags.offload)


def adapter(flags: LoraFlags, model: Model) -> tuple[Model, TensorDict | None]:
    """The model with this run's adapter settings, and the adapter to start from, if there is one."""
    asked = with_lora(model, LoraConfig(**settings.fields_of(flags, LoraConfig)))
    if flags.init_from is None:
        return asked, None
    model, start = load_adapter(flags.init_from, model)
    for name in "rank", "alpha", "targets", "dora", "rslora":
        own, stored = (_resolved(each)[name] for each in (asked, model))
        if getattr(flags, name) != getattr(LoraConfig(), name) and own != stored:
            raise UserError(
                f"--lora.{name} is {getattr(flags, name)}, but the adapter in {flags.init_from} has "
                f"{getattr(model.lora, name) or stored}. Leave the flag out."
            )
    return with_lora(model, dataclasses.replace(model.lora, dropout=flags.dropout)), start


def objective(flags: TrainFlags, start: TensorDict | None = None) -> objectives.Objective:
    path, _, name = flags.loss.rpartition(":")
    if path:
        return objectives.of_file(Path(path).expanduser(), name)
    return {"sft": objectives.sft(), "dpo": objectives.dpo(flags.dpo_beta, start)}[name]


def fit_config(flags: TrainFlags) -> FitConfig:
    config = FitConfig(**settings.fields_of(flags, FitConfig))
    demo = not (flags.data.given or flags.epochs or flags.max_steps)
    return dataclasses.replace(config, max_steps=_DEMO_STEPS) if demo else config


def model_tokenizer(flags: TrainFlags) -> Any:
    name = hub.canonical(flags.model)
    return tokenizer.tokenizer_at_hand(name) if flags.random_weights else tokenizer.load_tokenizer(name)


def datasets(
    flags: DataFlags, tokenizer: Any, seed: int, pairs: bool | None, console: Console
) -> tuple[data.Dataset, data.Dataset | None]:
    """The training set and the held-out set."""
    options: dict[str, Any] = {"preference": pairs, "progress": not console.quiet}
    common = data.DataConfig(**settings.fields_of(flags, data.DataConfig))
    if not flags.sources:
        return loading.prepare(common, tokenizer, seed=seed, **options)
    configs, weights = zip(*flags.each_source(), strict=True)
    sources, held_out = zip(
        *(loading.prepare(config, tokenizer, seed=seed, **options) for config in configs), strict=True
    )
    shared = data.load(flags.eval_path, tokenizer, common, **options) if flags.eval_path else None
    return mixture.mix(sources, weights, [part for part in (*held_out, shared) if part], seed)


def grids(placement: Placement, ranks: int) -> list[Grid]:
    """The layouts that the flags allow, the fastest first. Any flag about gathering asks for a sharded base."""
    if ranks == 1 or placement != Placement(adapters=placement.adapters):
        return [placement.resolve(ranks)]
    return [dataclasses.replace(placement, shard=1).resolve(ranks), placement.resolve(ranks)]


def first_fitting(
    options: list[Grid], model: Model, dataset: data.Dataset | np.ndarray, config: FitConfig, ranks: Ranks,
    device: torch.device,
) -> Plan:  # fmt: skip
    """Or else the plan of the last."""
    for grid in options:
        if (plan := planning.make_plan(model, grid, dataset, config, ranks, device)).fits:
            break
    return plan


def _resolved(model: Model) -> dict[str, Any]:
    return dataclasses.asdict(model.lora) | {"alpha": model.lora.effective_alpha, "targets": model.targets}
