"""The flags of quantize."""

import dataclasses
from pathlib import Path

from fnqlora.cli.flags.training import DataFlags, Dtype
from fnqlora.errors import UserError, require_at_least, require_seed


@dataclasses.dataclass(frozen=True, kw_only=True)
class QuantizeFlags:
    """Write a model as an NF4 base for --model, calibrated if given data. transformers and PEFT load it too."""

    model: str
    """A preset such as llama2-7b, a hub id or a folder."""
    to: Path
    """A new folder."""
    revision: str | None = None
    """A branch, a tag or a commit of a hub model."""
    data: DataFlags = dataclasses.field(default_factory=DataFlags)
    tokens: int | None = None
    """About how many tokens to calibrate on. The default is 6,144 on a CPU and 16,384 on a GPU."""
    seed: int = 0
    """Chooses the rows. With --data.eval-fraction, the same seed holds out the same rows as in train."""
    device: str = "auto"
    """cpu, cuda or cuda:N. The default is a GPU if there is one."""
    dtype: Dtype = "auto"
    """What transformers will compute in. The default is that of train on this device. Calibration is in float32."""

    def __post_init__(self) -> None:
        require_at_least(1, tokens=self.tokens)
        require_seed(self.seed)
        if not self.data.given and (self.tokens or self.data != DataFlags()):
            raise UserError("--tokens and the --data flags are for calibration, which needs --data.path. Pass it.")
