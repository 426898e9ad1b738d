"""This machine's memory: what is free, and what has been used."""

import contextlib
import sys
from pathlib import Path

import psutil
import torch

from fnqlora.sharding import world


def memory_to_plan_for(device: torch.device) -> int | None:
    """This rank's share of what is free: of a GPU, or of the host up to a quarter of it, as other programs grow too."""
    if device.type == "cuda":
        if not torch.cuda.is_available():
            return None
        sharers = -(-world.local_size() // torch.cuda.device_count())
        return torch.cuda.mem_get_info(device)[0] // sharers + torch.cuda.memory_reserved(device)
    host = psutil.virtual_memory()
    total = host.total
    with contextlib.suppress(OSError, ValueError):  # a container's limit
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(total // 4, host.available) // world.local_size()


def out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator, CUDA itself and cuBLAS raise plain `RuntimeError`s."""
    signs = "allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


def peak_memory(device: torch.device) -> dict[str, int]:
    if device.type == "cuda":
        return {
            "peak_memory_bytes": torch.cuda.max_memory_allocated(device),
            "peak_reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    return {"peak_memory_bytes": _peak_resident()}


def _peak_resident() -> int:
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
