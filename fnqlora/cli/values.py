"""Where flags become values: a model, an adapter, an objective, datasets, a layout, or a run that has been trained."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora import data, settings
from fnqlora.cli import startup
from fnqlora.cli.flags.inference import InferenceFlags, RunFlags
from fnqlora.cli.flags.training import DataFlags, TrainFlags
from fnqlora.console import Console
from fnqlora.data import loading, mixture
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError
from fnqlora.io.adapters.reader import adapter_folder, load_adapter
from fnqlora.io.load import hub, loader, tokenizer
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.runs.record import Record
from fnqlora.runs.run import Request, Run
from fnqlora.runs.trained import Trained, open_run
from fnqlora.sharding.spec import Grid, Placement
from fnqlora.train import objectives
from fnqlora.train.config import FitConfig
from fnqlora.train.grpo import grpo

_DEMO_STEPS = 30


def pinned(flags: TrainFlags, saved: Record | None) -> TrainFlags:
    """With the commit as the revision. A run that is continued keeps its own, wherever its branch is now."""
    name, revision = hub.canonical(flags.model), flags.revision
    if saved and revision == saved.settings.get("revision"):
        same = hub.is_hub_id_of(name, saved.settings["model"])
        revision = (saved.revision or revision) if same else revision if "revision" in flags.given else None
    needed = revision or not flags.random_weights
    return dataclasses.replace(flags, revision=hub.commit(name, revision) if needed else None)


def model_config(flags: TrainFlags, shapes_suffice: bool) -> Any:
    return hub.load_config(hub.canonical(flags.model), flags.revision, shapes_suffice=shapes_suffice)


def model(flags: TrainFlags, config: Any, device: torch.device, dtype: torch.dtype) -> Model:
    compile = flags.compile == "on"
    name, lora = hub.canonical(flags.model), LoraConfig(**settings.fields_of(flags.lora, LoraConfig))
    options: dict[str, Any] = {"offload": flags.offload, "skip_kernels": flags.skip_kernels}
    described = loader.describe(name, config, lora, flags.quantize, device, dtype, compile=compile, **options)
    return dataclasses.replace(described, revision=flags.revision)


def adapter(all_flags: TrainFlags, model: Model) -> tuple[Model, TensorDict | None]:
    """The model with this run's adapter settings, and the adapter to start from, if there is one."""
    flags = all_flags.lora
    asked = with_lora(model, LoraConfig(**settings.fields_of(flags, LoraConfig)))
    added = model_tokenizer(all_flags).convert_tokens_to_ids(list(all_flags.add_tokens)) if all_flags.add_tokens else []
    if flags.init_from is None:
        return with_lora(asked, dataclasses.replace(asked.lora, trainable_tokens=added)) if added else asked, None
    model, start = load_adapter(flags.init_from, model)
    for name in "rank", "alpha", "targets", "dora", "rslora", "modules_to_save", "ensure_weight_tying":
        wanted, stored = (_resolved(each)[name] for each in (asked, model))
        given = f"lora.{name}" in all_flags.given or getattr(flags, name) != getattr(LoraConfig(), name)
        if given and getattr(flags, name) is not None and wanted != stored:
            raise UserError(
                f"--lora.{name} is {getattr(flags, name)}, but the adapter in {flags.init_from} has "
                f"{getattr(model.lora, name) or stored}. Leave the flag out."
            )
    trained = model.trained_rows.get(model.skeleton.embedding)
    for text, token in zip(all_flags.add_tokens, added, strict=True):
        if trained is None or token not in trained.tokens:
            raise UserError(
                f"--add-tokens has {text!r}, whose rows the adapter in {flags.init_from} does not train. "
                "Merge that adapter with fnqlora export, and pass the result as --model."
            )
    return with_lora(model, dataclasses.replace(model.lora, dropout=flags.dropout)), start


def objective(flags: TrainFlags) -> objectives.Objective:
    path, _, name = flags.loss.rpartition(":")
    if path:
        return objectives.of_file(Path(path).expanduser(), name)
    if name == "grpo":
        options = settings.fields_of(flags.grpo, flags.grpo)
        return objectives.of(grpo(*options.pop("reward"), **options))
    return {"sft": objectives.sft(), "dpo": objectives.dpo(flags.dpo_beta)}[name]


def request(flags: TrainFlags) -> Request:
    return Request(flags.to_json(), settings.to_json(TrainFlags()), flags.given)


def fit_config(flags: TrainFlags) -> FitConfig:
    config = FitConfig(**settings.fields_of(flags, FitConfig))
    demo = not (flags.data.given or flags.epochs or flags.max_steps)
    return dataclasses.replace(config, max_steps=_DEMO_STEPS) if demo else config


def model_tokenizer(flags: TrainFlags) -> Any:
    """With the tokens that the starting adapter added, and then those of the flag."""
    name = hub.canonical(flags.model)
    if flags.random_weights:
        chosen = tokenizer.tokenizer_at_hand(name)
    else:
        chosen = tokenizer.load_tokenizer(name, revision=flags.revision)
    if flags.lora.init_from and (folder := adapter_folder(Path(flags.lora.init_from))).is_dir():
        tokenizer.adopt_tokens(chosen, folder)
    known = chosen.get_added_vocab()  # Adding one of these again would reset how it is matched and decoded.
    chosen.add_tokens([token for token in flags.add_tokens if token not in known], special_tokens=True)
    return chosen


def datasets(
    flags: DataFlags, tokenizer: Any, seed: int, kind: Kind | None, console: Console, keep_rows: bool = False
) -> tuple[data.Dataset, data.Dataset | None]:
    """The training set and the held-out set."""
    options: dict[str, Any] = {"kind": kind, "progress": not console.quiet, "keep_rows": keep_rows}
    common = data.DataConfig(**settings.fields_of(flags, data.DataConfig))
    if not flags.sources:
        return loading.prepare(common, tokenizer, seed=seed, **options)
    configs, weights = zip(*flags.each_source(), strict=True)
    sources, held_out = zip(
        *(loading.prepare(config, tokenizer, seed=seed, **options) for config in configs), strict=True
    )
    shared = loading.read(flags.eval_path, tokenizer, common.of_the_rows, **options) if flags.eval_path else None
    return mixture.mix(sources, weights, [part for part in (*held_out, shared) if part], seed)


def grids(placement: Placement, ranks: int) -> list[Grid]:
    """The layouts that the flags allow, the fastest first. Any flag about gathering asks for a sharded base."""
    if ranks == 1 or placement != Placement(adapters=placement.adapters):
        return [placement.resolve(ranks)]
    return [dataclasses.replace(placement, shard=1).resolve(ranks), placement.resolve(ranks)]


def trained(flags: RunFlags) -> Trained:
    run = Run(flags.run, startup.CONSOLE)
    opened = functools.partial(open_run, run, flags.step, base_name=flags.model, revision=flags.revision)
    if isinstance(flags, InferenceFlags):
        device = startup.start(flags.device)
        return opened(device, flags.dtype, quantize=flags.quantize, skip_kernels=flags.skip_kernels)
    return opened(startup.start(), "float32")


def _resolved(model: Model) -> dict[str, Any]:
    whole = {table for table, rows in model.trained_rows.items() if rows.whole}
    resolved = {"alpha": model.lora.effective_alpha, "targets": model.targets, "modules_to_save": whole}
    return dataclasses.asdict(model.lora) | resolved
