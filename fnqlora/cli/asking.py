"""What generate, chat and eval share: from flags to a prompt, a way to decode and labels, and showing a reply."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from fnqlora import settings
from fnqlora.cli import values
from fnqlora.cli.flags.inference import DecodingFlags
from fnqlora.cli.flags.training import DataFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation, keys
from fnqlora.data import prompts
from fnqlora.data.images import marks, pictures
from fnqlora.data.messages import Chat, Turn, turn
from fnqlora.data.replies import Reply
from fnqlora.data.rows import BadRow
from fnqlora.errors import UserError
from fnqlora.evaluate import answers, labels
from fnqlora.evaluate.schemas import Constraint, Schemas
from fnqlora.models.vision import sight
from fnqlora.models.vision.image import Input
from fnqlora.runs.record import kind_of_rows
from fnqlora.runs.trained import Trained


def sampling(flags: DecodingFlags) -> generation.Sampling:
    greedy = generation.Sampling(repetition_penalty=flags.repetition_penalty)
    drawn: dict[str, Any] = {"temperature": flags.temperature, "top_k": flags.top_k, "top_p": flags.top_p}
    return dataclasses.replace(greedy, key=keys.key(flags.seed), **drawn) if flags.temperature else greedy


def room(flags: DecodingFlags, trained: Trained) -> int:
    return flags.max_new_tokens or prompts.room_for_a_reply(trained.notes)


def user_turn(trained: Trained, text: str, images: Sequence[Path]) -> Turn:
    if images:
        sight.check(trained.model)
    try:
        return marks.with_pictures(turn("user", text), [pictures.at(path) for path in images])
    except BadRow as fault:
        raise UserError(f"The prompt cannot be built: {fault}") from None


def prompt(trained: Trained, prompter: prompts.Prompter, turns: list[Turn], tools: Any = None) -> Input:
    try:
        return prompter.input_of(trained.filled(Chat(turns, tools)))
    except BadRow as fault:
        cure = " Leave the system turn out." if "system" in str(fault) else ""
        raise UserError(f"The prompt cannot be built: {str(fault).partition(' Pass `')[0]}{cure}") from None


def choices(given: tuple[str, ...], trained: Trained, replies: answers.ReplyFormat) -> labels.Labels:
    if not replies.is_chat:
        raise UserError("--choices are scored as replies, and this model has no chat template. Leave them out.")
    texts = _training_labels(trained, replies) if given == ("auto",) else [text.strip() for text in given]
    return labels.Labels(list(dict.fromkeys(texts)), replies)


def _training_labels(trained: Trained, replies: answers.ReplyFormat) -> list[str]:
    """If the run has not recorded them, its data may still tell."""
    saved = trained.record
    found = (saved and saved.labels) or trained.notes.get("labels")
    if not found and saved and not saved.from_python:
        flags = dataclasses.replace(settings.from_json(DataFlags, saved.settings["data"]), template=None)
        reading = trained.tokenizer, saved.settings["seed"], kind_of_rows(trained.notes), CONSOLE
        dataset, _ = values.datasets(flags, *reading, keep_rows=True)
        found = dataset.fingerprint == saved.fixed["data"] and labels.find(dataset, replies).labels
    if not found:
        raise UserError(
            f"--choices auto finds no labels in {trained.run.path}. They are a run's training replies, if those are "
            f"at most {labels.MOST:,} different texts of up to {labels.LONGEST} characters. List them instead."
        )
    return found


def schema(path: Path, replies: answers.ReplyFormat, size: int) -> Callable[[list[int]], Constraint]:
    try:
        return Schemas(replies, size).compile(json.loads(path.read_bytes()))
    except (OSError, ValueError, RecursionError) as error:
        cause = error if isinstance(error, UserError) else f"It cannot be read as JSON: {error}"
        raise UserError(f"--json-schema is {path}. {cause}") from None


class Stream:
    """Shows a reply as it grows: reasoning on the standard error, and the rest on the standard output."""

    def __init__(self, replies: answers.ReplyFormat, prompt: list[int], tools: Any) -> None:
        self._replies, self._prompt, self._tools = replies, prompt, tools
        self._thought = self._said = ""
        self.reply, self.is_cut_off = Reply("", "", []), False

    def __call__(self, index: int, tokens: list[int], finished: bool) -> None:
        self.reply = reply = self._replies.parse(self._prompt, tokens, self._tools, partial=not finished)
        self.is_cut_off = tokens[-1] not in self._replies.stop
        text = answers.as_text(reply) if finished else reply.content
        CONSOLE.write_aside(reply.reasoning[len(self._thought) :])
        if reply.reasoning and not self._said and (text or finished):
            CONSOLE.write_aside("\n\n")
        CONSOLE.write(text[len(self._said) :] + "\n" * finished)
        self._thought, self._said = max(self._thought, reply.reasoning, key=len), max(self._said, text, key=len)
