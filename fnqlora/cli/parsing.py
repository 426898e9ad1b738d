"""From words to flags. Those left out come from `--config`, then from the run that is resumed, then from defaults."""

import argparse
import contextlib
import dataclasses
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import tyro

from fnqlora import settings
from fnqlora.cli import config_file, hints, inheritance, plain_values
from fnqlora.cli.flags import COMMANDS
from fnqlora.cli.flags.inference import EvalFlags, RunFlags
from fnqlora.cli.flags.training import RECORDS, TrainFlags
from fnqlora.cli.spelling import as_flags
from fnqlora.console import Console
from fnqlora.data import loading
from fnqlora.data.config import DataConfig
from fnqlora.data.recognition import USUAL_CAPTIONS
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError, warn
from fnqlora.runs import record, sweeps
from fnqlora.runs.sweeps import AXES

R = TypeVar("R", bound=RunFlags)
_LONGEST_COMPLAINT = 4000
_ADDING = {"image", "data.image", "data.ignore", "data.extras", "add_tokens", "metric", "choices", "tasks"}
_ADDING |= {"grpo.tools", "tools"}


class BadFlags(Exception):
    """With tyro's own complaint."""


def parse(command: str, words: Sequence[str]) -> Any:
    kind = COMMANDS[command]
    if {"-h", "--help"} & set(words):  # with the true defaults, and no text from a file
        return _tyro(command, words)
    words = _joined(words)
    if issubclass(kind, TrainFlags):
        return _layered(command, words)
    flags = _tyro(command, words)
    if not isinstance(flags, RunFlags):
        return flags
    flags = with_the_winner(flags)
    if isinstance(flags, EvalFlags) and not flags.tasks and (trained_with := record.notes_of(flags.run).get("data")):
        return dataclasses.replace(flags, data=_with_run_defaults(words, flags, trained_with))
    return flags


def with_the_winner(flags: R) -> R:
    """In the place of a sweep's folder, at the step that it was ranked by."""
    if (found := sweeps.ranked_runs(flags.run)) is None:
        return flags
    (first, *others), ranked_by = found
    left_out = sum(other.step is None for other in others)
    of_some = f" Of its runs, {left_out} diverged or did not finish." * bool(left_out)
    Console().write_aside(f"Using the sweep's winner, {flags.run / first.name}.{of_some}\n")
    step = ranked_by if flags.step is None else flags.step
    return dataclasses.replace(flags, run=flags.run / first.name, step=step)


def _joined(words: Sequence[str]) -> list[str]:
    """A flag that is given again replaces its value, but for those that can only be meant to add."""
    groups: list[list[str]] = [[]]
    for word in words:
        if word.startswith("--"):
            groups.append([])
        groups[-1].append(word)
    first: dict[str, list[str]] = {}
    for group in filter(None, groups):
        if (name := _name(group[0])) in _ADDING and group[0].startswith("--"):
            group[:1] = group[0].split("=", 1)
            if first.setdefault(name, group) is not group:
                first[name] += group[1:]
                group.clear()
    return [word for group in groups for word in group]


def _with_run_defaults(words: Sequence[str], flags: EvalFlags, trained_with: dict[str, Any]) -> DataConfig:
    """With the run's data settings as the defaults. Its templates are among them, if the rows can fill them."""

    def parse_over(defaults: dict[str, Any]) -> DataConfig:
        return _tyro("eval", words, dataclasses.replace(flags, data=DataConfig(**defaults))).data

    def reads(config: DataConfig, kind: Kind | None) -> bool:
        with contextlib.suppress(UserError):
            loading.check_first_rows(config, kind, spare_columns=True)
            return True
        return False

    of_columns = "prompt", "completion", "shape"
    free = parse_over({name: value for name, value in trained_with.items() if name not in of_columns})
    if flags.data.shape != "auto" or (flags.data.completion and flags.data.prompt):
        return free
    inherited = parse_over(trained_with | ({"shape": "auto"} if flags.data.completion else {}))
    kind = record.kind_of_rows(notes := record.notes_of(flags.run))
    if flags.data.prompt or flags.data.completion or reads(inherited, kind) or not reads(free, kind):
        return inherited
    for name in USUAL_CAPTIONS if "images" in notes and inherited.prompt else ():  # as a folder of classes has
        if reads(renamed := dataclasses.replace(inherited, completion=f"{{{name}}}"), kind):
            return renamed
    # A classifier's `text` beside a label of another name would pass for plain text.
    has_the_prompt = inherited.prompt and reads(dataclasses.replace(inherited, completion=None), "prompts")
    if has_the_prompt and reads(dataclasses.replace(free, shape="text"), None):
        return inherited
    Console().write_aside("The data lacks the columns that were trained on, and is read by its own.\n")
    return free


def _layered(command: str, words: Sequence[str]) -> Any:
    kind, early = COMMANDS[command], _early(words)
    given = {_name(word) for word in words if word.startswith("--")}
    stored, lines = _config(_path("--config", early.config), kind) if early.config else ({}, {})
    for axis in given & AXES.keys():  # A list of values overrides the file's one.
        lines.pop(AXES[axis], None)
    out, resume = early.out or stored.get("out"), stored.get("resume") if early.resume is None else early.resume
    resumed = _resumed(_path("--out", out) / RECORDS[command]) if resume and out and command in RECORDS else {}
    from_a_record = bool(resumed or (stored and not lines))  # which has its own model and templates
    stored = _overlay(_without_its_length(resumed, {*given, *lines}), stored)
    if sources := stored.get("data", {}).get("sources"):  # Flags win over each source's own settings too.
        kept = [{name: value for name, value in source.items() if f"data.{name}" not in given} for source in sources]
        stored["data"]["sources"] = [] if "data.path" in given else kept
    for name, other, nothing in ("eval_path", "eval_fraction", 0.0), ("eval_fraction", "eval_path", []):
        if f"data.{name}" in given and "data" in stored:  # One replaces the other.
            stored["data"][other] = nothing

    stored["given"] = sorted({*given, *lines})
    try:
        start = early.init_from or stored.get("lora", {}).get("init_from")
        if start and not from_a_record:
            return _inheriting(command, words, stored, _path("--lora.init-from", start))
        return _tyro(command, words, settings.from_json(kind, stored, check=False))
    except UserError as error:
        named, from_the_file = as_flags(str(error)), [name for name in lines if name not in given]
        line = next((lines[name] for name in from_the_file if as_flags(f"`{name}`") + " " in named), None)
        raise UserError(f"{early.config}, line {line}: {error}") if line else error from None


def _without_its_length(resumed: dict[str, Any], given: set[str]) -> dict[str, Any]:
    """A new length replaces the run's. Beside the other way to give one, the shorter would win."""
    changes = {"epochs", "max_steps"} & given
    return resumed | dict.fromkeys({"epochs", "max_steps"} - changes) if resumed and changes else resumed


def _inheriting(command: str, words: Sequence[str], stored: dict[str, Any], start: Path) -> Any:
    """With the starting run's settings below all others, and its templates over columns if the rows can fill them."""
    model = inheritance.of_the_run(start)
    if "model" in stored["given"]:
        model.pop("revision", None)

    def parse_over(data: dict[str, Any]) -> Any:
        layered = _overlay(model | {"data": data}, stored)
        return _tyro(command, words, settings.from_json(COMMANDS[command], layered, check=False))

    *templated, bare = inheritance.of_the_data(start)
    for data in templated:
        with contextlib.suppress(UserError):
            if (flags := parse_over(data)).data.given:
                for config in flags.data, *(source for source, _ in flags.data.each_source()):
                    loading.check_first_rows(config, flags.reads, spare_columns=True)
                return flags
    flags = parse_over(bare)
    if templated and flags.data.prompt is None and flags.data.shape == "auto":
        warn(f"The data lacks the columns of {start}'s prompts, {templated[0]['prompt']!r}, and is read by its own.")
    return flags


def _early(words: Sequence[str]) -> argparse.Namespace:
    """The flags that say where the others come from. What is wrong with them is left to tyro."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", nargs="?")
    parser.add_argument("--out", nargs="?")
    parser.add_argument("--lora.init-from", "--lora.init_from", nargs="?", dest="init_from")
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    return parser.parse_known_args(words)[0]


def _config(path: Path, kind: type) -> tuple[dict[str, Any], dict[str, int]]:
    """The settings in a YAML file or a run's record, and the line of each if there are lines."""
    saved = record.in_file(path)
    if saved and saved.from_python:
        raise UserError(f"{path} is from fq.fit, with values that no flag names. Call that again to repeat the run.")
    if saved:
        known = {field.name for field in dataclasses.fields(kind)}
        return ({name: value for name, value in saved.settings.items() if name in known}, {})
    return config_file.read(path, kind)


def _resumed(path: Path) -> dict[str, Any]:
    """A run's or a sweep's flags, less a layout that was meant for another number of ranks."""
    if (saved := record.read(path)) is None:
        return {}
    if saved.from_python:
        raise UserError(
            f"{path.parent} was started by fq.fit, with values that no flag names. Call that again with resume=True, "
            f"or start a new run from its adapter with `lora={str(path.parent)!r}`."
        )
    same_ranks = saved.chosen["ranks"] == int(os.environ.get("WORLD_SIZE", 1))
    placement = {} if same_ranks else {"shard": None, "replicate": None}
    return _overlay(saved.settings, {"profile": False, "placement": placement})


def _overlay(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    if "path" in above or "sources" in above:  # One replaces the other.
        below = below | {"path": [], "sources": []}
    nested = {name: _overlay(below[name], value) for name, value in above.items() if isinstance(below.get(name), dict)}
    return below | above | nested


def _tyro(command: str, words: Sequence[str], default: Any = tyro.MISSING_NONPROP) -> Any:
    complaint = io.StringIO()
    try:
        with contextlib.redirect_stderr(complaint):
            flags = tyro.cli(COMMANDS[command], args=words, prog=f"fnqlora {command}", default=default)
    except SystemExit as exit_:
        cause: BaseException | None = exit_
        while cause := cause and cause.__context__:  # tyro also catches what a config's own check raises.
            if isinstance(cause, UserError):
                raise cause from None
        if exit_.code:
            message = _unknown_flag(command, words) or complaint.getvalue().rstrip()
            raise BadFlags(message[:_LONGEST_COMPLAINT]) from None
        raise
    return plain_values.settled(flags)


def _unknown_flag(command: str, words: Sequence[str]) -> str | None:
    known = settings.hints(COMMANDS[command]).keys() - {"given", "run", "runs"}
    for flag in (word.partition("=")[0] for word in words if word.startswith("--")):
        if _name(flag) not in known and (meant := hints.meant(flag[2:], sorted(known))):
            return f"Error: There is no flag {flag:.100}. Did you mean --{meant.replace('_', '-')}?"
    return None


def _name(flag: str) -> str:
    return re.sub(r"(^|\.)no_", r"\1", flag[2:].partition("=")[0].replace("-", "_"))


def _path(flag: str, text: str) -> Path:
    """Of a flag that is needed before the others are parsed."""
    return Path(plain_values.path(flag, text))
