"""`fnqlora generate`."""

import dataclasses
from typing import Any

from fnqlora.cli import predict, values
from fnqlora.cli.flags.inference import GenerateFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation, keys
from fnqlora.core.checks import check_length
from fnqlora.data import prompts
from fnqlora.data.column_templates import PLACEHOLDER
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import BadRow
from fnqlora.errors import UserError
from fnqlora.runs.trained import Trained
from fnqlora.train import answers


def main(flags: GenerateFlags) -> None:
    trained = values.trained(flags)
    if flags.system and not trained.chat:
        raise UserError("This adapter was trained without a chat template. Leave --system out.")
    room = flags.max_new_tokens or prompts.room_for_a_reply(trained.notes)
    prompter = trained.prompter(flags.system)
    sampling = generation.Sampling(repetition_penalty=flags.repetition_penalty)
    if flags.temperature:
        drawn: dict[str, Any] = {"temperature": flags.temperature, "top_k": flags.top_k, "top_p": flags.top_p}
        sampling = dataclasses.replace(sampling, key=keys.key(flags.seed), **drawn)
    if flags.prompt is None:
        predict.main(flags, trained, prompter, sampling, room)
        return

    if not (prompt := _tokens(trained, prompter, _user_turn(trained, flags.prompt), flags.system)):
        raise UserError("--prompt is empty. Pass some text for the model to continue.")
    check_length(trained.model, len(prompt), "Shorten --prompt.")
    model, base = trained.open_base()
    replies = answers.ReplyFormat.of(model, trained.tokenizer, trained.chat)
    for title, lora in [("Base", None), ("Adapter", trained.lora)] if flags.compare else [("", trained.lora)]:
        weights, request = base.read(CONSOLE), (0, prompt, room)
        CONSOLE.write(title and f"--- {title}\n")
        show = _streaming(replies, prompt, trained.notes.get("tools"))
        generation.decode(model, weights, lora, [request], sampling, replies.stop, show)


def _streaming(replies: answers.ReplyFormat, prompt: list[int], tools: Any) -> generation.Emit:
    """Shows the reply as it grows: reasoning on the standard error, and the rest on the standard output."""
    thought, said = "", ""

    def show(index: int, tokens: list[int], finished: bool) -> None:
        nonlocal thought, said
        reply = replies.parse(prompt, tokens, tools, partial=not finished)
        text = answers.as_text(reply) if finished else reply.content
        CONSOLE.write_aside(reply.reasoning[len(thought) :])
        if reply.reasoning and not said and (text or finished):
            CONSOLE.write_aside("\n\n")
        CONSOLE.write(text[len(said) :] + "\n" * finished)
        thought, said = max(thought, reply.reasoning, key=len), max(said, text, key=len)

    return show


def _user_turn(trained: Trained, text: str) -> str:
    templates = trained.notes.get("prompts", [None])  # None for a source whose rows needed no template
    if len(templates) == 1:
        return text if templates[0] is None else prompts.user_turn(text, templates[0])
    worded = [template for template in templates if template and PLACEHOLDER.sub("", template).strip()]
    if len(worded) == len(templates) and not any(prompts.has_the_form(text, template) for template in worded):
        raise UserError(
            f"The run's prompts were {' or '.join(map(repr, worded))}. Write --prompt in one of those forms."
        )
    return text


def _tokens(trained: Trained, prompter: prompts.Prompter, text: str, system: str | None) -> list[int]:
    try:
        return prompter.of_chat(Chat([turn("user", text)])) if trained.chat else prompter.of_text(text)
    except BadRow as fault:
        cure = " Leave the system turn out." if system else ""
        raise UserError(f"The prompt cannot be built: {str(fault).partition(' Pass `')[0]}{cure}") from None
