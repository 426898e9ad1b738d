"""Opening what a run left, for `eval`, `generate` and `export`."""

import dataclasses
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora.core import tree
from fnqlora.errors import UserError
from fnqlora.io import adapter, checkpoint, hub, load, preflight, tokenizer
from fnqlora.io.weights import Weights
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.run import display, machine, record
from fnqlora.run.commands import InferenceFlags, RunFlags
from fnqlora.sharding.spec import Placement


@dataclasses.dataclass(frozen=True)
class Trained:
    model: Model
    lora: TensorDict
    tokenizer: Any  # with the template used in training
    record: record.Record | None  # None for a bare adapter

    @property
    def chat(self) -> bool:
        return self.record.chat if self.record else bool(self.tokenizer.chat_template)

    def with_weights(self) -> tuple[Model, Weights | None]:
        """The base's files, which must be the ones that were trained on."""
        if self.record and self.record.settings["random_weights"]:
            display.warn("RANDOM WEIGHTS: this was a dry run.")
            return self.model, None
        model, weights = load.open_weights(self.model)
        if self.record and weights.fingerprint() != self.record.defining["model"]:
            raise UserError(f"The weights of {model.name} are not those that were trained on. Pass them with --model.")
        return model, weights


def open_run(flags: RunFlags, quantize: str | None, device: torch.device, dtype: str) -> Trained:
    machine.configure()
    run, saved = flags.run, record.read(flags.run)
    if saved is None and not (run / adapter.CONFIG).exists():
        raise UserError(f"{run} is neither a run nor an adapter. Pass the folder that train printed.")
    if saved is None and flags.step is not None:
        raise UserError(f"{run} is an adapter, which has no checkpoints. Leave --step out, or pass the run.")
    stored = saved.settings["model"] if saved else hub.read_json(run / adapter.CONFIG).get("base_model_name_or_path")
    if not (given := flags.model or stored):
        raise UserError(f"{run / adapter.CONFIG} does not name its base model. Pass --model.")
    name = hub.canonical(given)
    config = hub.load_config(name, shapes_suffice=bool(saved and saved.settings["random_weights"]))
    quantize = quantize or (saved.settings["quantize"] if saved else "nf4")
    model = load.describe(name, config, LoraConfig(), quantize, device, dtype)

    if saved is None or (saved.finished and flags.step is None and (run / "adapter").exists()):
        model, lora = adapter.load_adapter(run, model)
    else:
        step = checkpoint.choose(run / "checkpoints", flags.step, display.warn)
        if step is None:
            raise UserError(f"{run} has no checkpoint yet. Continue it with: fnqlora train --resume --out {run}")
        if flags.step is None:
            display.warn(f"{run} is unfinished. Using its checkpoint of step {step} of {saved.steps}.")
        model = with_lora(model, LoraConfig(**{k: v for k, v in saved.defining["lora"].items() if k != "init_from"}))
        leaves = checkpoint.read(run / "checkpoints", step)
        lora = tree.nest({leaf: leaves[f"lora.{leaf}"].to(device) for leaf in model.lora_shapes})
    own = run / "tokenizer" if saved else run if (run / "tokenizer_config.json").exists() else name
    return Trained(model, lora, tokenizer.load_tokenizer(own), saved)


def for_inference(flags: InferenceFlags) -> Trained:
    return open_run(flags, flags.quantize, load.choose_device(flags.device), flags.dtype)


def load_base(trained: Trained) -> tuple[Model, TensorDict]:
    preflight.choose_paths(trained.model, warn=display.warn)
    model, weights = trained.with_weights()
    with display.counting("Loading", len(model.base_shapes)) as advance:
        return model, load.read_base(model, weights, Placement().resolve(1), advance)
