"""A simulated CUDA device, which runs a GPU's code on the CPU with real numbers.

    python -m tests.simulator --sm 75 train --model ...     # a command of fnqlora
    python -m tests.simulator --sm 90 -m pytest -m cuda     # a module, a script, or -c CODE

A device tensor is a plain CPU tensor whose storage is registered as device memory, so the program takes the
branches that it would take on a GPU. What a GPU would refuse, or get wrong in silence, raises an error.

    gpu.py           which GPU is simulated
    activity.py      counts of launches, waits and float64 operations
    memory.py        which storages are device memory, and which are pinned
    streams.py       the order of queued work, and the races that it allows
    graphs.py        capture and replay
    rules.py         which of torch's operations CUDA refuses, and which of them wait
    dispatch.py      the modes that apply all this to each operation
    tensors.py       `Tensor.device`, `Tensor.to` and their kin
    attention.py     torch's fused attention kernels
    matmul.py        torch's matrix products
    runtime.py       `torch.cuda`, `torch.accelerator` and generators
    threads.py       new threads, and autograd's thread for the device
    triton_launch.py, triton_builder.py    Triton's interpreter, on many programs at once

Not simulated: speed, a second GPU, NCCL, autocast, `torch.compile` (the function runs uncompiled),
the caching allocator's reuse of memory across streams, and the limits of Triton's compiler.
"""

from tests.simulator.activity import Activity, recording
from tests.simulator.gpu import Gpu, current, is_active, using

__all__ = ["Activity", "Gpu", "current", "is_active", "recording", "using"]
