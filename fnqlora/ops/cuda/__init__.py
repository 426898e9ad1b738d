"""CUDA's back end: our kernels in Triton, torch's fused attention and grouped matmul, and fla's delta rule.

On the meta device it computes nothing, so plans and counts of launches need no GPU.
"""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from fnqlora.ops.backend import Backend
from fnqlora.ops.cuda import (
    cached,
    decode,
    efficient_attention,
    few_rows,
    fla,
    flash_attention,
    gpu,
    graphs,
    grouped,
    int8,
    rowwise,
    triton_attention,
)
from fnqlora.ops.formats import Frozen, Weights
from fnqlora.ops.packing import Pages, Problem
from fnqlora.ops.portable.attention import Gradients
from fnqlora.ops.portable.delta_rule import Inputs
from fnqlora.ops.portable.int8 import Activations
from fnqlora.ops.portable.matmul import LowRank
from fnqlora.ops.recording import Recorder

_ATTENTION = {  # the fastest first
    "flash-attention": flash_attention,
    "efficient-attention": efficient_attention,
    "triton-attention": triton_attention,
}


class CudaBackend(Backend):
    FOLDER = "cuda"
    KERNELS: ClassVar[dict[str, str]] = {
        **{name: name for name in (*decode.DECODERS, "few-rows", "norm", "gate", "rope", "dropout", "softmax")},
        **dict.fromkeys(reversed(_ATTENTION), "attention"),
        **{name: name for name in ("few-experts", "cached-attention", "replay")},
        "grouped-matmul": "grouped-matmul",
        "torch-grouped-matmul": "grouped-matmul",
        "integer-matmul": "int8",
        "int8": "int8",
        "to-int8": "to-int8",
        "grouped-int8": "grouped-int8",
        "fla": "delta-rule",
    }

    @classmethod
    def suited_to(cls, device: torch.device, dtype: torch.dtype) -> Self:
        capability, unsuited = gpu.capability(device), set()
        if capability < (7, 5):
            unsuited.add("integer-matmul")
        if capability < (8, 0):
            unsuited |= {"flash-attention", "grouped-matmul", "grouped-int8"}
        if capability < (8, 0) and dtype == torch.bfloat16:
            unsuited.add("efficient-attention")
        if dtype == torch.float32 or not gpu.has_flash_attention():
            unsuited.add("flash-attention")
        if dtype != torch.bfloat16 or capability[0] not in (9, 10) or torch.version.hip:  # It would loop over experts.
            unsuited.add("torch-grouped-matmul")
        if dtype == torch.float32 or not importlib.util.find_spec("fla"):
            unsuited.add("fla")
        return cls(tuple(cls.KERNELS)).without(unsuited)

    def decode_into(self, format: str, parts: Sequence[Tensor], out: Tensor, start: int = 0) -> None:
        if format in decode.DECODERS and format in self.kernels:
            decode.DECODERS[format](parts, out, start)
        else:
            super().decode_into(format, parts, out, start)

    def float_matmul(
        self, x: Tensor, weights: Weights, u: Tensor | None, bs: Sequence[Tensor | None], out: Tensor
    ) -> None:
        if "few-rows" in self.kernels and few_rows.suits_training(x, weights):
            few_rows.matmul(x, weights, u, bs, out)
        else:
            super().float_matmul(x, weights, u, bs, out)

    def prepare_matmul(
        self, weights: Weights, columns: int, dtype: torch.dtype, a: Tensor | None, bs: Sequence[Tensor | None],
        general: Callable[[Tensor], Tensor],
    ) -> Callable[[Tensor], Tensor]:  # fmt: skip
        if "few-rows" not in self.kernels or self.in_integers or not few_rows.supports(weights):
            return general
        return lambda x: few_rows.product(weights, a, bs, x) if x.shape[0] <= few_rows.MAX_ROWS else general(x)

    def prepare_experts(
        self, stack: Frozen, width: int, columns: int, dtype: torch.dtype, a: Tensor | None, b: Tensor | None,
        general: Callable[[Tensor, Tensor], Tensor],
    ) -> Callable[[Tensor, Tensor], Tensor]:  # fmt: skip
        if "few-experts" not in self.kernels or self.in_integers or not few_rows.supports([(stack, width)]):
            return general
        return functools.partial(few_rows.product, [(stack, width)], a, [b])

    def grouped_matmul(
        self, x: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor, stack: Frozen,
        out: Tensor,
    ) -> None:  # fmt: skip
        if grouped.suits(self, x, bounds, stack, out):
            grouped.forward(self, x, lora_input, a, b, bounds, stack, out)
        else:
            super().grouped_matmul(x, lora_input, a, b, bounds, stack, out)

    def grouped_matmul_backward(
        self, grad: Tensor, lora_input: Tensor, a: Tensor | None, b: Tensor | None, bounds: Tensor,
        stack: Frozen, dx: Tensor, d_dropped: Tensor | None, da: Tensor, db: Tensor,
    ) -> None:  # fmt: skip
        if grouped.suits(self, grad, bounds, stack, dx):
            grouped.backward(self, grad, lora_input, a, b, bounds, stack, dx, d_dropped, da, db)
        else:
            super().grouped_matmul_backward(grad, lora_input, a, b, bounds, stack, dx, d_dropped, da, db)

    def experts_decoded_at_once(self, shape: tuple[int, int, int]) -> int:
        return grouped.decoded_at_once(self, shape)

    def int8_encode(self, weight: Frozen, rows: int, columns: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if "to-int8" in self.kernels and int8.supports(rows) and int8.supports(columns):
            return int8.encode(self, weight, rows, columns)
        return super().int8_encode(weight, rows, columns, dtype)

    def int8_quantize(self, x: Tensor, scales: Tensor | None) -> Activations:
        if "int8" in self.kernels and int8.supports(x.shape[1]):
            return int8.quantize(x, scales)
        return super().int8_quantize(x, scales)

    def int8_matmul(
        self, tokens: Activations, matrix: Tensor, scales: Tensor | None, low_rank: LowRank, out: Tensor,
        accumulate: bool,
    ) -> None:  # fmt: skip
        if matrix.stride(0) != 1:  # Tensor cores read both sides along the inner axis.
            matrix = int8.column_major(matrix) if "int8" in self.kernels else matrix.T.contiguous().T
        super().int8_matmul(tokens, matrix, scales, low_rank, out, accumulate)

    def int8_restore(self, sums: Tensor, steps: Tensor, scales: Tensor | None, out: Tensor, accumulate: bool) -> None:
        if "int8" in self.kernels and int8.supports(out.shape[1]):
            int8.restore(sums, steps, scales, out, accumulate)
        else:
            super().int8_restore(sums, steps, scales, out, accumulate)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> tuple[Tensor, Tensor]:
        kernel = self._attention_kernel(q, v, problem)
        return (kernel.forward if kernel else super().attention)(q, k, v, problem)

    def attention_backward(
        self, grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, problem: Problem
    ) -> Gradients:
        kernel = self._attention_kernel(q, v, problem)
        return (kernel.backward if kernel else super().attention_backward)(grad, out, lse, q, k, v, problem)

    def _attention_kernel(self, q: Tensor, v: Tensor, problem: Problem) -> ModuleType | None:
        chosen = (kernel for name, kernel in _ATTENTION.items() if name in self.kernels)
        return next((kernel for kernel in chosen if kernel.supports(q, v, problem)), None)

    def cached_attention(self, q: Tensor, keys: Tensor, values: Tensor, pages: Pages, *settings: Any) -> Tensor:  # type: ignore[override]
        if "cached-attention" in self.kernels and q.shape[2] <= 512:
            return cached.attention(q, keys, values, pages, *settings)
        return super().cached_attention(q, keys, values, pages, *settings)

    def delta_rule(self, inputs: Inputs, ends: list[int]) -> tuple[Tensor, Tensor]:
        if "fla" in self.kernels and fla.supports(inputs):
            return fla.scan(inputs, ends)
        return super().delta_rule(inputs, ends)

    def recorder(self, device: torch.device) -> Recorder | None:
        return graphs.Graphs(device) if "replay" in self.kernels and device.type == "cuda" else None

    def launch_rowwise(self, function: str, rows: int, x: Tensor, *args: Tensor | int | float) -> None:
        rowwise.launch(function, rows, x, *args)


BACKEND = CudaBackend
