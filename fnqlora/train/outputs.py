"""What a run writes before its first step, and after its last."""

import dataclasses
import functools
import json
import math
from typing import Any

import numpy as np

from fnqlora.console import Console
from fnqlora.core import tree
from fnqlora.core.checks import checked_lora
from fnqlora.core.step import TrainState
from fnqlora.data import Dataset
from fnqlora.data.images import showing
from fnqlora.data.images.pictures import Picture
from fnqlora.evaluate import answers, figures
from fnqlora.evaluate.judge import Judge, answerable
from fnqlora.evaluate.labels import Labels
from fnqlora.evaluate.policy import Policy
from fnqlora.io import files
from fnqlora.io.adapters.writer import write_adapter
from fnqlora.io.load import loader
from fnqlora.runs import checkpoint, report
from fnqlora.runs.page import Illustrated
from fnqlora.runs.record import Record
from fnqlora.runs.saver import Saver
from fnqlora.train.job import Job

_ANSWERS, _ANSWER_TOKENS = 3, 48  # in the report
_CLASSIFIED = 1000  # the most held-out rows in a classifier's


def begin(job: Job, record: Record, resumed: int) -> None:
    run, dataset, held_out = job.run, job.dataset, job.held_out
    run.ranks.barrier()  # every rank has read the folder
    run.write(record)
    if not run.ranks.is_main:
        return
    checkpoint.set_aside_after(run.checkpoints, resumed)
    if (tokenizer := answers.trained_tokenizer(dataset)) is not None and not (resumed and run.tokenizer.exists()):
        with files.staging(run.path, run.tokenizer) as scratch:
            tokenizer.save_pretrained(scratch)
            files.publish_into(scratch, run.tokenizer)
    if record.from_python and held_out:
        held_out = held_out.without_bad_replies()
        held_out = held_out if held_out.holds_prompts else held_out.select(np.flatnonzero(held_out.target_counts))
        tokens = (next(held_out.token_rows(item)) for item in range(len(held_out)))
        rows = held_out.conversations() if held_out.holds_prompts else tokens
        files.write_text(run.held_out, "".join(json.dumps(row, default=Picture.as_text) + "\n" for row in rows))


def end(job: Job, record: Record, saver: Saver, state: TrainState | None) -> None:
    """`state` is the final one, or None if the run is not finished."""
    run, model = job.run, job.model
    shown, by_class, record = [], None, dataclasses.replace(run.read() or record, finished=state is not None)
    if state is not None:
        best = _best_step(job, record, saver)
        record = dataclasses.replace(record, adapter_step=best)
        lora = tree.nest(checked_lora(model, state.lora))
        lora = lora if best is None or best == state.step else checkpoint.read_adapter(run.checkpoints, best, model)
        if run.ranks.is_main:
            notes = record.notes | {"training": run.summary(record, best)}
            write_adapter(run.adapter, model, lora, answers.trained_tokenizer(job.dataset), notes)
        if job.held_out and job.held_out.tokenizer is not None and not loader.has_random_weights(model):
            policy = Policy(model, job.base, lora)
            with run.console.attempting("Labelling held-out rows for the report"):
                by_class = (
                    _classification(policy, job.held_out, record.labels, run.console) if record.classifies else None
                )
            with run.console.attempting("Generating held-out answers for the report"):
                shown = [] if by_class and not job.held_out.has_images else _some_answers(policy, job.held_out)
    if run.ranks.is_main:
        with run.console.attempting("Writing the report"):
            thumbnails = functools.partial(_thumbnails, job.dataset)
            report.write_run(run, record, job.request.defaults, shown, by_class, thumbnails)
        try:
            saver.finish()
        finally:  # The adapter is whole even if the last checkpoint is not.
            run.write(record)


def _best_step(job: Job, record: Record, saver: Saver) -> int | None:
    """If the run means that one, and its checkpoint is whole."""
    run, best = job.run, None
    if job.config.patience or job.metrics:
        saver.wait()
    if run.ranks.is_main and (step := run.default_step(record)) is not None:
        with run.console.attempting("Reading the best step"):
            best = checkpoint.choose(run.checkpoints, step, run.console.warn)
    return run.ranks.broadcast(best)


def _classification(policy: Policy, held_out: Dataset, labels: list[str], console: Console) -> dict[str, Any] | None:
    rows = answerable(held_out, policy.model.context, "held_out")
    if rows.holds_prompts:
        rows = rows.select([item for item in range(len(rows)) if rows.row(item).reference])
    if not len(rows):
        return None
    rows = rows.select(np.sort(np.random.RandomState(0).permutation(len(rows))[:_CLASSIFIED]))
    replies = answers.ReplyFormat.of_data(policy.model, held_out)
    judge = Judge(rows, replies, labels=Labels(labels, replies))
    with console.counting("Labelling held-out rows for the report", len(rows)) as advance:
        verdicts, _ = judge.answer(policy, range(len(rows)), advance)
    found, items = figures.classification(judge, verdicts, labels), {rows.place(i): i for i in range(len(rows))}
    worst = [
        row | {"prompt": Illustrated(row["prompt"], _thumbnails(rows, items[row["place"]]))} for row in found["worst"]
    ]
    return found | {"worst": worst}


def _thumbnails(dataset: Dataset, item: int) -> list[bytes]:
    return showing.thumbnails(dataset.images(item))


def _some_answers(policy: Policy, held_out: Dataset) -> list[list[Any]]:
    """Each is a prompt, the data's reply, the model's, and its reasoning."""

    def is_fit(mask: np.ndarray) -> bool:
        may_be_cut, has_both_parts = len(mask) == held_out.config.max_length, 0 < mask.sum() < len(mask) - 1
        return has_both_parts and not may_be_cut and len(mask) + _ANSWER_TOKENS <= (policy.model.context or math.inf)

    held_out = held_out.without_bad_replies()
    if not (items := [item for item in range(min(100, len(held_out))) if is_fit(held_out[item][0].mask)][:_ANSWERS]):
        return []
    replies = answers.ReplyFormat.of_data(policy.model, held_out)
    asked = [answers.questions(replies, held_out[item][0], images=held_out.images(item))[0] for item in items]
    room = min(_ANSWER_TOKENS, answers.room_to_match(max(len(question.reference) for question in asked)))

    def prompt(question: answers.Question) -> Illustrated:
        text = showing.shortened(replies.tokenizer.decode(question.prompt), question.images, replies.tokenizer)
        return Illustrated(text, showing.thumbnails(question.images))

    return [
        [prompt(question), *map(answers.as_text, (question.expected, given)), given.reasoning]
        for question, _, given in answers.answer(policy, replies, asked, room)
    ]
