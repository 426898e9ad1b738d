"""A user's functions as tools: their schemas, and the result of a call, which may be an error."""

import collections
import contextlib
import functools
import inspect
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from fnqlora import user_code
from fnqlora.core.generation.limits import SLOTS
from fnqlora.data.rows import DataRow
from fnqlora.errors import UserError
from fnqlora.evaluate.agent import affinity, threads

_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}
_LONGEST_NAME = 64


class Tool(NamedTuple):
    function: Callable[..., Any]
    schema: DataRow

    @property
    def name(self) -> str:
        return self.schema["function"]["name"]


class Result(NamedTuple):
    name: str
    content: str
    failed: bool = False

    @property
    def message(self) -> DataRow:
        return {"role": "tool", "name": self.name, "content": self.content}

    @property
    def line(self) -> str:
        """For people to read."""
        return f"[{self.name}] {self.content}"


Toolbox = Mapping[str, Tool]


def describe(function: Any, argument: str) -> Tool:
    """As transformers and TRL do. `argument` named it."""
    from transformers.utils import get_json_schema

    if not (inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function)):
        raise UserError(f"`{argument}` has {function!r:.80}. Pass a function, or FILE.py:NAME.")
    try:
        return Tool(function, get_json_schema(function))
    except Exception as error:  # It evaluates the annotations.
        raise UserError(
            f"`{argument}` has the tool {function.__qualname__}, which cannot be described: {str(error).rstrip('.')}. "
            "Give it type hints, and a docstring with a line for each argument under Args:"
        ) from None


def toolbox(tools: Iterable[Tool]) -> Toolbox:
    tools = list(tools)
    if twice := [name for name, count in collections.Counter(tool.name for tool in tools).items() if count > 1]:
        raise UserError(f"Two tools are named {twice[0]!r}, and the model could not tell them apart. Rename one.")
    return {tool.name: tool for tool in tools}


def call(tools: Toolbox, request: DataRow, seconds: float, here: bool = False) -> Result:
    """It raises nothing. `request` has the name and the arguments, as the model wrote them.

    Unless it is to run `here`, a plain tool gets a thread.
    """
    name, arguments = request["name"][:_LONGEST_NAME], request["arguments"]
    if (tool := tools.get(request["name"])) is None:
        return failure(name, f"Tool {name} not found. The tools are: {', '.join(tools)}.")
    if fault := _fault(tool.schema["function"]["parameters"], arguments):
        return failure(name, fault)

    def answer() -> str:
        value = tool.function(**arguments)
        return _as_text(user_code.wait_for(value, seconds) if inspect.isawaitable(value) else value)

    def interrupt() -> None:
        for connection in affinity.connections(tool.function):
            with contextlib.suppress(sqlite3.ProgrammingError):  # It is closed.
                connection.interrupt()

    began = time.monotonic()
    try:
        if inspect.iscoroutinefunction(tool.function):  # Those before it may block the event loop, each for its time.
            return Result(name, threads.on_another_thread(answer, SLOTS * seconds))
        run = functools.partial(threads.on_this_thread, interrupt=interrupt) if here else threads.on_another_thread
        return Result(name, run(answer, seconds))
    except (Exception, SystemExit, threads.TimedOut) as error:
        if isinstance(error, threads.TimedOut | TimeoutError) and time.monotonic() - began >= seconds:
            return failure(name, f"Tool {name} timed out after {seconds:g} seconds.")
        return failure(name, _message(error))


def _message(error: BaseException) -> str:
    with contextlib.suppress(Exception):  # Its class is the user's.
        return str(error) or type(error).__name__
    return type(error).__name__


def failure(name: str, cause: str) -> Result:
    """In TRL's form."""
    return Result(name, _as_text({"error": cause}), failed=True)


def _fault(parameters: DataRow, arguments: DataRow) -> str | None:
    properties = parameters.get("properties", {})
    if unknown := [name for name in arguments if name not in properties]:
        return f"There is no argument {unknown[0]}. The arguments are: {', '.join(properties) or 'none'}."
    if missing := [name for name in parameters.get("required", ()) if name not in arguments]:
        return f"The argument {missing[0]} is missing."
    for name, value in arguments.items():
        if not _fits(value, schema := properties[name]):
            return f"The argument {name} must be {schema.get('enum') or schema.get('type')}."
    return None


def _fits(value: Any, schema: DataRow) -> bool:
    """By its outermost type. transformers calls whatever it does not know an object."""
    kinds = schema.get("type", "object")
    kinds = [kinds] if isinstance(kinds, str) else kinds
    if value is None and schema.get("nullable"):
        return True
    if "enum" in schema:
        return value in schema["enum"]
    if "object" in kinds or not all(kind in _TYPES for kind in kinds):
        return True
    return any(isinstance(value, _TYPES[kind]) and isinstance(value, bool) == (kind == "boolean") for kind in kinds)  # type: ignore[arg-type]


def text_of_parts(value: Any) -> str | None:
    """If it is a message's content as a list of parts."""
    if not (isinstance(value, list) and value and all(map(_is_a_part, value))):
        return None
    if any(part["type"] == "image" for part in value):
        raise ValueError("It returned an image, and only text can be shown. Return text.")
    return "".join(part["text"] for part in value)


def _is_a_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image") and value["type"] in value


def _as_text(value: Any) -> str:
    text = text_of_parts(value)
    return (str(value) if text is None else text).encode(errors="replace").decode()
