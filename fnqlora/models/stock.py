"""transformers' own model of a config, built without weights and without a trace on the process."""

import copy
import threading
from typing import Any

import torch
import transformers

from fnqlora.errors import UserError

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.normal, torch.tensor)
_PATCHING = threading.Lock()  # transformers wraps the functions of torch.nn.init while it initialises


def build(config: Any, attention: str, dtype: torch.dtype) -> Any:
    """Parameters are on the meta device. Buffers, such as RoPE's frequencies, are in no checkpoint, and are real."""
    auto = _auto_class(config)
    with torch.device("meta"), _DefaultDtype(dtype), _OwnRandomness():
        options = {"attn_implementation": attention, "dtype": None, "trust_remote_code": False}
        model = auto.from_config(copy.deepcopy(config), **options)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with _PATCHING, _OwnRandomness():
        model.initialize_weights()
    model.tie_weights()
    return model.eval().requires_grad_(False)


def refusal(config: Any, reason: str) -> UserError:
    return UserError(
        f"The architecture {config.model_type!r} cannot be trained: {reason}. "
        "Pass a dense causal language model, such as a Llama, Qwen, Gemma, Mistral, Phi or Granite."
    )


def _auto_class(config: Any) -> Any:
    for auto, known in (
        (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
        (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
    ):
        if type(config) in known and not getattr(config, "is_encoder_decoder", False):
            return auto
    raise refusal(config, "it is not a causal language model")


class _DefaultDtype(torch.overrides.TorchFunctionMode):
    """`torch.set_default_dtype` for this thread alone."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        by_default = func in _FACTORIES and not (kwargs or {}).get("dtype") and result.is_floating_point()
        return result.to(self.dtype) if by_default else result


class _OwnRandomness(torch.overrides.TorchFunctionMode):
    """Some models draw a parameter's first values on the CPU, even if it is on the meta device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = func in (torch.rand, torch.randn, torch.normal, torch.Tensor.uniform_, torch.Tensor.normal_)
        return func(*args, **(kwargs or {}) | ({"generator": torch.Generator()} if draws else {}))
