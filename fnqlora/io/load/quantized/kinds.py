"""What a checkpoint is quantised with, told from its small files, so that a refusal comes before the download."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.load import hub, tensor_files
from fnqlora.io.load.quantized.stored import PASS_INSTEAD

_READ = ("bitsandbytes", "fp8", "mxfp4")
_NAMES = {"nvfp4": "NVFP4", "mxfp8": "MXFP8", "fbgemm_fp8": "FBGEMM's FP8"}  # The rest go by their quant_method.
_UNNAMED = "a method that its config.json does not name"


def settings_of(config: Any) -> Mapping[str, Any]:
    """Its `quantization_config`, which is empty for an ordinary checkpoint."""
    return _entry(config, "quantization_config")


def require_readable(name: str, config: Any) -> str | None:
    """One of "bitsandbytes", "fp8" and "mxfp4", or None for an ordinary checkpoint. Any other kind is refused."""
    folder = Path(config.name_or_path) if Path(config.name_or_path).is_absolute() else None
    kind = _kind(config, folder)
    if kind not in (None, *_READ):
        raise UserError(f"{name} is already quantised, with {kind}, which cannot be trained on. {PASS_INSTEAD}")
    if kind == "bitsandbytes" and config.model_type == "gpt_oss" and folder and _is_unsloths(name, config, folder):
        raise UserError(
            f"{name} is Unsloth's 4-bit gpt-oss, which keeps each expert as a bitsandbytes layer of its own, in a "
            "layout that only Unsloth reads. Pass the original model, such as `name='openai/gpt-oss-20b'` or "
            "openai/gpt-oss-120b, whose experts have 4 bits too and stay so."
        )
    return kind


def _entry(config: Any, key: str) -> Mapping[str, Any]:
    found = (getattr(section, key, None) for section in (config, config.get_text_config()))
    value: Any = next(filter(None, found), {})
    return value if isinstance(value, Mapping) else {"quant_method": str(value)}


def _kind(config: Any, folder: Path | None) -> str | None:
    mlx = _entry(config, "quantization")
    if "bits" in mlx:  # It may keep the quantization_config of the model that it was made from.
        return _mlx(mlx)
    if settings := settings_of(config):
        return _named_by(settings)
    if folder and (folder / hub.MODELOPT_CONFIG).exists():
        return _modelopt(files.read_json(folder / hub.MODELOPT_CONFIG))
    return None


def _named_by(settings: Mapping[str, Any]) -> str:
    method = str(settings.get("quant_method") or "").lower()
    if method == "bitsandbytes" or (not method and any("load_in_" in key for key in settings)):
        if settings.get("load_in_8bit") or settings.get("_load_in_8bit"):
            return "bitsandbytes' 8-bit type"
        variant = settings.get("bnb_4bit_quant_type", "fp4")
        return "bitsandbytes" if variant == "nf4" else f"bitsandbytes' {str(variant).upper()}"
    if method == "fp8" and (variant := settings.get("fmt") or "e4m3") != "e4m3":
        return f"FP8 of the type {str(variant).upper()}"
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(settings)
    if not method or method.startswith("modelopt"):
        if kind := _modelopt(settings):
            return kind
        if "desc_act" in settings:
            return "gptq"
        if not method and {"bits", "group_size"} <= settings.keys():
            return _mlx(settings)
    return _NAMES.get(method, method or _UNNAMED)


def _mlx(settings: Mapping[str, Any]) -> str:
    mode = settings.get("mode", "affine")
    return f"MLX's {settings['bits']}-bit type" if mode == "affine" else f"MLX's {str(mode).upper()}"


def _modelopt(settings: Mapping[str, Any]) -> str | None:
    """None where only the cache is quantised, and no weight."""
    inner = settings.get("quantization")
    algorithm = (inner if isinstance(inner, Mapping) else settings).get("quant_algo")
    if algorithm == "MIXED_PRECISION" and "NVFP4" in json.dumps(settings):
        return "ModelOpt's NVFP4 in mixed precision"
    return f"ModelOpt's {algorithm}" if algorithm else None


def _compressed_tensors(settings: Mapping[str, Any]) -> str:
    groups = settings.get("config_groups")
    schemes = [group for group in groups.values() if isinstance(group, Mapping)] if isinstance(groups, Mapping) else []
    types = {_type_of(scheme["weights"]) for scheme in schemes if isinstance(scheme.get("weights"), Mapping)}
    if "nvfp4" in str(settings.get("format")):
        types = {"NVFP4"}
    return f"compressed-tensors' {' and '.join(sorted(types))}" if types else "compressed-tensors"


def _type_of(weights: Mapping[str, Any]) -> str:
    name = f"{'FP' if weights.get('type') == 'float' else 'INT'}{weights.get('num_bits', 8)}"
    if name == "FP4":
        return "MXFP4" if weights.get("group_size") == 32 else "NVFP4"
    return name


def _is_unsloths(name: str, config: Any, folder: Path) -> bool:
    """By its tensors' names. One file has no index of those, so until it is downloaded the config must tell."""
    if (folder / hub.INDEX).exists():
        return any(".experts.gate_up_projs." in key for key in hub.weight_map(folder))
    if (folder / hub.SINGLE).exists():
        return any(".experts.gate_up_projs." in key for key in tensor_files.contents(folder))
    if (folder / files.NOTES).exists():  # `fnqlora quantize` wrote it, perhaps from a 16-bit copy of Unsloth's.
        return False
    skipped = str(settings_of(config).get("llm_int8_skip_modules"))  # Only there is a router a linear layer.
    return "router" in skipped or any("unsloth" in word.lower() for word in (name, *config.to_dict()))
