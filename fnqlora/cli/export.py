"""`fnqlora export`."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fnqlora.cli import values
from fnqlora.cli.flags.export import GGUF_FLOATS, ExportFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.data import column_templates
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapters import card, writer
from fnqlora.io.export import chat_template, llama_cpp, ollama, serving
from fnqlora.io.export.merge import Target, write_merged
from fnqlora.io.load import hub, loader, tensor_files
from fnqlora.io.load.tokenizer import load_tokenizer, stop_tokens
from fnqlora.runs import export_check
from fnqlora.runs.record import notes_of
from fnqlora.runs.trained import Trained
from fnqlora.train import process

_GGUF = "model.gguf"
_IN_8_BITS = "Training rounded weights and activations to 8 bits, so a few answers may differ."


class _Merged(NamedTuple):
    stop: list[int]
    words: list[int]  # the tokens that the user added
    prompt: tuple[str, list[int]] | None  # that the check built
    lines: list[str]  # for the user


def main(flags: ExportFlags) -> None:
    if flags.format == "gguf" and "images" in notes_of(flags.run):
        raise UserError(
            f"{flags.run} was trained on images, and this GGUF file would have no vision tower. Pass --format merged, "
            "and convert that with llama.cpp's convert_hf_to_gguf.py, once as it is and once with --mmproj."
        )
    tools = llama_cpp.find(flags.llama_cpp, _gguf_type(flags)) if flags.format == "gguf" else None
    trained = values.trained(flags)
    with process.exiting_on_sigterm(), files.new_folder(flags.to) as folder:
        if tools:
            lines = [f"{_GGUF} and its Modelfile are in {flags.to}", *_to_gguf(flags, trained, tools, folder)]
        elif flags.format == "merged":
            dtype = None if flags.dtype == "auto" else getattr(torch, flags.dtype)
            lines = [f"The merged model is in {flags.to}", *_merge(flags, trained, folder, dtype).lines]
        else:
            lines = [f"The adapter is in {flags.to}", *_to_peft(trained, folder)]
        if trained.sees and not export_check.has_the_image_settings(folder, trained):
            given = trained.notes["data"]["processor_kwargs"]
            lines += [f"This model's processor overrides its saved settings. Pass it {given} in each call."]
    CONSOLE.show(*lines, *_about_prompts(trained.notes))


def _to_peft(trained: Trained, folder: Path) -> list[str]:
    model, lora = writer.with_one_rank(trained.model, trained.lora)
    stop = stop_tokens(model, trained.tokenizer, trained.chat)
    tokenizer = serving.served_tokenizer(trained.tokenizer, trained.notes)
    tokenizer = serving.with_words(tokenizer, serving.added_words(model, trained.tokenizer, stop))
    writer.write_adapter(
        folder, model, lora, tokenizer, {"quantize": None, "dtype": None, "stop": stop} | trained.notes
    )
    files.write_json(folder / hub.GENERATION_CONFIG, serving.generation_config({}, stop, trained.notes))
    modules = export_check.check_adapter(folder, trained)
    export_check.check_prompt(folder, trained)
    lines = [f"Checked: read back, its {modules} modules give the same outputs as the trained ones."]
    if trained.notes.get("quantize") not in (None, "none"):
        lines += [
            "It was trained over a quantised base, so over other weights some answers differ. See --format merged."
        ]
    if os.path.isabs(model.name):
        lines += ["Its adapter_config.json names its base by a local path, which others cannot load."]
    return lines


def _merge(flags: ExportFlags, trained: Trained, folder: Path, dtype: torch.dtype | None) -> _Merged:
    model, base = trained.open_base(to_run=False)
    if base.weights is None:
        raise UserError(f"{flags.run} ran on random weights, so there is nothing to merge into. Use --format peft.")
    as_trained, quantize = Target(model, base.weights), trained.notes.get("quantize")
    if quantize is None and model.prequantized is None and flags.base != "dequantized":
        as_trained = _unquantized(as_trained)  # Another program's adapter is for the weights that PEFT would load.
    target = _original(flags, as_trained) if flags.base == "original" or flags.original else as_trained
    if model.unties:
        CONSOLE.say("The adapter makes the tied head and embedding differ, so the merged model has both.")

    stop = stop_tokens(model, trained.tokenizer, trained.chat)
    words = serving.added_words(model, trained.tokenizer, stop)
    write_merged(folder, target, trained.lora, dtype, stop, trained.notes)
    serving.with_words(serving.served_tokenizer(trained.tokenizer, trained.notes), words).save_pretrained(folder)

    CONSOLE.show("Checking the merged model")
    prompt = export_check.check_prompt(folder, trained)
    agreement = export_check.check_merged(folder, trained, as_trained, target)
    return _Merged(stop, words, prompt, [_describe_base(as_trained, target, quantize), _describe(agreement)])


def _unquantized(target: Target) -> Target:
    return target._replace(model=dataclasses.replace(target.model, quantize="none"))


def _original(flags: ExportFlags, as_trained: Target) -> Target:
    """The base's unquantised weights. For a quantised checkpoint, they are another model's."""
    model = as_trained.model
    if model.prequantized is None:
        if flags.original:
            raise UserError(f"--original is for a quantised checkpoint, and {model.name} is none. Leave it out.")
        return as_trained if as_trained.kind == "original" else _unquantized(as_trained)

    source = files.read_notes(as_trained.weights.folder).get("source", {})
    cure = "Pass the unquantised model with --original, or merge into the quantised values with --base dequantized."
    if not (flags.original or source):
        raise UserError(f"{model.name} is a quantised checkpoint that does not name its original. {cure}")
    try:
        name = hub.canonical(flags.original or source["model"])
        revision = source["revision"] if name == source.get("model") else None
        original = Target(*loader.open_instead(model, name, revision))
    except UserError as error:
        raise UserError(f"The original of {model.name} cannot be opened. {cure}\n{error}") from error
    if original.model.prequantized is not None or source.get("fingerprint") not in (None, original.model.fingerprint):
        raise UserError(f"The weights of {name} are not those that {model.name} was made from. {cure}")
    return _unquantized(original)


def _gguf_type(flags: ExportFlags) -> str:
    return flags.gguf_type or next((kind for kind, dtype in GGUF_FLOATS.items() if dtype == flags.dtype), "f16")


def _to_gguf(flags: ExportFlags, trained: Trained, tools: llama_cpp.Tools, folder: Path) -> list[str]:
    """The merge is rounded to the file's own dtype, so that the converter, which rounds to nearest, need not."""
    import gguf  # Only this format needs it.

    from fnqlora.io.export import gguf_check, gguf_tokenizer

    dtype = GGUF_FLOATS.get(tools.type, "float16") if flags.dtype == "auto" else flags.dtype
    with files.staging(folder.parent, flags.to) as source:
        merged = _merge(flags, trained, source, getattr(torch, dtype))
        (source / card.NAME).unlink()  # The converter would copy its header into the file.
        tokenizer = load_tokenizer(source)
        gguf_tokenizer.prepare(source, tokenizer, trained.chat)
        CONSOLE.show(f"Converting to {tools.type} with {tools.converter}")
        name = gguf_tokenizer.model_name(files.real_path(flags.to).name, tokenizer)
        llama_cpp.convert(tools, source, folder / _GGUF, name, trained.model.config)

        file = gguf.GGUFReader(folder / _GGUF, "r+")
        gguf_tokenizer.correct(file, tokenizer, merged.words)
        file.data.flush()
        gguf_check.check_tokenizer(file, tokenizer, trained.chat)
        blocks = len(trained.model.skeleton.blocks)
        count, difference = gguf_check.check_matrices(file, tensor_files.contents(source), blocks)

    stops = [text for token in merged.stop if (text := trained.tokenizer.decode([token]))]
    modelfile = ollama.modelfile(_GGUF, trained.prompter() if trained.chat else None, trained.notes, stops)
    (folder / "Modelfile").write_text(modelfile, "utf-8")
    (folder / card.NAME).write_text(
        card.text("gguf", trained.model, trained.notes, f"Its type is {tools.type}."), "utf-8"
    )

    lines = [
        *merged.lines,
        f"The GGUF file has that model's tokens, and {count} of its matrices to within {difference:.2%}.",
    ]
    if tools.tokenizer and merged.prompt and _tokenizes_alike(tools.tokenizer, folder, merged.prompt, trained.chat):
        lines += ["llama.cpp gives a prompt the same tokens."]
    if tools.type not in GGUF_FLOATS:
        lines += [f"{tools.type} rounds the weights again, which changes some answers. Compare them with f16's."]
    return lines


def _tokenizes_alike(program: Path, folder: Path, prompt: tuple[str, list[int]], chat: bool) -> bool:
    """If not, it warns. The fault may be that of the llama.cpp at hand, and not of the file."""
    text, expected = prompt
    try:
        same = llama_cpp.tokenize(program, folder / _GGUF, text, add_bos=not chat) == expected
    except UserError as error:
        CONSOLE.warn(f"The file's tokens could not be tried in llama.cpp. {error}")
        return False
    if not same:
        CONSOLE.warn(f"{program} splits a prompt into other tokens than in training, so answers may differ. Update it.")
    return same


def _describe(agreement: export_check.Agreement) -> str:
    line = (
        f"Checked: the merged model predicts the trained one's next token at {agreement.same} of {agreement.tokens} "
        f"places, with a KL divergence of {agreement.kl:.2g} nats."
    )
    return line if agreement.kept is None else f"{line} Its weights hold {agreement.kept:.0%} of the update."


def _describe_base(as_trained: Target, target: Target, quantize: str | None) -> str:
    base = "the checkpoint's quantised values" if target.model.prequantized is not None else f"the {target.kind} one"
    if quantize is None:
        return f"Its base is {base}. The adapter does not say how the base was stored in training."
    if quantize == "int8" or (target is as_trained and target.model.matmul == "int8"):
        return f"Its base is {base}. {_IN_8_BITS}"
    if target is as_trained:
        return f"Its base is {base}, as in training."
    return f"Its base is {base}, where training had a quantised one, so some answers differ from fnqlora generate's."


def _about_prompts(notes: dict[str, Any]) -> list[str]:
    """What the export makes public, and what a caller still has to do."""
    prompt = chat_template.prompt_template(notes)
    held = {"system turn": notes.get("system"), "tools": notes.get("tools"), "--data.prompt": prompt}
    names = [name for name, value in held.items() if value]
    lines = [f"Its chat template holds the run's {' and '.join(names)}, for all who get a copy."] if names else []
    if len(column_templates.placeholders(prompt)) > 1:
        lines += [f"Its prompts have several columns. Pass a user's turn in the form {prompt!r}."]
    if len(notes.get("prompts", ())) > 1:
        forms = " or ".join(repr(each) for each in notes["prompts"] if each)
        lines += [f"The run's sources differ in their prompts, so a user's turn is used as it is. Some had {forms}."]
    return lines
