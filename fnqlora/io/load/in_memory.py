"""The weights of a transformers model that is already in memory. It is left as it is."""

import copy
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from fnqlora import checksums
from fnqlora.errors import UserError
from fnqlora.io.load import hub
from fnqlora.io.load.quantized import kinds
from fnqlora.io.load.weights import spellings, stock_names, to_leaf
from fnqlora.models.model import Model
from fnqlora.models.skeleton import Skeleton
from fnqlora.ops import formats

OF_VALUES = "values "  # begins a fingerprint that files can have too, however they store the values
UNNAMED = "a model that was in memory"
_SAMPLED = 2**14  # elements of each tensor


class InMemory:
    def __init__(self, module: Any) -> None:
        if hasattr(module, "peft_config"):
            raise UserError(
                "That model has a PEFT adapter. Pass its merge_and_unload(), or its base and use fq.load_adapter."
            )
        if not isinstance(module, transformers.PreTrainedModel):
            raise UserError(
                f"`name` is a {type(module).__name__}. Pass a preset, a hub id, a folder or a transformers model."
            )
        self.config, path = copy.deepcopy(module.config), module.name_or_path
        self.name = str(Path(path).resolve()) if path and Path(path).is_dir() else path or UNNAMED
        if getattr(module, "is_quantized", False) or kinds.settings_of(self.config):
            raise UserError("That model is quantised already. Load it without that, or pass its name.")
        self.tensors: dict[str, Tensor] = module.state_dict()
        if absent := [name for name, x in self.tensors.items() if x.is_meta]:
            raise UserError(f"{absent[0]} of that model is on the meta device, or offloaded. Pass the model's name.")
        head, embedding = module.get_output_embeddings(), module.get_input_embeddings()
        if head is None:
            raise UserError(f"A {type(module).__name__} has no head. Load it with AutoModelForCausalLM.")
        if not (head.weight is embedding.weight or torch.equal(head.weight.cpu(), embedding.weight.cpu())):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        self.stop = hub.listed_tokens(getattr(getattr(module, "generation_config", None), "eos_token_id", None))

    def sources(self, skeleton: Skeleton) -> dict[str, Tensor]:
        """For each leaf, once all are known to be there and in shape."""
        found = {}
        for leaf, expected in skeleton.shapes.items():
            keys = [key for name in stock_names(skeleton, leaf) for key in spellings(skeleton, name)]
            x = next((self.tensors[key] for key in keys if key in self.tensors), None)
            if x is None or x.shape != skeleton.to_stock(leaf, expected).shape:
                fault = "is missing" if x is None else f"has the shape {tuple(x.shape)}"
                raise UserError(f"{keys[0]} {fault}, against the config. Pass a model with transformers' own modules.")
            found[leaf] = x
        return found

    def load(self, source: Tensor) -> Tensor:
        return source

    def read_leaf(self, model: Model, name: str, source: Tensor, device: torch.device) -> Tensor:
        leaf = to_leaf(model, name, model.skeleton.from_stock(name, source.to(device, copy=True)), device)
        if not formats.is_finite(leaf):
            raise UserError(f"{name} of that model holds values that are not finite.")
        return leaf


def fingerprint(skeleton: Skeleton, sources: dict[str, Any], load: Callable[[Any], Tensor]) -> str:
    return of_values(load(sources[leaf]) for leaf in sorted(skeleton.shapes))


def of_values(tensors: Iterable[Tensor]) -> str:
    flat = (x.flatten() for x in tensors)
    return OF_VALUES + checksums.of_bytes(x[:: len(x) // _SAMPLED | 1].float().cpu().numpy().tobytes() for x in flat)
