"""The back ends that the tests of operations run on."""

import dataclasses

import pytest
import torch

from fnqlora.ops import backend, formats
from fnqlora.ops.backend import PORTABLE
from fnqlora.ops.cuda import CudaBackend
from fnqlora.ops.formats import int8

FAST = backend.for_device(torch.device("cpu"), torch.float32)
BOTH = pytest.mark.parametrize("backend", [FAST, PORTABLE], ids=["fast", "portable"])
AMPERE = CudaBackend(tuple(CudaBackend.KERNELS)).without(["torch-grouped-matmul", "fla"])  # for the meta device


def needs(kernel):
    return pytest.mark.skipif(kernel not in FAST.kernels, reason=f"this CPU does not take {kernel}")


def using(model, kernels):
    return dataclasses.replace(model, backend=kernels)


def dequantize(kernels, leaf, dtype=torch.float32):
    out = torch.empty(leaf.numel(), dtype=dtype, device=formats.parts(leaf)[0].device)
    kernels.decode_into(formats.of(leaf).NAME, formats.parts(leaf), out)
    return out.view(leaf.shape)


def integer_products_at_the_extremes(kernels, dtype):
    generator = torch.Generator().manual_seed(0)

    def signs(*shape):
        return torch.randn(shape, generator=generator).sign()

    codes = (127 * signs(192, 3200)).to(torch.int8)
    codes[:64], codes[:, :64] = 127, 127
    weights = [(formats.Frozen("int8", (codes, torch.ones(192))), 192)]
    x, grad = (int8.rotate(signs(37, width)).to(dtype) for width in (3200, 192))
    assert kernels.int8_quantize(x, None).codes.view(-1, 2).sum(1).abs().max() >= 126  # as large as a pair may be
    return kernels.matmul(x, weights), kernels.matmul_backward(grad, weights, torch.empty_like(x), False)
