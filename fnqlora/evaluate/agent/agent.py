"""What a model may call, and within which limits."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora import user_code
from fnqlora.data import template
from fnqlora.data.dataset import KeptRow
from fnqlora.data.prompts import Prompter
from fnqlora.data.replies.results import ResultWriter
from fnqlora.data.rows import BadRow, DataRow
from fnqlora.errors import UserError
from fnqlora.evaluate import rewards
from fnqlora.evaluate.agent import environments, tools
from fnqlora.evaluate.agent.environments import Environment
from fnqlora.evaluate.agent.tools import Tool, Toolbox
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.rewards import Reward

_SHORTEST_RESULT = 16  # tokens


class Limits(NamedTuple):
    """Of an episode."""

    max_turns: int
    max_result_tokens: int
    tool_timeout: float
    tool_threads: str


@dataclasses.dataclass(frozen=True, eq=False)
class Agent:
    tools: tuple[Tool, ...]
    identities: tuple[str, ...]  # of those, for resuming
    environments: Mapping[str | None, Environment]  # under None if there is just one
    limits: Limits
    section: str = ""  # how the names of its arguments begin

    @property
    def schemas(self) -> list[DataRow]:
        """Of the tools that every episode has."""
        only = self.environments.get(None)
        return [tool.schema for tool in (*self.tools, *(only.tools.values() if only else ()))]

    @property
    def tool_sets(self) -> list[list[Tool]]:
        """What an episode can have, for each kind of environment."""
        return [[*self.tools, *each.tools.values()] for each in self.environments.values()] or [list(self.tools)]

    @property
    def user_functions(self) -> list[Callable[..., Any]]:
        """Those that a call from Python gave."""
        named = [(tool.function, identity) for tool, identity in zip(self.tools, self.identities, strict=True)]
        named += [(method, each.identity) for each in self.environments.values() for method in each.methods.values()]
        return [function for function, identity in named if identity == rewards.A_FUNCTION]

    def rewards(self, role: str) -> tuple[Reward, ...]:
        """The environments' own."""
        by_kind = {each.kind: each.reward(role) for each in self.environments.values()}
        return tuple(filter(None, by_kind.values()))

    def reads_column(self, column: str) -> bool:
        chooses = column == environments.COLUMN and bool(self.environments) and None not in self.environments
        return chooses or any(each.reset.reads_column(column) for each in self.environments.values())

    def check(self, replies: ReplyFormat, rows: Iterable[tuple[str, KeptRow]]) -> None:
        """Whether the template can show the tools, and the rows, each with its place, can begin episodes."""
        if every := [tool for each in self.tool_sets for tool in each]:
            least = _check_template(replies, [every[0].schema]) + _SHORTEST_RESULT
            if self.limits.max_result_tokens < least:
                raise UserError(f"`{self.section}max_result_tokens` has no room for a result. Pass at least {least}.")
        missing = {each: set(each.reset.columns) - {"prompt"} for each in self.environments.values()}
        used = set()
        for place, row in rows:
            environment = self._environment(row, place)
            _offered([*self.tools, *(environment.tools.values() if environment else ())], row, place)
            if environment:
                missing[environment] -= row.columns.keys()
                used.add(environment)
        for environment in (each for each in missing if each in used and missing[each]):
            name = min(missing[environment])
            raise UserError(f"{environment.reset.name} takes {name!r}, which is no column of the data. Add it.")

    def begin(self, row: KeptRow, place: str, seed: int) -> tuple[KeptRow, Toolbox, Any]:
        """The row with the tools and the text of its environment, those tools, and that environment."""
        instance, methods, text = None, list[Tool](), ""
        if environment := self._environment(row, place):
            columns = {"prompt": row.messages} | row.columns
            if None not in self.environments:
                del columns[environments.COLUMN]
            instance, methods, text = environment.start(columns, seed, place)
        offered = _offered([*self.tools, *methods], row, place)
        *earlier, last = row.messages
        messages = [*earlier, last | {"content": last["content"] + text}]
        schemas = [tool.schema for tool in offered.values()] or None
        return row._replace(messages=messages, tools=schemas, as_messages=True), offered, instance

    def _environment(self, row: KeptRow, place: str) -> Environment | None:
        if not self.environments or None in self.environments:
            return self.environments.get(None)
        if not isinstance(name := row.columns.get(environments.COLUMN), str) or name not in self.environments:
            known = ", ".join(map(repr, self.environments))
            raise UserError(f"{place}: field {environments.COLUMN!r} is {name!r:.40}. It must be one of {known}.")
        return self.environments[name]


def resolve(functions: Sequence[Any], environment: Any, limits: Limits, section: str = "") -> Agent | None:
    """From functions or FILE.py:NAME."""
    if not functions and environment is None:
        return None
    found = [_loaded(each, f"{section}tools", callable) for each in functions]
    described = tuple(tools.describe(function, f"{section}tools") for function, _ in found)
    kinds = {}
    if environment is not None:
        factory, identity = _loaded(environment, argument := f"{section}environment", environments.is_a_factory)
        factories = factory if isinstance(factory, Mapping) else {None: factory}
        kinds = {name: Environment(each, identity, argument) for name, each in factories.items()}
    agent = Agent(described, tuple(identity for _, identity in found), kinds, limits, section)
    for each in agent.tool_sets:
        tools.toolbox(each)  # which refuses two of one name
    return agent


def _loaded(given: Any, argument: str, accepts: Callable[[Any], bool]) -> tuple[Any, str]:
    if accepts(given):
        return given, rewards.A_FUNCTION
    path, _, name = os.fspath(given).rpartition(":") if isinstance(given, str | os.PathLike) else ("", "", "")
    if not (path and name):
        raise UserError(f"`{argument}` has {given!r:.80}. Pass FILE.py:NAME, or from Python what that names.")
    return user_code.functions(Path(path).expanduser(), [name], argument, accepts)[0]


def _offered(available: list[Tool], row: KeptRow, place: str) -> Toolbox:
    """A row that lists tools has only those."""
    by_name = tools.toolbox(available)
    listed = [tool["function"]["name"] for tool in row.tools] if row.tools else by_name
    if unknown := [name for name in listed if name not in by_name]:
        raise UserError(
            f"{place}: the row lists the tool {unknown[0]!r}, and no function of that name was given. "
            "Add one, or pass `ignore='tools'`."
        )
    return {name: by_name[name] for name in listed}


def _check_template(replies: ReplyFormat, schemas: list[DataRow]) -> int:
    """Gives the tokens of its markup around a result."""
    found = template.settled(replies.tokenizer)
    try:
        if not (replies.parser and replies.parser.reads_calls and Prompter(replies.tokenizer, False).shows_tools):
            raise BadRow(f"the chat template does not show tools and their calls. {found.cure}")
        result = {"name": schemas[0]["function"]["name"], "content": "a"}
        return len(ResultWriter(found, replies.stop).tokens([result], schemas))
    except BadRow as fault:
        raise UserError(f"Tools cannot be used: {fault}") from None
