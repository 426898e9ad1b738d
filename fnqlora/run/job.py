"""One run, ready to start: its settings checked against its folder, and every choice made."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensordict import TensorDict

from fnqlora.core import keys, losses, optim
from fnqlora.core.batch import Batch
from fnqlora.core.lora import init_lora
from fnqlora.core.step import TrainState, init_state
from fnqlora.data import Dataset, steps
from fnqlora.errors import UserError
from fnqlora.io import checkpoint, files
from fnqlora.models.model import Model
from fnqlora.run import display, record, setup, workload
from fnqlora.run.config import OptimConfig, TrainConfig, to_json
from fnqlora.run.plan import Plan
from fnqlora.sharding import world
from fnqlora.sharding.base import place_adapter


@dataclasses.dataclass(frozen=True)
class Job:
    config: TrainConfig
    shared: setup.Setup
    folder: Path
    record: record.Record
    plan: Plan
    start: TensorDict | None  # the adapter of --lora.init-from
    resumed: int  # the step of the checkpoint to go on from, or 0

    @property
    def model(self) -> Model:
        return self.plan.model

    @property
    def optimizer(self) -> optim.GradientTransformation:
        return make_optimizer(self.config.optim, self.record.chosen["warmup_steps"], self.record.steps)

    @property
    def loss_fn(self) -> losses.LossFn:
        return losses.dpo_loss(self.config.dpo_beta, self.start) if self.config.loss == "dpo" else losses.cross_entropy

    def write_record(self, finished: bool = False) -> None:
        if world.rank() == 0:
            files.write_json(self.folder / record.NAME, dataclasses.asdict(self.record) | {"finished": finished})

    def first_state(self) -> TrainState:
        for_adapter, for_dropout = keys.split(keys.key(self.config.seed))
        if self.start is None:
            lora = init_lora(for_adapter, self.model, self.shared.base)
        else:
            lora = place_adapter(self.start, self.shared.grid, self.model.device)
        state = init_state(lora, self.optimizer, for_dropout)
        if not self.resumed:
            return state
        return checkpoint.place(checkpoint.read(self.folder / "checkpoints", self.resumed), state)

    def step_items(self, step: int) -> np.ndarray:
        """The training examples of a step, counted from 1."""
        return steps.step_items(len(self.shared.train), self.config.batch_size, self.config.seed, step - 1)

    def batches(self, dataset: Dataset, items: Sequence[int] | np.ndarray) -> list[Batch]:
        share, padded = self.record.chosen["share_prefixes"], not self.model.skeleton.packed
        own = steps.divide(dataset, items, self.plan.micro_tokens, share, world.rank(), world.size(), padded)
        return [Batch(*(x.pin_memory() for x in batch)) for batch in own] if self.model.device.type == "cuda" else own


def make_optimizer(config: OptimConfig, warmup: int, total: int) -> optim.GradientTransformation:
    rise = config.lr / (warmup + 1), config.lr, warmup  # from above 0, so that the first step learns
    schedule = {
        "cosine": optim.warmup_cosine_decay_schedule(*rise, total),
        "linear": optim.warmup_linear_decay_schedule(*rise, total),
        "constant": optim.warmup_constant_schedule(*rise),
    }[config.schedule]
    return optim.chain(
        optim.clip_by_global_norm(config.clip) if config.clip else optim.chain(),
        optim.adamw(schedule, weight_decay=config.weight_decay),
        optim.lora_plus(config.lora_plus) if config.lora_plus != 1 else optim.chain(),
    )


def make_job(config: TrainConfig, shared: setup.Setup, folder: Path) -> Job:
    """Reads the folder, and writes nothing."""
    model, start = setup.adapted(config.lora, shared.model)
    settings, defining = to_json(config), setup.defining(config, shared, model, start)
    total = workload.total_steps(config, len(shared.train))
    saved, resumed = _continued(folder, defining, settings, total)

    share = setup.shares_prefixes(config, model)
    work = workload.of_data(config, shared.train, share, not model.skeleton.packed)
    plan = setup.make_plan(config, model, shared.grid, model.device, work, shared.budget)
    warmup = config.optim.warmup_steps
    chosen: dict[str, Any] = {
        "ranks": world.size(),
        "device": model.device.type,
        "placement": str(shared.grid),
        "warmup_steps": saved.chosen["warmup_steps"] if saved else min(100, total // 20) if warmup is None else warmup,
        "micro_tokens": plan.micro_tokens,
        "remat": plan.model.remat,
        "compile": config.compile == "on",  # It is slower on CPUs, and unmeasured on GPUs.
        "share_prefixes": share,
    }
    same_layout = saved and all(saved.chosen[name] == chosen[name] for name in ("ranks", "device", "placement"))
    if saved and same_layout and saved.settings["memory_gb"] == config.memory_gb:
        repeated = [name for name in ("micro_tokens", "remat", "compile") if saved.settings[name] == settings[name]]
        chosen |= {name: saved.chosen[name] for name in repeated}
    chosen = world.from_first(chosen)
    plan = dataclasses.replace(plan, micro_tokens=chosen["micro_tokens"])
    plan = plan.but(remat=chosen["remat"], compile=chosen["compile"])
    new = record.Record(json.loads(json.dumps(settings)), defining, chosen, total, shared.train.template is not None)
    return Job(config, shared, folder, new, plan, start, resumed)


def _continued(
    folder: Path, defining: dict[str, Any], settings: dict[str, Any], total: int
) -> tuple[record.Record | None, int]:
    """The record of the run to continue and its checkpoint's step, or None and 0 for a fresh start."""
    saved, path = record.read(folder), folder / "checkpoints"
    if saved is None and (folder / record.NAME).exists():
        raise UserError(f"{folder} holds something other than a run, and is never overwritten. Pass another --out.")
    if saved and (saved.finished or checkpoint.steps(path)):
        record.check_same(folder, saved, defining, settings)
    step = checkpoint.choose(path, None, display.warn)
    if world.from_first(step) != step:
        raise UserError(f"The ranks see different checkpoints in {path}. Put --out on a shared file system.")
    if saved and saved.finished and step is None:
        raise UserError(f"The run in {folder} is finished and has no checkpoint. Use --lora.init-from {folder}.")
    if saved is None or step is None:
        return None, 0

    stamped = dataclasses.replace(saved, defining=checkpoint.manifest(path, step)["fingerprints"])
    record.check_same(path / str(step), stamped, defining, settings)
    if total < saved.steps:
        raise UserError(
            f"The run in {folder} has {saved.steps} steps, and --max-steps and --epochs now give {total}, "
            "which would change its schedule. They can only be raised. To use a checkpoint, run fnqlora export."
        )
    if total > saved.steps:
        effect = f"now reaches 0 at step {total}, so it steps up from here"
        effect = "is constant, and stays so" if settings["optim"]["schedule"] == "constant" else effect
        display.say(f"The run grows from {saved.steps} to {total} steps. The schedule's learning rate {effect}.")
    display.say(f"Resuming from the checkpoint of step {step}.")
    return saved, step
