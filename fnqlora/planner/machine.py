"""The memory that a run has: what is free, what to plan for, and what has been used."""

import contextlib
import sys
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from fnqlora import devices
from fnqlora.ops.ranks import ALONE, Ranks
from fnqlora.sharding import world

GIB = 2**30
GPU_CONTEXT = int(0.6 * GIB)  # the driver's, which no statistic of the allocator shows


class Machine(NamedTuple):
    """Bytes are those of one rank, and None where they are not known."""

    device: str  # its kind
    budget: float | None  # what to plan for on the device
    free: float | None = None  # the most that the device can give
    total: float | None = None  # of a GPU
    host: float | None = None  # the most that the host can give
    local_ranks: int = 1  # how many share the host


def measure(device: torch.device, memory_gb: float | None, ranks: Ranks = ALONE) -> Machine:
    """This one. Where ranks differ, each figure is the least."""
    machines = ranks.all_gather(of_this_process(device, memory_gb, world.local_size()))

    def least(name: str) -> float | None:
        return min((x for machine in machines if (x := getattr(machine, name)) is not None), default=None)

    local_ranks = max(machine.local_ranks for machine in machines)
    return Machine(device.type, least("budget"), least("free"), least("total"), least("host"), local_ranks)


def of_this_process(device: torch.device, memory_gb: float | None, local_ranks: int) -> Machine:
    host = host_share(local_ranks)
    asked = memory_gb * GIB if memory_gb else None
    if not devices.is_gpu(device):
        modest = min(_host_total() // 4, psutil.virtual_memory().available) // local_ranks  # as other programs grow too
        return Machine(device.type, asked or modest, host, None, host, local_ranks)
    free = devices.free_memory(device, local_ranks)
    if free is not None:
        free += GPU_CONTEXT  # which asking has made
    return Machine(device.type, asked or free, free, devices.total_memory(device), host, local_ranks)


def host_share(local_ranks: int) -> int:
    """The most that a rank can have. A plan counts all that a process holds, so this includes what it holds now."""
    if sys.platform == "darwin":  # Its swap grows as needed.
        return 2 * _host_total() // local_ranks
    held = world.local_size() * psutil.Process().memory_info().rss
    obtainable = min(_host_total(), psutil.virtual_memory().available + held)
    return (obtainable + psutil.swap_memory().free) // local_ranks


def _host_total() -> int:
    total = psutil.virtual_memory().total
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":  # a container's limit
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(path).read_text()))
    return total


def peak_memory(device: torch.device) -> dict[str, int]:
    if peaks := devices.peak_memory(device):
        return {"peak_memory_bytes": peaks[0], "peak_reserved_bytes": peaks[1]}
    return {"peak_memory_bytes": _peak_resident()}


def _peak_resident() -> int:
    if sys.platform == "linux":  # getrusage would include the peak of the process that started this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
