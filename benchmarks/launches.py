"""The launches that a step would make on CUDA, counted on the meta device with CUDA's back end."""

import collections
import dataclasses
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import fnqlora as fq
from fnqlora.io.load.loader import describe
from fnqlora.ops import backend
from fnqlora.ops.cuda import gpu

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
# Kernels in one call. FlashAttention's backward has three, and two sums for grouped keys.
SEVERAL = {"_flash_attention_backward": 5, "_efficient_attention_backward": 4}
TENSORS_IN_A_CAT, TENSORS_IN_A_FOREACH = 64, 30  # the fewest that CUDA takes in one launch


class Launches(TorchDispatchMode):
    """Counts every operation that writes to the device, copies included, and each of our Triton kernels."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.namespace != "fnqlora", f"{func} hides its launches"
        result, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        on_device = any(isinstance(x, torch.Tensor) and x.is_meta for x in tree_leaves((args, result)))
        if on_device and not func.is_view and name not in ALLOCATIONS:
            per_launch = TENSORS_IN_A_FOREACH if name.startswith("_foreach") else TENSORS_IN_A_CAT
            listed = name in ("cat", "stack") or name.startswith("_foreach")
            self.counts[name] += -(-len(args[0]) // per_launch) if listed else SEVERAL.get(name, 1)
        return result


def count(config, lora, batch, dtype="bfloat16", remat=0, quantize="nf4", matmul="float"):
    """By kernel, for one optimizer step of one micro-batch, with clipping, AdamW and a schedule."""
    model = describe("", config, lora, quantize, torch.device("meta"), dtype, remat, matmul=matmul)
    model = dataclasses.replace(model, backend=backend.for_device(torch.device("cuda"), model.dtype))
    base, schedule = fq.tree.nest(model.base_shapes), fq.optim.warmup_cosine_decay_schedule(0, 1e-4, 2, 9)
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(schedule))
    state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(1))
    with Launches() as mode, mock.patch.object(gpu, "launch", lambda _, name, *a, **k: mode.counts.update([name])):
        fq.train_step(model, optimizer, base, state, [batch])
    return mode.counts
