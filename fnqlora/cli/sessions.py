"""How one conversation in `fnqlora chat` is answered: with tools, or without."""

from fnqlora.cli import asking
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation
from fnqlora.data.dataset import KeptRow
from fnqlora.data.rows import DataRow
from fnqlora.errors import UserError
from fnqlora.evaluate.agent.agent import Agent
from fnqlora.evaluate.agent.episode import Episode
from fnqlora.evaluate.agent.playing import Player
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.policy import Policy

_PLACE = "The chat"


class Session:
    """Calls are shown, and left unanswered."""

    opening = ""  # which the user's first turn ends in

    def __init__(self, replies: ReplyFormat, schemas: list[DataRow] | None) -> None:
        self._replies, self.schemas = replies, schemas

    def answer(self, policy: Policy, request: generation.Request, sampling: generation.Sampling) -> list[DataRow]:
        stream = asking.Stream(self._replies, request.prompt, self.schemas)
        generation.decode(*policy[:3], [request], sampling, self._replies.stop, stream)
        return [stream.reply.message]


class ToolSession:
    """An environment is reset here, with no columns, and lasts as long as the conversation."""

    def __init__(self, agent: Agent, replies: ReplyFormat, seed: int) -> None:
        if agent.environments and None not in agent.environments:
            raise UserError("--environment names several, and a chat has no row to choose by. Name one of them.")
        row = KeptRow([{"role": "user", "content": ""}], None, True, None, {}, 0, _PLACE)
        agent.check(replies, [(_PLACE, row)])
        self._row, self._tools, self._environment = agent.begin(row, _PLACE, seed % 2**64)
        self._player = Player(replies, agent.limits)
        self.schemas = self._row.tools or []
        self.opening: str = self._row.messages[0]["content"]

    def answer(self, policy: Policy, request: generation.Request, sampling: generation.Sampling) -> list[DataRow]:
        """The messages of all its turns, which are shown as they come."""
        episode = Episode(request.number, self._row, request.prompt, request.images, self._tools, self._environment)
        streams: list[asking.Stream] = []

        def show(_: Episode, tokens: list[int], finished: bool) -> None:
            if len(streams) == len(episode.turns):
                for result in episode.turns[-1].results if streams else ():
                    CONSOLE.show(result.line)
                streams.append(asking.Stream(self._player.replies, episode.last_prompt, self.schemas))
            streams[-1](0, tokens, finished)

        self._player.play(policy, [episode], sampling, request.max_new_tokens, show)
        if episode.cut_off and streams[-1].reply.tool_calls:
            CONSOLE.warn("That call was not answered. Raise --max-turns, --max-new-tokens or --max-result-tokens.")
        answered = zip(streams, episode.turns, strict=False)
        messages = [x for stream, turn in answered for x in (stream.reply.message, *(y.message for y in turn.results))]
        return [*messages, streams[-1].reply._replace(tool_calls=[]).message]
