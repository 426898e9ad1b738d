"""Opening what a run left, or a bare adapter, to evaluate, generate or export."""

import dataclasses
from typing import Any, Literal

import torch
from tensordict import TensorDict

from fnqlora.core import tree
from fnqlora.errors import UserError
from fnqlora.io import adapter, checkpoint, hub, load, tokenizer
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.runs.record import Record
from fnqlora.runs.run import Run, best_step
from fnqlora.sharding.spec import Placement

Step = int | Literal["best"] | None


@dataclasses.dataclass(frozen=True)
class Trained:
    run: Run
    model: Model
    lora: TensorDict
    tokenizer: Any  # with the template used in training
    record: Record | None  # None for a bare adapter

    @property
    def chat(self) -> bool:
        return self.record.chat if self.record else bool(self.tokenizer.chat_template)

    def open_base(self) -> tuple[Model, load.UnreadBase]:
        """Its files must be the ones that were trained on."""
        random_weights = bool(self.record and self.record.settings["random_weights"])
        if random_weights:
            self.run.console.warn("RANDOM WEIGHTS: this was a dry run.")
        model, base = load.open_base(self.model, Placement().resolve(1), random_weights, self.run.console.warn)
        if self.record and not random_weights and self.record.fixed["model"] not in (None, model.fingerprint):
            raise UserError(f"The weights of {model.name} are not those that were trained on. Pass them with `model`.")
        return model, base


def open_run(
    run: Run, step: Step, base_name: str | None, quantize: str | None, device: torch.device, dtype: str
) -> Trained:
    """`base_name` and `quantize` default to those of training."""
    saved, path = run.read(), run.path
    if saved is None and not (path / adapter.CONFIG).exists():
        raise UserError(f"{path} is neither a run nor an adapter. Pass the folder that train printed.")
    if saved is None and step is not None:
        raise UserError(f"{path} is an adapter, which has no checkpoints. Leave `step` out, or pass the run.")
    step = _best(run) if step == "best" else step
    stored = saved.settings["model"] if saved else hub.read_json(path / adapter.CONFIG).get("base_model_name_or_path")
    if not (given := base_name or stored):
        raise UserError(f"{path / adapter.CONFIG} does not name its base model. Pass `model`.")
    name = hub.canonical(given)
    config = hub.load_config(name, shapes_suffice=bool(saved and saved.settings["random_weights"]))
    quantize = quantize or (saved.settings["quantize"] if saved else "nf4")
    model = load.describe(name, config, LoraConfig(), quantize, device, dtype)

    if saved is None or (saved.finished and step is None and run.adapter.exists()):
        model, lora = adapter.load_adapter(path, model)
    else:
        model, lora = _from_checkpoint(run, saved, step, model)
    own = run.tokenizer if saved else path
    return Trained(
        run, model, lora, tokenizer.load_tokenizer(own if (own / tokenizer.CONFIG).exists() else name), saved
    )


def _best(run: Run) -> int:
    losses = run.held_out_losses()
    if (step := run.best_checkpoint(losses)) is None:
        cause = "no checkpoint that was evaluated" if losses else "no held-out set"
        raise UserError(f"{run.path} has {cause}, so none is the best. Leave `step` out, or pass a number.")
    if step != best_step(losses):
        run.console.warn(f"The best step, {best_step(losses)}, has no checkpoint. Using {step}, the best that has one.")
    return step


def _from_checkpoint(run: Run, saved: Record, step: int | None, model: Model) -> tuple[Model, TensorDict]:
    chosen = checkpoint.choose(run.checkpoints, step, run.console.warn)
    if chosen is None:
        raise UserError(f"{run.path} has no checkpoint yet. Continue it with `resume=True, out={str(run.path)!r}`.")
    if step is None:
        run.console.warn(f"{run.path} is unfinished. Using its checkpoint of step {chosen} of {saved.steps}.")
    model = with_lora(model, LoraConfig(**{k: v for k, v in saved.fixed["lora"].items() if k != "init_from"}))
    leaves = checkpoint.read(run.checkpoints, chosen)
    return model, tree.nest({leaf: leaves[f"lora.{leaf}"].to(model.device) for leaf in model.lora_shapes})
