"""Run with TRITON_INTERPRET=1: CUDA's code path on CPU tensors, with Triton's interpreter in place of the GPU."""

import contextlib
import itertools
import sys
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

import fnqlora as fq
from fnqlora.ops import fast, few_rows, formats, verify
from fnqlora.ops.attention import cached, capped
from fnqlora.ops.formats import bitsandbytes
from fnqlora.ops.grouped import at_once
from fnqlora.ops.integer import passes
from tests import families, helpers

CPU = torch.device("cpu")
TRITON = "norm", "gate", "rope", "dropout", "Triton attention"
launched = set()


def with_loop_bounds(tensor, scope, patch=interpreter._patch_lang_tensor):
    """Triton 3.6's interpreter reads a loop's bounds in a way that NumPy 2.4 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


def with_xor_in_numpy(self, tensors, reduce=interpreter.ReduceOps.generic_reduce):
    """The interpreter takes an element at a time, which would be half of this file's time."""
    if self.combine_fn is not tl.standard._xor_combine:
        return reduce(self, tensors)
    (x,) = tensors
    return [self.to_tensor(np.bitwise_xor.reduce(x.handle.data, self.axis, keepdims=self.keep_dims), x.dtype)]


interpreter._patch_lang_tensor = with_loop_bounds
interpreter.ReduceOps.generic_reduce = with_xor_in_numpy


def launch(name, *args):
    launched.add(name)
    fast.launch_triton(name, *args)


@contextlib.contextmanager
def as_on_a_gpu():
    with (
        mock.patch.object(fast, "launch", launch),
        mock.patch.object(fast, "usable", lambda kernel, device, dtype: fast.allowed(kernel, device)),
        mock.patch.object(passes, "suits_matmul", lambda *_: True),
        mock.patch.object(capped, "supports", lambda *_: True),
        mock.patch.object(at_once, "runs_on", lambda *_: True),
        mock.patch.object(at_once, "_DECODED", 6000),  # so that the experts are decoded in several runs
    ):
        yield


def pretending_not_to_be_on_the_cpu():
    return mock.patch.object(torch.Tensor, "is_cpu", False)


def decoders():
    for shape in (128, 896), (100, 576), (6, 10), (3, 5):
        weight = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        leaves = [formats.FORMATS[name].encode(weight) for name in fast.DECODERS]
        nested = bitsandbytes.Payload(*formats.parts(leaves[1]))
        leaves.append(bitsandbytes.wrap(bitsandbytes.singly_quantized(nested.codes, nested.scales()[:, 0]), shape))
        for leaf, (dtype, first) in itertools.product(leaves, ((torch.float32, 0), (torch.float16, 2))):
            expected = formats.dequantize(leaf, dtype)[first:].flatten()
            out = torch.empty_like(expected)
            with as_on_a_gpu(), pretending_not_to_be_on_the_cpu():
                formats.of(leaf).decode_into(formats.parts(leaf), out, first * shape[1])
            assert torch.equal(out, expected), (formats.of(leaf).NAME, shape, dtype)
    assert launched == {f"decode_{name}" for name in fast.DECODERS}


def kernels():
    launched.clear()
    cases = [(path, verify.Size((3,), width, 70, dim)) for path in TRITON[:4] for width, dim in ((50, 24), (1100, 64))]
    for window, softcap, prefix in (0, 0.0, 0), (20, 1.5, 0), (0, 1.5, 67), (20, 0.0, 67):
        cases.append(("Triton attention", verify.Size((70, 1, 19), 1, 4, 24, window, softcap, prefix)))
    cases += [(at_once.NAME, verify.Size((70, 1, 19), width)) for width in (50, 136)]
    with as_on_a_gpu():
        for dtype in torch.float32, torch.float16:
            for path, size in cases:
                assert (verdict := verify.compare(path, size, CPU, dtype)).failure is None, (path, size, dtype, verdict)
    assert len(launched) == 12, launched


def generation():
    size = verify.Size((150, 1, 19), 192, 4, 24)
    trials = {}
    for dtype in torch.float32, torch.float16:
        for path in few_rows.NAME, cached.NAME:
            with fast.only(device=CPU):
                trials[path, dtype] = verify.trial(path, size, CPU, torch.float32, dtype)()[0]
    launched.clear()
    with as_on_a_gpu(), pretending_not_to_be_on_the_cpu():
        for (path, dtype), expected in trials.items():
            with fast.only(path, device=CPU):
                helpers.assert_close(
                    verify.trial(path, size, CPU, dtype, dtype)()[0], expected, verify.TOLERANCES[dtype]
                )
        weight, x, out = formats.bitsandbytes.encode(torch.randn(45, 128)), torch.randn(20, 128), torch.empty(20, 40)
        nested = bitsandbytes.Payload(*formats.parts(weight))
        single = formats.Frozen("bitsandbytes", bitsandbytes.singly_quantized(nested.codes, nested.scales()[:, 0]), 5)
        few_rows.multiply(x, [(single, 40)], out, False)
    helpers.assert_close(out, x @ formats.dequantize(weight)[5:].T)
    assert launched == {"few_rows", "cached_attention"}


def integers():
    cases = [(passes.KERNELS, verify.Size((3,), 1088)), (passes.GROUPED, verify.Size((5, 1, 3), 192))]
    launched.clear()
    for (path, size), dtype in itertools.product(cases, (torch.float32, torch.float16)):
        with fast.only(device=CPU):
            expected = verify.trial(path, size, CPU, torch.float32, dtype)()
        with as_on_a_gpu(), pretending_not_to_be_on_the_cpu(), fast.only(*fast.INTEGER, device=CPU):
            found = verify.trial(path, size, CPU, dtype, dtype)()
        helpers.assert_close([x.float() for x in found], expected, max(1e-3, verify.TOLERANCES[dtype]))
    assert launched == {"int8_quantize", "int8_restore", "int8_transpose", "grouped_product", "grouped_outer"}

    x = torch.randn(4, 192)
    x[1], x[2, 100], x[3, 7] = 0, torch.nan, torch.inf
    with as_on_a_gpu(), pretending_not_to_be_on_the_cpu():
        codes, steps = passes.quantize(x)
    assert steps.isfinite().tolist() == [True, True, False, False] and not codes[1].any()


def model(folder):
    """Gemma 2 has every kernel's hardest case: an offset norm, GELU, a soft cap and a window."""
    model, base = fq.load(families.save("gemma2", folder), fq.LoraConfig(rank=2, dropout=0.6), device="cpu")
    arguments = model, base, helpers.trained_lora(model, base), fq.pack(*helpers.examples((9, 3))), fq.key(0)
    with fast.only(device=CPU):
        expected = helpers.gradients(*arguments)
    launched.clear()
    with as_on_a_gpu(), fast.only(*TRITON, device=CPU):
        helpers.assert_close(helpers.gradients(*arguments), expected, 1e-4)
    assert len(launched) == 10, launched


def mixture(folder):
    """On CUDA's path, with torch's own grouped matmul too, which has a loop in place of its kernel here."""
    model, base = fq.load(families.save("gpt-oss", folder), fq.LoraConfig(rank=2, dropout=0.6), device="cpu")
    arguments = model, base, helpers.trained_lora(model, base), fq.pack(*helpers.examples((9, 3))), fq.key(0)
    expected = helpers.gradients(*arguments)
    for by_torch in False, True:
        launched.clear()
        suits = mock.patch.object(at_once, "_suits_torch", return_value=by_torch)
        with as_on_a_gpu(), suits, fast.only(at_once.NAME, "Triton attention", device=CPU):
            helpers.assert_close(helpers.gradients(*arguments), expected, 1e-4)
        assert {"grouped_product", "grouped_outer"} < launched


decoders()
kernels()
generation()
integers()
model(f"{sys.argv[1]}/dense")
mixture(f"{sys.argv[1]}/mixture")
