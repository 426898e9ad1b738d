"""Checkpoints of the training state: full tensors by name, so that any layout restores them.

    STEP/default/       orbax's tree
    STEP/fnqlora.json   the format version, each leaf's dtype and shape, and the run's fingerprints
    STEP/SHA256SUMS     of every other file: orbax restores a flipped bit without a word

A checkpoint is built aside and renamed into place, so a folder named by a number was once whole.
"""

import contextlib
import functools
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora import checksums, devices
from fnqlora.core import tree
from fnqlora.core.checks import check_leaves
from fnqlora.core.step import TrainState
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.models.model import Model
from fnqlora.ops import dtensors
from fnqlora.runs import orbax_worker
from fnqlora.runs.step_folders import require, steps
from fnqlora.sharding import world

FORMAT = 1
MANIFEST, SUMS = "fnqlora.json", "SHA256SUMS"
_NEWEST = "newest"  # names the step that was saved last, unless that is the highest


def save_state(path: str | os.PathLike[str], state: TrainState) -> None:
    """Save a checkpoint as `path/STEP`. Under a placement all ranks call this, and one writes to each path."""
    path = Path(path).expanduser()
    ranks, leaves = world.joined(), snapshot(state)
    if ranks.all_gather(os.path.abspath(path)).index(os.path.abspath(path)) == ranks.rank:
        write(path, int(state.step), leaves, {})
        if max(steps(path)) > int(state.step):  # of an earlier attempt, which is kept
            files.write_text(path / _NEWEST, str(int(state.step)))
        else:
            (path / _NEWEST).unlink(missing_ok=True)
    ranks.barrier()  # so that no rank goes on to read it early


def restore_state(path: str | os.PathLike[str], like: TrainState, step: int | None = None) -> TrainState:
    """The newest whole checkpoint in `path`, or that of `step`, with the structure and placement of `like`.

    state = restore_state("checkpoints", init_state(lora, optimizer, key(0)))
    """
    path = Path(path).expanduser()
    path = path / "checkpoints" if (path / "checkpoints").is_dir() else path
    step = choose(path, step, lambda message: warnings.warn(message, stacklevel=4))
    if step is None:
        raise UserError(f"There is no checkpoint in {path}. Pass the folder that fq.save_state was given.")
    return place(read(path, step), like)


def snapshot(state: TrainState) -> dict[str, Tensor]:
    """The state's leaves, full and on the CPU, in memory of their own: the next step may overwrite the state's."""

    def copy(x: Any) -> Tensor:
        return x.detach().to("cpu", copy=True) if isinstance(x, Tensor) else torch.from_numpy(np.asarray(x))

    leaves = tree.named(state)
    return dict(zip(leaves, map(copy, dtensors.gather(list(leaves.values()))), strict=True))


def place(stored: dict[str, Tensor], like: TrainState) -> TrainState:
    wanted = tree.named(like)
    shapes = {n: x if isinstance(x, Tensor) else torch.from_numpy(np.asarray(x)) for n, x in wanted.items()}
    check_leaves("checkpoint", stored, shapes)
    return tree.flatten(like)[1].unflatten(  # type: ignore[return-value]
        dtensors.place_like(stored[n], x) if isinstance(x, Tensor) else stored[n].item() for n, x in wanted.items()
    )


def write(path: Path, step: int, leaves: dict[str, Tensor], fingerprints: dict[str, Any]) -> None:
    # NumPy has no bfloat16, and orbax takes no empty array. The manifest makes up for both.
    arrays = {n: (x.view(torch.uint16) if x.dtype == torch.bfloat16 else x).numpy() for n, x in leaves.items()}
    shapes = {name: [str(x.dtype).removeprefix("torch."), *x.shape] for name, x in leaves.items()}
    target = path / str(step)
    with files.staging(path, target) as scratch:
        _orbax().call(scratch, step, {name: array for name, array in arrays.items() if array.size})
        folder = scratch / str(step)
        (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "fingerprints": fingerprints, "leaves": shapes}))
        (folder / SUMS).write_text("".join(f"{digest}  {name}\n" for name, digest in _digests(folder).items()))
        with contextlib.suppress(FileNotFoundError):
            target.rename(scratch / "replaced")
        try:
            files.publish(folder, target)
        except OSError:
            if not target.exists():  # Otherwise another process has just saved this step there.
                raise


def read(path: Path, step: int) -> dict[str, Tensor]:
    """The leaves of a checkpoint that `choose` has checked."""
    try:
        arrays = _orbax().call(path, step)
    except OSError as error:
        raise UserError(f"The checkpoint {path / str(step)} cannot be read: {error}") from error
    leaves = {}
    for name, (dtype, *shape) in manifest(path, step)["leaves"].items():
        stored = torch.tensor(arrays.pop(name)) if name in arrays else torch.empty(shape, dtype=getattr(torch, dtype))
        leaves[name] = stored.view(getattr(torch, dtype))
    return leaves


def read_adapter(path: Path, step: int, model: Model) -> TensorDict:
    leaves = read(path, step)
    return tree.nest({leaf: leaves[f"lora.{leaf}"].to(model.device) for leaf in model.lora_shapes})


def manifest(path: Path, step: int) -> dict[str, Any]:
    return json.loads((path / str(step) / MANIFEST).read_bytes())


def choose(path: Path, step: int | None, warn: Callable[[str], None]) -> int | None:
    """`step` or the newest step whose checkpoint is whole. None if there never was one."""
    if step is not None:
        require(path, step)
    problems: list[str] = []
    for candidate in _newest_first(path) if step is None else [step]:
        if (problem := _damage(path, candidate)) is None:
            for message in problems:
                warn(f"{message} Using step {candidate} instead.")
            return candidate
        problems.append(f"The checkpoint {path / str(candidate)} is damaged: {problem}.")
    if problems:
        raise UserError(f"{' '.join(problems)} Nothing was deleted. Restore a copy, or start a new run elsewhere.")
    return None


def _newest_first(path: Path) -> list[int]:
    found = steps(path)[::-1]
    with contextlib.suppress(OSError, ValueError):
        return found[found.index(int((path / _NEWEST).read_text())) :]
    return found


def set_aside_after(path: Path, step: int) -> None:
    """Keep damaged checkpoints under other names, out of the way of new ones, and clear unfinished saves."""
    (path / _NEWEST).unlink(missing_ok=True)
    for later in steps(path):
        if later > step:
            (path / str(later)).rename(path / f"{later}.damaged-{uuid.uuid4().hex[:4]}")
    for unfinished in path.glob(f"{files.PARTIAL}*"):
        shutil.rmtree(unfinished, ignore_errors=True)


def prune(path: Path, keep: int, best: int | None) -> None:
    for step in set(steps(path)[:-keep]) - {best}:
        with files.staging(path, path) as scratch:  # renamed first, so that no half-deleted one is ever seen
            (path / str(step)).rename(scratch / "old")


def _damage(path: Path, step: int) -> str | None:
    folder = path / str(step)
    try:
        version = int(manifest(path, step)["format"])
    except (OSError, ValueError, KeyError, TypeError):
        return f"{MANIFEST} is missing or unreadable"
    if version > FORMAT:
        raise UserError(f"{folder} has the newer format {version}; this fnqlora reads {FORMAT}. Upgrade fnqlora.")
    try:
        lines = (folder / SUMS).read_text().splitlines()
        expected = {name: digest for digest, name in (line.split("  ", 1) for line in lines)}
        found = _digests(folder)
    except (OSError, ValueError):
        return f"{SUMS} is missing, or a file is unreadable"
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            return f"{name} {'does not match its checksum' if name in found else 'is missing'}"
    return None


def _digests(folder: Path) -> dict[str, str]:
    found = (file for file in sorted(folder.rglob("*")) if file.is_file())
    summed = (file for file in found if file.name != SUMS and not file.name.startswith("."))  # such as .DS_Store
    return {file.relative_to(folder).as_posix(): checksums.of_file(file) for file in summed}


@functools.cache
def _orbax() -> orbax_worker.Worker:
    """One serves the whole process, as starting JAX takes seconds."""
    return orbax_worker.Worker(devices.HIDE_GPUS)
