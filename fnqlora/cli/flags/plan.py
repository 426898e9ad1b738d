"""The flags of plan."""

import dataclasses

from fnqlora.cli.flags.training import TrainFlags
from fnqlora.errors import UserError, require_counts
from fnqlora.planner import gpus

_USUAL_NODE = 8


@dataclasses.dataclass(frozen=True)
class PlanFlags(TrainFlags):
    """Predict the memory and traffic of train, without weights. --gpu and --device cuda work without a GPU."""

    gpu: str | None = None
    """Plan for this GPU's memory, dtype and kernels: t4, l4, a10, a100-40, a100-80, h100, rtx4090 and others."""
    devices: int = 1
    """How many ranks to plan for."""
    devices_per_node: int | None = None
    """How many of them share a host's memory. The default is all, up to 8."""
    json: bool = False
    """Print the plan as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(devices=self.devices)
        if self.devices_per_node is not None and not 1 <= self.devices_per_node <= self.devices:
            raise UserError(f"--devices-per-node is {self.devices_per_node}. Pass 1 to --devices, {self.devices}.")
        if (gpu := self.named_gpu) and (self.memory_gb or 0) > gpu.memory_gb:
            raise UserError(
                f"--memory-gb is {self.memory_gb:g}, but --gpu {gpu.name} gives programs {gpu.memory_gb:g} GiB. "
                "Leave one of them out, or pass less."
            )

    @property
    def named_gpu(self) -> gpus.Gpu | None:
        return None if self.gpu is None else gpus.named(self.gpu)

    @property
    def local_ranks(self) -> int:
        return self.devices_per_node or min(self.devices, _USUAL_NODE)
