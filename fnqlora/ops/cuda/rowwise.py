"""The tiling of the kernels of `ops/rowwise.py`, which take the arguments that their twins in C do."""

from typing import Any

from torch import Tensor

from fnqlora.ops.cuda import gpu

_SPAN = 1024  # columns of one program


def launch(function: str, rows: int, *args: Any) -> None:
    kernel = function.removesuffix("_backward")
    sizes = [x for x in args if not isinstance(x, Tensor)]
    if kernel == "rope":
        heads, _, dim, *_ = sizes
        span = gpu.next_power_of_two(dim)
        count = max(1, 2 * _SPAN // span)
        programs, options = gpu.tiles(heads, count), {"HEADS": count, "SPAN": span}
    elif kernel == "norm":  # a sum needs the whole row
        span = gpu.next_power_of_two(sizes[0])
        programs, options = 1, {"SPAN": span, "num_warps": min(16, max(1, span // 512))}
    elif kernel == "softmax":
        programs, options = 1, {"SPAN": _SPAN}
    else:
        programs, options = gpu.tiles(sizes[0], _SPAN), {"SPAN": _SPAN}
    gpu.launch(kernel, f"rowwise.{function}", (rows, programs), *args, **options)
