"""Generation's two kernels: a few rows times 4-bit codes, and attention over the cache."""

from torch import Tensor

from fnqlora.ops.cuda import decode, gpu
from fnqlora.ops.formats import FORMATS, Weights
from fnqlora.ops.packing import Pages

MAX_ROWS = 32  # With more, decoding a weight for an ordinary matmul pays.
_COLUMNS = 32  # of the output, for each program
_OPTIONS = {"num_warps": 4, "num_stages": 3}


def has_few_rows(x: Tensor, weights: Weights) -> bool:
    rows, columns = x.shape
    return rows <= MAX_ROWS and columns % 64 == 0 and all(FORMATS[w.format].fits_kernels(w.parts) for w, _ in weights)


def few_rows(x: Tensor, weights: Weights, out: Tensor, accumulate: bool) -> None:
    """Write `x @ W.T` for each weight side by side into `out`, or add it."""
    x, start = x.contiguous(), 0
    for weight, rows in weights:
        tensors, kind = decode.as_arguments(weight)
        sizes = len(x), x.shape[1], rows, weight.first, start, out.stride(0)
        args = x, out, *tensors, *sizes, *kind, accumulate, 16 if len(x) <= 16 else MAX_ROWS, _COLUMNS
        gpu.launch("few-rows", "generation.few_rows", (gpu.tiles(rows, _COLUMNS),), *args, **_OPTIONS)
        start += rows


def cached_attention(
    q: Tensor, keys: Tensor, values: Tensor, pages: Pages, scale: float, window: int, softcap: float,
    sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    (sequences, heads, dim), out = q.shape, q.new_empty(q.shape)
    width = gpu.next_power_of_two(dim)
    tensors = q, keys, values, *pages[:3], out if sinks is None else sinks, out
    sizes = q.stride(0), pages.table.stride(0), heads, keys.shape[1]
    args = *tensors, *sizes, scale, window or 2**30, softcap, sinks is not None, dim, width, min(128, 8192 // width)
    gpu.launch("cached-attention", "generation.cached_attention", (sequences, heads), *args, **_OPTIONS)
    return out
