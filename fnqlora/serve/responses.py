"""What a request's tokens come to, whole or as a stream, in the shapes of the two endpoints."""

import abc
import itertools
import json
import secrets
import time
from collections.abc import AsyncIterator
from typing import Any, ClassVar, NamedTuple

from fnqlora.core.generation.sequence import Logprob
from fnqlora.data.replies import Reply
from fnqlora.serve.refusal import Refusal
from fnqlora.serve.scheduler import Ticket

Json = dict[str, Any]
_IMPOSSIBLE = -9999.0  # as OpenAI writes a log-probability that JSON has no number for
_NOTHING = Reply("", "", [])


class Part(NamedTuple):
    """Of one prompt's reply: all of it, or what is new."""

    number: int
    reply: Reply
    logprobs: list[tuple[int, Logprob]] | None  # by token
    offset: int  # the characters before it
    finish_reason: str | None


class Response(abc.ABC):
    prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._spelling = ticket, ticket.served.spelling
        self._head = {"id": f"{self.prefix}-{secrets.token_hex(12)}", "created": int(time.time())}
        self._head["model"] = ticket.served.name
        self._sent = [(_NOTHING, 0)] * len(ticket.tasks)  # with its count of tokens

    async def whole(self) -> Json:
        while not all(self._ticket.finished):
            await self._ticket.news()
        choices = [self._choice(self._new_part(number), False) for number in range(len(self._sent))]
        return self._head | {"object": self.whole_object, "choices": choices, "usage": self._usage()}

    async def chunks(self, with_usage: bool) -> AsyncIterator[Json]:
        """A client that reads slowly gets several tokens in one."""
        head, ticket = (
            self._head | {"object": self.chunk_object} | ({"usage": None} if with_usage else {}),
            self._ticket,
        )
        for choice in self._opening():
            yield head | {"choices": [choice]}
        unfinished = set(range(len(self._sent)))
        while unfinished:
            await ticket.news()
            for part in [self._new_part(i) for i in sorted(unfinished) if ticket.counts[i] > self._sent[i][1]]:
                if any(part.reply) or part.logprobs:
                    yield head | {"choices": [self._choice(part._replace(finish_reason=None), True)]}
                if part.finish_reason:
                    unfinished.remove(part.number)
                    yield head | {"choices": [self._choice(part._replace(reply=_NOTHING, logprobs=None), True)]}
        if with_usage:
            yield head | {"choices": [], "usage": self._usage()}

    @abc.abstractmethod
    def _choice(self, part: Part, streams: bool) -> Json: ...

    def _opening(self) -> list[Json]:
        return []

    def _new_part(self, number: int) -> Part:
        """Calls come whole, at the end."""
        task, count, finished = self._ticket.tasks[number], self._ticket.counts[number], self._ticket.finished[number]
        if finished and task.constraint and (fault := task.constraint.fault):
            raise Refusal(400, f"The JSON schema cannot be enforced: {fault}.", "response_format")
        tokens, (sent, first) = task.sequence.new[:count], self._sent[number]
        reply = task.read(tokens, not finished)
        new = Reply(
            reply.content[len(sent.content) :], reply.reasoning[len(sent.reasoning) :], reply.tool_calls * finished
        )
        self._sent[number] = Reply(sent.content + new.content, sent.reasoning + new.reasoning, []), count

        logprobs = None
        if task.sequence.alternatives is not None:
            pairs = zip(tokens[first:], task.sequence.logprobs[first:count], strict=True)
            logprobs = [pair for pair in pairs if pair[0] not in self._ticket.served.replies.stop]
        reason = "length" if not task.stops(tokens) else "tool_calls" if reply.tool_calls else "stop"
        offset = len(self._spelling.text(tokens[:first])) if logprobs else 0
        return Part(number, new, logprobs, offset, reason if finished else None)

    def _usage(self) -> Json:
        asked, said = sum(len(task.sequence.prompt) for task in self._ticket.tasks), sum(self._ticket.counts)
        return {"prompt_tokens": asked, "completion_tokens": said, "total_tokens": asked + said}


class ChatResponse(Response):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _opening(self) -> list[Json]:
        return [{"index": 0, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}]

    def _choice(self, part: Part, streams: bool) -> Json:
        content, reasoning, calls = part.reply
        message: Json = {} if streams else {"role": "assistant", "content": None if calls else ""}
        message |= {"content": content} if content else {}
        message |= {"reasoning_content": reasoning, "reasoning": reasoning} if reasoning else {}  # Clients know either.
        if calls:
            message["tool_calls"] = [_call(call) | ({"index": i} if streams else {}) for i, call in enumerate(calls)]
        logprobs = None if part.logprobs is None else {"content": list(itertools.starmap(self._entry, part.logprobs))}
        name = "delta" if streams else "message"
        return {"index": part.number, name: message, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _entry(self, token: int, logprob: Logprob) -> Json:
        return self._token(token, logprob.value) | {"top_logprobs": [self._token(*each) for each in logprob.likeliest]}

    def _token(self, token: int, value: float) -> Json:
        return {"token": self._spelling.text([token]), "logprob": _finite(value), "bytes": self._spelling.bytes(token)}


class TextResponse(Response):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def _choice(self, part: Part, streams: bool) -> Json:
        logprobs = None
        if part.logprobs is not None:
            texts = [self._spelling.text([token]) for token, _ in part.logprobs]
            logprobs = {
                "tokens": texts,
                "token_logprobs": [_finite(logprob.value) for _, logprob in part.logprobs],
                "top_logprobs": [self._by_text(logprob.likeliest) for _, logprob in part.logprobs],
                "text_offset": list(itertools.accumulate(map(len, texts), initial=part.offset))[:-1],
            }
        return {
            "index": part.number,
            "text": part.reply.content,
            "logprobs": logprobs,
            "finish_reason": part.finish_reason,
        }

    def _by_text(self, likeliest: list[tuple[int, float]]) -> dict[str, float]:
        """Parts of characters would all read alike, and so are spelled as bytes."""

        def name(token: int) -> str:
            text = self._spelling.text([token])
            return "bytes:" + "".join(f"\\x{x:02x}" for x in self._spelling.bytes(token)) if "\ufffd" in text else text

        return {name(token): _finite(value) for token, value in likeliest}


def _call(call: Json) -> Json:
    function = {
        "name": call["function"]["name"],
        "arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False),
    }
    return {"id": secrets.token_hex(5)[:9], "type": "function", "function": function}  # Mistral's templates need 9.


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE
