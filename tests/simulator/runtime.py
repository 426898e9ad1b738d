"""`torch.cuda`, `torch.accelerator` and the device's generators."""

import contextlib
import types

import torch

from tests.simulator import activity, dispatch, gpu, graphs, streams
from tests.simulator.memory import DEVICE, HOST, Usage

_DEVICE_SEED = 0x5EED  # A GPU draws other numbers than the CPU does from the same seed.


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._on_device = dispatch.device_type(device) == "cuda"

    @property
    def device(self):
        return DEVICE if self._on_device else HOST

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ _DEVICE_SEED if self._on_device else seed)


def properties(device=None):
    major, minor = gpu.current().capability
    return types.SimpleNamespace(
        name="Simulated GPU",
        major=major,
        minor=minor,
        total_memory=gpu.current().memory_bytes,
        multi_processor_count=64,
        gcnArchName="gfx90a" if gpu.current().rocm else "Simulated GPU",
    )


def memory_info(device=None):
    total = gpu.current().memory_bytes
    return total - Usage.allocated, total


def reset_peak(device=None):
    Usage.peak = Usage.allocated


def set_device(device):
    dispatch.device_type(device)


def nothing(*args, **kwargs):
    pass


_IN_BOTH = {
    "is_available": lambda: True,
    "device_count": lambda: 1,
    "current_stream": streams.current_stream,
    "set_stream": streams.set_stream,
    "synchronize": streams.synchronize,
    "empty_cache": nothing,
    "memory_allocated": lambda device=None: Usage.allocated,
    "memory_reserved": lambda device=None: Usage.allocated,
    "max_memory_allocated": lambda device=None: Usage.peak,
    "max_memory_reserved": lambda device=None: Usage.peak,
    "reset_peak_memory_stats": reset_peak,
}
_CUDA = {
    "_lazy_init": nothing,
    "is_initialized": lambda: True,
    "_exchange_device": lambda index: 0,  # These two are behind `torch.cuda.device`.
    "_maybe_exchange_device": lambda index: 0,
    "current_device": lambda: 0,
    "set_device": set_device,
    "get_device_properties": properties,
    "get_device_name": lambda device=None: properties().name,
    "get_device_capability": lambda device=None: gpu.current().capability,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or gpu.current().sm >= 80,
    "mem_get_info": memory_info,
    "Stream": streams.Stream,
    "Event": streams.Event,
    "stream": lambda stream: stream or contextlib.nullcontext(),
    "default_stream": lambda device=None: streams.DEFAULT,
    "is_current_stream_capturing": lambda: streams.current_stream().capture is not None,
    "CUDAGraph": graphs.CUDAGraph,
    "graph_pool_handle": graphs.Pool,
    "set_sync_debug_mode": activity.set_sync_debug_mode,
    "get_sync_debug_mode": activity.get_sync_debug_mode,
    # Operations that are given no generator draw from the CPU's.
    "manual_seed": nothing,
    "manual_seed_all": nothing,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
}
_ACCELERATOR = {
    "current_accelerator": lambda check_available=False: torch.device("cuda"),
    "current_device_index": lambda: 0,
    "set_device_index": set_device,
    "device_index": lambda index: contextlib.nullcontext(),
    "get_memory_info": memory_info,
}


def install():
    vars(torch.cuda).update(_IN_BOTH | _CUDA)
    vars(torch.accelerator).update(_IN_BOTH | _ACCELERATOR)
    torch.Stream, torch.Event, torch.Generator = streams.Stream, streams.Event, Generator
    torch.backends.cuda.is_flash_attention_available = lambda: True
    torch.compiler.set_stance("force_eager")
