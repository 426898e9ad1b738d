"""From a model's name to its description and its frozen base."""

import dataclasses
import operator
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from fnqlora import devices
from fnqlora.console import Console
from fnqlora.errors import UserError
from fnqlora.io.load import caveats, hub, in_memory, quantized, tower
from fnqlora.io.load.quantized import kinds
from fnqlora.io.load.weights import Weights, random_leaf
from fnqlora.models import families, kernels, probe, stock
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import MATMULS, Model
from fnqlora.models.skeleton import Skeleton, build
from fnqlora.ops import backend, formats
from fnqlora.ops.ranks import ALONE, Ranks
from fnqlora.sharding import world
from fnqlora.sharding.base import place
from fnqlora.sharding.spec import Grid, Placement

_RANDOM = "random weights of "
_DEFAULT_LORA, _QUIET = LoraConfig(), Console(quiet=True)


def load(
    name: str | os.PathLike[str] | torch.nn.Module,
    lora: LoraConfig = _DEFAULT_LORA,
    *,
    quantize: str = "nf4",
    matmul: str = "float",
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    remat: bool | int | str = False,
    compile: bool = False,
    offload: Sequence[str] = (),
    placement: Placement | None = None,
    random_weights: bool = False,
    revision: str | None = None,
    skip_kernels: Sequence[str] = (),
) -> tuple[Model, Any]:
    """The description of a preset, a hub id, a folder or a transformers model in memory, and its frozen base.

    Args:
        quantize: "nf4", "int8" or "none", for the blocks' linear weights. A checkpoint that is quantised already
            stays as it is under "nf4", and is converted under the others.
        matmul: "int8" multiplies those weights and the head in integers, however they are stored. That is faster,
            and a little less exact.
        device: the default is a GPU if there is one.
        dtype: for computing: float32, bfloat16 or float16. The default is bfloat16 on a GPU or a CPU that has it,
            float16 on an older GPU for the families that tolerate it, and otherwise float32.
        remat: recompute blocks in backward: True or "all", or how many.
        compile: run the blocks through `torch.compile` when training.
        offload: keep on the host: "activations" (the inputs of recomputed blocks) and "embedding".
        placement: spreads the base over torchrun's ranks. Without it this process is on its own.
        random_weights: the true shapes with random values and no download, for dry runs.
        revision: a branch, a tag or a commit of a hub model. `model.revision` is the commit that was used.
        skip_kernels: fast paths to leave out, as `fnqlora check` names them, or "all". `model.backend.kernels` are
            those in use.
    """
    grid = Placement().resolve(1) if placement is None else placement.resolve(world.size())
    if isinstance(name, str | os.PathLike):
        name, held = hub.canonical(name), None
        revision = hub.commit(name, revision) if revision or not random_weights else None
        config = hub.load_config(name, revision, shapes_suffice=random_weights)
    elif revision or random_weights:
        raise UserError("`revision` and `random_weights` have no effect on a model in memory. Leave them out.")
    else:
        held = in_memory.InMemory(name)
        name, config = held.name, held.config
    device = devices.choose(device)
    ranks = ALONE if placement is None else world.join(device)
    dtype = common_dtype(ranks, choose_dtype(dtype, device, config))
    model = describe(name, config, lora, quantize, device, dtype, remat, compile, offload, skip_kernels, matmul)
    if idle := idle_settings(model, grid, recomputes=bool(model.remat)):
        raise UserError(" ".join(idle.values()))
    model = dataclasses.replace(model, ranks=ranks, revision=revision)
    model, base = open_base(model, grid, random_weights) if held is None else _open_in_memory(model, grid, held)
    return model, base.read()


def _open_in_memory(model: Model, grid: Grid, held: Any) -> tuple[Model, "UnreadBase"]:
    found = in_memory.fingerprint(model.skeleton, held.sources(model.skeleton), held.load)
    model = ready_to_run(dataclasses.replace(model, fingerprint=found, stop=held.stop))
    model = dataclasses.replace(model, tower=tower.of_a_module(model, held.tensors))
    return model, UnreadBase(model, held, grid)


@dataclasses.dataclass
class UnreadBase:
    """A base whose files are checked. Reading takes minutes, so it waits until nothing else can be refused."""

    model: Model
    weights: Weights | None  # None for random ones
    grid: Grid
    _base: Any = None

    def has_fingerprint(self, recorded: str | None) -> bool:
        """True of None. That of a model in memory is of its values, which files may hold too."""
        if recorded and recorded.startswith(in_memory.OF_VALUES) and self.weights:
            skeleton = self.model.skeleton
            return recorded == in_memory.fingerprint(skeleton, self.weights.sources(skeleton), self.weights.load)
        return recorded in (None, self.model.fingerprint)

    def read(self, console: Console = _QUIET) -> Any:
        """Streams it into its placement, the first time."""
        if self._base is None:
            sources = self.weights.sources(self.model.skeleton) if self.weights else {}
            with console.counting("Loading", len(self.model.base_shapes)) as advance:

                def leaf(name: str, device: torch.device) -> Tensor:
                    advance()
                    if self.weights is None:
                        return random_leaf(self.model, name, device)
                    return self.weights.read_leaf(self.model, name, sources[name], device)

                self._base = place(self.model, leaf, self.grid)
        return self._base


def open_base(
    model: Model, grid: Grid, random_weights: bool, tell: Callable[[str], None] | None = warnings.warn
) -> tuple[Model, UnreadBase]:
    """Without `tell`, for a model that will not run, no kernel is checked or used."""
    weights = None
    if random_weights:
        model = with_random_weights(model)
        model = dataclasses.replace(model, tower=tower.at_random(model))
    else:
        model, weights = open_weights(model)
    model = ready_to_run(model, tell) if tell else dataclasses.replace(model, backend=backend.PORTABLE)
    return model, UnreadBase(model, weights, grid)


def ready_to_run(model: Model, warn: Callable[[str], None] = warnings.warn) -> Model:
    """With its kernels checked, and after warnings about what will be slow, large or left out."""
    for message in caveats.of(model):
        warn(message)
    return kernels.checked(model, warn)


def idle_settings(model: Model, grid: Grid, recomputes: bool) -> dict[str, str]:
    """Where `offload` or the placement has nothing to act on: a message, by the setting's name in a run's record."""
    idle = {f"placement.{name}": message for name, message in grid.idle.items()}
    if "activations" in model.offload and not recomputes:
        idle["offload"] = "`offload='activations'` has no effect while no block is recomputed. Pass `remat='all'` too."
    if "embedding" in model.offload and not model.host_leaves:
        idle["offload"] = "`offload='embedding'` has no effect, as the embedding is tied to the head. Leave it out."
    return idle


def with_random_weights(model: Model) -> Model:
    return dataclasses.replace(model, fingerprint=_RANDOM + model.name)


def has_random_weights(model: Model) -> bool:
    return model.fingerprint == _RANDOM + model.name


def describe(
    name: str,
    config: Any,
    lora: LoraConfig,
    quantize: str,
    device: torch.device,
    dtype: str | torch.dtype | None,
    remat: bool | int | str = False,
    compile: bool = False,
    offload: Sequence[str] = (),
    skip_kernels: Sequence[str] = (),
    matmul: str = "float",
) -> Model:
    """The model, without reading a weight or checking a kernel."""
    offload, skip_kernels = ((names,) if isinstance(names, str) else tuple(names) for names in (offload, skip_kernels))
    if quantize not in formats.CHOICES:
        raise UserError(f"`quantize` is {quantize!r}. Pass one of {', '.join(formats.CHOICES)}.")
    if matmul not in MATMULS:
        raise UserError(f"`matmul` is {matmul!r}. Pass {' or '.join(MATMULS)}.")
    if unknown := set(offload) - {"activations", "embedding"}:
        raise UserError(f"`offload` names {min(unknown)!r}. Pass 'activations', 'embedding' or both.")
    if not isinstance(compile, bool):
        raise UserError(f"`compile` is {compile!r}. Pass True or False.")
    dtype = choose_dtype(dtype, device, config)
    chosen = backend.for_device(device, dtype, skip_kernels)
    if kind := families.unknown_rope(config):
        version = transformers.__version__
        raise UserError(f"{name} has the RoPE type {kind!r}, which transformers {version} does not know. Upgrade that.")
    kinds.require_readable(name, config)  # before the probe takes its time
    skeleton = build(config, probe.choose_attention(config), dtype, device)
    if shared := [name for name in skeleton.block_linears if f"{name}.weight" not in skeleton.shapes]:
        raise stock.refusal(config, f"its blocks share weights, such as {shared[0]}")
    options = count_remat(remat, len(skeleton.blocks)), compile, offload
    named: dict[str, Any] = {"prequantized": quantized.expected(name, skeleton), "backend": chosen, "matmul": matmul}
    return Model(name, skeleton, lora, quantize, device, dtype, *options, **named)


def as_stored(model: Model) -> Model:
    """For a plan. If a quantised checkpoint's files are at hand, they say how it is stored better than its config."""
    folder = None if model.prequantized is None else hub.local_folder(model.name, model.revision)
    if folder is None or not hub.has_weights(folder):
        return model
    return dataclasses.replace(model, prequantized=Weights(folder, model.skeleton.config).prequantized(model.skeleton))


def open_weights(model: Model) -> tuple[Model, Weights]:
    """Download and check the files. A stored head that differs from its tied embedding unties them."""
    skeleton = model.skeleton
    weights = Weights(hub.folder(model.name, model.revision, weights=True), skeleton.config)
    sources, head = weights.sources(skeleton), weights.find(skeleton, f"{skeleton.head.name}.weight")
    if skeleton.tied and head and weights.sample(head.key) != weights.sample(sources[f"{skeleton.tied}.weight"].key):
        skeleton.config.tie_word_embeddings = model.config.tie_word_embeddings = False
        model = dataclasses.replace(
            model, skeleton=build(skeleton.config, skeleton.attention, model.dtype, model.device)
        )
    stop = (*hub.generation_stops(weights.folder), *model.stop)
    prequantized = weights.prequantized(model.skeleton)
    model = dataclasses.replace(model, fingerprint=weights.fingerprint(), stop=stop, prequantized=prequantized)
    return dataclasses.replace(model, tower=tower.in_files(model, weights)), weights


def open_instead(model: Model, name: str, revision: str | None) -> tuple[Model, Weights]:
    """The same model and adapter settings over another checkpoint, which must have its shapes."""
    other = dataclasses.replace(model, name=name, revision=hub.commit(name, revision))
    config = hub.load_config(name, other.revision)
    kinds.require_readable(name, config)
    return open_weights(dataclasses.replace(other, skeleton=_same_skeleton(model, config, name)))


def _same_skeleton(model: Model, config: Any, name: str) -> Skeleton:
    if config.model_type == model.skeleton.config.model_type:
        skeleton = build(config, model.skeleton.attention, model.dtype, model.device)
        shapes = ({n: m.adapter_shapes(1) for n, m in each.adaptable.items()} for each in (skeleton, model.skeleton))
        if operator.eq(*shapes):
            return skeleton
    raise UserError(f"{name} does not have the architecture and the shapes of {model.name}.")


def choose_dtype(dtype: str | torch.dtype | None, device: torch.device, config: Any) -> torch.dtype:
    if dtype is None or dtype == "auto":
        fastest = devices.fastest_dtype(device)
        return torch.float32 if fastest == torch.float16 and not families.tolerates_float16(config) else fastest
    name = str(dtype).removeprefix("torch.")
    if name not in ("float32", "bfloat16", "float16"):
        raise UserError(f"`dtype` is {name}, which is not supported. Pass float32, bfloat16 or float16.")
    return getattr(torch, name)


def common_dtype(ranks: Ranks, local: torch.dtype) -> torch.dtype:
    """One for all ranks, whose devices may be of different ages. Where they differ, the oldest's."""
    found = ranks.all_gather(local)
    return next(dtype for dtype in (torch.float32, torch.float16, local) if dtype in found)


def count_remat(remat: bool | int | str, blocks: int) -> int:
    if remat is True or remat == "all":
        return blocks
    if remat is False or remat == "none":
        return 0
    if not str(remat).isdigit():
        raise UserError(f"`remat` is {remat!r}. Pass none, all or a number of blocks.")
    return min(int(remat), blocks)
