"""From flags to all that a run needs. Whatever can be checked without weights is checked first."""

import copy
import dataclasses
import functools
import hashlib
import json
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora import data
from fnqlora.core import tree
from fnqlora.core.forward import check_tokens
from fnqlora.errors import UserError
from fnqlora.io import hub, load, preflight, tokenizer
from fnqlora.io.adapter import load_adapter
from fnqlora.io.weights import Weights
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.run import activations, display, machine, plan, record, workload
from fnqlora.run.config import LoraFlags, TrainConfig
from fnqlora.sharding import world
from fnqlora.sharding.base import units_of
from fnqlora.sharding.spec import Grid, Placement


@dataclasses.dataclass
class Setup:
    """What the runs of a sweep have in common."""

    model: Model
    grid: Grid
    budget: float | None  # bytes on each device, the least of any rank
    weights: Weights | None  # None for random ones
    tokenizer: Any
    train: data.Dataset
    held_out: data.Dataset | None

    @functools.cached_property
    def base(self) -> Any:
        with display.counting("Loading", len(self.model.base_shapes)) as advance:
            return load.read_base(self.model, self.weights, self.grid, advance)

    @functools.cached_property
    def trained_tokenizer(self) -> Any:
        """The tokenizer, with the template that the data went through."""
        result = copy.copy(self.tokenizer)
        result.chat_template = self.train.template or result.chat_template
        return result

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.weights.fingerprint() if self.weights else f"random weights of {self.model.name}"


def start(config: TrainConfig) -> torch.device:
    """Configure this process, and join the other ranks."""
    machine.configure(config.deterministic)
    config.placement.resolve(world.size())  # to refuse a wrong one before waiting for other ranks
    device = load.choose_device(config.device)
    world.join(device)
    return device


def prepare(config: TrainConfig, device: torch.device, saved: record.Record | None = None) -> Setup:
    """`saved` is the record of a run to continue."""
    model = describe(config, device, config.dtype, config.random_weights)
    dtype = load.common_dtype(model.dtype)
    if saved and (config.dtype, dtype, saved.defining["dtype"]) == ("auto", torch.float16, "float32"):
        dtype = torch.float32  # as it began
    if dtype != model.dtype:
        model = describe(config, device, dtype, config.random_weights)
    units_of(model, config.placement.resolve(world.size()))
    trained, _ = adapted(config.lora, model)
    words = load_tokenizer(config)
    train, held_out = load_data(config, words)
    for part in filter(None, (train, held_out)):
        check_tokens(model, torch.tensor(int(part.store.ids.max())))
    if not config.data.path:
        display.say("No --data.path was given, so this run trains on a built-in task.")
    display.say(*data.summary(train), *([f"Held out: {data.report.size(held_out)}"] if held_out else []))
    context = getattr(model.config, "max_position_embeddings", None)
    if context and (longest := int(train.store.index[:, :, 1].max())) > context:
        display.warn(
            f"An example has {longest:,} tokens, but the model was made for {context:,}. Lower --data.max-length."
        )
    if config.random_weights:
        display.warn("RANDOM WEIGHTS: this is a dry run, and its adapter is of no use with the real model.")
    preflight.choose_paths(model, together=True, warn=display.warn)
    model, weights = (model, None) if config.random_weights else load.open_weights(model)

    least = min(filter(None, world.everyone(budget(config, device))), default=None)
    work = workload.of_data(config, train, shares_prefixes(config, trained), not model.skeleton.packed)
    options = grids(config, world.size())
    as_before = saved and saved.settings["memory_gb"] == config.memory_gb and saved.chosen["placement"]
    options = [grid for grid in options if str(grid) == as_before] or options
    grid = choose_grid(config, with_lora(model, trained.lora), options, device, work, least)
    return Setup(model, grid, least, weights, words, train, held_out)


def describe(config: TrainConfig, device: torch.device, dtype: str | torch.dtype, shapes_suffice: bool) -> Model:
    name = hub.canonical(config.model)
    stored = hub.load_config(name, shapes_suffice=shapes_suffice)
    remat = 0 if config.remat == "auto" else config.remat
    return load.describe(
        name, stored, config.lora.settings(), config.quantize, device, dtype, remat, False, config.offload
    )


def load_tokenizer(config: TrainConfig) -> Any:
    name = hub.canonical(config.model)
    return tokenizer.tokenizer_at_hand(name) if config.random_weights else tokenizer.load_tokenizer(name)


def load_data(config: TrainConfig, words: Any) -> tuple[data.Dataset, data.Dataset | None]:
    preference, first = config.loss == "dpo", world.rank() == 0
    return data.prepare(config.data, words, seed=config.seed, preference=preference, progress=first)


def adapted(flags: LoraFlags, model: Model) -> tuple[Model, TensorDict | None]:
    """The model with this run's adapter settings, and the adapter to start from, if there is one."""
    asked = with_lora(model, flags.settings())
    if flags.init_from is None:
        return asked, None
    model, start = load_adapter(flags.init_from, model)
    for name in "rank", "alpha", "targets", "dora", "rslora":
        own, stored = (_resolved(m)[name] for m in (asked, model))
        if getattr(flags, name) != getattr(LoraConfig(), name) and own != stored:
            raise UserError(
                f"--lora.{name} is {getattr(flags, name)}, but the adapter in {flags.init_from} has "
                f"{getattr(model.lora, name) or stored}. Leave the flag out."
            )
    return with_lora(model, dataclasses.replace(model.lora, dropout=flags.dropout)), start


def shares_prefixes(config: TrainConfig, model: Model) -> bool:
    if config.share_prefixes == "on" and not model.can_share_prefixes:
        raise UserError(f"--share-prefixes on would change the results of {model.name}. Leave it out.")
    return config.share_prefixes != "off" and model.can_share_prefixes and not model.lora.dropout


def budget(config: TrainConfig, device: torch.device) -> float | None:
    if config.memory_gb:
        return config.memory_gb * plan.GIB
    free = machine.memory_to_plan_for(device)
    # A plan counts CUDA's context, which asking for the free memory has made already.
    return free + plan.RUNTIME["cuda"] if free is not None and device.type == "cuda" else free


def grids(config: TrainConfig, ranks: int) -> list[Grid]:
    """The layouts that the flags allow, the fastest first. Any flag about gathering asks for a sharded base."""
    spec = config.placement
    if ranks == 1 or spec != Placement(adapters=spec.adapters):
        return [spec.resolve(ranks)]
    return [dataclasses.replace(spec, shard=1).resolve(ranks), spec.resolve(ranks)]


def choose_grid(
    config: TrainConfig, model: Model, options: list[Grid], device: torch.device, work: workload.Workload,
    budget: float | None,
) -> Grid:  # fmt: skip
    """The first that fits, or else the last."""
    fitting = (grid for grid in options[:-1] if make_plan(config, model, grid, device, work, budget).fits(budget))
    return next(fitting, options[-1])


def make_plan(
    config: TrainConfig, model: Model, grid: Grid, device: torch.device, work: workload.Workload, budget: float | None
) -> plan.Plan:
    """Fill in --micro-tokens and --remat where they were left open."""
    first = plan.Plan(model, grid, device.type, activations.trace(model, device), config.micro_tokens or 0, work)
    open_ = {"micro_tokens": config.micro_tokens is None, "remat": config.remat == "auto"}
    return plan.choose(first, budget, **open_)


def defining(config: TrainConfig, setup: Setup, model: Model, start: TensorDict | None) -> dict[str, Any]:
    """All that the result depends on, but for the run's length."""
    origin = hashlib.sha256()
    for leaf in tree.leaves(start):
        origin.update(leaf.cpu().contiguous().numpy().data)
    lora = dataclasses.asdict(model.lora) | {"alpha": float(model.lora.effective_alpha)}
    lora |= {"targets": sorted(model.lora.targets), "init_from": None if start is None else origin.hexdigest()}
    values = {
        "model": setup.fingerprint,
        "data": setup.train.fingerprint,
        "lora": lora,
        "optim": dataclasses.asdict(config.optim),
        "dtype": str(model.dtype).removeprefix("torch."),
        **{name: getattr(config, name) for name in ("quantize", "loss", "dpo_beta", "batch_size", "seed")},
    }
    return json.loads(json.dumps(values))


def _resolved(model: Model) -> dict[str, Any]:
    return dataclasses.asdict(model.lora) | {"alpha": model.lora.effective_alpha, "targets": model.targets}
