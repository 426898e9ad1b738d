"""What a run writes before its first step, and after its last."""

import dataclasses
import json
import math
from typing import Any

from tensordict import TensorDict

from fnqlora.core import tree
from fnqlora.core.checks import checked_lora
from fnqlora.core.step import TrainState
from fnqlora.data import Dataset
from fnqlora.io import files
from fnqlora.io.adapters.writer import write_adapter
from fnqlora.io.load import loader
from fnqlora.models.model import Model
from fnqlora.runs import checkpoint, report
from fnqlora.runs.record import Record
from fnqlora.runs.saver import Saver
from fnqlora.train import answers
from fnqlora.train.job import Job

_ANSWERS, _ANSWER_TOKENS = 3, 48  # in the report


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
        tokens = ({"input_ids": ids.tolist(), "mask": mask.astype(int).tolist()} for (ids, mask), *_ in held_out)
        rows = held_out.conversations() if held_out.holds_prompts else tokens
        files.write_text(run.held_out, "".join(json.dumps(row) + "\n" for row in rows))


def end(job: Job, record: Record, saver: Saver, state: TrainState | None) -> None:
    """`state` is the final one, or None if the run is not finished."""
    run, model = job.run, job.model
    shown, record = [], dataclasses.replace(run.read() or record, finished=state is not None)
    if state is not None:
        best = _best_step(job, saver)
        record = dataclasses.replace(record, adapter_step=best)
        lora = tree.nest(checked_lora(model, state.lora))
        lora = lora if best is None else checkpoint.read_adapter(run.checkpoints, best, model)
        if run.ranks.is_main:
            notes = record.notes | {"training": run.summary(record, best)}
            write_adapter(run.adapter, model, lora, answers.trained_tokenizer(job.dataset), notes)
        with run.console.attempting("Generating held-out answers for the report"):
            shown = _some_answers(model, job.base, lora, job.held_out) if job.held_out else []
    if run.ranks.is_main:
        with run.console.attempting("Writing the report"):
            report.write_run(run, record, job.request.defaults, shown)
        try:
            saver.finish()
        finally:  # The adapter is whole even if the last checkpoint is not.
            run.write(record)


def _best_step(job: Job, saver: Saver) -> int | None:
    """If the run ran out of patience, and that step's checkpoint is whole."""
    run, best = job.run, None
    if job.config.patience:
        saver.wait()
    if run.ranks.is_main and (step := run.default_step(job.config.patience)) is not None:
        with run.console.attempting("Reading the best step"):
            best = checkpoint.choose(run.checkpoints, step, run.console.warn)
    return run.ranks.broadcast(best)


def _some_answers(model: Model, base: Any, lora: TensorDict, held_out: Dataset) -> list[list[str]]:
    """Each is a prompt, the data's reply, the model's, and its reasoning."""
    context = model.context or math.inf
    first = (item[0] for item in held_out.select(range(min(100, len(held_out)))))
    first = (example for example in first if len(example.mask) != held_out.config.max_length)  # and so perhaps cut
    prompted = (example for example in first if 0 < example.mask.sum() < len(example.mask) - 1)  # a prompt and a reply
    examples = [example for example in prompted if len(example.mask) + _ANSWER_TOKENS <= context][:_ANSWERS]
    if not examples or held_out.tokenizer is None or loader.has_random_weights(model):
        return []
    replies = answers.ReplyFormat.of(model, answers.trained_tokenizer(held_out), held_out.template is not None)
    found = answers.answer(model, base, lora, replies, examples, _ANSWER_TOKENS)
    return [[x.prompt, answers.as_text(x.expected), answers.as_text(x.given), x.given.reasoning] for x in found]
