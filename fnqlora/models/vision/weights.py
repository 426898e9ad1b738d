"""A tower's weights, which are no part of the base. They are in memory only from their first use to their release."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fnqlora import compat

Read = Callable[[Mapping[str, Tensor], torch.device], dict[str, Tensor]]  # tensors like these, which are on meta


class TowerWeights:
    def __init__(self, fingerprint: str, read: Read) -> None:
        self.fingerprint, self._read = fingerprint, read
        self._held: dict[str, Tensor] = {}
        self._lock = threading.Lock()

    @property
    def in_memory(self) -> bool:
        return bool(self._held)

    def get(self, shapes: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        with self._lock, torch.inference_mode(False), compat.without_transforms():
            self._held = self._held or self._read(shapes, device)
            return self._held

    def release(self) -> None:
        self._held = {}

    def __reduce__(self) -> Any:
        return TowerWeights, (self.fingerprint, self._read)
