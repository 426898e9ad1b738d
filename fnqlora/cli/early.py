"""What can be refused from the flags and a glance at the files, before torch is imported."""

import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnqlora import settings
from fnqlora.cli.flags.export import ExportFlags
from fnqlora.cli.flags.inference import (
    OF_QUESTIONS,
    OF_TOOLS,
    DecodingFlags,
    EvalFlags,
    GenerateFlags,
    RunFlags,
    ServeFlags,
    ToolFlags,
)
from fnqlora.cli.flags.quantize import QuantizeFlags
from fnqlora.cli.flags.training import LOSSES, ShowDataFlags, SweepFlags, TrainFlags
from fnqlora.data import loading
from fnqlora.data.config import DataConfig, Format2Config
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.export import predictions
from fnqlora.runs import record, step_folders
from fnqlora.runs.sweeps import AXES
from fnqlora.serve import address

_BINARY = (".parquet", ".xlsx")


def refuse(flags: Any) -> None:
    if unused := next(_without_effect(flags), None):
        raise UserError(f"--{unused[0].replace('_', '-')} has no effect {unused[1]}")
    if isinstance(flags, RunFlags) and isinstance(flags.step, int) and record.read(flags.run / record.NAME):
        step_folders.require(flags.run / "checkpoints", flags.step)
    if isinstance(flags, ServeFlags):
        address.require_protection(flags.host)
        _require_extra("serve", "fastapi", "uvicorn")
    if isinstance(flags, EvalFlags) and flags.tasks:
        _require_extra("tasks", "lm_eval")
    if isinstance(flags, TrainFlags) and flags.metric and not flags.data.holds_out:
        raise UserError("--metric is scored on held-out rows. Pass --data.eval-fraction or --data.eval-path.")
    if isinstance(flags, ExportFlags | QuantizeFlags):
        files.require_new_folder(flags.to, "--to")
    if isinstance(flags, GenerateFlags) and flags.to:
        _refuse_for_predictions(flags.to, "--to")
    if isinstance(flags, EvalFlags) and flags.predictions:
        _refuse_for_predictions(flags.predictions, "--predictions")
    if isinstance(flags, EvalFlags):
        loading.check_first_rows(flags.data, flags.kind_of_rows(record.kind_of_rows(record.notes_of(flags.run))))
    if isinstance(flags, QuantizeFlags):
        loading.kind_for_any_use(flags.data)
    if isinstance(flags, ShowDataFlags) and flags.dump:
        _refuse_to_overwrite(flags.dump, "--dump")
    if isinstance(flags, TrainFlags):
        rules = Format2Config if flags.data.format_2_fingerprints else DataConfig
        for config in flags.data, *(source for source, _ in flags.data.each_source()):
            loading.check_first_rows(rules(**settings.fields_of(config, DataConfig)), flags.reads)


def _require_extra(extra: str, *modules: str) -> None:
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(f'That needs {missing[0]}. In the clone of fnqlora, run: pip install -e ".[{extra}]"')


def _refuse_for_predictions(path: Path, flag: str) -> None:
    if path.suffix.lower() not in predictions.SUFFIXES:
        raise UserError(f"{flag} is {path}. Pass a name that ends in one of {', '.join(predictions.SUFFIXES)}.")
    _refuse_to_overwrite(path, flag)


def _refuse_to_overwrite(path: Path, flag: str) -> None:
    if path.exists() and (path.is_dir() or path.stat().st_size):
        raise UserError(f"{path} exists, and is never overwritten. Pass another {flag}.")
    files.require_writable(path, flag)


def _without_effect(flags: Any) -> Iterator[tuple[str, str]]:
    """Each setting that cannot act, with the reason and the cure."""
    if isinstance(flags, TrainFlags):  # What a run's record holds passes, so that the run resumes and repeats.
        yield from ((name, cure) for name, cure in _unused_in_training(flags) if name in flags.given)
    if isinstance(flags, DecodingFlags) and flags.seed and not flags.temperature:
        yield "seed", "on greedy decoding. Pass a --temperature above 0, or leave it out."
    if isinstance(flags, ToolFlags) and not flags.has_tools:
        given = (name for name in OF_TOOLS if getattr(flags, name) is not None)
        yield from ((name, "without --tools or --environment. Leave it out.") for name in given)
    if isinstance(flags, EvalFlags):
        yield from _unused_in_eval(flags)
    if isinstance(flags, GenerateFlags):
        for name in ("json_schema", "temperature", "max_new_tokens", "repetition_penalty") if flags.choices else ():
            if getattr(flags, name) != getattr(GenerateFlags, name):
                yield name, "beside --choices, which takes the likeliest label. Keep one."
        used = OF_QUESTIONS if flags.data.path else ("processor_kwargs",) if flags.image else ()
        for name, value in vars(flags.data).items():
            if name not in used and value != getattr(DataConfig, name):
                yield f"data.{name}", f"on generate{' --prompt' * (name in OF_QUESTIONS)}. Leave it out."
    if isinstance(flags, EvalFlags | QuantizeFlags) and flags.data.extras:
        yield "data.extras", "outside training with a loss of your own. Leave it out."
    if isinstance(flags, QuantizeFlags) and flags.seed and not flags.data.given:
        yield "seed", "without calibration. Pass --data.path, or leave it out."


def _unused_in_eval(flags: EvalFlags) -> Iterator[tuple[str, str]]:
    if flags.choices and flags.has_tools:
        yield "tools" if flags.tools else "environment", "beside --choices, which takes the likeliest label. Keep one."
    if not flags.tasks:
        given = (name for name in ("limit", "shots") if getattr(flags, name) is not None)
        yield from ((name, "without --tasks. Leave it out.") for name in given)
        return
    of_data = [f"data.{name}" for name, value in vars(flags.data).items() if value != getattr(DataConfig, name)]
    answering = "exact_match", "predictions", "metric", "choices", "tools", "environment"
    of_rows = [name for name in answering if getattr(flags, name)]
    yield from ((name, "on --tasks, which have their own. Run eval once for each.") for name in (*of_data, *of_rows))


def _unused_in_training(flags: TrainFlags) -> Iterator[tuple[str, str]]:
    if flags.loss != "dpo":
        yield "dpo_beta", "on this loss. Pass --loss dpo, or leave it out."
    for loss in (loss for loss in ("grpo", "kto", "distill") if loss != flags.loss):
        cure = f"on this loss. Pass --loss {loss}, or leave it out."
        yield from ((f"{loss}.{name}", cure) for name in vars(getattr(flags, loss)))
    if not (flags.grpo.tools or flags.grpo.environment):
        yield from ((f"grpo.{name}", "without --grpo.tools or --grpo.environment. Leave it out.") for name in OF_TOOLS)
    if flags.data.extras and flags.loss in LOSSES:
        yield "data.extras", "on a built-in loss. Pass --loss FILE.py:NAME, or leave it out."
    if flags.data.overlong == "cut" and flags.data.max_length is None and not flags.data.sources:
        yield "data.overlong", "without --data.max-length, as only that cuts. Pass it, or leave this out."
    if flags.lora.allow_other_base and not flags.lora.init_from:
        yield "lora.allow_other_base", "without --lora.init-from. Leave it out."
    paths = (*flags.data.path, *flags.data.eval_path)
    if flags.data.encoding and not flags.data.sources and all(path.endswith(_BINARY) for path in paths):
        yield "data.encoding", "without a text file to read. Leave it out."
    if isinstance(flags, SweepFlags):
        yield from ((name, f"beside --{axis}. Keep one.") for axis, name in AXES.items() if getattr(flags, axis))
