"""`fit`: the command's whole loop, from Python's values."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from fnqlora import settings
from fnqlora.console import Console
from fnqlora.core import optim
from fnqlora.core.checks import checked_base
from fnqlora.core.losses import LossFn
from fnqlora.core.step import TrainState
from fnqlora.data import DataConfig, Dataset, report
from fnqlora.evaluate import rewards
from fnqlora.io.load import loader
from fnqlora.models.base import Base
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model
from fnqlora.runs.run import Request, Run
from fnqlora.train import inputs, objectives, optimizers, resuming
from fnqlora.train.config import CheckpointConfig, FitConfig, OptimConfig
from fnqlora.train.job import Job
from fnqlora.train.loop import Observer, Step
from fnqlora.train.observers.callbacks import checked_callbacks
from fnqlora.train.running import run_job


def fit(
    model: Model,
    base: TensorDict | Base,
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    loss_fn: LossFn | None = None,
    optimizer: optim.GradientTransformation | None = None,
    lora: TensorDict | str | os.PathLike[str] | None = None,
    held_out: Dataset | None = None,
    metrics: Sequence[str | Callable[..., Any]] = (),
    callbacks: Sequence[Observer | Callable[[Step], Any]] = (),
    resume: bool = False,
    batch_size: int = FitConfig.batch_size,
    epochs: int | None = FitConfig.epochs,
    max_steps: int | None = FitConfig.max_steps,
    seed: int = FitConfig.seed,
    eval_every: int | None = FitConfig.eval_every,
    patience: int | None = FitConfig.patience,
    checkpoint_every: int | None = CheckpointConfig.every,
    checkpoint_keep: int = CheckpointConfig.keep,
    log_to: Sequence[str] = FitConfig.log_to,
    micro_tokens: int | None = FitConfig.micro_tokens,
    remat: int | str = FitConfig.remat,
    share_prefixes: str = FitConfig.share_prefixes,
    memory_gb: float | None = FitConfig.memory_gb,
    profile: bool = FitConfig.profile,
) -> TrainState:
    """Train an adapter into the run folder `out`, with metrics, evaluation, checkpoints and a report.

    This is the loop of `fnqlora train`. Arguments that are not listed below mean what its flags do. With a placed
    base, every rank makes the same call. Ctrl-C and SIGTERM save the step, and then raise `KeyboardInterrupt`.
    It returns the last state. With `metrics`, or if `patience` runs out, the folder's adapter is the best step's.

    Args:
        loss_fn: as for `train_step`, or what `fq.grpo`, `fq.kto` or `fq.distill` gives. The default is cross-entropy.
            It scores `held_out` too.
        optimizer: any `GradientTransformation`. The default is AdamW at 3e-4, with warm-up, cosine and clipping.
        lora: the adapter to start from, or the folder of one or of a run. The default is a new one, from `seed`.
        metrics: the names of built-in ones, or functions as for `fq.grpo`. They score greedy replies to `held_out`,
            and more is better. The first chooses the best step.
        callbacks: `Observer`s, or functions of the `Step`, which may return True to end the run.
        resume: continue the run in `out`, or start it. Another model, base, dataset, loss, optimizer or setting
            is refused.
        remat: "auto" is the model's own if it was loaded with one, and otherwise planned.
        share_prefixes: "auto" is off with a `loss_fn`. Pass "on" if it needs only log-probabilities.
    """
    judged = rewards.resolve(
        [metrics] if isinstance(metrics, str) or callable(metrics) else list(metrics or ()), "metric"
    )
    config = FitConfig(
        batch_size=batch_size,
        epochs=epochs,
        max_steps=max_steps,
        seed=seed,
        metric=tuple(metric.name for metric in judged),
        eval_every=eval_every,
        patience=patience,
        checkpoint=CheckpointConfig(checkpoint_every, checkpoint_keep),
        log_to=(log_to,) if isinstance(log_to, str) else tuple(log_to),  # type: ignore[arg-type]
        micro_tokens=micro_tokens,
        remat=_remat(remat, model),
        share_prefixes=share_prefixes,  # type: ignore[arg-type]
        memory_gb=memory_gb,
        profile=profile,
    )
    objective, chosen = objectives.of(loss_fn), optimizers.checked(optimizer)
    observers = checked_callbacks(callbacks or ())
    ranks = checked_base(model, base).ranks
    inputs.check_formats(model, base)
    inputs.check_dataset("dataset", dataset)
    if held_out is not None:
        inputs.check_dataset("held_out", held_out)
    run = Run(Path(out).expanduser(), Console(quiet=not ranks.is_main, expendable=True), ranks)
    if not (resume and resuming.began_with(run, dataset, held_out)):
        dataset, held_out = inputs.to_train_on(model, objective, dataset, held_out)
    for line in report.removals(dataset):
        run.console.say(line)
    for line in report.removals(held_out) if held_out else ():
        run.console.say(f"Held out: {line}")
    objective = objective.for_run(model, list(filter(None, (dataset, held_out))), run.console)
    objective = objective.opened(model, run.console)
    request = _request(model, dataset, lora, loss_fn, chosen, config)
    start = inputs.starting_adapter(model, lora, run.console)
    job = Job(run, request, model, base, start, dataset, held_out, objective, chosen, config, resume, judged, observers)
    return run_job(job)


def _request(model: Model, dataset: Dataset, lora: Any, loss_fn: Any, optimizer: Any, config: FitConfig) -> Request:
    """`fit`'s arguments, under the names that the command line's settings have."""
    asked = {
        "model": model.name,
        "quantize": model.quantize,
        "matmul": model.matmul,
        "random_weights": loader.has_random_weights(model),
        "lora": dataclasses.asdict(model.lora) | ({} if lora is None else {"init_from": "your own adapter"}),
        "data": dataset.config,
        "loss": "sft" if loss_fn is None else getattr(loss_fn, "__qualname__", type(loss_fn).__name__),
        **(settings.fixed(loss_fn) if isinstance(loss_fn, objectives.Objective) else {}),
        **({"optim": optimizer} if isinstance(optimizer, OptimConfig) else {"optimizer": "your own"}),
    }
    usual = {"quantize": "nf4", "random_weights": False, "lora": LoraConfig(), "data": DataConfig(), "loss": "sft"}
    usual |= {"matmul": "float", "optim": OptimConfig()}
    asked, usual = asked | vars(config), usual | vars(FitConfig())
    return Request(settings.to_json(asked), settings.to_json(usual))


def _remat(asked: int | str, model: Model) -> str:
    if isinstance(asked, bool):
        return "all" if asked else "none"
    return str(model.remat if asked == "auto" and model.remat else asked)
