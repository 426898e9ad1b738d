"""A back end: the primitives that operations are made of, and the kernels that one model may use for them."""

import dataclasses
import functools
import importlib
import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.errors import UserError
from fnqlora.ops import buffers, formats, portable
from fnqlora.ops.formats import Frozen, Weights
from fnqlora.ops.portable.matmul import LowRank
from fnqlora.ops.recording import Recorder


class KernelError(RuntimeError):
    """A kernel could not be built or started for some input."""

    def __init__(self, kernel: str, cause: str) -> None:
        super().__init__(f"The kernel {kernel} failed ({cause}). Leave it out with `skip_kernels={kernel!r}`.")
        self.kernel, self.cause = kernel, cause


@dataclasses.dataclass(frozen=True)
class Backend:
    """This class is the portable back end. A kind of device has a subclass, in the folder that is named after it.

    A subclass overrides a primitive to take a kernel if that is in `kernels` and fits the input.
    """

    kernels: tuple[str, ...] = ()
    in_integers: bool = False  # whether frozen weights of every format are multiplied as int8 ones are
    key: str = dataclasses.field(init=False, repr=False)  # for custom operators, which take only plain arguments

    FOLDER: ClassVar[str] = "portable"
    # Each kernel, and the trial in `trials.py` that checks it. Of those that share one, the preferred comes last.
    KERNELS: ClassVar[Mapping[str, str]] = {}

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", " ".join([self.FOLDER, str(int(self.in_integers)), *self.kernels]))

    @classmethod
    def suited_to(cls, device: torch.device, dtype: torch.dtype) -> Self:
        """With the kernels that such a device should be able to run, in a model of that dtype."""
        return cls()

    def only(self, kernels: Collection[str]) -> Self:
        return dataclasses.replace(self, kernels=tuple(name for name in self.kernels if name in kernels))

    def without(self, kernels: Collection[str]) -> Self:
        return self.only(set(self.kernels) - set(kernels))

    # Products with frozen weights

    def decode_into(self, format: str, parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
        formats.FORMATS[format].decode_into(parts, out, start)

    def decoded(self, weight: Frozen, rows: int, columns: int) -> Tensor:
        """In float32."""
        out = weight.parts[0].new_empty(rows, columns, dtype=torch.float32)
        self.decode_into(weight.format, weight.parts, out.view(-1), weight.first * columns)
        return out

    def matmul(
        self, x: Tensor, weights: Weights, u: Tensor | None = None, bs: Sequence[Tensor | None] = (),
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`x @ W.T` for each weight, side by side. One that has a `b` adds the next of `u`'s matrices @ `b.T`."""
        out = buffers.empty(x, x.shape[0], sum(rows for _, rows in weights)) if out is None else out
        bs = bs or [None] * len(weights)
        if portable.int8.serves(self, weights):
            portable.int8.forward(self, x, weights, u, bs, out)
        else:
            self.float_matmul(x, weights, u, bs, out)
        return out

    def matmul_backward(
        self, grad: Tensor, weights: Weights, out: Tensor, accumulate: bool, low_rank: LowRank = None
    ) -> Tensor:
        """Write `grad @ W + du @ a` into `out`, or add it. `low_rank` is `(du, a)`."""
        if portable.int8.serves(self, weights):
            portable.int8.backward(self, grad, weights, out, accumulate, low_rank)
        else:
            self.float_matmul_backward(grad, weights, out, accumulate, low_rank)
        return out

    def as_multiplied(self, weight: Frozen, rows: int, columns: int, dtype: torch.dtype) -> Frozen:
        """The weight, encoded now if each product would do that."""
        if self.in_integers and weight.format != formats.int8.NAME:
            return Frozen(formats.int8.NAME, self.int8_encode(weight, rows, columns, dtype))
        return weight

    def prepare_matmul(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, bs: Sequence[Tensor | None],
        general: Callable[[Tensor], Tensor],
    ) -> Callable[[Tensor], Tensor]:  # fmt: skip
        """`general`, which is `x @ W.T + x @ a.T @ b.T`, or a faster way to do that many times to a few rows."""
        return general

    def prepare_experts(
        self, stack: Frozen, width: int, columns: int, dtype: torch.dtype, a: Tensor | None, b: Tensor | None,
        general: Callable[[Tensor, Tensor], Tensor],
    ) -> Callable[[Tensor, Tensor], Tensor]:  # fmt: skip
        """The same for `grouped.prepare`'s function."""
        return general

    def for_many_reads(self, weight: Tensor) -> Tensor:
        """A dense weight with the same values, as `prepare_matmul`'s result reads them the fastest."""
        return weight

    def thin_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """`a @ b`, where one side of the result is an adapter's rank."""
        return torch.mm(a, b)

    def addmm_(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
        out.addmm_(a, b, beta=int(accumulate))

    def experts_decoded_at_once(self, shape: tuple[int, int, int]) -> int:
        """For plans: how many experts of a quantised (experts, out, in) stack are dense at one time."""
        return 1

    float_matmul = portable.matmul.forward
    float_matmul_backward = portable.matmul.backward
    lora_backward = portable.matmul.lora_backward
    grouped_matmul = portable.grouped.forward
    grouped_matmul_backward = portable.grouped.backward
    int8_encode = portable.int8.encode
    int8_quantize = portable.int8.quantize
    int8_matmul = portable.int8.product
    int8_restore = portable.int8.restore

    # Mixing tokens

    attention = portable.attention.forward
    attention_backward = portable.attention.backward
    cached_attention = portable.attention.cached
    delta_rule = portable.delta_rule.scan

    # Generation

    choose = portable.choice.choose

    def recorder(self, device: torch.device) -> Recorder | None:
        return None

    # One pass over each row. The portable forms are the formulas in `rowwise.py`.

    def fuses(self, kernel: str, dtype: torch.dtype) -> bool:
        return kernel in self.kernels

    def launch_rowwise(self, function: str, rows: int, x: Tensor, *args: Tensor | int | float) -> None:
        raise NotImplementedError


PORTABLE = Backend()


def for_device(device: torch.device, dtype: torch.dtype, skip_kernels: Collection[str] = ()) -> Backend:
    """With every kernel that suits the device, but those to skip. None of them has been checked yet."""
    kind, skipped = _kind(device.type), _named(skip_kernels)
    if skipped >= kind.KERNELS.keys():  # Even to ask what suits may build some.
        return kind()
    return kind.suited_to(device, dtype).without(skipped)


@functools.cache
def from_key(key: str) -> Backend:
    folder, in_integers, *kernels = key.split()
    return _kind(folder)(tuple(kernels), in_integers == "1")


def _kind(folder: str) -> type[Backend]:
    name = f"fnqlora.ops.{folder}"
    return getattr(importlib.import_module(name), "BACKEND", Backend) if importlib.util.find_spec(name) else Backend


def _named(words: Collection[str]) -> set[str]:
    """Another device's kernels may be named too, so that one set of settings serves every machine."""
    names = {"-".join(word.lower().replace("_", " ").split()) for word in words}
    known = {name for kind in devices.TUNED for name in _kind(kind).KERNELS} if names else set()
    if unknown := names - known - {"all"}:
        raise UserError(f"`skip_kernels` names {min(unknown)!r}. Pass all, or some of: {', '.join(sorted(known))}.")
    return known if "all" in names else names
