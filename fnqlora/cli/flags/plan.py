"""The flags of plan."""

import dataclasses

from fnqlora.cli.flags.training import TrainFlags
from fnqlora.errors import require_at_least


@dataclasses.dataclass(frozen=True)
class PlanFlags(TrainFlags):
    """Predict the memory and traffic of train, without weights. --device cuda works without a GPU."""

    devices: int = 1
    """How many ranks to plan for."""
    json: bool = False
    """Print the plan as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, devices=self.devices)
