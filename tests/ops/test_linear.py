import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from fnqlora.ops import formats, hashing, linear
from fnqlora.ops.formats import nf4
from fnqlora.ops.portable import matmul
from tests.helpers import assert_close
from tests.ops.backends import BOTH, FAST

# Its rows, whether it is NF4, and whether it has an adapter.
LAYERS = st.lists(
    st.tuples(st.sampled_from([16, 48, 80, 832, 33]), st.booleans(), st.booleans()), min_size=1, max_size=3
)


@BOTH
@given(
    st.sampled_from([1, 5, 6, 13, 300]),
    st.sampled_from([64, 192, 832, 34]),
    LAYERS,
    st.sampled_from([1, 3, 8, 24, 136]),
    st.sampled_from([0.0, 0.3]),
)
@example(300, 64, [(16, True, True), (48, True, False), (80, False, True)], 8, 0.0)
@example(13, 832, [(832, True, False), (48, True, True), (16, True, True)], 24, 0.3)
def test_joined_layers_equal_dense_matmuls(backend, tokens, columns, kinds, rank, rate):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).requires_grad_()

    x, layers, expected = draw(tokens, columns), [], []
    for rows, quantized, adapted in kinds:
        weight = nf4.encode(draw(rows, columns)) if quantized else draw(rows, columns).detach()
        y = x @ (weight.get_original_weight() if quantized else weight).T
        a, b = (draw(rank, columns), draw(rows, rank)) if adapted else (None, None)
        seeds = torch.randint(2**32, (tokens,), generator=generator) if rate and adapted else None
        expected.append(y + (x if seeds is None else hashing.dropout(x, seeds, rate)) @ a.T @ b.T if adapted else y)
        layers.append(linear.Layer(formats.frozen(weight), rows, a, b, seeds))

    inputs = [x, *(t for layer in layers for t in (layer.a, layer.b) if t is not None)]
    results = linear.project(backend, x, layers, rate), torch.cat(expected, 1)
    grad = draw(*results[1].shape).detach()
    assert_close(*([y, *torch.autograd.grad(y, inputs, grad)] for y in results), 2e-5)


@pytest.mark.parametrize("shape", [(200, 96), (131, 33), (130, 34)])
def test_a_weight_in_slabs_equals_the_whole_and_is_never_saved(shape, monkeypatch):
    monkeypatch.setattr(matmul, "_DECODED", 1000)
    generator = torch.Generator().manual_seed(0)
    w = nf4.encode(torch.randn(shape, generator=generator))
    sizes = (7, shape[1]), (3, shape[1]), (shape[0], 3)
    x, a, b = (torch.randn(size, generator=generator).requires_grad_() for size in sizes)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours = linear.project(FAST, x, [linear.Layer(formats.frozen(w), shape[0], a, b)])
    merged = formats.dequantize(w) + b @ a
    assert_close(ours, x @ merged.T)
    assert_close(*(torch.autograd.grad(y.square().sum(), (x, a, b)) for y in (ours, x @ merged.T)))
    assert_close(linear.row_norms(FAST, formats.frozen(w), a, b), merged.norm(dim=1))
    assert all(t.numel() < w.numel() // 2 for t in saved)


@pytest.mark.parametrize("odd", ["x", "a", "b"])
@pytest.mark.parametrize("dtypes", [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str)
def test_operands_of_two_dtypes_never_reach_c(odd, dtypes):
    shapes = {"x": (5, 64), "a": (8, 64), "b": (64, 8)}
    x, a, b = (torch.ones(shape, dtype=dtypes[name == odd]) for name, shape in shapes.items())
    layers = [linear.Layer(formats.frozen(nf4.encode(torch.ones(64, 64))), 64, a, b)]
    prepared = linear.prepare(FAST, [(layers[0][0], 64)], 64, x.dtype, a, b)
    for product in lambda x: linear.project(FAST, x, layers), prepared:
        with pytest.raises(RuntimeError, match="dtype"):
            product(x)
