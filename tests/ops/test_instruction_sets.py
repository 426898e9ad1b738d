"""The C kernels on each kind of CPU, in both dtypes, against torch in float64."""

import contextlib
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fnqlora.ops import formats, grouped, linear, trials, verify
from fnqlora.ops.attention import attention
from fnqlora.ops.cpu import compiler, library
from fnqlora.ops.packing import Layout
from fnqlora.ops.trials import Shape
from tests.helpers import assert_close
from tests.ops.backends import integer_products_at_the_extremes
from tests.ops.instruction_sets import KINDS, built_for, is_native

CPU = torch.device("cpu")
IN_FLOATS = pytest.mark.parametrize(
    ("kind", "dtype"),
    [
        *((kind, torch.float32) for kind in ("AVX2", "AVX-512")),
        *((kind, torch.bfloat16) for kind in ("AVX2", "AVX-512", "AVX-512 with dots", "AMX")),
    ],
    ids=str,
)
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2}
FEW = settings(max_examples=12)


def drawing(dtype):
    """Each tensor lies between NaNs, which spoil the result of a kernel that reads past it."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        values = torch.randn(shape, generator=generator)
        padded = torch.nn.functional.pad(values.flatten(), (70, 70), value=torch.nan).to(dtype)
        return padded[70:-70].view(shape).requires_grad_()

    return draw


def compare(found, expected, inputs, draw):
    grad = draw(*found.shape).detach()
    results = ([y, *torch.autograd.grad(y, inputs, grad.to(y.dtype))] for y in (found, expected))
    assert_close(*([x.double() for x in each] for each in results), TOLERANCES[found.dtype])


@contextlib.contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


@IN_FLOATS
@FEW
@given(
    st.sampled_from([2, 7, 16, 33, 65, 131]),
    st.sampled_from([64, 192, 37]),
    st.lists(st.tuples(st.sampled_from([3, 16, 65, 200]), st.sampled_from(["nf4", "none"])), min_size=1, max_size=3),
    st.sampled_from([2, 3, 8, 40]),
)
@example(800, 64, [(70, "nf4")], 8)  # several bands of rows, and several passes for the adapter's gradients
@example(70, 1664, [(64, "bitsandbytes"), (17, "none")], 5)  # several passes in forward
@example(40, 64, [(1600, "nf4"), (64, "nf4"), (64, "nf4"), (64, "nf4")], 8)  # and in backward
def test_layers_equal_dense_products(kind, dtype, tokens, columns, kinds, rank):
    draw = drawing(dtype)
    x, layers, expected = draw(tokens, columns), [], []
    for rows, format in kinds:
        values = draw(rows, columns).detach()
        leaf = values if format == "none" else formats.FORMATS[format].encode(values.float(), dtype)
        layers.append(layer := linear.Layer(formats.frozen(leaf), rows, draw(rank, columns), draw(rows, rank)))
        expected.append(x.double() @ (formats.dequantize(leaf).double() + layer.b.double() @ layer.a.double()).T)
    with built_for(kind) as backend:
        inputs = [x, *(t for layer in layers for t in (layer.a, layer.b))]
        compare(linear.project(backend, x, layers), torch.cat(expected, 1), inputs, draw)


@IN_FLOATS
@FEW
@given(st.lists(st.sampled_from([0, 1, 20, 50]), min_size=1, max_size=3), st.sampled_from([5, 64, 80]), st.booleans())
def test_experts_equal_dense_products(kind, dtype, counts, width, dropped):
    draw, counts = drawing(dtype), [*counts, 12]
    stack = formats.nf4.encode(draw(len(counts) * width, 128).detach().float())
    x, a, b = draw(sum(counts), 128), draw(len(counts), 3, 128), draw(len(counts), width, 3)
    other = draw(*x.shape) if dropped else None
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    weights = formats.dequantize(stack).view(len(counts), width, -1).double()[owners]
    low_rank = (b.double() @ a.double())[owners] @ (other if dropped else x).double()[:, :, None]
    expected = (weights @ x.double()[:, :, None] + low_rank)[:, :, 0]
    with built_for(kind) as backend:
        bounds = torch.tensor([0, *accumulate(counts)], dtype=torch.int32)
        found = grouped.project(backend, x, bounds, formats.frozen(stack), width, a, b, other)
        compare(found, expected, [x, a, b, *[other] * dropped], draw)


@IN_FLOATS
@FEW
@given(
    st.lists(st.sampled_from([1, 15, 33, 64, 150]), min_size=1, max_size=2),
    st.sampled_from([16, 64, 80]),
    st.sampled_from([0, 3, 70]),
    st.sampled_from([0, 5, 67]),
)
@example([20], 256, 0, 0)
def test_attention_equals_torch_s(kind, dtype, lengths, dim, window, prefix):
    draw, lengths = drawing(dtype), [70, *lengths]
    qkv, queries = draw(sum(lengths), 8, dim), torch.arange(sum(lengths)).split(lengths)
    keys = [queries[0], *(torch.cat([queries[0][:prefix], later]) for later in queries[1:])]
    visible = torch.zeros(len(qkv), len(qkv), dtype=torch.bool)
    for own, seen in zip(queries, keys, strict=True):
        behind = torch.arange(len(seen) - len(own), len(seen))[:, None] - torch.arange(len(seen))
        visible[own[:, None], seen] = (behind >= 0) & (behind < (window or len(seen)))
    by_head = qkv.double().transpose(0, 1).split([4, 2, 2])
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, visible, enable_gqa=True).transpose(0, 1)
    bounds = torch.tensor([[0, *accumulate(map(len, each))] for each in (queries, keys)], dtype=torch.int32)
    with built_for(kind) as backend:
        layout = Layout(bounds, bounds, torch.cat(keys))
        compare(attention(backend, *qkv.split([4, 2, 2], 1), layout, dim**-0.5, window), expected, [qkv], draw)


@IN_FLOATS
def test_the_other_kernels_pass_their_trials(kind, dtype):
    shape = Shape((9, 2), width=1088, out_features=128, head_dim=48, softcap=2.0)
    others = "nf4", "norm", "gate", "rope", "dropout", "softmax", "int8", "to-int8"
    others += "few-rows", "few-experts", "cached-attention", "choose", "replay"
    with built_for(kind) as backend:
        for trial in others:
            assert not verify.compare.__wrapped__(trial, verify.for_trial(backend, trial), shape, CPU, dtype).failure


@IN_FLOATS
def test_a_token_has_the_same_bits_for_any_threads_and_neighbours(kind, dtype):
    draw = drawing(dtype)
    x, weight = draw(230, 832), formats.frozen(formats.nf4.encode(draw(130, 832).detach().float()))
    layers = [linear.Layer(weight, 130, draw(8, 832), draw(130, 8))]
    with built_for(kind) as backend:
        attend = trials.prepare("attention", backend, Shape(), trials.Draw(CPU, dtype, dtype))
        alone, attended = linear.project(backend, x, layers), attend()
        assert torch.equal(linear.project(backend, x[7:9], layers), alone[7:9])
        with threads(3):
            assert torch.equal(linear.project(backend, x, layers), alone)
            assert all(map(torch.equal, attend(), attended))


@pytest.mark.parametrize("kind", KINDS)
def test_integer_products_have_the_same_bits_on_each_at_the_extremes(kind):
    with built_for("AVX2") as backend:
        expected = integer_products_at_the_extremes(backend, torch.bfloat16)
    with built_for(kind) as backend:
        assert all(map(torch.equal, integer_products_at_the_extremes(backend, torch.bfloat16), expected))


@pytest.mark.parametrize("kind", ["AVX-512 with dots", "AMX"])
def test_the_emulation_gives_what_the_real_instructions_give(kind):
    if not is_native(kind):
        pytest.skip(f"needs {kind}")

    def results(emulated):
        with built_for(kind, emulated) as backend:
            draw, names = trials.Draw(CPU, torch.bfloat16, torch.bfloat16), ("matmul", "attention", "int8", "to-int8")
            return [x.float() for name in names for x in trials.prepare(name, backend, Shape(), draw)()]

    assert_close(results(emulated=True), results(emulated=False), 2e-3)


@pytest.mark.parametrize("source", ["products", "int8"])
def test_the_real_amx_kernels_build_and_ask_the_system_first(source):
    if not is_native("AVX2"):
        pytest.skip("needs an x86 compiler")
    flags = *KINDS["AMX"].native, "-DBFLOAT16", "-DAMX"
    built = compiler.load(Path(library.__file__).with_name("c") / f"{source}.c", flags)
    assert not isinstance(built, str), built
    assert is_native("AMX") or not built.may_use_amx()
