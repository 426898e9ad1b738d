"""`fnqlora generate --data.path`: a prediction for each row of a file."""

import collections
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fnqlora import checksums
from fnqlora.cli import asking
from fnqlora.cli.flags.inference import OF_QUESTIONS, GenerateFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation
from fnqlora.data import column_templates, questions, shapes
from fnqlora.data.config import DataConfig
from fnqlora.data.images import marks
from fnqlora.data.images.processor import check_placeholders
from fnqlora.data.prompts import Prompter
from fnqlora.data.replies import Reply
from fnqlora.data.report import counted
from fnqlora.data.rows import BadRow, as_plain, fold
from fnqlora.errors import UserError
from fnqlora.evaluate import answers
from fnqlora.evaluate.labels import Labels
from fnqlora.evaluate.policy import Policy
from fnqlora.evaluate.schemas import Constraint
from fnqlora.io.export import predictions
from fnqlora.models.model import Model
from fnqlora.models.vision import sight
from fnqlora.models.vision.image import Input, within
from fnqlora.runs.trained import Trained
from fnqlora.train import fingerprints


class Row(NamedTuple):
    question: questions.Question
    prompt: Input | str  # or why it has none


def main(flags: GenerateFlags, trained: Trained, prompter: Prompter, sampling: generation.Sampling, room: int) -> None:
    """`room` is the most tokens in a reply."""
    assert flags.to is not None
    config = DataConfig(**{name: getattr(flags.data, name) for name in OF_QUESTIONS})
    config = _with_run_prompt(config, trained, prompter.processor.exists)
    left_out = set(trained.notes.get("data", {}).get("ignore", ())) - {*config.named, *config.image}
    config = dataclasses.replace(config, ignore=(*config.ignore, *sorted(left_out)))

    def rows(note: Callable[[str], None]) -> Iterator[Row]:
        for question in questions.read(config, trained.notes.get("shapes", ()), note, prompter.processor.exists):
            try:
                yield Row(question, _prompt(question, trained, prompter, flags.system is not None, labels))
            except BadRow as fault:
                if not config.skip_bad_rows:
                    hint = "(`skip_bad_rows` leaves its prediction empty.)"
                    raise UserError(f"{question.place}: {fault} {hint}") from None
                yield Row(question, f"bad input, such as: {fault}")

    replies = answers.ReplyFormat.of(trained.model, trained.tokenizer, trained.chat)
    labels = asking.choices(flags.choices, trained, replies) if flags.choices else None
    schema = asking.schema(flags.json_schema, replies, trained.model.vocab_size) if flags.json_schema else None
    how = repr(sampling), room, labels and labels.texts, flags.json_schema and checksums.of_file(flags.json_schema)
    count, digest = _survey(rows(CONSOLE.warn))  # so that a bad row costs no work

    model, unread = trained.open_base()
    with predictions.writing(flags.to, checksums.of_json([digest, _of_the_policy(model, trained), *how])) as progress:
        done = progress.count
        if done:
            CONSOLE.show(f"Going on after the {counted(done, 'row')} that an earlier attempt answered.")
        policy, cut_off = Policy(model, unread.read(CONSOLE), trained.lora), 0
        try:
            with CONSOLE.reporting("Rows", count - done) as advance:
                in_order = _InOrder(itertools.islice(enumerate(rows(lambda note: None)), done, None), progress, advance)
                if labels:
                    _label(policy, labels, in_order)
                else:
                    cut_off = _generate(policy, replies, trained.notes.get("tools"), sampling, room, schema, in_order)
        except KeyboardInterrupt:
            CONSOLE.show(f"{counted(progress.count, 'row')} answered. Run the same command to go on.")
            raise
    if cut_off and schema:
        CONSOLE.warn(
            f"{cut_off:,} of the predictions are empty, as they did not fit the schema within `max_new_tokens={room}`."
        )
    elif cut_off:
        CONSOLE.warn(f"{cut_off:,} of the predictions were cut off at `max_new_tokens={room}`.")
    CONSOLE.show(f"Wrote {counted(count, 'row')} to {flags.to}")


class _InOrder:
    """Rows are answered in any order, and written in their own."""

    def __init__(self, rows: Iterator[tuple[int, Row]], progress: predictions.Progress, advance: Callable[[], None]):
        self._rows, self._progress, self._advance = rows, progress, advance
        self.pending: dict[int, Row] = {}  # those that have been read and not written
        self._ready: dict[int, dict[str, Any]] = {}

    def prompts(self) -> Iterator[tuple[int, Input]]:
        for index, row in self._rows:
            self.pending[index] = row
            if isinstance(row.prompt, str):
                self.finish(index, None)
            else:
                yield index, row.prompt

    def finish(self, index: int, reply: Reply | None, confidence: float | None = None) -> None:
        self._ready[index] = predictions.fields(reply, confidence)
        while (first := next(iter(self.pending), -1)) in self._ready:
            columns = self.pending.pop(first).question.columns
            self._progress.add(
                {getattr(name, "written", name): x for name, x in columns.items()}, self._ready.pop(first)
            )
            self._advance()


def _label(policy: Policy, labels: Labels, rows: _InOrder) -> None:
    indices = collections.deque[int]()

    def prompts() -> Iterator[Input]:
        for index, prompt in rows.prompts():
            indices.append(index)
            yield prompt

    labels.choose(policy, prompts(), lambda x: rows.finish(indices.popleft(), Reply(x.text, "", []), x.confidence))


def _generate(
    policy: Policy, replies: answers.ReplyFormat, tools: Any, sampling: generation.Sampling, room: int,
    schema: Callable[[list[int]], Constraint] | None, rows: _InOrder,
) -> int:  # fmt: skip
    """How many replies were cut off. Under a schema, those are left out."""
    constraints: dict[int, Constraint | None] = {}
    cut_off = 0

    def requests() -> Iterator[generation.Request]:
        for index, (prompt, images) in rows.prompts():
            constraints[index] = schema(prompt) if schema else None
            yield generation.Request(index, prompt, room, constraints[index], images=images)

    def emit(index: int, tokens: list[int], finished: bool) -> None:
        nonlocal cut_off
        if not finished:
            return
        (question, prompt), constraint = rows.pending[index], constraints.pop(index)
        is_whole = tokens[-1] in replies.stop and not (constraint and constraint.fault)
        cut_off += not is_whole
        reply = replies.parse(prompt[0], tokens, getattr(question.asked, "tools", None) or tools)  # type: ignore[arg-type]
        rows.finish(index, reply if is_whole or not constraint else None)

    generation.decode(*policy[:3], requests(), sampling, replies.stop, emit)
    return cut_off


def _of_the_policy(model: Model, trained: Trained) -> list[Any]:
    adapter = None if trained.lora is None else fingerprints.of_adapter(trained.lora)
    return [model.fingerprint, model.quantize, model.matmul, str(model.dtype), model.lora.scale, adapter]


def _with_run_prompt(config: DataConfig, trained: Trained, model_sees: bool) -> DataConfig:
    """The one whose columns the file has, as the run's sources may have had several. Likewise its images' columns."""
    templates, of_images = trained.notes.get("prompts", [None]), trained.notes.get("images", {}).get("columns", ())
    renamed = {old: f"{{{new}}}" for old, new in zip(of_images, config.image, strict=False) if old not in config.image}
    templates = [template and column_templates.replaced(template, renamed) for template in templates]
    config = dataclasses.replace(config, image=config.image or tuple(x for x in of_images if x not in config.ignore))
    if config.prompt is not None or config.shape != "auto":
        return config

    def fits(template: str) -> bool:
        rows = itertools.islice(
            questions.read(dataclasses.replace(config, prompt=template), model_sees=model_sees), 100
        )
        needs = set(column_templates.placeholders(template)) - set(config.image)
        columns = (set(map(fold, row.columns)) for row in rows)
        if not needs:  # Fixed words would fit any row.
            return not any(names & {"messages", "conversations"} for names in columns)
        return any(all(column_templates.is_among(name, names) for name in needs) for names in columns)

    if len(fitting := [template for template in templates if template is not None and fits(template)]) > 1:
        raise UserError(
            f"The run's sources had the prompts {' and '.join(map(repr, fitting))}. Pass one as --data.prompt."
        )
    if not fitting and all(set(column_templates.placeholders(each)) - set(config.image) for each in templates):
        raise UserError(
            f"The run's prompts were {' or '.join(map(repr, templates))}, and {config.path[0]} has no rows with those "
            "columns. Rename its columns, or say how to read it with --data.prompt or --data.shape."
        )
    return dataclasses.replace(config, prompt=next(iter(fitting), None))


def _prompt(
    question: questions.Question, trained: Trained, prompter: Prompter, replace_system: bool, labels: Labels | None
) -> Input | str:
    """With `replace_system`, the prompter's system turn replaces the row's."""
    asked, model = question.asked, trained.model
    if isinstance(asked, BadRow):
        raise asked
    if shown := marks.pictures_of(asked):
        sight.check(model)
    if isinstance(asked, shapes.TokenIds):
        tokens = answers.prompt_tokens(asked.ids, asked.mask)
        if not all(0 <= token < model.vocab_size for token in tokens):
            raise BadRow("field 'input_ids' holds a token that the model lacks. Tokenise with its own tokenizer.")
        images = within(tokens, every := list(map(prompter.processor.measure, shown)))
        if every:
            check_placeholders(np.array(asked.ids), every)
    else:
        turns = [turn for turn in asked.turns if not (replace_system and turn.message["role"] == "system")]
        if not turns or not turns[-1].message["content"].strip():
            return "the prompt is empty"
        if prompter.processor.exists and marks.has_a_bare_mark(asked, anywhere=trained.sees):
            raise BadRow(marks.BARE)
        if trained.notes.get("images", {}).get("always") and not shown:
            return "the row has no image, and every row of training had one"
        if trained.chat or shown:
            tokens, images = prompter.input_of(trained.arranged(asked._replace(turns=turns)))
        else:
            tokens, images = prompter.of_text(turns[-1].message["content"]), ()
    limit = (model.context or math.inf) - (labels.room if labels else 0)
    if len(tokens) > limit:
        return f"the prompt is over the model's {limit:,} tokens"
    return Input(tokens, images) if tokens else "the prompt is empty"


def _survey(rows: Iterator[Row]) -> tuple[int, str]:
    """How many rows there are, and a checksum of them. Those that will have no prediction are warned of."""
    digest = hashlib.sha256()
    counts, first = collections.Counter[str](), {}  # type: ignore[var-annotated]
    for question, prompt in rows:
        asked = prompt if isinstance(prompt, str) else [*prompt.tokens, *(image.key for image in prompt.images)]
        digest.update(json.dumps([list(question.columns.items()), asked], default=as_plain).encode())
        kind = prompt.partition(":")[0] if isinstance(prompt, str) else ""
        counts[kind] += 1
        first.setdefault(kind, f"{prompt} (first at {question.place})")
    if not counts:
        raise UserError("--data.path holds no rows.")
    for kind in filter(None, counts):
        CONSOLE.warn(f"No prediction for {counted(counts[kind], 'row')}: {first[kind]}")
    return counts.total(), digest.hexdigest()
