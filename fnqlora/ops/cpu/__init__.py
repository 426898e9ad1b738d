"""The CPU's back end: our kernels in C, for float32 and bfloat16, and some of torch's."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fnqlora import devices
from fnqlora.ops import custom
from fnqlora.ops.backend import Backend
from fnqlora.ops.cpu import attention, choice, few_rows, int8, library, matmul, tape
from fnqlora.ops.cpu.library import Library
from fnqlora.ops.cpu.weights import decode_into, fit
from fnqlora.ops.formats import FORMATS, Frozen, Weights, dense
from fnqlora.ops.packing import Pages, Problem
from fnqlora.ops.portable.attention import Gradients
from fnqlora.ops.portable.choice import Choice
from fnqlora.ops.portable.int8 import Activations
from fnqlora.ops.portable.matmul import LowRank
from fnqlora.ops.recording import Recorder

_ROWWISE = "norm", "gate", "rope", "dropout", "softmax"
_OF_GENERATION = "few-rows", "few-experts", "cached-attention", "choose", "replay"
_WITH_AMX = {"matmul": "amx-matmul", "grouped-matmul": "amx-matmul", "c-attention": "amx-attention"}


class CpuBackend(Backend):
    FOLDER = "cpu"
    KERNELS: ClassVar[dict[str, str]] = {
        **{name: name for name in ("nf4", "bitsandbytes", "matmul")},
        "amx-matmul": "matmul",
        **{name: name for name in ("grouped-matmul", "few-rows", "few-experts", *_ROWWISE)},
        **dict.fromkeys(("fused-tiles", "c-attention", "amx-attention"), "attention"),
        **{name: name for name in ("cached-attention", "choose", "replay")},
        **dict.fromkeys(("integer-matmul", "int8", "amx-int8"), "int8"),
        "to-int8": "to-int8",
    }

    @classmethod
    def suited_to(cls, device: torch.device, dtype: torch.dtype) -> Self:
        suited = {"nf4", "bitsandbytes", "fused-tiles", *(_ROWWISE if dtype in library.DTYPES else ())}
        if library.has_vectors(dtype):
            suited |= {"matmul", "grouped-matmul", "c-attention", *_OF_GENERATION}
        if library.has_vectors(dtype) and dtype == torch.bfloat16 and library.has_amx("bf16"):
            suited |= {"amx-matmul", "amx-attention"}
        if library.has_vectors(library.nearest_dtype(dtype)):
            suited |= {"int8", "to-int8", *(["amx-int8"] if library.has_amx("int8") else [])}
        if devices.cpu_has("avx512_vnni"):  # Without those, torch's is twenty times slower than float32.
            suited.add("integer-matmul")
        return cls(tuple(cls.KERNELS)).only(suited)

    def _products(self, kernel: str, x: Tensor, *others: Tensor | None) -> Library | None:
        """The build of `c/products.c` that serves these operands, if any does. A plan's tensors have only shapes."""
        return self._builds.get((kernel, x.dtype)) if x.is_cpu and x.numel() and _are_of(x.dtype, others) else None

    @functools.cached_property
    def _builds(self) -> dict[tuple[str, torch.dtype], Library]:
        return {
            (kernel, dtype): Library("products", dtype, dtype == torch.bfloat16 and with_amx in self.kernels)
            for kernel, with_amx in _WITH_AMX.items()
            for dtype in library.DTYPES
            if kernel in self.kernels
        }

    def _integers(self, dtype: torch.dtype) -> Library:
        return Library("int8", library.nearest_dtype(dtype), "amx-int8" in self.kernels)

    def decode_into(self, format: str, parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
        if format in self.kernels and out.is_cpu and FORMATS[format].fits_kernels(parts):
            decode_into(format, parts, out, start)
        else:
            super().decode_into(format, parts, out, start)

    def float_matmul(
        self, x: Tensor, weights: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor
    ) -> None:
        if (built := self._products("matmul", x, u, out, *bs)) and out.numel() and fit(weights, x.shape[1], x.dtype):
            matmul.forward(built, x, weights, u, bs, out)
        else:
            super().float_matmul(x, weights, u, bs, out)

    def float_matmul_backward(
        self, grad: Tensor, weights: Weights, out: Tensor, accumulate: bool, low_rank: LowRank
    ) -> None:
        built = self._products("matmul", grad, out, *low_rank or ())
        if built and out.is_contiguous() and fit(weights, out.shape[1], grad.dtype):
            matmul.backward(built, grad, weights, out, accumulate, low_rank)
        else:
            super().float_matmul_backward(grad, weights, out, accumulate, low_rank)

    def thin_matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return matmul.thin(built, a, b) if (built := self._products("matmul", a, b)) else super().thin_matmul(a, b)

    def lora_backward(
        self, grad: Tensor, starts: Sequence[int], u: Tensor, bs: Sequence[Tensor], du: Tensor
    ) -> list[Tensor]:
        if built := self._products("matmul", grad, u, *bs):
            return matmul.lora_backward(built, grad, starts, u, bs, du)
        return super().lora_backward(grad, starts, u, bs, du)

    def grouped_matmul(
        self, x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
        out: Tensor,
    ) -> None:  # fmt: skip
        built = self._for_experts(bounds, stack, x.shape[1], x, lora_input, a, b)
        multiply = functools.partial(matmul.grouped, built) if built else super().grouped_matmul
        multiply(x, lora_input, a, b, bounds, stack, out)

    def grouped_matmul_backward(  # type: ignore[override]
        self, grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
        stack: Frozen, dx: Tensor, *others: Any,
    ) -> None:  # fmt: skip
        built = self._for_experts(bounds, stack, dx.shape[1], grad, lora_input, a, b)
        multiply = functools.partial(matmul.grouped_backward, built) if built else super().grouped_matmul_backward
        multiply(grad, lora_input, a, b, bounds, stack, dx, *others)

    def _for_experts(self, bounds: Tensor, stack: Frozen, columns: int, x: Tensor, *others: Any) -> Library | None:
        suits = len(bounds) <= matmul.MOST_EXPERTS + 1 and not self.in_integers and fit([(stack, 0)], columns, x.dtype)
        return self._products("grouped-matmul", x, *others) if suits else None

    def prepare_matmul(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, bs: Sequence[Tensor | None],
        general: Callable[[Tensor], Tensor],
    ) -> Callable[[Tensor], Tensor]:  # fmt: skip
        suits = "few-rows" in self.kernels and not self.in_integers and _are_of(dtype, [a, *bs])
        if not (suits and few_rows.supports(weights, columns, dtype)):
            return general
        in_one_call = few_rows.Product(weights, columns, dtype, a, bs)
        return lambda x: in_one_call(x) if x.shape[0] <= few_rows.MAX_ROWS else general(x)

    def prepare_experts(
        self, stack: Frozen, width: int, columns: int, dtype: torch.dtype, a: Tensor | None, b: Tensor | None,
        general: Callable[[Tensor, Tensor], Tensor],
    ) -> Callable[[Tensor, Tensor], Tensor]:  # fmt: skip
        suits = "few-experts" in self.kernels and not self.in_integers and fit([(stack, width)], columns, dtype)
        if suits and few_rows.supports([(stack, width)], columns, dtype):
            return few_rows.Experts(stack, width, columns, dtype, a, b)
        return general

    def for_many_reads(self, weight: Tensor) -> Tensor:
        suits = "few-rows" in self.kernels and not self.in_integers and weight.dtype == torch.float32
        if suits and few_rows.supports([(Frozen(dense.NAME, [weight]), 0)], weight.shape[1], weight.dtype):
            return few_rows.in_16_bits(weight)
        return weight

    def addmm_(self, out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
        if out.dtype != torch.float32 and library.only_avx2():  # where 16 bits are 10 to 50 times slower
            out.copy_(torch.addmm(out.float(), a.float(), b.float(), beta=int(accumulate)))
        else:
            super().addmm_(out, a, b, accumulate)

    def int8_encode(self, weight: Frozen, rows: int, columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if not ("to-int8" in self.kernels and weight.parts[0].is_cpu and int8.supports(rows, columns)):
            return super().int8_encode(weight, rows, columns, dtype)
        if not fit([(weight, rows)], columns, library.nearest_dtype(dtype)):
            weight, dtype = Frozen(dense.NAME, [self.decoded(weight, rows, columns)]), torch.float32
        return int8.encode(self._integers(dtype), weight, rows, columns)

    def int8_quantize(self, x: Tensor, scales: Tensor | None) -> Activations:
        if "int8" in self.kernels and x.is_cpu and int8.supports(x.shape[1]):
            return int8.quantize(self._integers(x.dtype), x, scales)
        return super().int8_quantize(x, scales)

    def int8_matmul(
        self, tokens: Activations, matrix: Tensor, scales: Tensor | None, low_rank: LowRank, out: Tensor,
        accumulate: bool,
    ) -> None:  # fmt: skip
        if "int8" in self.kernels and out.is_cpu and out.numel() and int8.supports(*matrix.shape):
            int8.product(self._integers(out.dtype), tokens, matrix, scales, low_rank, out, accumulate)
            return
        wide, low_rank = out.float(), low_rank and (low_rank[0].float(), low_rank[1].float())
        super().int8_matmul(tokens, matrix, scales, low_rank, wide, accumulate)
        out.copy_(wide)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        if (built := self._products("c-attention", q, k, v)) and attention.supports(q, v, problem):
            return attention.forward(built, q, k, v, problem)
        if "fused-tiles" in self.kernels and attention.torch_supports(q, v, problem):
            return attention.by_torch(q, k, v, problem)
        return super().attention(q, k, v, problem)

    def attention_backward(
        self, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
    ) -> Gradients:
        if (built := self._products("c-attention", q, k, v)) and attention.supports(q, v, problem):
            return attention.backward(built, grad, out, lse, q, k, v, problem)
        if "fused-tiles" in self.kernels and attention.torch_supports(q, v, problem):
            return attention.by_torch_backward(grad, out, lse, q, k, v, problem)
        return super().attention_backward(grad, out, lse, q, k, v, problem)

    def cached_attention(self, q: Tensor, keys: Tensor, values: Tensor, pages: Pages, *settings: Any) -> Tensor:  # type: ignore[override]
        if "cached-attention" in self.kernels and q.is_cpu and q.dtype in library.DTYPES:
            return attention.cached(q, keys, values, pages, *settings)
        return super().cached_attention(q, keys, values, pages, *settings)

    def choose(self, logits: Tensor, settings: Choice) -> Tensor:  # type: ignore[override]
        if "choose" in self.kernels and logits.is_cpu and logits.dtype in library.DTYPES and not custom.traced(logits):
            return choice.choose(logits, settings)
        return super().choose(logits, settings)

    def recorder(self, device: torch.device) -> Recorder | None:
        return tape.Tapes() if "replay" in self.kernels else None

    def fuses(self, kernel: str, dtype: torch.dtype) -> bool:
        return dtype in library.DTYPES and kernel in self.kernels

    def launch_rowwise(self, function: str, rows: int, x: Tensor, *args: Tensor | int | float) -> None:
        if not x.is_meta:
            Library("kernels", x.dtype).launch(function, rows, x, *args)


def _are_of(dtype: torch.dtype, tensors: Sequence[Tensor | None]) -> bool:
    """C reads all as one dtype. Others are left to torch, which converts or refuses them."""
    for x in tensors:  # noqa: SIM110 (a generator would cost as much as the checks)
        if x is not None and x.dtype != dtype:
            return False
    return True


BACKEND = CpuBackend
