"""From what the user calls a model to a folder and a config, with a reason and a cure when that fails."""

import copy
import difflib
import os
from pathlib import Path
from typing import Any

import transformers

from fnqlora.errors import UserError
from fnqlora.io.files import NOTES, read_json, read_notes
from fnqlora.io.load import download
from fnqlora.io.load.presets import PRESETS

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
BESIDE = "fnqlora"  # the subfolder for quantised weights that transformers cannot read
GENERATION_CONFIG, TOKENIZER_CONFIG = "generation_config.json", "tokenizer_config.json"
TEMPLATE = "chat_template.jinja"
MODELOPT_CONFIG = "hf_quant_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"  # which transformers reads only for a processor
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")  # A tokenizer has one at least.
TOKENIZER_SOURCES = (  # what tokenizer.json is made from
    *("tokenizer.model", "spiece.model", "tiktoken.model", "tekken.json"),
    *("merges.txt", "vocab.json", "vocab.txt"),
)
_SMALL_FILES = (
    *("config.json", GENERATION_CONFIG, "adapter_config.json", INDEX, NOTES, f"{BESIDE}/{INDEX}", MODELOPT_CONFIG),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.json", TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", *TOKENIZER_SOURCES),
    *(TEMPLATE, PROCESSOR_TEMPLATE),
)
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


def is_hub_id_of(name: str, given: str | None) -> bool:
    """Whether a canonical name is the hub model that the user once called `given`."""
    return not os.path.isabs(name) and name == (PRESETS[given].hub_id if given in PRESETS else given)


def folder(name: str, revision: str | None = None, *, weights: bool = False, tokenizer: bool = False) -> Path:
    """The folder of a canonical name, with its small files downloaded, and complete in the parts that are asked for."""
    if os.path.isabs(name):
        return Path(name)
    snapshot = download.snapshot(name, revision, _SMALL_FILES)
    if not tokenizer:
        snapshot.require_one_of("config.json", "adapter_config.json")
    if weights:
        snapshot.require_one_of(SINGLE, INDEX)
        snapshot.fetch(_weight_files(snapshot.path))
        snapshot.require_if_it_exists(GENERATION_CONFIG)
    if tokenizer:
        snapshot.require_one_of(TOKENIZER_CONFIG)
        snapshot.require_one_of(*VOCABULARIES)
        if snapshot.is_unconfirmed and not _has_a_template_in_json(snapshot.path):
            snapshot.require_if_it_exists(TEMPLATE)
    return snapshot.path


def _has_a_template_in_json(path: Path) -> bool:
    return (path / PROCESSOR_TEMPLATE).exists() or "chat_template" in read_json(path / TOKENIZER_CONFIG)


def has_weights(path: Path) -> bool:
    return all((path / file).exists() for file in _weight_files(path))


def has_weights_beside(path: Path) -> bool:
    return bool(read_notes(path).get("weights_beside"))


def _weight_files(path: Path) -> set[str]:
    def within(prefix: str) -> set[str]:
        names = weight_map(path / prefix).values() if (path / prefix / INDEX).exists() else [SINGLE]
        return {prefix + name for name in names}

    return within("") | (within(f"{BESIDE}/") if has_weights_beside(path) else set())


def local_folder(name: str, revision: str | None = None) -> Path | None:
    """The folder, if it is at hand without a download."""
    if os.path.isabs(name):
        return Path(name)
    path = download.cached(name, revision)
    return path if path and (path / "config.json").exists() else None


def commit(name: str, revision: str | None) -> str | None:
    """What a branch, a tag or a commit of a hub model is now. A folder has none."""
    if os.path.isabs(name) and revision:
        raise UserError(f"{name} is a folder, which has no `revision`. Leave that out.")
    return None if os.path.isabs(name) else folder(name, revision).name


def generation_config(path: Path) -> dict[str, Any]:
    return read_json(path / GENERATION_CONFIG) if (path / GENERATION_CONFIG).exists() else {}


def generation_stops(path: Path) -> tuple[int, ...]:
    return listed_tokens(generation_config(path).get("eos_token_id"))


def listed_tokens(setting: int | list[int] | None) -> tuple[int, ...]:
    return tuple(token for token in (setting if isinstance(setting, list) else [setting]) if token is not None)


def load_config(name: str, revision: str | None = None, *, shapes_suffice: bool = False) -> Any:
    """transformers' config. With `shapes_suffice`, a preset that was never downloaded uses ours."""
    built_in = {preset.hub_id: preset.config for preset in PRESETS.values()}
    path = local_folder(name, revision) if shapes_suffice else None
    if shapes_suffice and name in built_in and path is None:
        return transformers.AutoConfig.for_model(**copy.deepcopy(built_in[name]))
    path = path or folder(name, revision)
    if _holds_only_gguf(name, path):
        raise UserError(f"{name} holds GGUF files, which are made for llama.cpp. {_PASS_INSTEAD}")
    if not (path / "config.json").exists():
        if (path / "adapter_config.json").exists() or (path / "adapter" / "adapter_config.json").exists():
            raise _adapter_error(name, path)
        raise UserError(f"{name} has no config.json. Pass a model in Hugging Face's format.")
    raw = read_json(path / "config.json")
    if "model_type" not in raw and (path / "adapter").is_dir():
        raise _adapter_error(name, path)
    if raw.get("model_type") not in transformers.CONFIG_MAPPING:
        raise UserError(
            f"{path / 'config.json'} has the model_type {raw.get('model_type')!r}, which transformers "
            f"{transformers.__version__} does not know. Remote code is never run: upgrade transformers."
        )
    try:
        return transformers.AutoConfig.from_pretrained(path, trust_remote_code=False)
    except Exception as error:  # each config class validates in its own way
        raise UserError(f"{path / 'config.json'} is not a valid config: {error}") from error


def _holds_only_gguf(name: str, path: Path) -> bool:
    """Many such repositories have a config.json too. The hub need not list files, so there it goes by the name."""
    if any((path / file).exists() for file in (INDEX, SINGLE, "adapter_config.json", "adapter")):
        return False
    if os.path.isabs(name):
        return any(path.glob("*.gguf"))
    return "gguf" in name.lower() and download.is_known_to_lack(name, path.name, SINGLE)


def weight_map(path: Path) -> dict[str, str]:
    files = read_json(path / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise UserError(f"{path / INDEX} has no weight_map. Download the model again.")
    return files


def _adapter_error(name: str, path: Path) -> UserError:
    adapter = path if (path / "adapter_config.json").exists() else path / "adapter"
    base = read_json(adapter / "adapter_config.json").get("base_model_name_or_path") or "ITS_BASE_MODEL"
    cure = f"Use `load({base!r})` and `load_adapter({str(adapter)!r})`."
    if not os.path.isabs(name):
        cure = f"Run `hf download {name}` for its weights. {cure}"
    return UserError(f"{name} holds an adapter, not a model. {cure}")
