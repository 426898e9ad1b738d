"""The kernels of generation, against dense products and training's attention."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from fnqlora.ops import formats, grouped, linear
from fnqlora.ops.attention import attention, cached_attention
from fnqlora.ops.backend import PORTABLE
from fnqlora.ops.cpu import few_rows
from fnqlora.ops.packing import Layout, Pages
from fnqlora.ops.portable.choice import Choice
from tests.helpers import assert_close
from tests.ops.backends import BOTH, FAST

IN_FLOATS = [name for name in formats.FORMATS if name != "int8"]
LAYERS = st.tuples(st.sampled_from([1, 6, 64, 259]), st.sampled_from(IN_FLOATS), st.sampled_from([0, 3, 16]))


@BOTH
@given(st.sampled_from([1, 2, 3, 8, 64, 65]), st.sampled_from([40, 64, 1088]), st.lists(LAYERS, min_size=1, max_size=3))
@example(8, 1088, [(259, "nf4", 3), (6, "bitsandbytes", 0), (64, "none", 16)])
def test_prepared_layers_equal_dense_ones_and_a_row_is_the_same_alone(backend, tokens, columns, kinds):
    generator = torch.Generator().manual_seed(0)
    x, layers, expected = torch.randn(tokens, columns, generator=generator), [], []
    for rows, format, rank in kinds:
        leaf = formats.FORMATS[format].encode(torch.randn(rows + 2, columns, generator=generator), torch.float32)
        a, b = (torch.randn(shape, generator=generator) if rank else None for shape in ((rank, columns), (rows, rank)))
        layers.append(linear.Layer(formats.frozen(leaf)._replace(first=2), rows, a, b))
        expected.append(x @ (formats.dequantize(leaf)[2:] + (b @ a if rank else 0)).T)
    prepared = linear.prepare(backend, [layer[:2] for layer in layers], columns, x.dtype, *linear.join_adapters(layers))
    found, last = prepared(x), prepared(x[-1:])
    assert_close(found, torch.cat(expected, 1), 1e-4)
    in_c = "few-rows" in backend.kernels and few_rows.supports([layer[:2] for layer in layers], columns, x.dtype)
    assert not in_c or tokens > 64 or torch.equal(found[-1:], last)


@BOTH
@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=4),
    st.sampled_from([16, 24, 80]),
    st.sampled_from([0, 5, 70]),
    st.sampled_from([0.0, 1.5]),
    st.booleans(),
)
def test_attention_over_the_cache_equals_that_of_training(backend, lengths, dim, window, softcap, sinks):
    generator, count = torch.Generator().manual_seed(0), len(lengths)
    q, k, v = (torch.randn(n, heads, dim, generator=generator) for n, heads in ((count, 6), (300, 2), (300, 2)))
    table, slots = torch.randint(300, (5, 210), generator=generator), torch.arange(count).flip(0) + 1
    settings = 0.3, window, softcap, torch.randn(6, generator=generator) if sinks else None
    rows = torch.cat([table[slot, :length] for slot, length in zip(slots, lengths, strict=True)])
    bounds = torch.tensor([[0, *[1] * count], [0, *lengths]]).cumsum(1).int()
    expected = attention(FAST, q, k[rows], v[rows], Layout(bounds, bounds, torch.arange(len(rows))), *settings)
    pages = Pages(table.int(), slots, torch.tensor(lengths), max(lengths))
    assert_close(cached_attention(backend, q, k, v, pages, *settings), expected)


@BOTH
@given(
    st.sampled_from([1, 5, 64]),
    st.sampled_from([1, 3]),
    st.sampled_from([40, 128]),
    st.sampled_from(IN_FLOATS),
    st.sampled_from([0, 8]),
)
def test_chosen_experts_equal_dense_ones(backend, tokens, choices, columns, format, rank):
    """Of two experts, a token may choose one several times."""
    generator, shape = torch.Generator().manual_seed(0), (3, 10, columns)
    x, stack = torch.randn(tokens, columns, generator=generator), torch.randn(30, columns, generator=generator)
    a, b = (torch.randn(3, *size, generator=generator) if rank else None for size in ((rank, columns), (10, rank)))
    leaf, chosen = (
        formats.FORMATS[format].encode(stack, x.dtype),
        2 * torch.randint(2, (tokens * choices,), generator=generator),
    )
    weights = (formats.dequantize(leaf).view(shape) + (b @ a if rank else 0))[chosen]
    found = grouped.prepare(backend, formats.frozen(leaf), shape, x.dtype, a, b)(x, chosen)
    assert_close(found, (weights @ x.repeat_interleave(choices, 0)[:, :, None])[:, :, 0], 1e-4)


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_a_float32_head_is_read_in_16_bits_if_that_changes_no_bit(stored):
    generator = torch.Generator().manual_seed(0)
    weight, x = (
        torch.randn(259, 1088, generator=generator).to(stored).float(),
        torch.randn(5, 1088, generator=generator),
    )
    narrow = FAST.for_many_reads(weight)
    results = (linear.prepare(FAST, [(formats.frozen(w), 259)], 1088, x.dtype, None, None)(x) for w in (weight, narrow))
    assert narrow.dtype == stored and torch.equal(*results)


@given(
    st.sampled_from([1, 2, 259, 5000]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.lists(
        st.tuples(*map(st.sampled_from, ([1, 1.5], [0, 0.1, 1, 30], [1, 3, 40, 1e4], [1e-6, 0.3, 0.9, 1]))), min_size=1
    ),
)
def test_the_kernel_chooses_the_tokens_that_the_formula_does(vocabulary, dtype, settings):
    """In bfloat16, many logits are equal."""
    generator, rows = torch.Generator().manual_seed(0), torch.arange(len(settings))
    logits = (3 * torch.randn(len(rows), vocabulary, generator=generator)).to(dtype)
    penalty, temperature, top_k, top_p = torch.tensor(settings, dtype=torch.float32).T.contiguous()
    words = torch.randint(2**32, (3, len(rows)), generator=generator)
    choice = Choice(logits.roll(1, 1) > 0, rows.flip(0), penalty, temperature, *words, top_k, top_p)
    assert torch.equal(FAST.choose(logits, choice), PORTABLE.choose(logits, choice))


@BOTH
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_that_are_not_finite_still_give_a_token(backend, value):
    rows, ones = torch.arange(2), torch.ones(2)
    choice = Choice(None, rows, ones, rows.float(), rows, rows, rows, 5 * ones, ones / 2)
    assert set(backend.choose(torch.full((2, 259), value), choice).tolist()) <= set(range(259))
