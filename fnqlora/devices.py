"""What differs between kinds of device, apart from kernels. Outside `ops/cuda/`, only this module names CUDA.

Any other accelerator of torch's takes the portable path, and the cautious answer to each question here.
"""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from fnqlora.errors import UserError

CPU, META = torch.device("cpu"), torch.device("meta")
AMPERE = 8, 0
TUNED = "cpu", "cuda"  # the kinds that have a folder in `ops/`
TORCH_HAS_GPU_LIBRARIES = bool(torch.version.cuda)  # which take host memory, even if no GPU is used
HIDE_GPUS = {"CUDA_VISIBLE_DEVICES": ""}  # for the environment of a child process


# Choosing one


def choose(name: str | torch.device | None) -> torch.device:
    """By default a GPU if there is one, and under torchrun this rank's."""
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(name).partition(":")
    other = torch.accelerator.current_accelerator()
    if kind not in (*TUNED, other and other.type) or (colon and not re.fullmatch("[0-9]+", index)):
        raise UserError(f"`device` is {name!r}, which is not supported. Pass cpu, cuda or cuda:N.")
    if kind == "cpu":
        return CPU
    if int(index or 0) >= (found := count(torch.device(kind))):
        raise UserError(f"The device {name} was asked for, but torch sees {found} GPUs. Pass `device='cpu'`.")
    current = torch.cuda.current_device() if kind == "cuda" else 0
    return torch.device(kind, int(index) if index else int(os.environ.get("LOCAL_RANK", current)) % found)


@dataclasses.dataclass(frozen=True)
class _Described:
    """Stands in for a `torch.device` where a dtype and kernels are chosen. Nothing can be put on it."""

    capability: tuple[int, int]
    type: ClassVar[str] = "cuda"


def choose_for_plan(name: str, capability: tuple[int, int] | None = None) -> torch.device:
    """A plan may be for a GPU that this machine lacks: one of that compute capability, or else an Ampere."""
    if capability and name not in ("auto", "cuda"):
        raise UserError(f"`device` is {name}, but the plan is for a GPU that is named. Leave one of them out.")
    if capability or (re.fullmatch("cuda(:[0-9]+)?", name) and not torch.cuda.is_available()):
        return cast(torch.device, _Described(capability or AMPERE))
    return choose(name)


def count(device: torch.device) -> int:
    return torch.get_device_module(device.type).device_count()


def is_present(device: torch.device) -> bool:
    return not isinstance(device, _Described) and (device.type != "cuda" or torch.cuda.is_available())


def is_gpu(device: torch.device | str) -> bool:
    """Whether it has a memory apart from the host's."""
    return (torch.device(device) if isinstance(device, str) else device).type not in ("cpu", "meta")


def make_current(device: torch.device) -> None:
    """NCCL works on the current one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


def make_deterministic() -> None:
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


# What it can do


def capability(device: torch.device) -> tuple[int, int]:
    """CUDA's compute capability. The meta device is taken to be an Ampere."""
    if isinstance(device, _Described):
        return device.capability
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and is_present(device) else AMPERE


def cpu_has(instructions: str) -> bool:
    """Whether the CPU has these, which are beyond AVX2, and `ATEN_CPU_CAPABILITY` does not hold torch below them."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and bool(torch.cpu.get_capabilities().get(instructions))


def fastest_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        return torch.bfloat16 if capability(device) >= AMPERE else torch.float16
    has_bfloat16 = device.type == "cpu" and (cpu_has("amx_bf16") or cpu_has("avx512_bf16"))
    return torch.bfloat16 if has_bfloat16 else torch.float32


def with_float64(device: torch.device) -> torch.device:
    """Where to compute in float64 for it, outside a step."""
    return device if device.type in TUNED else CPU


def collective_backend(device: torch.device, local_ranks: int) -> str:
    """NCCL insists on a GPU for each rank."""
    return "nccl" if device.type == "cuda" and local_ranks <= count(device) else "gloo"


def describe_gpu(device: torch.device) -> str:
    if not is_gpu(device):
        return "not used" if torch.cuda.is_available() else "none that torch can see"
    if device.type != "cuda":
        return str(device)
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, CUDA {torch.version.cuda}"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif is_gpu(device):
        torch.accelerator.synchronize(device)


# Its memory. None stands for a device that cannot say, as the CPU cannot.


def total_memory(device: torch.device) -> int | None:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None


def free_memory(device: torch.device, local_ranks: int = 1) -> int | None:
    """This rank's share of what is free, with what its allocator holds already."""
    if device.type != "cuda" or not is_present(device):
        return None
    sharers = -(-local_ranks // count(device))
    return torch.cuda.mem_get_info(device)[0] // sharers + torch.cuda.memory_reserved(device)


def peak_memory(device: torch.device) -> tuple[int, int] | None:
    """The most bytes that were allocated, and reserved."""
    if device.type != "cuda":
        return None
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def empty_cache(device: torch.device) -> None:
    if is_gpu(device):
        torch.get_device_module(device.type).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator, CUDA itself and cuBLAS raise plain `RuntimeError`s."""
    signs = "allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return plain or isinstance(error, torch.OutOfMemoryError | MemoryError)


# Copies from the host


def host_buffer(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned if that speeds copies to `device`, and can be done. WSL2 pins little or nothing."""
    if device.type == "cuda":
        with contextlib.suppress(RuntimeError):
            return torch.empty(shape, dtype=dtype, pin_memory=True)
    return torch.empty(shape, dtype=dtype)


def pinned(x: Tensor, device: torch.device) -> Tensor:
    return host_buffer(x.shape, x.dtype, device).copy_(x) if device.type == "cuda" else x


def copy_in_background(pairs: list[tuple[Tensor, Tensor]], device: torch.device) -> Callable[[], None]:
    """Start to copy each (source, target). After the result is called, the device's work sees the targets filled."""
    stream = _copy_stream(device) if device.type == "cuda" else None
    if stream:
        stream.wait_stream(torch.cuda.current_stream(device))  # The memory's last user may still run.
    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
        for source, target in pairs:
            target.copy_(source, non_blocking=True)
    copied = stream.record_event() if stream else None
    return lambda: copied.wait(torch.cuda.current_stream(device)) if copied else None


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
