"""Playing episodes in one running batch. One that waits for its tools keeps its cache, and the others go on."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent import futures

import numpy as np
import torch

from fnqlora.core import keys
from fnqlora.core.generation import running, sequence
from fnqlora.core.generation.running import RunningBatch
from fnqlora.core.generation.sampling import Sampling
from fnqlora.data import template
from fnqlora.data.replies.results import ResultWriter
from fnqlora.data.rows import BadRow, DataRow
from fnqlora.evaluate.agent import affinity, threads, tools
from fnqlora.evaluate.agent.agent import Limits
from fnqlora.evaluate.agent.episode import Episode, Turn
from fnqlora.evaluate.agent.tools import Result
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.policy import Policy
from fnqlora.models.base import Base

_STEPS_BETWEEN = 8  # Results are taken in only so often, so that several share a pass.
_GRACE = 0.02  # seconds that a new call is waited for then, so that quick tools give every run the same batches
_LEAST_ROOM = 64  # tokens for a turn's results, if so many are left
_MALFORMED = tools.failure("tool", "The call is malformed.")

Watch = Callable[[Episode, list[int], bool], None]  # takes the tokens of a reply so far, and whether those are all


class Player:
    def __init__(self, replies: ReplyFormat, limits: Limits) -> None:
        self.replies, self.limits = replies, limits
        self._template = template.settled(replies.tokenizer)

    def play(
        self, policy: Policy, episodes: Sequence[Episode], sampling: Sampling, max_new_tokens: int,
        watch: Watch = lambda *_: None, finished: Callable[[], None] = lambda: None,
    ) -> None:  # fmt: skip
        """Each to its end, in `max_new_tokens` for all its replies. With a sharded base every rank makes the call."""

        def in_batch(batch: RunningBatch) -> None:
            _Playing(self, policy, batch, sampling, max_new_tokens, watch, finished).all(episodes)

        running.run(*policy[:3], self.replies.stop, in_batch, policy.reserve)

    def writer(self, episode: Episode) -> ResultWriter:
        return ResultWriter(dataclasses.replace(self._template, keywords=episode.row.keywords or {}), self.replies.stop)


@dataclasses.dataclass
class _Playing:
    player: Player
    policy: Policy
    batch: RunningBatch
    sampling: Sampling
    max_new_tokens: int
    watch: Watch
    finished: Callable[[], None]

    def __post_init__(self) -> None:
        self._episodes: dict[int, Episode] = {}  # by number, as the two below
        self._sequences: dict[int, sequence.Sequence] = {}
        self._calling: dict[int, futures.Future[list[Result]]] = {}
        self._new_calls: list[futures.Future[list[Result]]] = []

    def all(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            self._episodes[episode.number] = episode
            self._add(episode)
        for step in itertools.count(1):
            advanced = self.batch.advance(self._on_token)
            if not advanced and not self._any_rank(bool(self._calling or self.batch.waiting)):
                return
            if not advanced:  # Not for long, as another rank's results may have come.
                futures.wait(self._calling.values(), _GRACE, futures.FIRST_COMPLETED)
            if not advanced or step % _STEPS_BETWEEN == 0:
                self._take_results()

    def _any_rank(self, value: bool) -> bool:
        base = self.policy.base
        return bool(base.ranks.all_reduce_max(value)) if isinstance(base, Base) and base.sharded else value

    def _add(self, episode: Episode) -> None:
        """Its next reply. Each has a key of its own, and the first is what it would be without tools."""
        key, prompt = self.sampling.key, np.array(episode.last_prompt)
        key = keys.fold_in(key, -len(episode.turns)) if episode.turns and key is not None else key
        self._sequences[episode.number] = following = sequence.Sequence(
            episode.number,
            prompt,
            int(min(self._new_tokens_left(episode), self._context - len(prompt))),
            dataclasses.replace(self.sampling, key=key),
            images=episode.images,
            pauses=True,
            follows=self._sequences.get(episode.number),
            inserted=self._result_tokens_left(episode),
        )
        self.batch.add(following)

    def _on_token(self, number: int, tokens: list[int], is_last: bool) -> None:
        episode, replies = self._episodes[number], self.player.replies
        self.watch(episode, tokens, is_last)
        if not is_last:
            return
        episode.last_reply = tokens
        if tokens[-1] not in replies.stop or not (episode.tools and replies.parser):
            self._end(episode, cut_off=tokens[-1] not in replies.stop)
            return
        reply = replies.parse(episode.last_prompt, tokens, episode.schemas)
        calls = [call["function"] for call in reply.tool_calls]
        malformed = replies.parser.before_a_broken_call(reply.content) != reply.content
        may_go_on = len(episode.turns) < self.player.limits.max_turns and len(tokens) < self._new_tokens_left(episode)
        if (calls or malformed) and may_go_on:
            self._start(episode, calls, malformed)
        else:
            self._end(episode, cut_off=bool(calls or malformed))

    def _start(self, episode: Episode, calls: list[DataRow], malformed: bool) -> None:
        """An episode's calls run in order."""
        toolbox, limits = episode.tools or {}, self.player.limits
        functions = [toolbox[call["name"]].function for call in calls if call["name"] in toolbox]
        here = limits.tool_threads == "off" or any(map(affinity.needs_the_main_thread, functions))

        def answer() -> list[Result]:
            results = [tools.call(toolbox, call, limits.tool_timeout, here) for call in calls]
            return [*results, _MALFORMED] if malformed else results

        self._calling[episode.number] = future = threads.done(answer()) if here else threads.start(answer)
        self._new_calls.append(future)

    def _take_results(self) -> None:
        """Where a pass's bits depend on its other rows, a run repeats only if it waits for every tool."""
        futures.wait(self._new_calls, None if torch.are_deterministic_algorithms_enabled() else _GRACE)
        self._new_calls = []
        for number in [number for number, future in self._calling.items() if future.done()]:
            self._go_on(self._episodes[number], self._calling.pop(number).result())

    def _go_on(self, episode: Episode, results: list[Result]) -> None:
        episode.calls += len(results)
        episode.failures += sum(result.failed for result in results)
        left = self._result_tokens_left(episode)
        room = min(max(left // 2, min(left, _LEAST_ROOM)), self._context - len(episode.prompt + episode.tokens) - 1)
        try:
            fitted = self.player.writer(episode).fitted([each.message for each in results], episode.schemas, int(room))
        except BadRow:  # The template refuses what the model called.
            fitted = None
        if fitted is None:
            self._end(episode, cut_off=True)
            return
        messages, inserted = fitted
        shown = [result._replace(content=each["content"]) for result, each in zip(results, messages, strict=True)]
        episode.cut_results += sum(before != after for before, after in zip(results, shown, strict=True))
        episode.turns.append(Turn(episode.last_reply, shown, inserted))
        self._add(episode)

    def _end(self, episode: Episode, cut_off: bool) -> None:
        episode.cut_off = cut_off
        self.batch.cancel(self._sequences.pop(episode.number))
        self.finished()

    def _new_tokens_left(self, episode: Episode) -> int:
        return self.max_new_tokens - sum(len(turn.reply) for turn in episode.turns)

    def _result_tokens_left(self, episode: Episode) -> int:
        used = sum(len(turn.inserted) for turn in episode.turns)
        return self.player.limits.max_result_tokens - used if episode.tools else 0

    @functools.cached_property
    def _context(self) -> float:
        return self.policy.model.context or math.inf
