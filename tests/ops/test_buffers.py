import platform
import subprocess
import sys

import pytest
import torch

from fnqlora.ops import buffers

# As in a recomputed model: each block frees a large tensor, and keeps many small objects and a tensor for backward.
BLOCKS = """
import psutil, torch
from fnqlora.ops import buffers
from fnqlora.train import process
process.keep_freed_memory()
kept, like, before = [], torch.ones(1), psutil.Process().memory_info().rss
for _ in range(40):
    large = buffers.empty(like, 2**22).fill_(1)
    kept += [torch.ones(2**15), *(torch.ones(1, requires_grad=True) * 2 for _ in range(50))]
    del large
print((psutil.Process().memory_info().rss - before) / 2**24)
"""


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(0, 3), (5, 7), (1031, 3, 257)])
def test_it_is_an_ordinary_aligned_tensor(shape, dtype):
    x = buffers.empty(torch.ones(1, dtype=dtype), *shape).fill_(2)
    assert torch.equal(x, torch.full(shape, 2, dtype=dtype)) and x.dtype == dtype and x.is_contiguous()
    assert x.data_ptr() % 64 == 0 and x.untyped_storage().nbytes() == x.nbytes and x._base is None


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="is about glibc")
def test_the_heap_does_not_grow_by_a_tensor_for_each_block():
    assert float(subprocess.run([sys.executable, "-c", BLOCKS], capture_output=True, check=True).stdout) < 5
