"""Each fast path against the portable one, which runs on the CPU in float32 from the same inputs."""

import functools
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import delta_rule, fast, few_rows, formats, grouped, linear, native, rowwise
from fnqlora.ops.attention import BACKENDS, Layout, attention, cached
from fnqlora.ops.attention.problem import describe
from fnqlora.ops.grouped import at_once
from fnqlora.ops.integer import passes

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_TO_8_BITS = 3e-3  # A last bit that differs can send a value to the next code.
_CPU = torch.device("cpu")
_IN_C = "nf4", "bitsandbytes"  # the formats that the C kernels decode
_BUILDS_ON = {passes.KERNELS: (passes.MATMUL,), passes.GROUPED: (passes.MATMUL, passes.KERNELS)}


class Size(NamedTuple):
    lengths: tuple[int, ...] = (70, 1, 9)  # of the examples
    width: int = 192
    heads: int = 4  # of queries; keys have half as many
    head_dim: int = 64
    window: int = 0
    softcap: float = 0.0
    prefix: int = 0  # tokens of the first example that the others begin with


class Verdict(NamedTuple):
    error: float | None  # the largest relative error of the output and the gradients
    failure: str | None


def applies(path: str, size: Size, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a machine with a working compiler would take this path for such an input."""
    on_cpu, in_float32 = device.type == "cpu", dtype == torch.float32
    if path in BACKENDS:
        q, layout = torch.empty(0, size.heads, size.head_dim, dtype=dtype, device=device), _layout(size, _CPU)
        return BACKENDS[path].supports(q, q, describe(*layout[:2], 1.0, size.window, size.softcap))
    if path == at_once.NAME:
        return at_once.runs_on(device)
    if path == passes.KERNELS:
        return size.width % 64 == 0 and (not on_cpu or native.has_vectors())
    if path == passes.MATMUL:
        return size.width % 8 == 0 and passes.suits_matmul(device)
    if path == passes.GROUPED:
        return size.width % 64 == 0 and at_once.runs_on(device)
    if path == delta_rule.NAME:
        return delta_rule.suits_fla(device, dtype) and delta_rule.has_fla()
    if path == "fused tiles":
        return on_cpu and not size.softcap
    if path == "matmul":
        return on_cpu and in_float32 and native.has_tiles() and size.width % 64 == 0
    if path in (few_rows.NAME, cached.NAME):
        sized = size.width % 64 == 0 if path == few_rows.NAME else size.head_dim % 16 == 0 or not on_cpu
        return sized and (not on_cpu or (in_float32 and native.has_vectors()))
    if path in fast.DECODERS:
        return not on_cpu or path in _IN_C
    return in_float32 or not on_cpu


@functools.cache
def compare(path: str, size: Size, device: torch.device, dtype: torch.dtype) -> Verdict:
    with fast.only(device=_CPU):
        expected = trial(path, size, _CPU, torch.float32, rounded_to=dtype)()
    try:
        fast.require(path, device)
        with fast.only(*with_its_supports(path, size, device, dtype), device=device):
            found = [x.cpu().float() for x in trial(path, size, device, dtype, rounded_to=dtype)()]
        errors = [(a - b).norm() / b.norm() for a, b in zip(found, expected, strict=True)]
    except torch.OutOfMemoryError:  # which says nothing about the path
        raise
    except Exception as error:  # of a compiler, a driver or a kernel: any of them means the same
        lines = str(error).strip().splitlines() or [""]
        return Verdict(None, f"{type(error).__name__}: {lines[0]:.300}")
    worst = float(torch.stack(errors).max())
    tolerance = max(TOLERANCES[dtype], _TO_8_BITS if path in fast.INTEGER else 0)
    return Verdict(worst, None if worst <= tolerance else f"its relative error is {worst:.2g}")


def with_its_supports(path: str, size: Size, device: torch.device, dtype: torch.dtype) -> list[str]:
    """The path, and the sound ones that a run would join it with. Some of its kernels run only then."""
    others = (other for other in _BUILDS_ON.get(path, ()) if applies(other, size, device, dtype))
    return [path, *(other for other in others if not compare(other, size, device, dtype).failure)]


def failures(
    sizes: list[Size], special: list[str], device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, str]]:
    """Of the paths that are on, and that inputs like these would take, those that fail, and why.

    `special` are those of `fast.DECODERS`, `SPECIAL` and `INTEGER` that the model has a use for.
    """
    first_choices = (next((p for p in fast.ATTENTION if _taken(p, size, device, dtype)), None) for size in sizes)
    always = (path for path in fast.KERNELS if path not in fast.DECODERS)
    cases = [(path, Size()) for path in (*special, *always) if _taken(path, Size(), device, dtype)]
    cases += [(path, size) for path, size in zip(first_choices, sizes, strict=True) if path]
    for path, size in cases:
        if failure := compare(path, size, device, dtype).failure:
            yield path, failure


def trial(
    path: str, size: Size, device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype
) -> Callable[[], list[Tensor]]:
    """A function that runs the path's operation forward and backward, on random inputs that depend on `size` alone."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32).to(rounded_to).to(device, dtype)

    with torch.inference_mode(False):
        f, inputs = _operation(path, size, draw)
        inputs = [x.requires_grad_() for x in inputs]

    gradient = functools.cache(draw)

    def run() -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), compat.without_autocast():
            out = f(*inputs)
            return [out.detach(), *(torch.autograd.grad(out, inputs, gradient(*out.shape)) if inputs else ())]

    return run


def _taken(path: str, size: Size, device: torch.device, dtype: torch.dtype) -> bool:
    return fast.allowed(path, device) and applies(path, size, device, dtype)


def _operation(path: str, size: Size, draw: Callable[..., Tensor]) -> tuple[Callable[..., Tensor], list[Tensor]]:
    tokens, width, heads, dim = sum(size.lengths), size.width, size.heads, size.head_dim
    x = draw(tokens, width)
    if path == "norm":
        weight = draw(width)
        return lambda x: rowwise.rms_norm(x, weight, 1e-2, 1.0), [x]
    if path == "gate":
        return lambda x: torch.cat([rowwise.gate(x, name) for name in rowwise.ACTIVATIONS]), [draw(tokens, 2 * width)]
    if path == "rope":
        cos, sin = (draw(tokens, dim // 2).repeat(1, 2) for _ in range(2))
        return lambda x: rowwise.rope(x, cos, sin, heads - 1), [draw(tokens, heads, dim)]
    if path == "dropout":
        seeds = (torch.arange(1, 2 * tokens + 1).view(2, tokens) * 2654435761 % 2**32).to(x.device)
        return lambda x: rowwise.dropout(x, seeds, 0.1), [x]

    if path == delta_rule.NAME:

        def scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
            inputs = delta_rule.Inputs(q, k, v, -0.1 * decay.float().exp(), beta.sigmoid())
            return delta_rule.scan(inputs, list(accumulate(size.lengths, initial=0)))[0]

        return scan, [*(draw(tokens, heads, dim) for _ in range(3)), *(draw(tokens, heads) for _ in range(2))]

    def encoded(format: str, copies: int = 1, columns: int = width) -> Tensor:
        weight = draw(copies * width, columns).cpu()
        return formats.map_parts(lambda part: part.to(x.device), formats.FORMATS[format].encode(weight, x.dtype))

    if path in (at_once.NAME, passes.GROUPED):  # an expert for each example, and one with no rows
        bounds = torch.tensor([0, *accumulate(size.lengths, initial=0)], dtype=torch.int32, device=x.device)
        kinds = ("nf4", "none") if path == at_once.NAME else ("int8",)
        stacks = [formats.frozen(encoded(format, len(bounds) - 1)) for format in kinds]

        def experts(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return torch.cat([grouped.project(x, bounds, stack, width, a / 8, b) for stack in stacks])

        return experts, [x, draw(len(bounds) - 1, 8, width), draw(len(bounds) - 1, width, 8)]

    if path in fast.DECODERS:
        leaf = encoded(path)
        return lambda: formats.dequantize(leaf, x.dtype), []
    if path == "matmul":
        weights = [formats.frozen(encoded(format)) for format in (*_IN_C, "none")]

        def project(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
            return linear.project(x, [linear.Layer(each, width, a, b) for each in weights])

        return project, [x, draw(8, width), draw(width, 8)]

    if path in fast.INTEGER:
        first, second = (formats.frozen(encoded("int8", copies)) for copies in (1, 2))
        ragged = formats.frozen(encoded("int8", columns=48))

        def in_integers(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
            """Few tokens, and a size that 64 does not divide, have ways of their own."""
            layers = [linear.Layer(first, width, a / 8, b / 8), linear.Layer(second, 2 * width)]
            cases = (x, layers), (x[:3], layers[:1]), (x[:, :48], [linear.Layer(ragged, width)])
            return torch.cat([linear.project(*case).flatten() for case in cases])

        return in_integers, [x, draw(8, width), draw(width, 8)]

    if path == few_rows.NAME:
        frozen = (formats.frozen(encoded(format)) for format in _IN_C)
        layers = [linear.Layer(each, width, draw(8, width) / 8, draw(width, 8)) for each in frozen]
        prepared = linear.prepare(layers, width, x.dtype)
        return lambda: torch.cat([prepared(x[:1]), prepared(x[:8])]), []
    if path == cached.NAME:
        lengths, longest = torch.tensor(size.lengths, device=x.device), max(size.lengths)
        table = (torch.arange(len(lengths) * longest, dtype=torch.int32, device=x.device) * 7 % tokens).view(
            -1, longest
        )
        pages = cached.Pages(table, torch.arange(len(lengths), device=x.device).flip(0), lengths, longest)
        q, (k, v) = draw(len(lengths), heads, dim), draw(2, tokens, heads // 2, dim)
        cases = (dim**-0.5,), (dim**-0.5, 20, 2.0, draw(heads))
        return lambda: torch.cat([cached.attention(q, k, v, pages, *case) for case in cases]), []

    layout = _layout(size, x.device)

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([heads, heads // 2, heads // 2], 1)
        return attention(q, k, v, layout, dim**-0.5, size.window, size.softcap)

    return attend, [draw(tokens, 2 * heads, dim)]


def _layout(size: Size, device: torch.device) -> Layout:
    own = torch.arange(sum(size.lengths)).split(size.lengths)
    rows = [own[0], *(torch.cat([own[0][: size.prefix], later]) for later in own[1:])]
    ends = [list(accumulate(map(len, each), initial=0)) for each in (own, rows)]
    bounds = torch.tensor(ends, dtype=torch.int32)
    return Layout(bounds, bounds.to(device), torch.cat(rows).to(device))
