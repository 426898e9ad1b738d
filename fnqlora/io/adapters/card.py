"""An export's model card. It is public, so it holds no local path and no text of the data."""

import json
import os
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import yaml

from fnqlora.io import files
from fnqlora.models.model import Model

NAME = "README.md"
ExportFormat = Literal["peft", "merged", "gguf"]
_MARK = "<!-- written by fnqlora -->"
_WHAT = {"peft": "A LoRA adapter for {}.", "merged": "{} with a LoRA adapter merged in."}
_WHAT["gguf"] = "{} with a LoRA adapter merged in, as a GGUF file."
_USE = {
    "peft": "peft.AutoPeftModelForCausalLM.from_pretrained(FOLDER_OR_REPOSITORY)",
    "merged": "transformers.AutoModelForCausalLM.from_pretrained(FOLDER_OR_REPOSITORY)",
    "gguf": "llama-server --model model.gguf --jinja\nollama create NAME --file Modelfile",
}
_USE_WITH_IMAGES = {
    "peft": "peft.PeftModel.from_pretrained(transformers.AutoModelForImageTextToText.from_pretrained(BASE), FOLDER)",
    "merged": "transformers.AutoModelForImageTextToText.from_pretrained(FOLDER)",
}
_PROCESSOR = "transformers.AutoProcessor.from_pretrained(FOLDER)"
_MERGE = "Serve what `fnqlora export FOLDER --format merged --to NEW` writes."
_VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that it takes as its limit
_VLLM_GREEDY = """--override-generation-config '{"temperature": 0}'"""


def public_base(model: Model) -> tuple[str | None, str | None]:
    """The base's hub id and commit, if it has them. For a quantised copy, they are its source's."""
    source = files.read_notes(Path(model.name)).get("source", {}) if os.path.isabs(model.name) else {}
    name, revision = source.get("model", model.name), source.get("revision", model.revision)
    return (None, None) if os.path.isabs(name) or "/" not in name else (name, revision)


def is_ours(path: Path) -> bool:
    return _MARK.encode() in path.read_bytes()


def text(kind: ExportFormat, model: Model, notes: dict[str, Any], remark: str = "") -> str:
    name, revision = public_base(model)
    about = {"base_model": name, "base_model_relation": "adapter" if kind == "peft" else "finetune"} if name else {}
    library = {"peft": "peft", "merged": "transformers", "gguf": "gguf"}[kind]
    sees = "images" in notes
    use = f"{_USE_WITH_IMAGES[kind]}\n{_PROCESSOR}" if sees else _USE[kind]
    task = "image-text-to-text" if sees else "text-generation"
    header = about | {"library_name": library, "pipeline_tag": task, "tags": ["fnqlora", "lora"]}
    base = _code(name) if name else f"a local {_code(model.config.model_type)} model, {_code(Path(model.name).name)}"
    what = _WHAT[kind].format(base + (f" at the revision {_code(revision)}" if revision else ""))
    warning = "**It was trained on random weights, and is of no use.**" if notes.get("random_weights") else ""
    training = notes.get("training") or {"settings": {"lora.rank": model.lora.rank, "quantize": notes.get("quantize")}}
    paragraphs = [
        f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n{_MARK}",
        " ".join(filter(None, [what[0].upper() + what[1:], remark, warning, "The base's licence applies."])),
        f"```{'sh' if kind == 'gguf' else 'python'}\n{use}\n```",
        *(_serving_an_adapter(model, notes) if kind == "peft" else ()),
        *([f"```sh\nvllm serve FOLDER_OR_REPOSITORY {_VLLM_GREEDY}\n```"] if kind == "merged" else ()),
        "## Held-out result",
        *_held_out(training, kind),
        "## Settings",
        _table("Setting", "Value", {"steps": training.get("step"), **training["settings"]}),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _serving_an_adapter(model: Model, notes: dict[str, Any]) -> Iterator[str]:
    if stop := notes.get("stop"):
        decoding = f"do_sample=False, repetition_penalty=1.0, eos_token_id={stop}"
        yield f"PEFT decodes with the base's settings. To decode as fnqlora does, pass {_code(decoding)} to `generate`."
    yield "## Which base gives the trained model"
    yield _trained_base(model, notes.get("quantize"))
    yield "## In vLLM"
    if model.lora.dora or model.trained_rows:
        yield f"vLLM's adapters cannot have {'DoRA' if model.lora.dora else 'trained rows of a table'}. {_MERGE}"
    elif model.tower_targets:
        yield f"vLLM adapts a vision tower in only some models. {_MERGE}"
    elif model.lora.rank_pattern or model.lora.alpha_pattern:
        yield "vLLM would scale its modules alike. `fnqlora export FOLDER --to NEW` writes a form that allows that."
    elif model.lora.rank > _VLLM_RANKS[-1]:
        yield f"Its rank is beyond vLLM's limit. {_MERGE}"
    else:
        command = " \\\n  ".join(_vllm_command(model, notes))
        yield f"```sh\n{command}\n```"


def _trained_base(model: Model, quantize: str | None) -> str:
    if quantize is None:
        return "The adapter does not say how its base was stored in training."
    if model.prequantized is not None and quantize != "int8":
        stored = "a quantised checkpoint, as it is stored"
    elif quantize == "none":
        return "The base as it is published: it was not quantised in training."
    else:
        stored = f"the base's weights in {'NF4' if quantize == 'nf4' else quantize}"
    return (
        f"It was trained over {stored}. Over other weights, such as the unquantised ones, some answers differ. "
        "`fnqlora generate FOLDER` runs the trained model, and "
        "`fnqlora export FOLDER --format merged --to NEW` writes it."
    )


def _vllm_command(model: Model, notes: dict[str, Any]) -> Iterator[str]:
    name, revision = public_base(model)
    yield f"vllm serve {shlex.quote(name or 'BASE')}" + (f" --revision {shlex.quote(revision)}" if revision else "")
    yield f"--enable-lora --max-lora-rank {min(rank for rank in _VLLM_RANKS if rank >= model.lora.rank)}"
    if model.skeleton.experts.keys() & model.targets:  # PEFT stores all of a layer's experts as one tensor.
        module = json.dumps({"name": "tuned", "path": "FOLDER", "is_3d_lora_weight": True})
        yield f"--enable-mixed-moe-lora-format --lora-modules {shlex.quote(module)}"
    else:
        yield "--lora-modules tuned=FOLDER"
    if notes.get("chat"):
        yield "--chat-template FOLDER/chat_template.jinja"
    yield f"--generation-config vllm {_VLLM_GREEDY}"


def _held_out(training: dict[str, Any], kind: ExportFormat) -> Iterator[str]:
    name, scores = next(iter(training.get("held_out", {}).items()), ("", []))
    if not scores:
        yield "None was recorded."
        return
    yield _table("Step", f"Held-out {name}", {step: value and f"{value:.4f}" for step, value in scores})
    if kind != "peft":
        yield "That was measured in training, before the adapter was merged."


def _table(left: str, right: str, rows: dict[Any, Any]) -> str:
    cells = (f"| {_code(name)} | {_code(value)} |" for name, value in rows.items() if value is not None)
    return "\n".join([f"| {left} | {right} |", "| --- | --- |", *cells])


def _code(value: Any) -> str:
    """Markdown takes it as text, inside a table too."""
    plain = value if isinstance(value, str) else json.dumps(value)
    return "`" + " ".join(plain.replace("`", "'").replace("|", "\\|").split()) + "`"
