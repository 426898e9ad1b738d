"""A tiny model that needs no download, for unit tests of your own losses, optimizers and steps."""

import os
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import transformers
from tensordict import TensorDict

from fnqlora import devices
from fnqlora.core import keys, tree
from fnqlora.io.load import hub
from fnqlora.io.load.loader import describe, ready_to_run
from fnqlora.io.load.tokenizer import byte_tokenizer as tiny_tokenizer
from fnqlora.io.load.weights import to_leaf
from fnqlora.models import skeleton
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model

__all__ = ["save_tiny_model", "tiny_model", "tiny_tokenizer"]

_DEFAULT_LORA = LoraConfig()


def tiny_model(
    lora: LoraConfig = _DEFAULT_LORA, *, quantize: str = "nf4", device: str = "cpu"
) -> tuple[Model, TensorDict]:
    """What `fq.load` returns, for a random two-block Llama in float32 that fits `tiny_tokenizer()`."""
    config, weights = _tiny()
    model = ready_to_run(describe("tiny", config, lora, quantize, devices.choose(device), torch.float32))
    return model, tree.nest({name: to_leaf(model, name, x, model.device) for name, x in weights.items()})


def save_tiny_model(path: str | os.PathLike[str]) -> Path:
    """Write the same model and its tokenizer as a Hugging Face folder, for `--model` and `fq.load`."""
    path = Path(path).expanduser()
    config, weights = _tiny()
    config.save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    safetensors.torch.save_file(weights, path / hub.SINGLE, {"format": "pt"})
    return path


def _tiny() -> tuple[Any, dict[str, torch.Tensor]]:
    config = transformers.LlamaConfig(
        vocab_size=259,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        architectures=["LlamaForCausalLM"],
    )
    shapes = skeleton.build(config, "eager", torch.float32, torch.device("cpu")).shapes
    generator = keys.generator(keys.key(0))
    return config, {
        name: torch.randn(x.shape, generator=generator) * x.shape[1] ** -0.5 if x.ndim > 1 else torch.ones(x.shape)
        for name, x in shapes.items()
    }
