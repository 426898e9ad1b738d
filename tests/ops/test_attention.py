from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import fnqlora as fq
from fnqlora import compat
from fnqlora.ops import fast, native
from fnqlora.ops.attention import Layout, attention, efficient, flash, tiled
from fnqlora.ops.attention.problem import describe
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
        ("cpu", torch.float16, 4e-3),
        pytest.param("cuda", torch.float16, 4e-3, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.float32, 1e-4, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.bfloat16, 3e-2, marks=pytest.mark.cuda),
    ],
)
def test_packed_attention_equals_each_example_alone(share, window, softcap, device, dtype, tolerance):
    compare(*case(share, device, dtype), window, softcap, tolerance)


@pytest.mark.parametrize("paths", [(), ("fused tiles",)])
@pytest.mark.parametrize("window", [0, 20])
def test_the_cpus_other_paths(paths, window):
    with fast.only(*paths, device=torch.device("cpu")):
        compare(*case(share=True), window, 0.0, 1e-5)


@pytest.mark.skipif(not native.has_tiles(), reason="needs AVX2")
@given(st.lists(st.integers(1, 300), min_size=1, max_size=3), st.integers(0, 200), st.integers(0, 200))
def test_the_c_kernel_at_any_lengths_prefix_and_window(lengths, prefix, window):
    first, *others = examples([*lengths, 5])[0]
    batch = fq.pack([first, *(first[:prefix] + s for s in others)], share_prefixes=True)
    rows, generator = torch.arange(len(batch.tokens)), torch.Generator().manual_seed(0)
    qkv = torch.randn(len(rows), 8, 32, generator=generator).split([4, 2, 2], 1)
    layout = Layout(batch.bounds, batch.bounds, batch.rows if len(batch.rows) else rows)
    compare([x.requires_grad_() for x in qkv], layout, window + 2 if window else 0, 0.0, 1e-5)


def test_cost_follows_the_sum_of_squared_lengths():
    def flops(count):
        bounds, x = fq.pack([[1] * 50] * count).bounds, torch.ones(50 * count, 2, 8)
        with FlopCounterMode(display=False) as counter:
            tiled.forward(x, x, x, describe(bounds, bounds, 1.0, 0, softcap=1.0))
        return counter.get_total_flops()

    assert flops(8) == 8 * flops(1) > 0


@pytest.mark.parametrize("window", [0, 20])
def test_flash_attention_accepts_our_arguments(window):
    """On the meta device, which checks the operators' schemas and shapes without a GPU."""
    (q, k, v), layout = case(False, "meta", torch.float16, pad_to=400)
    problem = describe(*layout[:2], 0.3, window, 0.0)
    with torch.no_grad():
        out, lse = flash.forward(q, k, v, problem)
        grads = flash.backward(out, out, lse, q, k, v, problem)
    assert [x.shape for x in (out, lse, *grads)] == [q.shape, (4, 400), q.shape, k.shape, v.shape]
    assert problem.queries == (0, 150, 151, 221, 230, 380, 400) and problem.longest_queries == 150


@pytest.mark.parametrize(
    ("dtype", "off", "share", "window", "softcap", "expected"),
    [
        (torch.bfloat16, [], True, 20, 0.0, "_flash_attention_forward"),
        (torch.float32, [], True, 0, 0.0, "_efficient_attention_forward"),
        (torch.float16, ["flash attention"], False, 20, 0.0, "_efficient_attention_forward"),
        (torch.float16, ["flash attention"], True, 4096, 0.0, "_efficient_attention_forward"),
        (torch.float16, ["flash attention"], True, 20, 0.0, "attend"),
        (torch.bfloat16, [], False, 0, 50.0, "attend"),
    ],
)
def test_a_gpu_has_one_fused_call_for_every_case(dtype, off, share, window, softcap, expected, monkeypatch):
    (q, k, v), layout = case(share, "meta", dtype)
    calls = []
    monkeypatch.setattr(efficient, "_runs_on", lambda device: True)
    monkeypatch.setattr(fast, "_off", {("meta", path) for path in off})
    monkeypatch.setattr(fast, "launch", lambda name, *_: calls.append(name))

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.overloadpacket.__name__)
            return func(*args, **kwargs or {})

    with Record():
        attention(q, k, v, layout, 0.3, window, softcap)
    assert [name for name in calls if "atten" in name or "mm" in name] == [expected]


def test_efficient_attention_accepts_our_arguments():
    """torch matches the arguments to the schema before it finds that the CPU has no such kernel."""
    (q, k, v), layout = case(False)
    problem = describe(*layout[:2], 0.3, 20, 0.0)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="'CPU' backend"):
        efficient.forward(q, k, v, problem)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="'CPU' backend"):
        efficient.backward(q, q, q[:, :, 0].T, q, k, v, problem)


def efficient_forward(q, k, v, bias, queries, keys, longest, longest_keys, rate, mask, with_lse, **options):
    """torch's memory-efficient CUDA kernel as its source describes it, computed on the CPU."""
    assert mask == 2 and with_lse and q.shape[2] == k.shape[2] and longest == queries.diff().max()
    out, lse = tiled.forward(q[0], k[0], v[0], problem_of(queries, keys, **options))
    padded = torch.full((len(queries) - 1, len(lse), -(-longest // 32) * 32), torch.inf)
    for example, own in zip(padded, lse.split(queries.diff().tolist(), 1), strict=True):
        example[:, : own.shape[1]] = own
    return out[None], padded


def efficient_backward(grad, q, k, v, bias, out, queries, keys, longest, longest_keys, padded, *_, **options):
    lse = torch.cat([example[:, :n] for example, n in zip(padded, queries.diff(), strict=True)], 1)
    grads = tiled.backward(grad[0], out[0], lse, q[0], k[0], v[0], problem_of(queries, keys, **options))
    return *(g[None] for g in grads), None


def problem_of(queries, keys, scale, window_size):
    bounds = torch.stack([queries, keys])
    return describe(bounds, bounds, scale, window_size or 0, 0.0)


@pytest.mark.parametrize(("share", "window"), [(True, 0), (False, 20)])
def test_our_use_of_the_efficient_kernel(share, window, monkeypatch):
    """Grouped heads, and the log-sum-exp's way from the kernel's layout to ours and back."""
    monkeypatch.setattr(efficient, "supports", lambda *_: True)
    monkeypatch.setattr(compat, "efficient_attention", efficient_forward)
    monkeypatch.setattr(compat, "efficient_attention_backward", efficient_backward)
    with fast.only("efficient attention", device=torch.device("cpu")):
        compare(*case(share), window, 0.0, 1e-5)
