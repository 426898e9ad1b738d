"""`fnqlora generate --data.path`: a prediction for each row of a file."""

import collections
import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any

from fnqlora import checksums
from fnqlora.cli.flags.inference import OF_QUESTIONS, GenerateFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation
from fnqlora.data import column_templates, questions, shapes
from fnqlora.data.config import DataConfig
from fnqlora.data.prompts import Prompter
from fnqlora.data.replies import Reply
from fnqlora.data.report import counted
from fnqlora.data.rows import BadRow, as_plain, fold
from fnqlora.errors import UserError
from fnqlora.io.export import predictions
from fnqlora.models.model import Model
from fnqlora.runs.trained import Trained
from fnqlora.train import answers, fingerprints


def main(flags: GenerateFlags, trained: Trained, prompter: Prompter, sampling: generation.Sampling, room: int) -> None:
    """`room` is the most tokens in a reply."""
    assert flags.to is not None
    config = _with_run_prompt(DataConfig(**{name: getattr(flags.data, name) for name in OF_QUESTIONS}), trained)
    left_out = set(trained.notes.get("data", {}).get("ignore", ())) - set(column_templates.placeholders(config.prompt))
    config = dataclasses.replace(config, ignore=(*config.ignore, *sorted(left_out)))

    def rows(note: Callable[[str], None]) -> Iterator[tuple[questions.Question, list[int] | str]]:
        """Each with its prompt, or with why it has none."""
        for question in questions.read(config, trained.notes.get("shapes", ()), note):
            try:
                yield question, _prompt(question, trained, prompter, flags.system is not None)
            except BadRow as fault:
                if not config.skip_bad_rows:
                    hint = "(`skip_bad_rows` leaves its prediction empty.)"
                    raise UserError(f"{question.place}: {fault} {hint}") from None
                yield question, f"bad input, such as: {fault}"

    count, digest = _survey(rows(CONSOLE.warn))  # so that a bad row costs no work
    model, unread = trained.open_base()
    replies = answers.ReplyFormat.of(model, trained.tokenizer, trained.chat)
    request = checksums.of_json([digest, _of_the_policy(model, trained), repr(sampling), room])
    pending: dict[int, tuple[questions.Question, Any]] = {}  # the rows that have been read and not written, in order
    ready: dict[int, Reply | None] = {}
    cut_off = 0

    with predictions.writing(flags.to, request) as progress:
        done = progress.count
        if done:
            CONSOLE.show(f"Going on after the {counted(done, 'row')} that an earlier attempt answered.")
        base = unread.read(CONSOLE)

        def finish(index: int, reply: Reply | None) -> None:
            ready[index] = reply
            while (first := next(iter(pending), None)) in ready:
                columns = {getattr(name, "written", name): x for name, x in pending.pop(first)[0].columns.items()}
                progress.add(columns, predictions.fields(ready.pop(first)))
                advance()

        def requests() -> Iterator[tuple[int, list[int], int]]:
            for index, (question, prompt) in itertools.islice(enumerate(rows(lambda note: None)), done, None):
                pending[index] = question, prompt
                if isinstance(prompt, str):
                    finish(index, None)
                else:
                    yield index, prompt, room

        def emit(index: int, tokens: list[int], finished: bool) -> None:
            nonlocal cut_off
            if finished:
                cut_off += tokens[-1] not in replies.stop
                question, prompt = pending[index]
                tools = getattr(question.asked, "tools", None) or trained.notes.get("tools")
                finish(index, replies.parse(prompt, tokens, tools))

        try:
            with CONSOLE.reporting("Rows", count - done) as advance:
                generation.decode(model, base, trained.lora, requests(), sampling, replies.stop, emit)
        except KeyboardInterrupt:
            CONSOLE.show(f"{counted(progress.count, 'row')} answered. Run the same command to go on.")
            raise
    if cut_off:
        CONSOLE.warn(f"{cut_off:,} of the predictions were cut off at `max_new_tokens={room}`.")
    CONSOLE.show(f"Wrote {counted(count, 'row')} to {flags.to}")


def _of_the_policy(model: Model, trained: Trained) -> list[Any]:
    adapter = fingerprints.of_adapter(trained.lora)
    return [model.fingerprint, model.quantize, model.matmul, str(model.dtype), model.lora.scale, adapter]


def _with_run_prompt(config: DataConfig, trained: Trained) -> DataConfig:
    """The one whose columns the file has, as the run's sources may have had several."""
    templates = trained.notes.get("prompts", [None])
    if config.prompt is not None or config.shape != "auto":
        return config

    def fits(template: str) -> bool:
        rows = itertools.islice(questions.read(dataclasses.replace(config, prompt=template)), 100)
        needs, columns = column_templates.placeholders(template), (set(map(fold, row.columns)) for row in rows)
        return any(all(column_templates.is_among(name, names) for name in needs) for names in columns)

    if len(fitting := [template for template in templates if template and fits(template)]) > 1:
        raise UserError(
            f"The run's sources had the prompts {' and '.join(map(repr, fitting))}. Pass one as --data.prompt."
        )
    if not fitting and all(templates):
        raise UserError(
            f"The run's prompts were {' or '.join(map(repr, templates))}, and {config.path[0]} has no rows with those "
            "columns. Rename its columns, or say how to read it with --data.prompt or --data.shape."
        )
    return dataclasses.replace(config, prompt=next(iter(fitting), None))


def _prompt(
    question: questions.Question, trained: Trained, prompter: Prompter, replace_system: bool
) -> list[int] | str:
    """With `replace_system`, the prompter's system turn replaces the row's."""
    asked, model = question.asked, trained.model
    if isinstance(asked, BadRow):
        raise asked
    if isinstance(asked, shapes.TokenIds):
        tokens = answers.prompt_tokens(asked.ids, asked.mask)
        if not all(0 <= token < model.vocab_size for token in tokens):
            raise BadRow("field 'input_ids' holds a token that the model lacks. Tokenise with its own tokenizer.")
    else:
        turns = [turn for turn in asked.turns if not (replace_system and turn.message["role"] == "system")]
        if not turns or not turns[-1].message["content"].strip():
            return "the prompt is empty"
        text = turns[-1].message["content"]
        tokens = prompter.of_chat(asked._replace(turns=turns)) if trained.chat else prompter.of_text(text)
    limit = model.context or math.inf
    if len(tokens) > limit:
        return f"the prompt is over the model's {limit:,} tokens"
    return tokens or "the prompt is empty"


def _survey(rows: Iterator[tuple[questions.Question, list[int] | str]]) -> tuple[int, str]:
    """How many rows there are, and a checksum of them. Those that will have no prediction are warned of."""
    digest = hashlib.sha256()
    counts, first = collections.Counter[str](), {}  # type: ignore[var-annotated]
    for question, prompt in rows:
        digest.update(json.dumps([list(question.columns.items()), prompt], default=as_plain).encode())
        kind = prompt.partition(":")[0] if isinstance(prompt, str) else ""
        counts[kind] += 1
        first.setdefault(kind, f"{prompt} (first at {question.place})")
    if not counts:
        raise UserError("--data.path holds no rows.")
    for kind in filter(None, counts):
        CONSOLE.warn(f"No prediction for {counted(counts[kind], 'row')}: {first[kind]}")
    return counts.total(), digest.hexdigest()
