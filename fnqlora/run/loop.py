"""The training loop: the one place where a run's effects happen, on any layout and for any loss."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from fnqlora.core.batch import Batch
from fnqlora.core.step import TrainState, evaluate, train_step
from fnqlora.errors import UserError
from fnqlora.io import checkpoint, files
from fnqlora.io.adapter import save_adapter
from fnqlora.run import display, machine, metrics, notices, record, report, signals
from fnqlora.run.job import Job
from fnqlora.run.saver import Saver
from fnqlora.sharding import world

_MOST_SKIPPED = 5  # steps in a row that are not finite


class Diverged(UserError):
    pass


def fit(job: Job) -> TrainState:
    """Train to the end and save the adapter. On a signal, save a checkpoint and exit."""
    config, folder, total = job.config, job.folder, job.record.steps
    notices.announce(job)
    with notices.advice_when_out_of_memory(job):
        base, state = job.shared.base, job.first_state()
    model, optimizer, loss_fn = job.model, job.optimizer, job.loss_fn
    _open_folder(job)
    saver = Saver(folder / "checkpoints", config.checkpoint, job.record.defining, job.resumed)
    eval_every, skipped, stop = _eval_interval(job), 0, 0

    with (
        notices.advice_when_out_of_memory(job),
        machine.trimming() if model.remat and model.device.type == "cpu" else contextlib.nullcontext(),
        signals.deferred() as received,
        metrics.logger(folder, job.resumed, config.log_to, job.record.settings) as log,
    ):
        if job.shared.held_out and not job.resumed:
            log(_evaluate(job, state))
        with display.training(job.resumed, total) as show, _profiler(job) as profile:
            for step, batches in _batches_ahead(job):
                began = time.perf_counter()
                try:
                    state, results = train_step(model, optimizer, base, state, batches, loss_fn=loss_fn)
                except torch._dynamo.exc.TorchDynamoException as error:  # a pure step can simply be retried
                    display.warn(f"Compiling failed, so the run goes on without it: {str(error).splitlines()[0]}")
                    model = dataclasses.replace(model, compile=False)
                    state, results = train_step(model, optimizer, base, state, batches, loss_fn=loss_fn)
                row = _row(step, state, results) | {"seconds": time.perf_counter() - began}

                peaks = machine.peak_memory(model.device)
                stop, due, *largest = world.maximum(max(received, default=0), saver.due(step), *peaks.values())
                row |= dict(zip(peaks, largest, strict=True))
                log(row)
                show(row)
                profile()
                skipped = skipped + 1 if row.get("skipped") else 0
                _check_finite(step, skipped, total)
                if job.shared.held_out and (step % eval_every == 0 or step == total):
                    log(_evaluate(job, state))
                saver.poll()
                if (due or stop) and step < total:
                    saver.save(state)
                if stop and step < total:
                    break

        finished = int(state.step) == total
        if finished:
            saver.save(state)
            save_adapter(folder / "adapter", model, state.lora, job.shared.trained_tokenizer)
        if world.rank() == 0:
            report.write_run(folder, job.record)
            try:
                saver.finish()
            finally:  # the adapter is whole even if the last checkpoint is not
                files.write_json(folder / record.NAME, dataclasses.asdict(job.record) | {"finished": finished})
        stop = world.maximum(max(received, default=0))[0]  # and no rank leaves before the files are whole

    if finished:
        display.say(f"The adapter is in {folder / 'adapter'}, and a report in {folder / report.NAME}")
    in_sweep = config.out != str(folder)
    if stop and (in_sweep or not finished):
        display.say(f"Saved step {int(state.step)}. To go on, run:", f"  {notices.resume_command(job)}")
        raise SystemExit(128 + stop)
    return state


def _open_folder(job: Job) -> None:
    world.maximum(0)  # every rank has read the folder
    if world.rank() == 0:
        files.write_json(job.folder / record.NAME, dataclasses.asdict(job.record))
        checkpoint.set_aside_after(job.folder / "checkpoints", job.resumed)
        if not (job.folder / "tokenizer").exists():
            with files.staging(job.folder, job.folder / "tokenizer") as scratch:
                job.shared.trained_tokenizer.save_pretrained(scratch)
                files.publish(scratch, job.folder / "tokenizer")


def _batches_ahead(job: Job) -> Iterator[tuple[int, list[Batch]]]:
    """Each step's number, from 1, and its micro-batches, packed while the step before it runs."""
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(job.step_batches, job.resumed)
        for step in range(job.resumed + 1, job.record.steps + 1):
            batches, coming = coming.result(), thread.submit(job.step_batches, step)
            yield step, batches


def _row(step: int, state: TrainState, results: dict[str, Tensor]) -> metrics.Row:
    """The step's one wait for the device."""
    results = results | {"lr": state.opt_state[1][-1].rate}
    values = dict(zip(results, torch.stack([x.float() for x in results.values()]).tolist(), strict=True))
    del values["weight"]
    row = {"step": step, **values, **{name: round(values[name]) for name in ("tokens", "target_tokens")}}
    return row | {"skipped": True} if row.pop("skipped") else row


def _check_finite(step: int, skipped: int, total: int) -> None:
    if skipped >= min(_MOST_SKIPPED, total):
        raise Diverged(
            f"The loss or the gradient was not finite in {skipped} steps in a row, up to step {step}. None of "
            "them reached the adapter. Lower --optim.lr, or pass --dtype float32."
        )
    if skipped:
        display.warn(f"Step {step} was skipped: its loss or gradient is not finite.")


def _eval_interval(job: Job) -> int:
    """By default up to ten evaluations, which take at most about a tenth of the time."""
    train, held_out, total = job.shared.train, job.shared.held_out, job.record.steps
    cost = 0.0 if held_out is None else held_out.lengths.sum() / 2 / (job.config.batch_size * train.lengths.mean())
    return job.config.eval_every or max(math.ceil(total / 10), math.ceil(10 * cost), 10)


def _evaluate(job: Job, state: TrainState) -> metrics.Row:
    held_out = job.shared.held_out
    assert held_out is not None
    # No more examples in one pass than in a step: each gathers its own copy of a shared prefix's keys.
    items, size = range(len(held_out)), job.config.batch_size
    batches = [batch for i in items[::size] for batch in job.batches(held_out, items[i : i + size])]
    results = evaluate(job.model, job.shared.base, state.lora, batches, job.loss_fn)
    row = {f"eval_{k}": float(v) for k, v in results.items() if k not in ("weight", "tokens", "target_tokens")}
    display.say(f"Held-out loss at step {int(state.step)}: {row['eval_loss']:.4f}")
    return {"step": int(state.step), **row}


@contextlib.contextmanager
def _profiler(job: Job) -> Iterator[Callable[[], None]]:
    if not job.config.profile or world.rank():
        yield lambda: None
        return
    path, left = job.folder / "profile.json", job.record.steps - job.resumed
    schedule = torch.profiler.schedule(wait=int(left > 2), warmup=int(left > 1), active=3, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=lambda p: p.export_chrome_trace(str(path))) as p:
        yield p.step
    display.say(f"A trace is in {path}. Open it at https://ui.perfetto.dev")
