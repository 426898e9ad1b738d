"""`fnqlora quantize`."""

import dataclasses
import shlex
from pathlib import Path

import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.cli import values
from fnqlora.cli.flags.quantize import QuantizeFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.console import format_bytes
from fnqlora.core.batch import Batch
from fnqlora.core.checks import check_images, check_length, check_tokens
from fnqlora.data import loading, report
from fnqlora.errors import UserError
from fnqlora.io.export import quantized_folder
from fnqlora.io.load import hub, loader, tokenizer
from fnqlora.io.load.presets import PRESETS
from fnqlora.io.load.weights import Weights
from fnqlora.models import kernels
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model
from fnqlora.ops import backend
from fnqlora.ops.formats import bitsandbytes
from fnqlora.quantizer import calibration, divergence, examples
from fnqlora.train import process

_TOKENS_ON_A_CPU, _TOKENS_ON_A_GPU = 6144, 16384


def main(flags: QuantizeFlags) -> None:
    device, name = start(flags.device), hub.canonical(flags.model)
    revision = hub.commit(name, flags.revision)
    config = hub.load_config(name, revision)
    model = loader.describe(name, config, LoraConfig(), "none", device, torch.float32)
    if model.prequantized is not None:
        raise UserError(f"{name} is quantised already. Train on it as it is, or pass the original model.")
    model = dataclasses.replace(model, revision=revision)
    calibrated, measured = _batches(flags, model) if flags.data.given else (None, None)
    model, weights = loader.open_weights(model)
    model = kernels.checked(model, CONSOLE.warn)

    notes = {"calibration": calibrated and {"tokens": len(calibrated.tokens), "seed": flags.seed}}
    dtype = loader.choose_dtype(flags.dtype, device, config)
    try:
        with process.exiting_on_sigterm(), quantized_folder.writing(flags.to, model, weights, dtype, notes) as keep:
            _quantize(model, weights, calibrated, keep)
    except torch.OutOfMemoryError as error:
        raise UserError(f"{device} ran out of memory. Pass fewer --tokens, or --device cpu.") from error

    size = format_bytes(sum(file.stat().st_size for file in flags.to.rglob("*.safetensors")))
    CONSOLE.show(f"The NF4 base is in {flags.to} ({size}).", *_describe_layout(model, weights))
    CONSOLE.show(f"Train on it with: fnqlora train --model {shlex.quote(_as_model(flags.to))}")
    if measured:
        _measure(flags, model, weights, measured)


def _batches(flags: QuantizeFlags, model: Model) -> tuple[Batch, Batch]:
    model_tokenizer = tokenizer.load_tokenizer(model.name, revision=model.revision)
    kind = loading.kind_for_any_use(flags.data)
    dataset, held_out = values.datasets(flags.data, model_tokenizer, flags.seed, kind, CONSOLE)
    CONSOLE.say(*report.summary(dataset), *report.of_held_out(dataset, held_out))
    tokens = flags.tokens or (_TOKENS_ON_A_GPU if devices.is_gpu(model.device) else _TOKENS_ON_A_CPU)
    batches = examples.choose(dataset, held_out, tokens, flags.seed, model.can_share_prefixes)
    for batch in batches:
        check_tokens(model, batch.tokens)
        check_images(model, batch.tokens, bool(batch.images))
        check_length(model, int(batch.positions.max()) + 1)
    CONSOLE.show(f"Calibrating on {_size(batches[0], len(batches[0].tokens), 'token')}.")
    return batches


def _quantize(model: Model, weights: Weights, batch: Batch | None, keep: calibration.Keep) -> None:
    left = dict.fromkeys(f"{name}.weight" for name in model.skeleton.block_linears)
    with CONSOLE.reporting("Quantising", len(left)) as advance:

        def done(name: str, leaf: Tensor) -> None:
            if name in left:
                keep(name, leaf)
                del left[name]
                advance()

        if batch:
            calibration.calibrate(model, weights, batch, done)
        if batch and left:
            CONSOLE.show(f"The data never reached {len(left)} weights, such as {min(left)}. They are plain NF4.")
        sources = weights.sources(model.skeleton)
        for name in list(left):
            done(name, bitsandbytes.encode(weights.read_leaf(model, name, sources[name], model.device)))


def _describe_layout(model: Model, weights: Weights) -> list[str]:
    if not (beyond := quantized_folder.unsupported_linears(model, weights)):
        return []
    what = "fused experts" if set(beyond) <= model.skeleton.experts.keys() else "layers"
    return [
        f"bitsandbytes' layout cannot hold {len(beyond)} of its weights: {what} such as {beyond[0]}. "
        "fnqlora reads them in NF4. For transformers they are there again, with the same values at their old size."
    ]


def _measure(flags: QuantizeFlags, model: Model, weights: Weights, batch: Batch) -> None:
    plain = dataclasses.replace(model, quantize="nf4", backend=backend.for_device(model.device, model.dtype))
    quantized = (plain, weights), loader.open_instead(plain, str(flags.to.resolve()), None)
    models = [(model, weights), *((kernels.checked(each, CONSOLE.warn), files) for each, files in quantized)]
    with CONSOLE.counting("Measuring", 3) as advance:
        before, after = divergence.kl_divergences(models, batch, advance)
    if after > before:
        CONSOLE.warn("Calibration did not help. Pass more data or more --tokens, or train on the original model.")
    rows = _size(batch, len(batch.target_rows), "target")
    CONSOLE.show(
        f"KL from the original, in nats a token, on {rows} not calibrated on:",
        f"  plain NF4   {before:.4g}",
        f"  calibrated  {after:.4g}",
    )


def _size(batch: Batch, count: int, unit: str) -> str:
    return f"{report.counted(len(batch.groups), 'example')} ({report.counted(count, unit)})"


def _as_model(folder: Path) -> str:
    """A preset's name wins over a folder's."""
    return f"./{folder}" if str(folder) in PRESETS else str(folder)
