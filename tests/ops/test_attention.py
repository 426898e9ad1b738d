from itertools import pairwise

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fnqlora as fq
from fnqlora.ops import attention_flash, attention_tiled
from fnqlora.ops.attention import Layout, attention
from tests.helpers import assert_close, examples


def case(share, device="cpu", dtype=torch.float32, **options):
    sequences, _ = examples((150, 1, 70, 9))
    batch = fq.pack([*sequences, sequences[0][:80] + sequences[2]], share_prefixes=share, **options)
    rows = batch.rows if share else torch.arange(len(batch.tokens))
    generator = torch.Generator().manual_seed(0)
    qkv = [torch.randn(len(batch.tokens), heads, 16, generator=generator) for heads in (4, 2, 2)]
    return [x.to(device, dtype).requires_grad_() for x in qkv], Layout(
        batch.bounds, batch.bounds.to(device), rows.to(device)
    )


def plain(q, k, v, layout, window, softcap):
    """Each example alone, with its whole score matrix."""
    outputs = []
    for (q0, q1), (k0, k1) in zip(*map(pairwise, layout.host_bounds.tolist()), strict=True):
        rows = layout.rows[k0:k1]
        keys, values = (x[rows].float().repeat_interleave(2, 1) for x in (k, v))
        scores = 0.3 * torch.einsum("qhd,khd->hqk", q[rows].float(), keys)
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        back = (torch.arange(k1 - k0)[:, None] - torch.arange(k1 - k0)).to(q.device)
        scores = scores.masked_fill((back < 0) | (back >= (window or 10**6)), -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), values)[(k1 - k0) - (q1 - q0) :])
    return torch.cat(outputs)


def compare(qkv, layout, window, softcap, tolerance):
    results = attention(*qkv, layout, 0.3, window, softcap), plain(*qkv, layout, window, softcap)
    assert_close(*results, tolerance)
    assert_close(*(torch.autograd.grad(y.float().sin().sum(), qkv) for y in results), tolerance)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize(("window", "softcap"), [(0, 0.0), (20, 0.0), (0, 1.5), (20, 1.5)])
@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        ("cpu", torch.bfloat16, 3e-2),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.cuda),
    ],
)
def test_packed_attention_equals_each_example_alone(share, window, softcap, device, dtype, tolerance):
    compare(*case(share, device, dtype), window, softcap, tolerance)


def test_cost_follows_the_sum_of_squared_lengths():
    def flops(count):
        bounds, x = fq.pack([[1] * 50] * count).bounds, torch.ones(50 * count, 2, 8)
        with FlopCounterMode(display=False) as counter:
            attention_tiled.forward(x, x, x, bounds, 1.0, 0, softcap=1.0)
        return counter.get_total_flops()

    assert flops(8) == 8 * flops(1) > 0


@pytest.mark.parametrize("window", [0, 20])
def test_the_cuda_kernel_accepts_our_arguments(window):
    """On the meta device, which checks the operators' schemas and shapes without a GPU."""
    (q, k, v), layout = case(False, "meta", torch.bfloat16, pad_to=400)
    with torch.no_grad():
        out, lse = attention_flash.forward(q, k, v, *layout[:2], 0.3, window)
        grads = attention_flash.backward([out, out, lse, q, k, v], *layout[:2], 0.3, window)
    assert [x.shape for x in (out, *grads)] == [q.shape, q.shape, k.shape, v.shape]
    queries, _, longest, _ = attention_flash._lengths(layout.host_bounds, layout.host_bounds)
    assert queries.tolist() == [0, 150, 151, 221, 230, 380, 400] and longest == 150
