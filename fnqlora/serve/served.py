"""One model of a server: from a request to the sequences that answer it."""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fnqlora import devices
from fnqlora.core.generation import limits
from fnqlora.core.generation.sequence import Sequence
from fnqlora.data import messages, prompts
from fnqlora.data.images import columns, marks
from fnqlora.data.messages import Chat, Turn
from fnqlora.data.replies import Reply, stops
from fnqlora.data.rows import BadRow, as_row
from fnqlora.errors import UserError
from fnqlora.evaluate.answers import ReplyFormat, as_text
from fnqlora.evaluate.schemas import Constraint, Schemas
from fnqlora.models import families
from fnqlora.models.vision import sight
from fnqlora.models.vision.image import Image
from fnqlora.runs.trained import Trained
from fnqlora.serve.protocol import ChatRequest, Common, CompletionRequest
from fnqlora.serve.refusal import Refusal
from fnqlora.serve.spelling import Spelling

_CHAT_TOKENS, _COMPLETION_TOKENS = 2048, 16  # of a reply, by default. The second is OpenAI's.
_LEAST_CONTEXT = 4096  # that is served even if the cache has to pass its budget
_CHARACTERS = 32  # for each token of the context. A longer text is refused without being tokenised.
_MOST_IMAGES = 32
_ECHOED = ("refusal", "annotations", "audio", "parsed")  # Clients send a reply back with these.


class Task(NamedTuple):
    """What one prompt asks for."""

    sequence: Sequence
    read: Callable[[list[int], bool], Reply]  # from its tokens so far, and whether more are to come
    stops: Callable[[list[int]], bool]  # whether those end at a stop, and not for lack of room
    constraint: Constraint | None


class Served:
    def __init__(self, name: str, trained: Trained, system: str | None, share: float) -> None:
        """`trained` has the model whose base was opened. `share` is its part of the cache's memory."""
        self.name, self.trained, self.share = name, trained, share
        model, tokenizer = trained.model, trained.tokenizer
        budget = max(_LEAST_CONTEXT, int(share * limits.cell_budget(model, devices.total_memory(model.device))))
        self.context = min(model.context or budget, budget)
        self.replies = ReplyFormat.of(model, tokenizer, trained.can_chat)
        self._prompter = trained.prompter(system)
        self.sees = self._prompter.processor.exists and not families.why_blind(model.skeleton.config)
        self.spelling = Spelling(self._prompter.vocabulary)
        self._schemas = Schemas(self.replies, model.vocab_size)

    def chat(self, request: ChatRequest) -> list[Task]:
        if not self.trained.can_chat:
            raise Refusal(400, f"{self.name} has no chat template. Use /v1/completions.", "model")
        if request.top_logprobs is not None and not request.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        if len({request.max_tokens, request.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ. Pass one.", "max_tokens")
        try:
            chat = self._read_chat(request)
            texts = [each.message | {"images": None} for each in chat.turns], chat.tools, chat.keywords
            self._refuse_a_long_text(json.dumps(texts, ensure_ascii=False), "messages")
            prompt, images = self._prompter.input_of(self.trained.filled(chat))
        except (BadRow, UserError) as fault:
            raise Refusal(400, str(fault).partition(" Pass `")[0], "messages") from None

        tools = self.trained.notes.get("tools") if chat.tools is None else chat.tools
        usual = max(_CHAT_TOKENS, prompts.room_for_a_reply(self.trained.notes))
        room = self._room(prompt, request.max_completion_tokens or request.max_tokens, usual, "messages")
        alternatives = (request.top_logprobs or 0) if request.logprobs else None
        prefill, last = self.replies.parse(prompt, []).content, request.messages[-1].get("content")
        begun = len(prefill) + (len(last) - len(last.rstrip()) if prefill and isinstance(last, str) else 0)

        def read(tokens: list[int], partial: bool) -> Reply:
            reply = self.replies.parse(prompt, tokens, tools, partial, request.stop)
            reply = reply._replace(content=reply.content[begun:])
            if request.tool_choice == "none":  # A call that it makes all the same is text.
                return Reply(reply.content if partial else as_text(reply), reply.reasoning, [])
            return reply if request.parallel_tool_calls else reply._replace(tool_calls=reply.tool_calls[:1])

        return [self._task(request, 0, prompt, room, alternatives, read, images)]

    def completion(self, request: CompletionRequest) -> list[Task]:
        def read(tokens: list[int], partial: bool) -> Reply:
            said = [token for token in tokens if token not in self.replies.stop]
            return Reply(stops.before(self.spelling.text(said), request.stop, partial), "", [])

        tasks = []
        for number, given in enumerate(request.prompt):
            if isinstance(given, str):
                self._refuse_a_long_text(given, "prompt")
            prompt = self._prompter.of_text(given) if isinstance(given, str) else given
            if not prompt or not all(0 <= token < self.trained.model.vocab_size for token in prompt):
                raise Refusal(400, "A prompt is empty, or has a token that the model lacks.", "prompt")
            room = self._room(prompt, request.max_tokens, _COMPLETION_TOKENS, "prompt")
            tasks.append(self._task(request, number, prompt, room, request.logprobs, read))
        return tasks

    def _read_chat(self, request: ChatRequest) -> Chat:
        given = [{name: x for name, x in each.items() if name not in _ECHOED} for each in request.messages]
        row = as_row({"messages": given, "tools": request.tools})
        turns, tools = self._with_images(messages.read_turns(row, "messages")), messages.read_tools(row)
        if unread := [
            fields.name(name) for fields, name, _ in row.unread() if name not in ("index", "parsed_arguments")
        ]:
            raise Refusal(400, f"{unread[0]} is not supported. Leave it out.", "messages", "unsupported_parameter")
        if any(tool["function"].get("strict") for tool in tools or ()):
            raise Refusal(400, "A tool's arguments are not held to its schema. Leave strict out.", "tools")
        if request.tool_choice == "none":
            return Chat(turns, [], request.chat_template_kwargs)
        if tools and request.response_format.wanted is not None:
            raise Refusal(400, "A reply that fits response_format can call no tool. Pass one of them.", "tools")
        if tools and not self._prompter.shows_tools:
            raise Refusal(400, f"The chat template of {self.name} has no place for tools. Leave them out.", "tools")
        return Chat(turns, tools if request.tools is None else tools or [], request.chat_template_kwargs)

    def _with_images(self, turns: list[Turn]) -> list[Turn]:
        """Only data URLs: a client must reach neither this machine's files nor its network."""
        if count := sum(len(each.message.get("images", ())) for each in turns):
            sight.check(self.trained.model)
        if count > _MOST_IMAGES:
            raise BadRow(f"The request has {count:,} images, over the limit of {_MOST_IMAGES}. Send fewer.")
        return marks.in_chat(Chat(turns), columns.NONE, None).turns

    def _task(
        self, request: Common, number: int, prompt: list[int], room: int, alternatives: int | None,
        read: Callable[[list[int], bool], Reply], images: tuple[Image, ...] = (),
    ) -> Task:  # fmt: skip
        constraint = None
        if (schema := request.response_format.wanted) is not None:
            if request.stop:
                raise Refusal(400, "A stop would cut the JSON of response_format short. Pass one of them.", "stop")
            try:
                constraint = self._schemas.compile(schema, as_a_reply=isinstance(request, ChatRequest))(prompt)
            except UserError as error:
                raise Refusal(400, str(error), "response_format") from None
        ends = stops.reached(request.stop, self.spelling.text)
        sequence = Sequence(number, np.array(prompt), room, request.sampling, constraint, ends, alternatives, images)
        return Task(sequence, read, lambda new: new[-1] in self.replies.stop or bool(ends and ends(new)), constraint)

    def _refuse_a_long_text(self, text: str, param: str) -> None:
        if len(text) > _CHARACTERS * self.context:
            raise self._too_long(f"{len(text):,} characters", param)

    def _room(self, prompt: list[int], asked: int | None, usual: int, param: str) -> int:
        if len(prompt) + (asked or 1) > self.context:
            raise self._too_long(f"{len(prompt):,} tokens" + (f" and asks for {asked:,} more" if asked else ""), param)
        return asked or min(usual, self.context - len(prompt))

    def _too_long(self, size: str, param: str) -> Refusal:
        message = f"This model's maximum context length is {self.context} tokens. The prompt has {size}. Shorten it."
        return Refusal(400, message, param, "context_length_exceeded")
