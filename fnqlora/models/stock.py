"""transformers' own model of a config, built without weights and without a trace on the process."""

import copy
import re
import threading
from typing import Any, NamedTuple

import torch
import transformers

from fnqlora.errors import UserError
from fnqlora.models import families

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.normal, torch.tensor)
_PATCHING = threading.Lock()  # transformers wraps the functions of torch.nn.init while it initialises


class Names(NamedTuple):
    """Of modules, in the class that a checkpoint was saved from. For one that also sees, that is not ours."""

    backbone: str
    head: str
    every: tuple[str, ...]  # a vision tower's included
    linears: tuple[str, ...]  # those that bitsandbytes would quantise


def build(config: Any, attention: str, dtype: torch.dtype, experts: str = "eager") -> Any:
    """Parameters are on the meta device. Buffers, such as RoPE's frequencies, are in no checkpoint, and are real."""
    return _with_buffers(_on_meta(_auto_class(config), config, attention, dtype, experts))


def build_seeing(config: Any, dtype: torch.dtype) -> Any:
    """Likewise, with its vision tower."""
    return _with_buffers(_on_meta(transformers.AutoModelForImageTextToText, config, None, dtype))


def has_a_tower(config: Any) -> bool:
    return config is not config.get_text_config() and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _with_buffers(model: Any) -> Any:
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    with _PATCHING, _OwnRandomness():
        model.initialize_weights()
    model.tie_weights()
    return model.eval().requires_grad_(False)


def names(config: Any) -> Names:
    sees = has_a_tower(config)
    auto = transformers.AutoModelForImageTextToText if sees else _auto_class(config)
    model = _on_meta(auto, config, "eager", torch.float32)
    of_module = {module: name for name, module in model.named_modules()}
    if sees and model.config.get_text_config() is model.config:  # only the text model could be built
        of_module = {m: re.sub(r"^model\b", "model.language_model", name) for m, name in of_module.items()}
    linears = tuple(name for module, name in of_module.items() if families.bitsandbytes_replaces(module))
    backbone, head = backbone_of(model), model.get_output_embeddings()
    return Names(of_module[backbone], of_module[head], tuple(of_module.values()), linears)


def outline(config: Any) -> Any:
    """The model for its names and shapes alone, with even its buffers on the meta device."""
    return _on_meta(_auto_class(config), config, "eager", torch.float32)


def backbone_of(model: Any) -> Any:
    """The text model, without its head."""
    candidates = model.get_decoder(), model.base_model, getattr(model, "model", model)
    return next((candidate for candidate in candidates if candidate is not model), model)


def refusal(config: Any, reason: str) -> UserError:
    return UserError(
        f"The architecture {config.model_type!r} cannot be trained: {reason}. "
        "Pass a causal language model, such as a Llama, Qwen, Gemma, Mistral, Phi, Granite or gpt-oss."
    )


def _on_meta(auto: Any, config: Any, attention: str | None, dtype: torch.dtype, experts: str = "eager") -> Any:
    with torch.device("meta"), _DefaultDtype(dtype), _OwnRandomness():
        options = {"attn_implementation": attention, "experts_implementation": experts, "dtype": None}
        try:
            return auto.from_config(copy.deepcopy(config), trust_remote_code=False, **options)
        except ImportError:  # A vision tower may need another library, such as timm. None that is run here does.
            text = copy.deepcopy(config.get_text_config())
            return transformers.AutoModelForCausalLM.from_config(text, trust_remote_code=False, **options)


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
