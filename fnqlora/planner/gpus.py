"""Common GPUs, to plan for one that is not here. Nothing here imports torch."""

import re
from typing import NamedTuple

from fnqlora.errors import UserError


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory_gb: float  # the GiB that the driver gives to programs, which is less than the box says


GPUS = (  # A name without its size stands for the first that has it.
    Gpu("v100-16", (7, 0), 15.7),
    Gpu("v100-32", (7, 0), 31.7),
    Gpu("t4", (7, 5), 14.5),
    Gpu("a100-40", (8, 0), 39.3),
    Gpu("a100-80", (8, 0), 79.1),
    Gpu("a10", (8, 6), 21.9),
    Gpu("a10g", (8, 6), 21.9),
    Gpu("a40", (8, 6), 44.3),
    Gpu("a5000", (8, 6), 23.5),
    Gpu("a6000", (8, 6), 47.4),
    Gpu("rtx3060", (8, 6), 11.6),
    Gpu("rtx3090", (8, 6), 23.5),
    Gpu("l4", (8, 9), 21.9),
    Gpu("l40", (8, 9), 44.3),
    Gpu("l40s", (8, 9), 44.3),
    Gpu("rtx4080", (8, 9), 15.5),
    Gpu("rtx4090", (8, 9), 23.5),
    Gpu("h100-80", (9, 0), 79.1),
    Gpu("h200", (9, 0), 139.7),
    Gpu("b200", (10, 0), 178.3),
    Gpu("rtx5080", (12, 0), 15.4),
    Gpu("rtx5090", (12, 0), 31.3),
)
_IDLE_WORDS = re.compile(r"nvidia|tesla|geforce|rtx|sxm[245]?|pcie|hbm[23]e?|(?<=\d) ?gi?b\b|[\s_-]")


def named(name: str) -> Gpu:
    """In any letter case or spacing, and as nvidia-smi writes it."""
    for gpu in GPUS:
        if _key(name) in (_key(gpu.name), _key(gpu.name.partition("-")[0])):
            return gpu
    known = ", ".join(gpu.name for gpu in GPUS)
    raise UserError(f"No GPU is known as {name!r}. Pass one of {known}; or describe it with `memory_gb` and `dtype`.")


def _key(name: str) -> str:
    return _IDLE_WORDS.sub("", name.lower())
