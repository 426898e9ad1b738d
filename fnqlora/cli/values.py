"""Where flags become values: a model, an adapter, an objective, datasets, a layout, or a run that has been trained."""

import contextlib
import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora import data, settings
from fnqlora.cli import startup
from fnqlora.cli.flags.inference import InferenceFlags, RunFlags, ToolFlags
from fnqlora.cli.flags.training import DataFlags, TrainFlags
from fnqlora.console import Console
from fnqlora.data import loading, mixture, splitting
from fnqlora.data.config import Format2Config
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError
from fnqlora.evaluate.agent.agent import Agent, Limits
from fnqlora.evaluate.agent.agent import resolve as resolve_agent
from fnqlora.io.adapters.reader import adapter_folder
from fnqlora.io.load import hub, loader, tokenizer
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.runs import record
from fnqlora.runs.record import Record, notes_of
from fnqlora.runs.run import Request, Run
from fnqlora.runs.trained import Trained, dtype_for, is_a_model, open_model, open_run, starting_adapter
from fnqlora.sharding.spec import Grid, Placement
from fnqlora.train import inputs, objectives
from fnqlora.train.config import FitConfig, GrpoConfig
from fnqlora.train.distill import distill
from fnqlora.train.grpo import grpo
from fnqlora.train.kto import kto

_DEMO_STEPS = 30


def pinned(flags: TrainFlags, saved: Record | None) -> TrainFlags:
    """With the commit as the revision. A run that is continued keeps its own, wherever its branch is now."""
    name, revision = hub.canonical(flags.model), flags.revision
    if saved and revision == saved.settings.get("revision"):
        same = hub.is_hub_id_of(name, saved.settings["model"])
        revision = (saved.revision or revision) if same else revision if "revision" in flags.given else None
    asked = {"teacher": flags.to_json()["distill"]["teacher"], "revision": flags.distill.revision}
    if saved and saved.teacher_revision and asked.items() <= saved.settings["distill"].items():
        flags = dataclasses.replace(flags, distill=dataclasses.replace(flags.distill, revision=saved.teacher_revision))
    needed = revision or not flags.random_weights
    return dataclasses.replace(flags, revision=hub.commit(name, revision) if needed else None)


def model_config(flags: TrainFlags, shapes_suffice: bool) -> Any:
    return hub.load_config(hub.canonical(flags.model), flags.revision, shapes_suffice=shapes_suffice)


def dtype(flags: TrainFlags, config: Any, device: torch.device, saved: Record | None = None) -> torch.dtype:
    """A run that is continued keeps its own. One that `--config` repeats is treated as when it is scored."""
    if flags.dtype == "auto" and saved:
        return loader.choose_dtype(saved.fixed["dtype"], device, config)
    repeated = record.in_file(Path(flags.config).expanduser()) if flags.config else None
    return loader.choose_dtype(dtype_for(flags.dtype, repeated and repeated.fixed.get("dtype"), device), device, config)


def model(flags: TrainFlags, config: Any, device: torch.device, dtype: torch.dtype) -> Model:
    compile = flags.compile == "on"
    name, lora = hub.canonical(flags.model), LoraConfig(**settings.fields_of(flags.lora, LoraConfig))
    options: dict[str, Any] = {"offload": flags.offload, "skip_kernels": flags.skip_kernels, "matmul": flags.matmul}
    described = loader.describe(name, config, lora, flags.quantize, device, dtype, compile=compile, **options)
    described = loader.with_random_weights(described) if flags.random_weights else described
    return dataclasses.replace(described, revision=flags.revision)


def adapter(all_flags: TrainFlags, model: Model) -> tuple[Model, TensorDict | None]:
    """The model with this run's adapter settings, and the adapter to start from, if there is one."""
    flags = all_flags.lora
    asked = with_lora(model, LoraConfig(**settings.fields_of(flags, LoraConfig)))
    added = model_tokenizer(all_flags).convert_tokens_to_ids(list(all_flags.add_tokens)) if all_flags.add_tokens else []
    if flags.init_from is None:
        return with_trained_rows(asked, added), None
    model, start = starting_adapter(Run(Path(flags.init_from), startup.CONSOLE), model)
    for name in "rank", "alpha", "targets", "dora", "rslora", "vision", "modules_to_save", "ensure_weight_tying":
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


def with_trained_rows(model: Model, tokens: Sequence[int]) -> Model:
    every = (*model.lora.trainable_tokens, *tokens)
    return with_lora(model, dataclasses.replace(model.lora, trainable_tokens=every)) if tokens else model


def check_base_of_start(flags: TrainFlags, base: loader.UnreadBase) -> None:
    """An adapter means nothing on other weights than its own."""
    if flags.lora.init_from is None or flags.lora.allow_other_base or flags.random_weights:
        return
    notes = notes_of(Path(flags.lora.init_from))
    if notes.get("random_weights") or not base.has_fingerprint(notes.get("model")):
        its_own = "RANDOM WEIGHTS" if notes.get("random_weights") else "other weights"
        raise UserError(
            f"{flags.lora.init_from} was trained on {its_own}, not on those of {base.model.name}. Pass its own base as "
            "--model, or leave that flag out. To go on with these all the same, pass --lora.allow-other-base."
        )


def objective(flags: TrainFlags) -> objectives.Objective:
    path, _, name = flags.loss.rpartition(":")
    if path:
        return objectives.of_file(Path(path), name)
    if name == "grpo":
        options = settings.fields_of(flags.grpo, flags.grpo)
        return objectives.of(grpo(*options.pop("reward"), **options))
    if name == "kto":
        return objectives.of(kto(**vars(flags.kto)))
    if name == "distill":
        return objectives.of(distill(**vars(flags.distill)))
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
    if flags.lora.init_from:
        start = Run(Path(flags.lora.init_from))
        tokenizer.adopt_tokens(chosen, start.tokenizer if start.tokenizer.is_dir() else adapter_folder(start.path))
    known = chosen.get_added_vocab()  # Adding one of these again would reset how it is matched and decoded.
    chosen.add_tokens([token for token in flags.add_tokens if token not in known], special_tokens=True)
    return chosen


def training_data(
    flags: TrainFlags, tokenizer: Any, objective: objectives.Objective, console: Console
) -> tuple[data.Dataset, data.Dataset | None]:
    """With every field and every flag used."""
    dataset, held_out = datasets(
        flags.data, tokenizer, flags.seed, objective.reads, console, keep_rows=bool(flags.metric)
    )
    parts = [dataset] if held_out is None else [dataset, held_out]
    for name, message in loading.idle_settings(flags.data, parts).items():
        if f"data.{name}" in flags.given and not flags.data.format_2_fingerprints:
            raise UserError(message)
    for part in parts:
        inputs.check_fields(objective, part)
    return dataset, held_out


def datasets(
    flags: DataFlags, tokenizer: Any, seed: int, kind: Kind | None, console: Console, keep_rows: bool = False,
    rules: type[data.DataConfig] | None = None,
) -> tuple[data.Dataset, data.Dataset | None]:  # fmt: skip
    """The training set and the held-out set."""
    rules = rules or rules_of(flags, tokenizer, seed, kind, console)
    options: dict[str, Any] = {"kind": kind, "progress": not console.quiet, "keep_rows": keep_rows}
    common = rules(**settings.fields_of(flags, data.DataConfig))
    if not flags.sources:
        return loading.prepare(common, tokenizer, seed=seed, **options)
    configs, weights = zip(*flags.each_source(), strict=True)
    prepared = [loading.prepare(rules(**vars(config)), tokenizer, seed=seed, **options) for config in configs]
    held_out = [part for _, part in prepared if part]
    if flags.eval_path:
        held_out.append(loading.read(flags.eval_path, tokenizer, common.of_the_rows, **options))
    sources = [train if rules.as_in_format_2 else splitting.without(train, *held_out) for train, _ in prepared]
    return mixture.mix(sources, weights, held_out, seed)


def rules_of(flags: DataFlags, tokenizer: Any, seed: int, kind: Kind | None, console: Console) -> type[data.DataConfig]:
    """A stored run keeps those of its format, for as long as they give the examples that it has trained on.

    Only the held-out set that it had may overlap with those.
    """
    if flags.format_2_fingerprints:
        of_training, *of_held_out = flags.format_2_fingerprints
        with contextlib.suppress(UserError):
            dataset, held_out = datasets(flags, tokenizer, seed, kind, console, rules=Format2Config)
            if held_out and of_held_out not in ([], [held_out.fingerprint]):
                dataset = splitting.without(dataset, held_out)
            if dataset.fingerprint == of_training:
                return Format2Config
    return data.DataConfig


def grids(placement: Placement, ranks: int) -> list[Grid]:
    """The layouts that the flags allow, the fastest first. Any flag about gathering asks for a sharded base."""
    if ranks == 1 or placement != Placement(adapters=placement.adapters):
        return [placement.resolve(ranks)]
    return [dataclasses.replace(placement, shard=1).resolve(ranks), placement.resolve(ranks)]


def trained(flags: RunFlags) -> Trained:
    run = Run(flags.run, startup.CONSOLE)
    which: dict[str, Any] = {"base_name": flags.model, "revision": flags.revision}
    if not isinstance(flags, InferenceFlags):
        return open_run(run, flags.step, startup.start(), "float32", **which)
    how: dict[str, Any] = {"quantize": flags.quantize, "matmul": flags.matmul, "skip_kernels": flags.skip_kernels}
    if not is_a_model(run.path):
        return open_run(run, flags.step, startup.start(flags.device), flags.dtype, **which, **how)
    if given := [name for name in ("step", "model") if getattr(flags, name) is not None]:
        raise UserError(f"--{given[0]} is for a run, and {flags.run} is a bare model. Leave it out.")
    return open_model(run, startup.start(flags.device), flags.dtype, revision=flags.revision, **how)


def agent(flags: ToolFlags, trained: Trained) -> Agent | None:
    """A file is run only if the user names it: the run may be anyone's."""
    stored = trained.record.fixed.get("grpo", {}) if trained.record else {}
    if not flags.has_tools and (stored.get("tools") or stored.get("environment")):
        named = {} if not trained.record or trained.record.from_python else trained.record.settings["grpo"]
        words = ["--tools", *named["tools"]] if named.get("tools") else []
        words += ["--environment", named["environment"]] if named.get("environment") else []
        cure = shlex.join(words) or "--tools or --environment"
        startup.CONSOLE.warn(f"It was trained with tools, and none will answer its calls. To run them, pass {cure}")
    limits = (getattr(flags, name) or stored.get(name, getattr(GrpoConfig, name)) for name in Limits._fields)
    return resolve_agent(flags.tools, flags.environment, Limits(*limits))


def _resolved(model: Model) -> dict[str, Any]:
    whole = {table for table, rows in model.trained_rows.items() if rows.whole}
    resolved = {"alpha": model.lora.effective_alpha, "targets": model.targets, "modules_to_save": whole}
    return dataclasses.asdict(model.lora) | resolved
