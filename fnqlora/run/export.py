"""`fnqlora export`."""

import torch

from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapter import save_adapter
from fnqlora.io.merge import save_merged
from fnqlora.run import answers, display
from fnqlora.run.commands import ExportCommand
from fnqlora.run.trained import open_run


def export(command: ExportCommand) -> None:
    files.require_empty(command.to, "--to")
    trained = open_run(command, None, torch.device("cpu"), "float32")
    if command.format == "peft":
        save_adapter(command.to, trained.model, trained.lora, trained.tokenizer)
        display.say(f"The adapter is in {command.to}")
        return
    model, weights = trained.with_weights()
    if weights is None:
        raise UserError(f"{command.run} ran on random weights, so there is nothing to merge into. Use --format peft.")
    if model.unties:
        display.say("The adapter makes the tied head and embedding differ, so the merged model has both.")
    save_merged(
        command.to,
        model,
        weights,
        trained.lora,
        trained.tokenizer,
        dequantized=command.base == "dequantized",
        dtype=None if command.dtype == "auto" else getattr(torch, command.dtype),
        stop=answers.stop_tokens(model, trained.tokenizer, trained.chat),
    )
    display.say(f"The merged model is in {command.to}")
