"""`fnqlora chat`."""

import contextlib
import importlib
import math
import os
import sys
from pathlib import Path

from fnqlora.cli import asking, values
from fnqlora.cli.flags.inference import ChatFlags
from fnqlora.cli.sessions import Session, ToolSession
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation
from fnqlora.data.images import pictures
from fnqlora.data.messages import Chat, Turn
from fnqlora.data.prompts import Prompter
from fnqlora.data.rows import SURROGATE, BadRow
from fnqlora.errors import UserError
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.policy import Policy
from fnqlora.models.vision import sight
from fnqlora.models.vision.image import Input
from fnqlora.runs.trained import Trained

_HELP = (
    "/reset forgets the conversation, and /exit or Ctrl-D leaves. Ctrl-C stops a reply. End a line in \\ to go on.\n"
    "/image FILE shows a picture in your next turn, which may be an empty line."
)
_LEAST_ROOM = 1024  # tokens for a reply, by default


def main(flags: ChatFlags) -> None:
    trained = values.trained(flags)
    if not trained.can_chat:
        raise UserError(f"{flags.run} has no chat template. Have it continue a text with fnqlora generate.")
    agent = values.agent(flags, trained)
    prompter, sampling = trained.prompter(flags.system), asking.sampling(flags)
    room = flags.max_new_tokens or max(_LEAST_ROOM, asking.room(flags, trained))
    model, unread = trained.open_base()
    replies = ReplyFormat.of(model, trained.tokenizer, chat=True)
    session = _session(agent, trained, replies, flags.seed)
    policy = Policy(model, unread.read(CONSOLE), trained.lora)
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):  # It gives `input` editing and history. Windows' console has its own.
            importlib.import_module("readline").parse_and_bind("set enable-bracketed-paste on")
        CONSOLE.show(_HELP)

    history: list[Turn] = []
    images: list[Path] = []  # for the next turn
    answered = 0
    while (text := _read()) is not None and text not in ("/exit", "/quit"):
        if text in ("/reset", "/clear"):
            history, images = [], []
            session = _session(agent, trained, replies, flags.seed + answered)
        elif text == "/help":
            CONSOLE.show(_HELP)
        elif text.partition(" ")[0] == "/image":
            images += _image(trained, prompter, text.removeprefix("/image"))
        elif text or images:
            try:
                shown, images = images, []
                asked = asking.user_turn(trained, text if history else text + session.opening, shown)
                kept, (prompt, seen) = _fitting(trained, prompter, Chat([*history, asked], session.schemas), room)
                left = min(room, (model.context or math.inf) - len(prompt))
                said = session.answer(policy, generation.Request(answered, prompt, int(left), images=seen), sampling)
            except UserError as error:
                CONSOLE.warn(str(error))
            except KeyboardInterrupt:
                if not sys.stdin.isatty():
                    raise
                CONSOLE.show("", "(Stopped, and left out of the conversation.)")
            else:
                history, answered = [*kept, *(Turn(message, False) for message in said)], answered + 1


def _session(agent: Agent | None, trained: Trained, replies: ReplyFormat, seed: int) -> Session | ToolSession:
    return ToolSession(agent, replies, seed) if agent else Session(replies, trained.notes.get("tools"))


def _read() -> str | None:
    """The user's next turn, or None if there is none."""
    lines: list[str] = []
    try:
        while not lines or lines[-1].endswith("\\"):
            lines.append(input(("... " if lines else "\n> ") * sys.stdin.isatty()))
    except EOFError:
        CONSOLE.write("\n" * sys.stdin.isatty())
        if not lines:
            return None
    except KeyboardInterrupt:
        if not sys.stdin.isatty():
            raise
        return ""
    return "\n".join(line.removesuffix("\\") for line in lines).strip()


def _image(trained: Trained, prompter: Prompter, name: str) -> list[Path]:
    """If it can be seen. A terminal quotes a file that is dropped on it."""
    path = Path(os.path.expanduser(name.strip().strip("'\"")))
    try:
        sight.check(trained.model)
        prompter.processor.measure(pictures.at(path))
    except (BadRow, UserError) as fault:
        CONSOLE.warn(str(fault) if name.strip() else "Write /image and the path of a picture.")
        return []
    return [path]


def _fitting(trained: Trained, prompter: Prompter, chat: Chat, room: int) -> tuple[list[Turn], Input]:
    """The latest exchanges that leave room for a reply, and their prompt."""
    turns = chat.turns
    if SURROGATE.search(turns[-1].message["content"]):
        raise UserError("That holds a broken character. Set the terminal to UTF-8.")
    context = trained.model.context or math.inf
    for first in (number for number, turn in enumerate(turns) if turn.message["role"] == "user"):
        prompt = asking.prompt(trained, prompter, turns[first:], chat.tools)
        if (length := len(prompt.tokens)) + min(room, context / 4) <= context:
            break
    if length >= context:
        raise UserError(f"That makes {length:,} tokens, and the model's context is {context:,}. Shorten it.")
    if first:
        CONSOLE.warn("The conversation is over the model's context, so its beginning is forgotten.")
    return turns[first:], prompt
