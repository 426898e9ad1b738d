"""Small random inputs for each operation that has kernels, in the shapes that a model gives it."""

import functools
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from fnqlora import compat
from fnqlora.ops import attention, formats, grouped, linear, logprobs, rowwise
from fnqlora.ops.backend import Backend
from fnqlora.ops.packing import Layout, Pages
from fnqlora.ops.portable import delta_rule
from fnqlora.ops.portable.choice import Choice

DECODED = "nf4", "bitsandbytes", "fp8", "mxfp4"  # the formats that some device has a decoder for
_FEW_ROWS = 1, 16, 17, 64  # the ends of each tile size


class Shape(NamedTuple):
    lengths: tuple[int, ...] = (70, 1, 9)  # of the examples
    width: int = 192
    out_features: int = 64
    rank: int = 8
    experts: int = 4  # of which the last have an example each
    formats: tuple[str, ...] = ("nf4", "bitsandbytes")  # of the weights that are multiplied in floats
    heads: int = 4
    key_heads: int = 2
    head_dim: int = 64
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    prefix: int = 0  # tokens of the first example that the others begin with

    @property
    def tokens(self) -> int:
        return sum(self.lengths)


DECODING = Shape(width=256, out_features=256)  # with several whole groups of scales


class Draw:
    """Numbers that depend on nothing but their order, and that `rounded_to` holds exactly."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rounded_to: torch.dtype) -> None:
        self.device, self.dtype, self._rounded_to = device, dtype, rounded_to
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return self._on_host(shape).to(self.device, self.dtype)

    def weight(self, format: str, rows: int, columns: int) -> formats.Frozen:
        leaf = formats.FORMATS[format].encode(self._on_host((rows, columns)), self.dtype)
        return formats.frozen(formats.map_parts(lambda part: part.to(self.device), leaf))

    def _on_host(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32).to(self._rounded_to).float()


Trial = tuple[Callable[..., Tensor], list[Tensor]]  # a function, and the inputs that it has a gradient for


def prepare(name: str, backend: Backend, shape: Shape, draw: Draw) -> Callable[[], list[Tensor]]:
    """A function that runs the trial forward and backward, and gives the output and the gradients."""
    with torch.inference_mode(False):
        f, inputs = TRIALS[name](backend, shape, draw)
        inputs = [x.requires_grad_() for x in inputs]
    gradient = functools.cache(draw)

    def run() -> list[Tensor]:
        with torch.inference_mode(False), torch.enable_grad(), compat.without_autocast():
            out = f(*inputs)
            return [out.detach(), *(torch.autograd.grad(out, inputs, gradient(*out.shape)) if inputs else ())]

    return run


def _decode(format: str, backend: Backend, shape: Shape, draw: Draw) -> Trial:
    weight = draw.weight(format, shape.out_features, shape.width)

    def decode() -> Tensor:
        out = torch.empty(shape.out_features * shape.width, dtype=draw.dtype, device=draw.device)
        backend.decode_into(format, weight.parts, out)
        return out

    return decode, []


def _norm(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    weight = draw(shape.width)
    return lambda x: rowwise.rms_norm(backend, x, weight, 1e-2, 1.0), [draw(shape.tokens, shape.width)]


def _gate(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    def gates(x: Tensor) -> Tensor:
        return torch.cat([rowwise.gate(backend, x, name) for name in rowwise.ACTIVATIONS])

    return gates, [draw(shape.tokens, 2 * shape.width)]


def _rope(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    cos, sin = (draw(shape.tokens, shape.head_dim // 2).repeat(1, 2) for _ in range(2))
    return lambda x: rowwise.rope(backend, x, cos, sin, shape.heads + shape.key_heads), [_qkv(shape, draw)]


def _dropout(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    seeds = (torch.arange(1, 2 * shape.tokens + 1).view(2, -1) * 2654435761 % 2**32).to(draw.device)
    return lambda x: rowwise.dropout(backend, x, seeds, 0.1), [draw(shape.tokens, shape.width)]


def _softmax(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    tiles = 4 * draw(2, shape.tokens, shape.width)
    targets = (torch.arange(shape.tokens)[:, None] * 37 % (2 * shape.width)).to(draw.device)

    def advance() -> Tensor:
        running, results = logprobs.Softmax.before(targets), list[Tensor]()
        for i, tile in enumerate(tiles.clone()):
            results += logprobs.advance(backend, running, tile, targets, i * shape.width, 0.5, shape.softcap)
        return torch.cat([x.float() for x in (*results, *running)], 1)

    return advance, []


def _matmul(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """The head is always dense."""
    weights = [draw.weight(format, shape.out_features, shape.width) for format in (*shape.formats, "none")]

    def project(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([linear.project(backend, x, [linear.Layer(w, shape.out_features, a, b)]) for w in weights])

    return project, [draw(shape.tokens, shape.width), *_adapter(shape, draw)]


def _few_rows(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    x, products = draw(max(_FEW_ROWS), shape.width), []
    for format in (*shape.formats, "none"):
        bare = linear.Layer(draw.weight(format, shape.out_features, shape.width), shape.out_features)
        a, b = _adapter(shape, draw)
        for layer in bare, bare._replace(a=a, b=b):
            products.append(linear.prepare(backend, [layer[:2]], shape.width, x.dtype, *linear.join_adapters([layer])))
    return lambda: torch.cat([product(x[:rows]) for product in products for rows in _FEW_ROWS]), []


def _few_experts(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """Twenty tokens have the last expert, and one of the others."""
    size, x = (shape.experts, shape.out_features, shape.width), draw(20, shape.width)
    chosen = torch.tensor([[shape.experts - 1, token % (shape.experts - 1)] for token in range(20)]).view(-1)
    chosen, adapter = chosen.to(draw.device), _adapter(shape._replace(rank=8), draw, shape.experts)
    stacks = [draw.weight(format, size[0] * size[1], size[2]) for format in (*shape.formats, "none")]
    products = [grouped.prepare(backend, stack, size, x.dtype, *adapter) for stack in stacks]
    return lambda: torch.cat([product(x, chosen) for product in products]), []


def _choose(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """A row for each kind of setting."""
    logits, rows = 4 * draw(6, shape.width), torch.arange(6, device=draw.device)
    settings = [[1, 2, 1, 1, 1, 2], [0, 0, 1, 0.5, 2, 1], [1e9, 1e9, 1e9, 5, 1e9, 20], [1, 1, 1, 1, 0.6, 0.8]]
    penalty, temperature, top_k, top_p = torch.tensor(settings, dtype=torch.float32, device=draw.device)
    choice = Choice(logits > 2, rows, penalty, temperature, rows * 2654435761 % 2**32, rows + 7, rows, top_k, top_p)
    return lambda: torch.eye(shape.width, device=draw.device)[backend.choose(logits, choice)], []


def _replay(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """Its input changes after it has been recorded."""
    x, later, weight = draw(3, shape.width), draw(3, shape.width), draw(4, shape.width) / 16

    def f() -> Tensor:
        return ((x + 1) @ weight.T).float().softmax(1).cumsum(1) * 2

    def replayed() -> Tensor:
        recorder = backend.recorder(draw.device)
        recording = recorder.record(f) if recorder else None
        x.copy_(later)
        if recording is None:
            return f()
        recording.replay()
        return recording.result.clone()

    return replayed, []


def _int8(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """Both directions round rows of the model's width. Few tokens, and an odd size, have ways of their own."""
    rows, width = shape.out_features, shape.width
    narrowing, widening, odd = (draw.weight("int8", *size) for size in ((rows, width), (width, rows), (rows, 48)))

    def project(x: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Tensor:
        adapted = linear.Layer(narrowing, rows, a, b / 8)
        cases = (x, adapted), (x[:3], adapted), (y, linear.Layer(widening, width)), (y[:, :48], linear.Layer(odd, rows))
        return torch.cat([linear.project(backend, inputs, [layer]).flatten() for inputs, layer in cases])

    return project, [draw(shape.tokens, width), draw(shape.tokens, rows), *_adapter(shape, draw)]


def _to_int8(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    """From a later row, as for an expert."""
    rows = shape.out_features
    weights = [draw.weight(format, 2 * rows, shape.width)._replace(first=rows) for format in (*shape.formats, "none")]

    def encode() -> Tensor:
        each = (backend.int8_encode(weight, rows, shape.width, draw.dtype) for weight in weights)
        return torch.cat([codes * scales[:, None] for codes, scales in each])

    return encode, []


def _experts(in_integers: bool, backend: Backend, shape: Shape, draw: Draw) -> Trial:
    count, rows = shape.experts, shape.out_features
    ends = [0] * (count + 1 - len(shape.lengths)) + list(accumulate(shape.lengths))
    bounds = torch.tensor(ends, dtype=torch.int32, device=draw.device)
    kinds = ("int8",) if in_integers else (*shape.formats[:1], "none")
    stacks = [draw.weight(format, count * rows, shape.width) for format in kinds]

    def project(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([grouped.project(backend, x, bounds, stack, rows, a, b) for stack in stacks])

    return project, [draw(shape.tokens, shape.width), *_adapter(shape, draw, count)]


def _attention(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    queries = torch.arange(shape.tokens).split(shape.lengths)
    keys = [queries[0], *(torch.cat([queries[0][: shape.prefix], later]) for later in queries[1:])]
    bounds = torch.tensor([list(accumulate(map(len, each), initial=0)) for each in (queries, keys)], dtype=torch.int32)
    layout, settings = Layout(bounds, bounds.to(draw.device), torch.cat(keys).to(draw.device)), _settings(shape, draw)

    def attend(qkv: Tensor) -> Tensor:
        q, k, v = qkv.split([shape.heads, shape.key_heads, shape.key_heads], 1)
        return attention.attention(backend, q, k, v, layout, *settings)

    return attend, [_qkv(shape, draw)]


def _cached_attention(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    count, longest = len(shape.lengths), max(shape.lengths)
    table = (torch.arange(count * longest, dtype=torch.int32) * 7 % shape.tokens).view(count, longest)
    table, slots, lengths = (
        x.to(draw.device) for x in (table, torch.arange(count).flip(0), torch.tensor(shape.lengths))
    )
    pages, settings = Pages(table, slots, lengths, longest), _settings(shape, draw)
    q, (k, v) = draw(count, shape.heads, shape.head_dim), draw(2, shape.tokens, shape.key_heads, shape.head_dim)
    return lambda: attention.cached_attention(backend, q, k, v, pages, *settings), []


def _delta_rule(backend: Backend, shape: Shape, draw: Draw) -> Trial:
    def scan(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        inputs = delta_rule.Inputs(q, k, v, -0.1 * decay.float().exp(), beta.sigmoid())
        return backend.delta_rule(inputs, list(accumulate(shape.lengths, initial=0)))[0]

    size = shape.tokens, shape.heads
    return scan, [*(draw(*size, shape.head_dim) for _ in range(3)), draw(*size), draw(*size)]


def _adapter(shape: Shape, draw: Draw, *experts: int) -> tuple[Tensor, Tensor]:
    return draw(*experts, shape.rank, shape.width) / 8, draw(*experts, shape.out_features, shape.rank)


def _qkv(shape: Shape, draw: Draw) -> Tensor:
    return draw(shape.tokens, shape.heads + 2 * shape.key_heads, shape.head_dim)


def _settings(shape: Shape, draw: Draw) -> tuple[float, int, float, Tensor | None]:
    return shape.head_dim**-0.5, shape.window, shape.softcap, draw(shape.heads) if shape.sinks else None


TRIALS: dict[str, Callable[[Backend, Shape, Draw], Trial]] = {
    **{format: functools.partial(_decode, format) for format in DECODED},
    "norm": _norm,
    "gate": _gate,
    "rope": _rope,
    "dropout": _dropout,
    "softmax": _softmax,
    "matmul": _matmul,
    "few-rows": _few_rows,
    "few-experts": _few_experts,
    "choose": _choose,
    "replay": _replay,
    "int8": _int8,
    "to-int8": _to_int8,
    "grouped-matmul": functools.partial(_experts, False),
    "grouped-int8": functools.partial(_experts, True),
    "attention": _attention,
    "cached-attention": _cached_attention,
    "delta-rule": _delta_rule,
}
