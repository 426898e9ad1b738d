"""Refusing the values that `fit` cannot train with."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict

from fnqlora.core import tree
from fnqlora.core.checks import check_length, check_tokens, checked_base, checked_lora
from fnqlora.data import Dataset
from fnqlora.errors import UserError
from fnqlora.models.model import Model
from fnqlora.ops import formats
from fnqlora.runs.run import Run
from fnqlora.train.config import FitConfig
from fnqlora.train.objectives import Objective


def starting_adapter(model: Model, lora: TensorDict | None) -> TensorDict | None:
    if not isinstance(lora, Mapping | TensorDict | None):
        raise UserError(f"`lora` is a {type(lora).__name__}. Pass an adapter's tree, as fq.load_adapter gives it.")
    return None if lora is None else tree.map(torch.Tensor.detach, tree.nest(checked_lora(model, lora)))


def check_formats(run: Run, model: Model, base: Any) -> None:
    leaves = checked_base(model, base).leaves
    if any(formats.of(leaf) != formats.of(model.base_shapes[name]) for name, leaf in leaves.items()):
        run.console.warn(f"`base` is not stored as `quantize={model.quantize!r}` says, which eval and export go by.")


def check_data(
    run: Run, model: Model, objective: Objective, config: FitConfig, dataset: Dataset, held_out: Dataset | None
) -> None:
    parts = {"dataset": dataset} if held_out is None else {"dataset": dataset, "held_out": held_out}
    for name, part in parts.items():
        if not isinstance(part, Dataset) or not len(part):
            raise UserError(f"`{name}` is {part!r:.80}. Pass one that fq.data.load made, with at least one item.")
        if objective.reads == "examples" and part.holds_pairs:
            raise UserError(f"`{name}` holds preference pairs. Pass a `loss_fn` for them, such as fq.dpo_loss().")
        if part.holds_prompts and objective.reads != "prompts":
            raise UserError(f"`{name}` holds only prompts. Pass loss_fn=fq.grpo(...), or load it without prompts=True.")
        if objective.reads == "prompts" and not part.holds_prompts:
            raise UserError(f"GRPO needs `{name}` as prompts. Load it with fq.data.load(..., prompts=True).")
        if part.holds_pairs != dataset.holds_pairs or dataset.extras.keys() - part.extras.keys():
            raise UserError("`held_out` must be read as `dataset` was: with the same `extras`, and as pairs or not.")
        check_tokens(model, torch.tensor(int(part.store.ids.max())))
        check_length(model, part.longest)
        objective.check(model, part)
    if config.patience and held_out is None:
        raise UserError("`patience` counts evaluations, and nothing is held out. Pass `held_out`.")
    context = getattr(model.config, "max_position_embeddings", None)
    if context and (longest := dataset.longest) > context:
        run.console.warn(
            f"An example has {longest:,} tokens, but the model was made for {context:,}. Lower `max_length`."
        )
