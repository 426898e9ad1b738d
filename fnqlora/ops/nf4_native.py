"""NF4 dequantisation on the CPU in one pass, built at first use where there is a C compiler."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

_SOURCE = r"""
#include <stdint.h>
#include <sys/mman.h>

typedef float four __attribute__((vector_size(16), aligned(4)));
typedef uint64_t halves __attribute__((vector_size(16)));

void decode(const uint8_t *codes, const float *scales, const uint64_t *pairs, four *out,
            int64_t blocks, int threads) {
#ifdef MADV_HUGEPAGE  /* Faulting in a large fresh buffer by small pages costs more than filling it. */
    if (blocks >= 1 << 17) madvise((void *)((uintptr_t)out & ~4095), blocks * 256, MADV_HUGEPAGE);
#endif
    #pragma omp parallel for num_threads(threads)
    for (int64_t j = 0; j < blocks; j++) {
        const uint8_t *in = codes + 32 * j;
        const float scale = scales[j];
        for (int i = 0; i < 16; i++)
            out[16 * j + i] = (four)(halves){pairs[in[2 * i]], pairs[in[2 * i + 1]]} * scale;
    }
}
"""


def decode(codes: Tensor, scales: Tensor, pairs: Tensor) -> Tensor | None:
    """Flat float32 values, or None if the blocks are not of 64 or the kernel cannot be built."""
    if not codes.is_cpu or codes.numel() != 32 * len(scales) or (kernel := _build()) is None:
        return None
    codes, scales = codes.contiguous(), scales.float().contiguous()
    out = scales.new_empty(64 * len(scales))
    pointers = (ctypes.c_void_p(t.data_ptr()) for t in (codes, scales, pairs, out))
    kernel(*pointers, ctypes.c_int64(len(scales)), torch.get_num_threads())
    return out


@functools.cache
def _build() -> Callable[..., None] | None:
    # On Linux the kernel joins torch's OpenMP threads. Elsewhere a second runtime would abort the process.
    for threading in (["-fopenmp"], []) if sys.platform == "linux" else ([],):
        try:
            with tempfile.TemporaryDirectory() as folder:
                library = str(Path(folder, "nf4.so"))
                command = [os.environ.get("CC", "cc"), "-O3", "-shared", "-fPIC", *threading, "-xc", "-"]
                subprocess.run([*command, "-o", library], input=_SOURCE.encode(), capture_output=True, check=True)
                return ctypes.CDLL(library).decode
        except (OSError, subprocess.CalledProcessError):
            continue
    return None
