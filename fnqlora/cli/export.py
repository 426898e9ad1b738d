"""`fnqlora export`."""

import copy
import os
from pathlib import Path
from typing import Any

import torch

from fnqlora.cli import values
from fnqlora.cli.flags.export import ExportFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.data import prompts
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapters import card
from fnqlora.io.adapters.writer import write_adapter
from fnqlora.io.export import llama_cpp, ollama
from fnqlora.io.export.merge import save_merged
from fnqlora.io.load import hub, loader
from fnqlora.io.load.tokenizer import stop_tokens
from fnqlora.io.load.weights import Weights
from fnqlora.models.model import Model
from fnqlora.runs.trained import Trained
from fnqlora.train import process

_IN_8_BITS = "Training rounded weights and activations to 8 bits, so a few answers may differ."
_GGUF = "model.gguf"


def main(flags: ExportFlags) -> None:
    tools = llama_cpp.find(flags.llama_cpp, flags.gguf_type or "q8_0") if flags.format == "gguf" else None
    trained = values.trained(flags)
    if tools:
        _to_gguf(flags, trained, tools)
    elif flags.format == "peft":
        write_adapter(flags.to, trained.model, trained.lora, trained.tokenizer, {"quantize": None} | trained.notes)
        CONSOLE.show(f"The adapter is in {flags.to}", *_privacy_notes(trained, files.NOTES))
        if os.path.isabs(trained.model.name):
            CONSOLE.show("Its adapter_config.json names its base by a local path, which others cannot load.")
    else:
        about = _merge(flags, trained, flags.to, trained.tokenizer)
        CONSOLE.show(f"The merged model is in {flags.to}", about)


def _merge(flags: ExportFlags, trained: Trained, to: Path, tokenizer: Any) -> str:
    """Returns a word on what the adapter was merged into."""
    model, base = trained.open_base(to_run=False)
    if base.weights is None:
        raise UserError(f"{flags.run} ran on random weights, so there is nothing to merge into. Use --format peft.")
    weights, about = base.weights, _describe_base(flags.base, trained.notes.get("quantize"))
    if model.prequantized is not None:
        model, weights, about = _merge_target(flags, model, weights)
    elif flags.original:
        raise UserError(f"--original is for a quantised checkpoint, and {model.name} is none. Leave it out.")
    if model.unties:
        CONSOLE.say("The adapter makes the tied head and embedding differ, so the merged model has both.")
    save_merged(
        to,
        model,
        weights,
        trained.lora,
        tokenizer,
        dequantized=flags.base == "dequantized" and model.quantize != "none",
        dtype=None if flags.dtype == "auto" else getattr(torch, flags.dtype),
        stop=stop_tokens(model, trained.tokenizer, trained.chat),
        notes=trained.notes,
    )
    return about


def _to_gguf(flags: ExportFlags, trained: Trained, tools: llama_cpp.Tools) -> None:
    with process.exiting_on_sigterm(), files.staging(flags.to.parent, flags.to) as scratch:
        merged, folder = scratch / "merged", scratch / "gguf"
        about = _merge(flags, trained, merged, _tokenizer_for_gguf(trained))
        (merged / card.NAME).unlink()  # The converter would copy its header into the file.
        CONSOLE.show(f"Converting to {tools.type} with {tools.converter}")
        folder.mkdir()
        llama_cpp.convert(tools, merged, folder / _GGUF, flags.to.resolve().name, trained.model.config)

        ends = files.read_json(merged / hub.GENERATION_CONFIG)["eos_token_id"]
        stops = [text for token in ends if (text := trained.tokenizer.decode([token]))]
        prompter, remark = trained.prompter() if trained.chat else None, f"Its type is {tools.type}."
        (folder / "Modelfile").write_text(ollama.modelfile(_GGUF, prompter, stops), "utf-8")
        (folder / card.NAME).write_text(card.text("gguf", trained.model, trained.notes, remark), "utf-8")
        files.publish(folder, flags.to)
    CONSOLE.show(f"{_GGUF} and its Modelfile are in {flags.to}", about, *_privacy_notes(trained, "Modelfile"))
    if tools.type.startswith("q4"):
        CONSOLE.show(
            "Rounding to 4 bits can undo much of what a small adapter learned. Compare its answers with q8_0's."
        )


def _tokenizer_for_gguf(trained: Trained) -> Any:
    """llama.cpp stops at EOS, and at some other tokens that it knows by name. So EOS becomes the end of a turn."""
    tokenizer = copy.deepcopy(trained.tokenizer)
    if trained.chat and "eos_token" not in str(tokenizer.chat_template):
        for token in prompts.end_of_turn(tokenizer):
            tokenizer.eos_token = tokenizer.convert_ids_to_tokens(token)
    return tokenizer


def _privacy_notes(trained: Trained, file: str) -> list[str]:
    common = trained.notes.get("system") or trained.notes.get("tools")
    return [f"Its {file} holds the system turn or the tools that all the training data had."] if common else []


def _merge_target(flags: ExportFlags, model: Model, weights: Weights) -> tuple[Model, Weights, str]:
    """The weights to merge into, for a base that is a quantised checkpoint, and a word on them."""
    source = files.read_notes(weights.folder).get("source", {})
    if flags.base == "dequantized" or not (flags.original or source):
        other = "--base original" if source else "--original MODEL"
        about = f"Its base is the checkpoint's quantised values, as in training. {other} avoids them."
        return model, weights, f"{about} {_IN_8_BITS}" if model.quantize == "int8" else about
    cure = "Pass the unquantised model with --original, or merge into the quantised values with --base dequantized."
    try:
        name = hub.canonical(flags.original or source["model"])
        revision = source["revision"] if name == source.get("model") else None
        original, weights = loader.open_instead(model, name, revision)
    except UserError as error:
        raise UserError(f"The original of {model.name} cannot be opened. {cure}\n{error}") from error
    if original.prequantized is not None or source.get("fingerprint") not in (None, original.fingerprint):
        raise UserError(f"The weights of {name} are not those that {model.name} was made from. {cure}")
    if model.quantize == "int8":
        return original, weights, f"Its base is the original one, of which training had a quantised copy. {_IN_8_BITS}"
    return original, weights, _describe_base("original", "a quantised copy of it")


def _describe_base(base: str, quantize: str | None) -> str:
    if quantize is None:
        return f"Its base is the {base} one. The adapter does not say how the base was stored in training."
    if quantize == "none":
        return "Its base is the original one, which was not quantised in training, so --base has no effect."
    if quantize == "int8":
        return f"Its base is the {base} one. {_IN_8_BITS}"
    if base == "dequantized":
        return "Its base is the dequantized one, as in training. --base original is free of the quantisation's error."
    return (
        f"Its base is the original one, where training had {quantize}, so some answers may differ from those of "
        "fnqlora generate. --base dequantized reproduces the trained model."
    )
