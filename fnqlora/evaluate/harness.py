"""lm-evaluation-harness over our own engine. Texts are tokenised and cut as by its `hf` back end."""

import contextlib
import functools
import itertools
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval import utils
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager

from fnqlora.console import Console
from fnqlora.core import continuations, generation, keys
from fnqlora.data.replies import stops
from fnqlora.errors import UserError, first_line
from fnqlora.evaluate.policy import Policy

_CONTEXT = 2048  # of a model that names none
_AT_ONCE = 256  # texts that are scored between two steps of the bar
_RESAMPLES = 1000  # for the standard error of a figure that is no mean
_OF_SAMPLING = ("temperature", "top_k", "top_p")
Results = dict[str, dict[str, dict[str, float | None]]]  # by task and metric, the value and its standard error


class Tasks:
    """Their data is read at once, so that a wrong name costs no loading of weights."""

    def __init__(self, given: Sequence[str], limit: int | None, shots: int | None) -> None:
        logging.getLogger("lm_eval").setLevel(logging.ERROR)
        paths = [Path(name).expanduser() for name in given]
        local = [path for path in paths if path.suffix in (".yaml", ".yml")]
        if missing := [path for path in local if not path.is_file()]:
            raise UserError(f"`tasks` names {missing[0]}, which is no file. Check the path.")
        self._limit, self._shots = limit, shots
        self._manager = TaskManager(include_defaults=len(local) < len(paths))  # whose index takes seconds
        self._names = [str(path) if path in local else name for name, path in zip(given, paths, strict=True)]
        for name in (name for name, path in zip(given, paths, strict=True) if path not in local):
            if name not in self._manager.all_tasks:
                raise UserError(
                    f"`tasks` names {name!r}, which is no task. Pass a .yaml file, or see: lm-eval ls tasks"
                )
        try:
            loaded = self._manager.load(self._names)["tasks"]
        except Exception as error:  # A task is a program, and downloads its data.
            raise UserError(f"The data of `tasks` cannot be loaded: {first_line(error)}") from error
        if unsafe := [name for name, task in loaded.items() if getattr(task, "UNSAFE_CODE", False)]:
            raise UserError(f"The task {unsafe[0]} runs code that the model writes. Use lm-eval in a sandbox for that.")

    def run(self, policy: Policy, tokenizer: Any, console: Console) -> Results:
        options = {"limit": self._limit, "num_fewshot": self._shots, "task_manager": self._manager}
        with contextlib.redirect_stdout(sys.stderr):  # It prints as it goes.
            engine = _Engine(policy, tokenizer, console)
            found = lm_eval.simple_evaluate(engine, tasks=self._names, bootstrap_iters=_RESAMPLES, **options)
        return {task: by_metric for task, row in found["results"].items() if (by_metric := _by_metric(row))}


def _by_metric(row: dict[str, Any]) -> dict[str, dict[str, float | None]]:
    """The harness has keys such as "acc,none" and "acc_stderr,none", of which the second part is a filter."""

    def number(key: str) -> float | None:
        return float(row[key]) if isinstance(row.get(key), int | float | np.number) else None

    keyed = (key for key in row if "," in key and "_stderr," not in key and number(key) is not None)
    return {
        key.removesuffix(",none"): {"value": number(key), "stderr": number(key.replace(",", "_stderr,", 1))}
        for key in keyed
    }


class _Engine(TemplateLM):
    def __init__(self, policy: Policy, tokenizer: Any, console: Console) -> None:
        super().__init__()
        self.tokenizer, self._policy, self._console = tokenizer, policy, console
        self._context = policy.model.context or _CONTEXT

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = not string.startswith(self.tokenizer.decode(self.prefix_token_id))
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = True) -> list[tuple[float, bool]]:
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._score([(context, continuation) for _, context, continuation in requests])

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = True) -> list[float]:
        def windows(text: str) -> list[tuple[list[int], list[int]]]:
            rolling = utils.get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._context, 1)
            return list(map(utils.make_disjoint_window, rolling))

        by_text = [windows(request.args[0]) for request in requests]
        scores = iter(self._score(list(itertools.chain.from_iterable(by_text))))
        return [sum(logprob for logprob, _ in itertools.islice(scores, len(each))) for each in by_text]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = True) -> list[str]:
        by_settings: dict[str, list[int]] = {}
        for number, request in enumerate(requests):
            by_settings.setdefault(repr(request.args[1]), []).append(number)
        texts: dict[int, str] = {}
        with self._console.counting("Generating", len(requests)) as advance:
            for numbers in by_settings.values():
                prompts = {number: requests[number].args[0] for number in numbers}
                texts |= self._generate(prompts, dict(normalize_gen_kwargs(requests[numbers[0]].args[1])), advance)
        return [texts[number] for number in range(len(requests))]

    def _generate(
        self, prompts: dict[int, str], settings: dict[str, Any], advance: Callable[[], None]
    ) -> dict[int, str]:
        until, room = list(filter(None, settings.pop("until"))), settings.pop("max_gen_toks")
        drawn = {name: value for name in _OF_SAMPLING if (value := settings.pop(name, None))}
        drawn = drawn | {"key": keys.key(0)} if settings.pop("do_sample") else {}
        sampling = generation.Sampling(repetition_penalty=settings.pop("repetition_penalty", 1.0), **drawn)
        if settings.pop("num_beams", 1) != 1 or settings:
            raise UserError(f"A task generates with {min(settings, default='num_beams')}, which is not supported.")
        if room >= self._context:
            raise UserError(f"A task generates {room:,} tokens, and the model's context is {self._context:,}.")

        decode = functools.partial(self.tokenizer.decode, clean_up_tokenization_spaces=False)
        ends, stop = stops.reached(until, decode), [self.eot_token_id, *self._policy.model.stop_tokens]
        requests = (
            generation.Request(
                number, (self.tok_encode(text) or [self.prefix_token_id])[room - self._context :], room, ends=ends
            )
            for number, text in prompts.items()
        )
        found = generation.complete(*self._policy[:3], requests, sampling, stop, advance)
        return {number: stops.before(decode(x, skip_special_tokens=True), until) for number, x in found.items()}

    def _score(self, pairs: list[tuple[list[int], list[int]]]) -> list[tuple[float, bool]]:
        """In the order of their tokens, so that those with one context are neighbours."""
        if too_long := [len(continuation) for _, continuation in pairs if len(continuation) > self._context]:
            raise UserError(f"A task scores {too_long[0]:,} tokens, and the model's context is {self._context:,}.")
        order = sorted((i for i, (_, continuation) in enumerate(pairs) if continuation), key=pairs.__getitem__)
        scores = dict.fromkeys(range(len(pairs)), (0.0, True))
        with self._console.counting("Scoring", len(order)) as advance:
            for part in (order[start : start + _AT_ONCE] for start in range(0, len(order), _AT_ONCE)):
                sequences = [(np.concatenate(pairs[i])[-self._context - 1 :], len(pairs[i][1])) for i in part]
                scores.update(zip(part, continuations.score(*self._policy[:3], sequences), strict=True))
                advance(len(part))
        return list(scores.values())
