import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchao.quantization import to_nf4

from fnqlora.ops import linear, nf4, nf4_native
from tests.helpers import ROOT, assert_close


def weights(rows, columns, kind="normal", dtype=torch.float32, seed=0):
    w = 0.02 * torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))
    half = w.view(-1)[: w.numel() // 2]
    {"normal": lambda: None, "zero blocks": half.zero_, "zeros": w.zero_, "outlier": lambda: half[:1].fill_(30)}.get(
        kind, lambda: (w if kind == "constant" else half).fill_(-0.37)
    )()
    return w.to(dtype)


KINDS = st.sampled_from(["normal", "zero blocks", "zeros", "outlier", "constant", "constant blocks"])
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@given(st.integers(1, 40), st.sampled_from([2, 6, 48, 64, 96, 576]), KINDS, DTYPES, st.integers(0, 99))
@example(576, 576, "normal", torch.float16, 0)
@example(128, 896, "zero blocks", torch.bfloat16, 0)
def test_torchao_reads_our_values_and_its_error_is_no_smaller(rows, columns, kind, dtype, seed):
    w = weights(rows, columns, kind, dtype, seed)
    ours = nf4.quantize(w)
    values = nf4.dequantize(ours)
    assert torch.equal(values, ours.get_original_weight())
    theirs = to_nf4(w.float(), ours.block_size, ours.scaler_block_size).get_original_weight()
    assert (values - w).norm() <= (theirs - w).norm() * (1 + 1e-5) + 1e-6 * w.float().norm()
    assert not values[w == 0].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_error_is_below_torchaos_in_the_sources_own_dtype(dtype):
    w = weights(128, 256, dtype=dtype)
    assert (nf4.dequantize(nf4.quantize(w)) - w).norm() <= (to_nf4(w).get_original_weight().float() - w).norm()


@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (33, 77)])
def test_an_odd_number_of_weights(shape):
    w = weights(*shape)
    assert_close(nf4.dequantize(nf4.quantize(w)), w, 0.12)


def test_without_a_c_compiler_the_values_are_the_same(monkeypatch):
    quantized = nf4.quantize(weights(1000, 576))
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(nf4_native, "_build", nf4_native._build.__wrapped__)
    assert nf4_native._build() is None
    assert torch.equal(nf4.dequantize(quantized), quantized.get_original_weight())


@pytest.mark.parametrize("shape", [(200, 96), (131, 33), (130, 34)])
def test_the_matmul_in_slabs_equals_a_dense_one(shape, monkeypatch):
    monkeypatch.setattr(nf4, "_SLAB", 1000)
    w = nf4.quantize(weights(*shape))
    x, a, b = (weights(*s, seed=1).requires_grad_() for s in ((7, shape[1]), (3, shape[1]), (shape[0], 3)))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        ours = linear.lora_linear(x, linear.frozen(w), a, b, 20.0)
    merged = nf4.dequantize(w) + 20 * b @ a
    assert_close(ours, x @ merged.T)
    assert_close(*(torch.autograd.grad(y.square().sum(), (x, a, b)) for y in (ours, x @ merged.T)))
    assert_close(linear.row_norms(linear.frozen(w), a, b, 20.0), merged.norm(dim=1))
    assert all(t.numel() < w.numel() // 2 for t in saved if t.is_floating_point())


INTERPRETED = """
import torch
from fnqlora.ops import nf4, nf4_triton
for shape in (128, 896), (100, 576), (6, 10), (3, 5):
    payload = nf4.unwrap(nf4.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0))))
    for dtype in torch.float32, torch.float16:
        assert torch.equal(nf4_triton.decode(payload, torch.tensor(nf4.LEVELS), dtype), nf4.decode(payload, dtype))
"""


def test_the_triton_kernel_equals_the_cpu_path_in_the_interpreter():
    pytest.importorskip("triton")
    env = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run([sys.executable, "-c", INTERPRETED], env=env, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_the_triton_kernel_compiles(architecture, dtype):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from fnqlora.ops.nf4_triton import decode_kernel

    types = ["*u8", "*i8", "*fp32", "*fp32", "*fp32", f"*{dtype}", "i32", *["constexpr"] * 3]
    signature = dict(zip(decode_kernel.arg_names, types, strict=True))
    source = triton.compiler.ASTSource(decode_kernel, signature, {"BLOCK": 64, "GROUP": 256, "ROWS": 64})
    compiled = triton.compile(source, target=GPUTarget("cuda", architecture, 32))
    assert f"sm_{architecture}" in compiled.asm["ptx"] and compiled.asm["cubin"]
