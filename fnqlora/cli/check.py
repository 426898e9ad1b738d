"""`fnqlora check`: every fast path, then whole models, then a true-sized step, with no download."""

import dataclasses
import functools
import importlib.metadata
import json
import platform
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from fnqlora import data, devices
from fnqlora.cli import values
from fnqlora.cli.flags.check import CheckFlags
from fnqlora.cli.flags.training import TrainFlags
from fnqlora.cli.startup import start
from fnqlora.console import format_bytes
from fnqlora.core import generation, keys, losses, tree
from fnqlora.core.batch import pack
from fnqlora.core.gradients import value_and_grad
from fnqlora.core.lora import init_lora
from fnqlora.core.step import init_state, train_step
from fnqlora.errors import Notice
from fnqlora.io.load import hub, loader, tokenizer
from fnqlora.io.load.weights import random_leaf
from fnqlora.models import miniature
from fnqlora.models.lora_config import LoraConfig
from fnqlora.ops import backend, formats, trials, verify
from fnqlora.ops.backend import Backend
from fnqlora.ops.trials import Shape
from fnqlora.planner import machine
from fnqlora.train import objectives, optimizers, planning

_SHAPES = (
    Shape(out_features=256),
    Shape((3,), width=50, head_dim=24, window=2, softcap=2.0, sinks=True),
    Shape((130, 171), width=1088, out_features=192, heads=10, key_heads=5, head_dim=128),
)
_ATTENTION_SHAPES = (
    *(Shape((300, 1, 77), head_dim=dim, prefix=prefix) for dim, prefix in ((64, 0), (128, 150), (256, 0))),
    *(Shape((300, 1, 77), window=70, softcap=cap, prefix=n) for cap, n in ((0.0, 0), (0.0, 150), (2.0, 150))),
    Shape((300, 1, 77), sinks=True),
)
_MODEL_TOLERANCES = {torch.float32: 2e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SMALL = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
_GENERATING: dict[str, dict[str, Any]] = {
    "llama": {},
    "gemma2": {},
    "mixtral": {},
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
}
_GSM8K_LIKE = (140, 260, 190, 330, 170, 220, 150, 300)


class Workload(NamedTuple):
    kernels: Shape  # at which they are timed
    steps: list[tuple[str, tuple[int, ...]]]  # a preset, and a step's lengths
    seconds: float  # for which each of those is timed


_ON_A_CPU = Workload(Shape((200,) * 3, 576, 576, heads=8, key_heads=4), [("smollm2-135m", (40,) * 8)], 3)
_ON_A_GPU = Workload(
    Shape((2048,) * 2, 4096, 4096, heads=32, key_heads=16, head_dim=128),
    [("llama2-7b", (2048,) * 8), ("llama2-7b", _GSM8K_LIKE)],
    10,
)


class Result(NamedTuple):
    name: str
    status: str  # ok, FAILED or skipped
    figures: dict[str, Any]


Outcome = tuple[str, dict[str, Any]]  # a status and figures


def main(flags: CheckFlags) -> None:
    device = start(flags.device)
    began, facts = time.perf_counter(), _machine(device)
    results: list[Result] = []
    # One JSON document, but written a result at a time, so that a crash leaves those before it.
    heading = [f"{name}: {value}" for name, value in facts.items()]
    print(f'{{"machine": {json.dumps(facts)},\n"results": [' if flags.json else "\n".join([*heading, ""]), flush=True)
    for result in [_of_a_model(flags.model, device)] if flags.model else _results(device):
        row = {"name": result.name, "status": result.status, **result.figures}
        print(("," if results else " ") + json.dumps(row) if flags.json else _line(result), flush=True)
        results.append(result)

    failed, seconds = sum(result.status == "FAILED" for result in results), round(time.perf_counter() - began)
    if flags.json:
        print(f'],\n"ok": {json.dumps(not failed)}, "seconds": {seconds}}}')
    else:
        verdict = f"{failed} of {len(results)} checks failed. Please report all of this." if failed else "All is well."
        print(f"\n{verdict} It took {seconds} s.")
    if failed:
        raise SystemExit(1)


def _results(device: torch.device) -> Iterator[Result]:
    usual = loader.choose_dtype("auto", device, transformers.LlamaConfig())
    dtypes = list(dict.fromkeys([usual, torch.float16, torch.float32]))
    sound = {dtype: backend.for_device(device, dtype) for dtype in dtypes}
    for dtype, suited in sound.items():
        for trial in dict.fromkeys(suited.KERNELS.values()):
            shapes = _ATTENTION_SHAPES if trial == "attention" else _SHAPES
            for tried, verdict in verify.one_by_one(trial, suited, shapes, device, dtype):
                name = f"{tried.kernels[-1]}, {_name(dtype)}"
                if verdict.failure:  # The checks after this one do without it, as a run would.
                    sound[dtype] = sound[dtype].without(tried.kernels[-1:])
                    yield Result(name, "FAILED", {"reason": verdict.failure, "input": str(verdict.shape)})
                elif dtype == usual:
                    yield _guarded(name, _timed, trial, tried, verdict.error, device, dtype)
                else:
                    yield Result(name, "ok", {"error": verdict.error})
    for dtype in dtypes:
        for family in "llama", "gemma2":
            yield _guarded(f"small {family}, {_name(dtype)}", _small_model, family, sound[dtype], device, dtype)
    for family, special in _GENERATING.items():
        config = transformers.AutoConfig.for_model(family, **_SMALL, **special)
        yield _guarded(f"generation, small {family}", _generation, config, sound[usual], device, usual)
    for preset, lengths in _workload(device).steps:
        name = f"{preset}, {len(lengths)} x {round(np.mean(lengths))} tokens"
        yield _guarded(name, _speed, preset, lengths, sound[usual], device)


def _of_a_model(name: str, device: torch.device) -> Result:
    """On a few of its layers, with random weights."""
    config = hub.load_config(hub.canonical(name), shapes_suffice=True)
    dtype = loader.choose_dtype("auto", device, config)
    small = miniature.of(config, narrow=False)
    return _guarded(
        f"generation, {config.model_type}", _generation, small, backend.for_device(device, dtype), device, dtype
    )


def _workload(device: torch.device) -> Workload:
    return _ON_A_GPU if devices.is_gpu(device) else _ON_A_CPU


def _guarded(name: str, f: Callable[..., Outcome], *args: Any) -> Result:
    try:
        return Result(name, *f(*args))
    except Exception as error:  # The checks after it may still say something.
        return Result(name, "FAILED", {"reason": f"{type(error).__name__}: {error}"})


def _timed(trial: str, tried: Backend, error: float, device: torch.device, dtype: torch.dtype) -> Outcome:
    figures = {"error": error}
    for name, each in ("ms", tried), ("portable_ms", tried.only(())):
        run = trials.prepare(trial, each, _workload(device).kernels, trials.Draw(device, dtype, dtype))
        figures[name] = 1000 * min(_seconds(run, device) for _ in range(4))
    return "ok", figures


def _small_model(family: str, kernels: Backend, device: torch.device, dtype: torch.dtype) -> Outcome:
    """Its loss and gradients against the CPU's portable ones. The two families cover most of what a step can do."""
    capped = family == "gemma2"
    special = {"sliding_window": 24, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16} if capped else {}
    config = transformers.AutoConfig.for_model(family, **_SMALL, **special)
    lora_config = LoraConfig(targets=("all-linear", "lm_head")) if capped else LoraConfig(dropout=0.1)
    generator = keys.generator(keys.key(0))
    first, second = (torch.randint(512, (n,), generator=generator) for n in (90, 33))
    batch = pack([first, second, torch.cat([first[:40], second])], share_prefixes=capped)

    describe = functools.partial(loader.describe, family, config, lora_config, "nf4")
    exact = describe(devices.CPU, torch.float32, skip_kernels="all")
    base = {name: random_leaf(exact, name, devices.CPU) for name in exact.base_shapes}
    lora = {name: 0.05 * torch.randn(x.shape, generator=generator) for name, x in exact.lora_shapes.items()}

    def gradients(model: Any) -> list[torch.Tensor]:
        def move(x: torch.Tensor) -> torch.Tensor:
            moved = formats.map_parts(lambda part: part.to(model.device), x)
            return moved if formats.is_quantized(x) else moved.to(model.dtype)

        placed = tree.map(move, tree.nest(base))
        f = value_and_grad(lambda adapter: losses.loss(model, placed, adapter, batch, keys.key(1)))
        return [x.cpu() for x in tree.leaves(f(tree.map(lambda x: x.to(model.device), tree.nest(lora))))]

    fast = dataclasses.replace(describe(device, dtype, remat=1), backend=kernels)
    expected, found = gradients(exact), gradients(fast)
    errors = torch.stack([(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)])
    if not errors.isfinite().all():
        return "FAILED", {"reason": "the loss or a gradient is not finite"}
    status = "ok" if errors.max() <= _MODEL_TOLERANCES[dtype] else "FAILED"
    return status, {"loss_error": float(errors[0]), "gradient_error": float(errors[1:].max())}


def _generation(config: Any, kernels: Backend, device: torch.device, dtype: torch.dtype) -> Outcome:
    """A step that cannot be recorded is no fault. A recording that fails its comparison with the step is one."""
    model = dataclasses.replace(loader.describe("it", config, LoraConfig(), "nf4", device, dtype), backend=kernels)
    base = tree.nest({name: random_leaf(model, name, device) for name in model.base_shapes})
    lora = tree.map(lambda x: x + 0.01, init_lora(keys.key(0), model, base))
    with warnings.catch_warnings(action="error", category=Notice):
        return "ok", {"step": generation.path(model, base, lora)}


def _speed(preset: str, lengths: tuple[int, ...], kernels: Backend, device: torch.device) -> Outcome:
    """Steps on random weights and tokens, as planned for `train`'s default flags."""
    devices.empty_cache(device)
    flags = TrainFlags(model=preset)
    config = values.model_config(flags, shapes_suffice=True)
    model = values.model(flags, config, device, loader.choose_dtype(flags.dtype, device, config))
    model = dataclasses.replace(model, backend=kernels)
    work = planning.workload(model, objectives.sft(), np.array(lengths), None, flags)
    plan = planning.make_plan(model, [flags.placement.resolve(1)], work, flags, machine.measure(device, None))
    if not plan.fits:
        return "skipped", {"reason": f"it needs {format_bytes(plan.peak_bytes)}, which is more than is free"}

    generator = np.random.default_rng(0)
    rows = [{"input_ids": generator.integers(3, 259, length).tolist()} for length in lengths]
    dataset = data.load(rows, tokenizer.byte_tokenizer())
    batches = next(data.batches(dataset, flags.batch_size, micro_tokens=plan.micro_tokens))
    model, optimizer = plan.model, optimizers.build(flags.optim, 0, 1000)
    base = loader.UnreadBase(model, None, plan.grid).read()
    state = init_state(init_lora(keys.key(0), model, base), optimizer, keys.key(1))
    devices.reset_peak_memory(device)

    seconds: list[float] = []
    while sum(seconds[1:]) < _workload(device).seconds and len(seconds) <= 50:  # The first step warms up.
        began = time.perf_counter()
        state, metrics = train_step(model, optimizer, base, state, batches)
        if metrics["skipped"]:  # which waits for the device
            return "FAILED", {"reason": f"step {len(seconds) + 1} is not finite"}
        seconds.append(time.perf_counter() - began)
    return "ok", {
        "tokens_per_second": round(sum(lengths) / np.mean(seconds[1:])),
        "peak_gib": machine.peak_memory(device)["peak_memory_bytes"] / 2**30,
        "predicted_gib": plan.peak_bytes / 2**30,
        "dtype": _name(model.dtype),
        "micro_tokens": plan.micro_tokens,
        "remat": model.remat,
    }


def _machine(device: torch.device) -> dict[str, str]:
    packages = ["fnqlora", "torch", "transformers", "torchao", "tensordict", "triton"]
    installed = (d for package in packages for d in importlib.metadata.distributions(name=package))
    versions = {distribution.name: distribution.version for distribution in installed}
    facts = {
        "system": f"{platform.platform()}, Python {platform.python_version()}",
        "packages": ", ".join(f"{name} {version}" for name, version in versions.items()),
        "cpu": f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads",
    }
    free, total = devices.free_memory(device), devices.total_memory(device)
    memory = f", {format_bytes(free)} free of {format_bytes(total)}" if free and total else ""
    return facts | {"gpu": devices.describe_gpu(device) + memory}


def _seconds(f: Callable[[], Any], device: torch.device) -> float:
    began = time.perf_counter()
    f()
    devices.synchronize(device)
    return time.perf_counter() - began


def _line(result: Result) -> str:
    figures = (f"{k.replace('_', ' ')}: {f'{v:.3g}' if isinstance(v, float) else v}" for k, v in result.figures.items())
    return f"{result.status:8}{result.name:34}{', '.join(figures)}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
