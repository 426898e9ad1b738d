"""QLoRA fine-tuning in PyTorch, in the style of JAX.

Names are imported when first used, so that the command line shows its help without loading torch.
"""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fnqlora import data, testing
    from fnqlora.core import optim, tree
    from fnqlora.core.batch import Batch, pack
    from fnqlora.core.forward import apply, token_logprobs
    from fnqlora.core.generate import generate
    from fnqlora.core.keys import fold_in, key, split
    from fnqlora.core.lora import init_lora
    from fnqlora.core.losses import dpo_loss, loss
    from fnqlora.core.step import TrainState, init_state, train_step, value_and_grad
    from fnqlora.errors import UserError
    from fnqlora.io.adapter import load_adapter, save_adapter
    from fnqlora.io.checkpoint import restore_state, save_state
    from fnqlora.io.load import load
    from fnqlora.io.tokenizer import load_tokenizer
    from fnqlora.models.lora_config import LoraConfig
    from fnqlora.models.model import Model, with_lora
    from fnqlora.sharding.move import gather, shard
    from fnqlora.sharding.spec import Placement

__all__ = [
    "Batch", "LoraConfig", "Model", "Placement", "TrainState", "UserError", "apply", "data", "dpo_loss",
    "fold_in", "gather", "generate", "init_lora", "init_state", "key", "load", "load_adapter",
    "load_tokenizer", "loss", "optim", "pack", "restore_state", "save_adapter", "save_state", "shard",
    "split", "testing", "token_logprobs", "train_step", "tree", "value_and_grad", "with_lora",
]  # fmt: skip

_MODULES = {"data": "data", "testing": "testing", "optim": "core.optim", "tree": "core.tree"}
_HOMES = {
    "core.batch": ("Batch", "pack"),
    "core.forward": ("apply", "token_logprobs"),
    "core.generate": ("generate",),
    "core.keys": ("fold_in", "key", "split"),
    "core.lora": ("init_lora",),
    "models.lora_config": ("LoraConfig",),
    "core.losses": ("dpo_loss", "loss"),
    "models.model": ("Model", "with_lora"),
    "core.step": ("TrainState", "init_state", "train_step", "value_and_grad"),
    "errors": ("UserError",),
    "io.adapter": ("load_adapter", "save_adapter"),
    "io.checkpoint": ("restore_state", "save_state"),
    "io.load": ("load",),
    "io.tokenizer": ("load_tokenizer",),
    "sharding.move": ("gather", "shard"),
    "sharding.spec": ("Placement",),
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"fnqlora.{_MODULES[name]}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"fnqlora.{home}"), name)
    raise AttributeError(f"module 'fnqlora' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__


# Importing torchao, which transformers also does, logs about kernels and types that we do not use.
logging.getLogger("torchao").addFilter(lambda r: not str(r.msg).startswith(("Failed to load", "Skipping")))
logging.getLogger("torch.utils._pytree").addFilter(lambda r: "is an Enum subclass" not in str(r.msg))
