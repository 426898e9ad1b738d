"""The modules that stand in for transformers' own in the skeleton. They hold tensors only during a call."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fnqlora import compat
from fnqlora.errors import UserError
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.prepared import Prepared
from fnqlora.ops import custom, formats, linear, rowwise
from fnqlora.ops.backend import Backend

MLP_SLICE = 8192  # tokens


class Lock:
    """Modules hold one call's tensors at a time, so threads take turns. A copy of a model gets a lock of its own."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: Any) -> None:
        self._lock.release()

    def __reduce__(self) -> Any:
        return Lock, ()


class Settings(NamedTuple):
    backend: Backend
    lora: LoraConfig


class StandIn(nn.Module):
    """Models that share a skeleton may differ in their settings, so `configure` hands those in for each call."""

    settings: Settings


class Adaptable(StandIn):
    """A module with empty buffers for an adapter's operands, which `functional_call` fills. A holds the scale."""

    lora_A: Tensor | None
    lora_B: Tensor
    lora_magnitude: Tensor | None

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.add_buffers("lora_A", "lora_B", "lora_magnitude")

    def adapter_shapes(self, rank: int) -> dict[str, tuple[int, ...]]:
        return {"lora_A": (rank, self.in_features), "lora_B": (self.out_features, rank)}

    def from_stock(self, weight: Tensor) -> Tensor:
        """The weight as the base holds it, from transformers' own."""
        return weight

    def to_stock(self, weight: Tensor) -> Tensor:
        return weight

    def add_buffers(self, *names: str) -> None:
        for name in names:
            self.register_buffer(name, None, persistent=False)


class Linear(Adaptable):
    """y = g * (W x + s B A x) + bias, where g is 1, or for DoRA magnitude / |W + s B A| row by row."""

    weight: Tensor  # a leaf of any format; for the compiler, its first part, beside the others
    bias: Tensor | None
    seeds: Tensor | None  # a random word for each token, when there is dropout
    prepared: Prepared | None = None  # while its tensors stay for many calls

    def __init__(self, in_features: int, out_features: int, transposed: bool) -> None:
        super().__init__(in_features, out_features)
        self.transposed = transposed  # whether checkpoints store the weight as (in, out), as GPT-2's do
        self.add_buffers(*formats.PART_NAMES, "bias", "seeds")

    def from_stock(self, weight: Tensor) -> Tensor:
        return weight.mT if self.transposed else weight

    def to_stock(self, weight: Tensor) -> Tensor:
        return weight.mT if self.transposed else weight

    def forward(self, inputs: Tensor) -> Tensor:
        if self.seeds is not None and self.seeds.shape[0] * self.in_features != inputs.numel():
            raise UserError("This architecture has a layer that sees only some tokens. Pass `dropout=0`.")
        x = inputs.reshape(-1, self.in_features)
        if self.lora_A is None or self.lora_A.dtype == x.dtype:
            y = project(x, [self])
        else:  # Some families run a small layer in float32.
            y = project(x.to(self.lora_A.dtype), [self]).to(x.dtype)
        return y.view(*inputs.shape[:-1], self.out_features)


def project(x: Tensor, modules: Sequence[Linear]) -> Tensor:
    """The outputs, side by side, of linear layers that share the input `x` of shape (tokens, in)."""
    if (prepared := modules[0].prepared) is not None and not custom.traced(x):
        if (key := (x.dtype, prepared.one_token_each, *modules)) not in prepared.products:
            prepared.products[key] = _prepare(prepared, modules, x.dtype)
        return prepared.products[key](x)
    buffers, layers = _operands(modules)
    backend, config = modules[0].settings
    if len({layer.a.shape[0] for layer in layers if layer.a is not None}) > 1:  # of several ranks
        return _joined([project(x, [module]) for module in modules])
    if config.dora and any(layer.a is not None for layer in layers):
        y = dora(backend, x, layers, [each["lora_magnitude"] for each in buffers], config.dropout)
    else:
        y = linear.project(backend, x, layers, config.dropout)
    return y if buffers[0]["bias"] is None else y + _joined([each["bias"] for each in buffers])


def _operands(modules: Sequence[Linear]) -> tuple[list[dict[str, Any]], list[linear.Layer]]:
    buffers = [compat.buffers(module) for module in modules]
    return buffers, [
        linear.Layer(formats.from_named_parts(each), module.out_features, each["lora_A"], each["lora_B"], each["seeds"])
        for module, each in zip(modules, buffers, strict=True)
    ]


def _prepare(prepared: Prepared, modules: Sequence[Linear], dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """`project`, with all that does not depend on the input done now."""
    backend = modules[0].settings.backend
    backend = backend if prepared.one_token_each else backend.without(["few-rows"])
    return prepared.projection((dtype, *modules), backend, lambda: _operands(modules), modules[0].in_features, dtype)


def dora(
    backend: Backend, x: Tensor, layers: Sequence[linear.Layer], magnitudes: Sequence[Tensor | None], rate: float
) -> Tensor:
    gains = linear.dora_gains(backend, layers, magnitudes, x.dtype)
    if all(layer.seeds is None for layer in layers):
        y = linear.project(backend, x, layers)
        return torch.addcmul(y, y, _joined(gains))

    outputs = []
    for layer, gain in zip(layers, gains, strict=True):  # as in PEFT, the base alone sees what dropout took away
        dropped = x if layer.seeds is None else rowwise.dropout(backend, x, layer.seeds[None], rate)[0]
        y = linear.project(backend, dropped, [layer._replace(seeds=None)])
        rest = linear.project(backend, x - dropped, [linear.Layer(layer.weight, layer.out_features)])
        outputs.append(torch.addcmul(y, y, gain) + rest)
    return _joined(outputs)


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0]


class Embedding(Adaptable):
    """Looks rows up where the table is, adapts them, and leaves any scaling to the stock module."""

    weight: Tensor
    rows: Tensor | None  # trained ones, which replace the table's
    row_tokens: Tensor  # theirs, ascending

    def __init__(self, stock: nn.Embedding) -> None:
        super().__init__(stock.num_embeddings, stock.embedding_dim)
        self.add_buffers("weight", "rows", "row_tokens")
        stock.padding_idx = None  # its indices will be row numbers, not tokens
        self.stock = stock

    def forward(self, ids: Tensor) -> Tensor:
        flat = ids.reshape(-1)
        stored = flat if self.rows is None else flat.clamp(max=len(self.weight) - 1)
        rows = self.weight[stored.to(self.weight.device)].to(ids.device)
        if self.rows is not None:
            places = torch.searchsorted(self.row_tokens, flat).clamp(max=len(self.rows) - 1)
            trained = nn.functional.embedding(places, self.rows).to(rows.dtype)
            rows = torch.where((self.row_tokens[places] == flat)[:, None], trained, rows)
        if self.lora_A is not None:
            a, b = self.lora_A, self.lora_B
            adapted = rows + nn.functional.embedding(flat, a.T) @ b.T
            if self.lora_magnitude is not None:
                table = formats.frozen(self.weight.to(ids.device).T)
                adapted = adapted * (self.lora_magnitude / linear.row_norms(self.settings.backend, table, a, b))
            rows = adapted.to(rows.dtype)
        numbers = torch.arange(len(flat), device=ids.device).view(ids.shape)
        return functional_call(self.stock, {"weight": rows}, (numbers,))


class Wrapper(nn.Module):
    """Stands in for `inner`, whose attributes transformers may still read."""

    inner: nn.Module

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)


class Seam(Wrapper):
    """Hands each call of a block, an embedding or an outer linear layer to the forward pass in progress."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__(inner)
        self.handler: Callable[..., Any] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.handler is not None, "the skeleton has no weights of its own: call it through fq.apply"
        return self.handler(*args, **kwargs)


class RopeByExample(Wrapper):
    """Long and dynamic RoPE follow the largest position they are given, and remember it.

    Each example goes alone through a fresh copy, so that a long one does not change its neighbours.
    """

    one_token_each = False  # as in a step of generation

    def __init__(self, inner: nn.Module, switch: int | None) -> None:
        """With a `switch`, it has one set of frequencies below that length, and one from there on."""
        super().__init__(inner)
        self.switch = switch
        self.settled: list[nn.Module] = []  # a copy for each set

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if self.one_token_each and self.switch:  # with no wait, so that it can be recorded
            self.settled = self.settled or [self._settled_at(x, length) for length in (1, self.switch)]
            short, long = (rope(x, position_ids) for rope in self.settled)
            is_long = (position_ids > self.switch - 2)[:, :, None]
            return tuple(torch.where(is_long, *tables) for tables in zip(long, short, strict=True))
        starts = (((position_ids[0, 1:] == 0) | self.one_token_each).nonzero()[:, 0] + 1).tolist()
        parts = [self._fresh()(x, positions, *args, **kwargs) for positions in position_ids.tensor_split(starts, 1)]
        return tuple(torch.cat(tables, 1) for tables in zip(*parts, strict=True))

    def _fresh(self) -> Any:
        fresh = copy.copy(self.inner)
        compat.set_buffers(fresh, {name: x.clone() for name, x in compat.buffers(self.inner).items()})
        return fresh

    def _settled_at(self, x: Tensor, length: int) -> nn.Module:
        rope = self._fresh()
        rope(x, torch.tensor([[length - 1]], device=x.device))
        rope.rope_type = "default"  # which keeps its frequencies
        return rope


class SlicedMLP(Wrapper):
    """Takes a long row through a token-wise MLP in slices, and recomputes each in backward."""

    def __init__(self, inner: nn.Module, lock: Lock) -> None:
        super().__init__(inner)
        self.lock = lock

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or x.shape[1] <= MLP_SLICE or compat.transforms():
            return self.inner(x)
        tensors, call = captured(self.inner, self.lock)

        def run(piece: Tensor, rows: slice) -> Tensor:
            return call({name: t[rows] if name.endswith(".seeds") else t for name, t in tensors.items()}, (piece,), {})

        pieces = [
            checkpoint(run, piece, slice(i * MLP_SLICE, (i + 1) * MLP_SLICE), **CHECKPOINT)
            for i, piece in enumerate(x.split(MLP_SLICE, 1))
        ]
        return torch.cat(pieces, 1)


class Calling(nn.ModuleList):
    """Lets `functional_call` hand tensors to its modules for the length of any function."""

    def forward(self, f: Callable[[], Any]) -> Any:
        return f()


def captured(module: nn.Module, lock: Lock) -> tuple[dict[str, Tensor], Callable[..., Any]]:
    """The tensors that the module holds now, and a function of such, `args` and `kwargs` that calls it as it is now.

    A recomputation needs those, because it runs after the enclosing `functional_call` has swapped them back.
    """
    tensors = dict(module.named_buffers(remove_duplicate=False)) | dict(module.named_parameters(remove_duplicate=False))
    settings = {m: m.settings for m in module.modules() if isinstance(m, StandIn)}

    def call(tensors: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
        with lock:
            configure(settings)
            return functional_call(module, tensors, args, kwargs, tie_weights=False)

    return tensors, call


CHECKPOINT: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}


def configure(settings: Mapping[StandIn, Settings]) -> None:
    """Call it with the skeleton's lock held."""
    for module, each in settings.items():
        vars(module)["settings"] = each
