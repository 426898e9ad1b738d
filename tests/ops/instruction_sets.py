"""The kinds of CPU that the C kernels are built for. Those that this one cannot run are emulated."""

import contextlib
import functools
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from fnqlora.ops.cpu import CpuBackend, library

_AVX2 = "-mavx2", "-mfma", "-mf16c"
_AVX512 = *_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"
_EMULATED = *_AVX2, "-Wno-psabi", "-include", str(Path(__file__).with_name("emulated.h"))


class Kind(NamedTuple):
    needs: tuple[str, ...]  # of torch's names for what a CPU has
    native: tuple[str, ...]  # the compiler's flags
    emulated: tuple[str, ...] | None = None


_DOTS = Kind(("avx512_bf16", "avx512_vnni"), (*_AVX512, "-mavx512bf16", "-mavx512vnni"), (*_EMULATED, "-DEMULATE_DOTS"))
KINDS = {
    "AVX2": Kind(("avx2",), _AVX2),
    "AVX-VNNI": Kind(("avx_vnni",), (*_AVX2, "-mavxvnni")),
    "AVX-512": Kind(("avx512_bw",), _AVX512, _EMULATED),
    "AVX-512 with dots": _DOTS,
    "AMX": _DOTS._replace(needs=("amx_bf16", "amx_int8")),
}


def is_native(name):
    return all(map(torch.cpu.get_capabilities().get, KINDS[name].needs))


@contextlib.contextmanager
def built_for(name, emulated=False):
    """Gives a back end with all the kernels that such a CPU has in C."""
    flags = KINDS[name].native if is_native(name) and not emulated else KINDS[name].emulated
    if flags is None or not is_native("AVX2"):
        pytest.skip(f"needs {name}")
    left_out = ["integer-matmul", "fused-tiles", *(k for k in CpuBackend.KERNELS if "amx" in k and name != "AMX")]
    with mock.patch.multiple(library, instructions=lambda: flags, **_caches(flags)):
        yield CpuBackend(tuple(CpuBackend.KERNELS)).without(left_out)


@functools.cache
def _caches(flags):
    return {name: functools.cache(getattr(library, name).__wrapped__) for name in ("_build", "_kernel")}
