"""`fnqlora export`."""

import torch

from fnqlora.cli import values
from fnqlora.cli.flags import ExportFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.errors import UserError
from fnqlora.io import files, hub, load
from fnqlora.io.adapter_writer import write_adapter
from fnqlora.io.merge import save_merged
from fnqlora.io.tokenizer import stop_tokens
from fnqlora.io.weights import Weights
from fnqlora.models.model import Model


def main(flags: ExportFlags) -> None:
    trained = values.trained(flags)
    if flags.format == "peft":
        write_adapter(flags.to, trained.model, trained.lora, trained.tokenizer, {"quantize": None} | trained.notes)
        CONSOLE.show(f"The adapter is in {flags.to}")
        return
    model, base = trained.open_base()
    if base.weights is None:
        raise UserError(f"{flags.run} ran on random weights, so there is nothing to merge into. Use --format peft.")
    weights, about = base.weights, _about_the_base(flags.base, trained.notes.get("quantize"))
    if model.prequantized is not None:
        model, weights, about = _instead_of_quantized(flags, model, weights)
    elif flags.original:
        raise UserError(f"--original is for a quantised checkpoint, and {model.name} is none. Leave it out.")
    if model.unties:
        CONSOLE.say("The adapter makes the tied head and embedding differ, so the merged model has both.")
    save_merged(
        flags.to,
        model,
        weights,
        trained.lora,
        trained.tokenizer,
        dequantized=flags.base == "dequantized" and model.quantize != "none",
        dtype=None if flags.dtype == "auto" else getattr(torch, flags.dtype),
        stop=stop_tokens(model, trained.tokenizer, trained.chat),
    )
    CONSOLE.show(f"The merged model is in {flags.to}", about)


def _instead_of_quantized(flags: ExportFlags, model: Model, weights: Weights) -> tuple[Model, Weights, str]:
    """The weights to merge into, for a base that is a quantised checkpoint, and a word on them."""
    source = files.read_notes(weights.folder).get("source", {})
    if flags.base == "dequantized" or not (flags.original or source):
        other = "--base original" if source else "--original MODEL"
        return model, weights, f"Its base is the checkpoint's quantised values, as in training. {other} avoids them."
    cure = "Pass the unquantised model with --original, or merge into the quantised values with --base dequantized."
    try:
        name = hub.canonical(flags.original or source["model"])
        original, weights = load.open_instead(model, name, source["revision"] if name == source.get("model") else None)
    except UserError as error:
        raise UserError(f"The original of {model.name} cannot be opened. {cure}\n{error}") from error
    if original.prequantized is not None or source.get("fingerprint") not in (None, original.fingerprint):
        raise UserError(f"The weights of {name} are not those that {model.name} was made from. {cure}")
    return original, weights, _about_the_base("original", "a quantised copy of it")


def _about_the_base(base: str, quantize: str | None) -> str:
    if quantize is None:
        return f"Its base is the {base} one. The adapter does not say how the base was stored in training."
    if quantize == "none":
        return "Its base is the original one, which was not quantised in training, so --base has no effect."
    if base == "dequantized":
        return "Its base is the dequantized one, as in training. --base original is free of the quantisation's error."
    return (
        f"Its base is the original one, where training had {quantize}, so some answers may differ from those of "
        "fnqlora generate. --base dequantized reproduces the trained model."
    )
