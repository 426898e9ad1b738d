"""From what the user calls a model to a folder and a config, with a reason and a cure when that fails."""

import contextlib
import copy
import difflib
import functools
import json
import os
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub
import transformers
from huggingface_hub import errors as hub_errors

from fnqlora import checksums
from fnqlora.errors import UserError
from fnqlora.io.presets import PRESETS

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "vocab.txt")
_PASS_INSTEAD = "Pass the original, unquantised model in safetensors format; fnqlora quantises it itself."


def canonical(name: str | os.PathLike[str]) -> str:
    """A hub id or an absolute path. A preset's name wins over a folder's: write ./name for the folder."""
    text = os.fspath(name)
    if text in PRESETS:
        return PRESETS[text].hub_id
    path = Path(text).expanduser()
    if path.is_dir():
        return str(path.resolve())
    if text.lower().endswith(".gguf"):
        raise UserError(f"{text} is a GGUF file, which is made for llama.cpp. {_PASS_INSTEAD}")
    if path.exists():
        raise UserError(f"{text} is a file. Pass the model's folder, which holds config.json.")
    if text.count("/") == 1 and not text.startswith((".", "/", "~")):
        return text
    near = difflib.get_close_matches(text.lower(), PRESETS, 1, 0.5)
    raise UserError(
        f"Unknown model {text!r}: it is no preset, folder or hub id (owner/name). "
        + (f"Did you mean {near[0]}? " if near else "")
        + f"The presets are {', '.join(PRESETS)}."
    )


def folder(name: str, *, weights: bool = False) -> Path:
    """The folder of a canonical name, with its config and tokenizer downloaded, and its weights if asked."""
    if os.path.isabs(name):
        return Path(name)
    path = _download(name, SMALL_FILES)
    if weights:
        wanted = set(weight_map(path).values()) if (path / INDEX).exists() else {SINGLE}
        if not all((path / file).exists() for file in wanted):
            _download(name, tuple(sorted(wanted)), revision=path.name)
    return path


def local_folder(name: str) -> Path | None:
    """The folder, if it is at hand without a download."""
    if os.path.isabs(name):
        return Path(name)
    cached = huggingface_hub.try_to_load_from_cache(name, "config.json")
    return Path(cached).parent if isinstance(cached, str) else None


def load_config(name: str, *, shapes_suffice: bool = False) -> Any:
    """transformers' config. With `shapes_suffice`, a preset that was never downloaded uses our own."""
    built_in = {preset.hub_id: preset.config for preset in PRESETS.values()}
    path = local_folder(name) if shapes_suffice else None
    if shapes_suffice and path is None and name in built_in:
        return transformers.AutoConfig.for_model(**copy.deepcopy(built_in[name]))
    path = path or folder(name)
    if not (path / "config.json").exists():
        if (path / "adapter_config.json").exists() or (path / "adapter" / "adapter_config.json").exists():
            raise _adapter_error(name, path)
        if "gguf" in name.lower() or any(path.glob("*.gguf")):
            raise UserError(f"{name} holds GGUF files, which are made for llama.cpp. {_PASS_INSTEAD}")
        raise UserError(f"{name} has no config.json. Pass a model in Hugging Face's format.")
    raw = read_json(path / "config.json")
    if "model_type" not in raw and (path / "adapter").is_dir():
        raise _adapter_error(name, path)
    if quantized := raw.get("quantization_config") or raw.get("text_config", {}).get("quantization_config"):
        method = quantized.get("quant_method", "bitsandbytes")
        raise UserError(f"{name} is already quantised, with {method}. {_PASS_INSTEAD}")
    if raw.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{path / 'config.json'} has the model_type {raw.get('model_type')!r}, which transformers "
            f"{transformers.__version__} does not know. Remote code is never run: upgrade transformers."
        )
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{path / 'config.json'} is not a valid config: {error}") from error


def weight_map(path: Path) -> dict[str, str]:
    files = read_json(path / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{path / INDEX} has no weight_map. Download the model again.")
    return files


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{path} cannot be read: {error}. Restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore the file.")
    return value


def _adapter_error(name: str, path: Path) -> UserError:
    adapter = path if (path / "adapter_config.json").exists() else path / "adapter"
    base = read_json(adapter / "adapter_config.json").get("base_model_name_or_path") or "ITS_BASE_MODEL"
    return UserError(
        f"{name} holds an adapter, not a model. Use `load({base!r})` and `load_adapter({str(adapter)!r})`."
    )


@functools.cache
def _download(repo: str, patterns: tuple[str, ...], revision: str | None = None) -> Path:
    locks = Path(huggingface_hub.constants.HF_HUB_CACHE, ".locks")
    lock = filelock.FileLock(locks / f"fnqlora-{checksums.of_bytes([repo.encode()])[:16]}.lock")
    try:
        # One rank downloads while the others wait, and they then find the files there.
        with lock if os.access(locks.parent, os.W_OK) or not locks.parent.exists() else contextlib.nullcontext():
            if revision is None:
                with huggingface_hub.utils.disable_progress_bars():
                    return Path(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns)))
            return Path(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns), revision=revision))
    except hub_errors.HFValidationError as error:
        raise UserError(f"{repo!r} is neither a folder nor a valid hub id (owner/name).") from error
    except (OSError, hub_errors.HfHubHTTPError) as error:
        near = difflib.get_close_matches(repo, [p.hub_id for p in PRESETS.values() if p.hub_id != repo], 1, 0.9)
        known = any(repo == preset.hub_id for preset in PRESETS.values())
        raise UserError(
            f"{repo} cannot be downloaded ({type(error).__name__}). "
            + ("" if known else f"Did you mean {near[0]}? " if near else "Check its name. ")
            + f"If it is gated or private, accept its terms at https://huggingface.co/{repo} and log in with "
            "`hf auth login`. Without a network, pass `name='FOLDER'` with a local copy."
        ) from error
