"""The ranks that torchrun started: joining them, and agreeing on small things over the CPU."""

import atexit
import datetime
import functools
import os
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

_TIMEOUT = datetime.timedelta(hours=2)  # one rank may wait out another's download


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else int(os.environ.get("RANK", 0))


def local_size() -> int:
    """How many ranks share this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def join(device: torch.device) -> None:
    """Start the process group, unless there is one process or the caller has started it."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if size() > 1 and not dist.is_initialized():
        own_gpu = device.type == "cuda" and local_size() <= torch.cuda.device_count()  # NCCL insists on it
        dist.init_process_group("nccl" if own_gpu else "gloo", timeout=_TIMEOUT)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def shard_mesh(device: torch.device, shard: int) -> DeviceMesh:
    """This rank's run of `shard` consecutive ranks."""
    return _mesh(dist.group.WORLD, device.type, shard)


def maximum(*values: int) -> list[int]:
    """The largest of each value over the ranks. No GPU is waited for."""
    if not dist.is_initialized():
        return list(values)
    tensor = torch.tensor(values)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=_control(dist.group.WORLD))
    return tensor.tolist()


def from_first(value: Any) -> Any:
    """Rank 0's value, on every rank."""
    box = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(box, 0, group=_control(dist.group.WORLD))
    return box[0]


@functools.cache
def _mesh(world: Any, device_type: str, shard: int) -> DeviceMesh:
    return init_device_mesh(device_type, (size() // shard, shard), mesh_dim_names=("replicate", "shard"))["shard"]


@functools.cache
def _control(world: Any) -> Any:
    return dist.new_group(backend="gloo", timeout=_TIMEOUT)
