"""`fnqlora export`."""

import torch

from fnqlora.cli.flags import ExportFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.errors import UserError
from fnqlora.io.adapter import save_adapter
from fnqlora.io.merge import save_merged
from fnqlora.runs.run import Run
from fnqlora.runs.trained import open_run
from fnqlora.train import answers


def main(flags: ExportFlags) -> None:
    if flags.to.exists() and (not flags.to.is_dir() or any(flags.to.iterdir())):
        raise UserError(f"{flags.to} exists and is not empty, and is never overwritten. Pass another --to.")
    trained = open_run(Run(flags.run, CONSOLE), flags.step, flags.model, None, start(), "float32")
    if flags.format == "peft":
        save_adapter(flags.to, trained.model, trained.lora, trained.tokenizer)
        CONSOLE.show(f"The adapter is in {flags.to}")
        return
    model, base = trained.open_base()
    if base.weights is None:
        raise UserError(f"{flags.run} ran on random weights, so there is nothing to merge into. Use --format peft.")
    if model.unties:
        CONSOLE.say("The adapter makes the tied head and embedding differ, so the merged model has both.")
    save_merged(
        flags.to,
        model,
        base.weights,
        trained.lora,
        trained.tokenizer,
        dequantized=flags.base == "dequantized",
        dtype=None if flags.dtype == "auto" else getattr(torch, flags.dtype),
        stop=answers.stop_tokens(model, trained.tokenizer, trained.chat),
    )
    CONSOLE.show(f"The merged model is in {flags.to}")
