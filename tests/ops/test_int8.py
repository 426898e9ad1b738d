"""The int8 format and its products, against the definition in NumPy's integers and SciPy's Hadamard matrices."""

import contextlib
from unittest import mock

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from fnqlora.ops import formats, linear
from fnqlora.ops.backend import PORTABLE
from fnqlora.ops.cpu import int8 as in_c
from fnqlora.ops.formats import int8, packed
from fnqlora.ops.portable import int8 as products
from tests.helpers import assert_close, relative
from tests.ops.backends import FAST, integer_products_at_the_extremes, needs

SIZES = st.sampled_from([1, 7, 64, 100, 192, 200])
ONE_CODE = 2e-3  # what a value costs that lies so near the middle between two codes that rounding decides
IN_C = needs("int8")


@contextlib.contextmanager
def apart():
    """As on a GPU: our passes around torch's matmul."""
    with mock.patch.object(in_c, "product", unfused), mock.patch.object(products, "TOKENS_AT_ONCE", 40):
        yield FAST


def unfused(_, *arguments):
    products.product(FAST, *arguments)


WAYS = {
    "best": lambda: contextlib.nullcontext(FAST),
    "apart": apart,
    "portable": lambda: contextlib.nullcontext(PORTABLE),
}


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def rotation(size):
    sizes = [64] * (size // 64) + [n for n in (32, 16, 8, 4, 2, 1) if size % 64 & n]
    return scipy.linalg.block_diag(*(scipy.linalg.hadamard(n) / n**0.5 for n in sizes))


def times(x, codes):
    """With each row of x rounded to 8 bits, of which the sum of a pair has no more."""
    pairs = np.add.reduceat(x, range(0, x.shape[1], 2), axis=1)
    steps = np.abs(np.hstack([x, pairs])).max(1, keepdims=True) / 127
    return np.rint(x / steps).astype(np.int64) @ codes.astype(np.int64) * steps


def by_definition(leaf, x, grad):
    codes, scales = (part.numpy() for part in formats.parts(leaf))
    left, right = map(rotation, codes.shape)
    y = (times(x.numpy() @ right, codes.T) * scales) @ left
    return [torch.from_numpy(own).float() for own in (y, times(grad.numpy() @ left * scales, codes) @ right)]


@given(SIZES, SIZES, st.sampled_from([torch.float32, torch.bfloat16]), st.sampled_from([1e-20, 1.0, 1e20]))
def test_a_weight_is_stored_once_and_decodes_as_defined(rows, columns, dtype, size):
    w = (size * draw(rows, columns)).to(dtype)
    leaf = int8.encode(w)
    codes, scales = formats.parts(leaf)
    assert formats.nbytes([leaf]) == formats.nbytes([int8.abstract(w)]) == rows * columns + 4 * rows
    rotated = torch.from_numpy(rotation(rows) @ w.double().numpy() @ rotation(columns))
    assert_close(scales, rotated.abs().amax(1) / 127)
    assert (codes - rotated / scales[:, None]).abs().max() < 0.5001 and formats.is_finite(leaf)
    expected = rotation(rows) @ (codes.double() * scales[:, None]).numpy() @ rotation(columns)
    assert_close(formats.dequantize(leaf), torch.from_numpy(expected))
    assert_close(formats.dequantize(leaf), w, 0.01)


def test_pieces_change_no_code_and_any_rows_decode(monkeypatch):
    w = draw(300, 100)
    whole = int8.encode(w)
    values = formats.dequantize(whole)
    monkeypatch.setattr(packed, "_PIECE", 1)
    assert all(map(torch.equal, formats.parts(int8.encode(w)), formats.parts(whole)))
    for first, rows in (0, 300), (5, 1), (60, 200), (270, 30):
        int8.decode_into(formats.parts(whole), out := torch.empty(rows * 100), first * 100)
        assert_close(out.view(rows, 100), values[first : first + rows])


def test_zeros_stay_zeros_and_a_weight_that_is_not_finite_shows():
    w = torch.zeros(64, 128)
    assert not formats.dequantize(int8.encode(w)).any()
    for bad in torch.nan, torch.inf:
        w[3, 70] = bad
        assert not formats.is_finite(int8.encode(w))


@pytest.mark.parametrize("way", WAYS)
@given(st.sampled_from([1, 5, 6, 33, 101]), SIZES, SIZES, st.integers(0, 99))
@example(800, 64, 1600, 0)  # several bands of tokens, and several panels deep
@example(200, 1664, 192, 0)
def test_products_equal_the_definition(way, tokens, rows, columns, seed):
    leaf, x, grad = int8.encode(draw(rows, columns)), draw(tokens, columns, seed=seed), draw(tokens, rows, seed=seed)
    with WAYS[way]() as backend:
        y = linear.project(backend, x.requires_grad_(), [linear.Layer(formats.frozen(leaf), rows)])
        found = [y, *torch.autograd.grad(y, x, grad)]
    assert_close(found, by_definition(leaf, x.detach(), grad), ONE_CODE)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("rank", "dropout"), [(3, 0.0), (8, 0.5), (70, 0.0), (130, 0.0)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_layers_that_share_an_input_equal_the_formula_of_each(way, rank, dropout, dtype):
    x, layers, seeds = draw(45, 128).to(dtype).requires_grad_(), [], torch.arange(1, 46) * 2654435761 % 2**32
    for i, rows in enumerate((128, 64, 40)):
        ab = [(draw(*shape, seed=i) / 8).to(dtype).requires_grad_() for shape in ((rank, 128), (rows, rank))]
        weight = formats.frozen(int8.encode(draw(rows, 128, seed=i)))
        layers.append(linear.Layer(weight, rows, *([*ab, seeds + i if dropout else None] if i != 1 else [])))
    inputs = [x, *(leaf for layer in layers[::2] for leaf in (layer.a, layer.b))]
    with WAYS[way]() as backend:
        formulas = [linear._formula(backend, x, each, dropout) for each in layers]
        ys = linear.project(backend, x, layers, dropout), torch.cat(formulas, 1)
        both = [[y, *torch.autograd.grad(y, inputs, draw(45, 232).to(dtype))] for y in ys]
    assert_close(*both, 1e-5 if dtype == torch.float32 else 2e-2)


@pytest.mark.parametrize("way", WAYS)
@given(st.sampled_from([24, 64, 100]), st.integers(0, 2), SIZES)
def test_an_expert_may_share_blocks_with_its_neighbours(way, rows, expert, columns):
    leaf, x, grad = int8.encode(draw(3 * rows, columns)), draw(9, columns), draw(9, rows)
    own, u, b = slice(expert * rows, (expert + 1) * rows), draw(1, 9, 2), draw(rows, 2)
    weights, whole = [(formats.frozen(leaf)._replace(first=own.start), rows)], torch.zeros(9, 3 * rows)
    whole[:, own] = grad
    y, dx = by_definition(leaf, x, whole)
    with WAYS[way]() as backend:
        assert_close(backend.matmul(x, weights, u, [b]), y[:, own] + u[0] @ b.T, ONE_CODE)
        assert_close(backend.matmul_backward(grad, weights, x.clone(), True), x + dx, ONE_CODE)


@pytest.mark.parametrize("way", WAYS)
def test_a_token_is_alone_with_its_size_and_its_faults(way):
    weights, x = [(formats.frozen(int8.encode(draw(128, 128))), 128)], draw(70, 128)
    changed = x.clone()
    changed[1], changed[2], changed[3] = 0, 2.0**70 * x[2], 2.0**-70 * x[3]
    changed[4, 100], changed[5, 0] = torch.nan, torch.inf

    def backward(backend, x):
        return backend.matmul_backward(x, weights, torch.empty_like(x), False)

    for f in lambda backend, x: backend.matmul(x, weights), backward:
        with WAYS[way]() as backend:
            before, after, none = (f(backend, each) for each in (x, changed, x[:0]))
        assert torch.equal(after[6:], before[6:]) and none.shape == (0, 128) and not after[1].any()
        assert torch.equal(after[2:4], before[2:4] * torch.tensor([[2.0**70], [2.0**-70]]))
        assert not after[4:6].isfinite().any()


def test_an_outlier_costs_the_other_features_little():
    w, x = draw(128, 256), draw(20, 256)
    w[:, 9], x[:, 9] = 0, 100
    assert relative(FAST.matmul(x, [(formats.frozen(int8.encode(w)), 128)]), x @ w.T) < 0.1


@IN_C
def test_the_fused_kernel_has_the_bits_of_torch_s_matmul_at_the_extremes():
    fused = integer_products_at_the_extremes(FAST, torch.float32)
    with apart():
        assert all(map(torch.equal, integer_products_at_the_extremes(FAST, torch.float32), fused))


@IN_C
def test_in_generation_a_row_has_the_same_bits_alone():
    x, weight = draw(90, 576), formats.frozen(int8.encode(draw(192, 576)))
    prepared = linear.prepare(FAST, [(weight, 192)] * 3, 576, x.dtype, draw(24, 576), *[draw(192, 8)] * 3)
    assert all(torch.equal(prepared(x[:rows]), prepared(x)[:rows]) for rows in (1, 2, 5, 17))
