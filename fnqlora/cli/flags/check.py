"""The flags of check."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class CheckFlags:
    """Test and time every fast path on this machine. It downloads nothing, and exits with 0 if all are right."""

    device: str = "auto"
    """cpu, cuda or cuda:N."""
    model: str | None = None
    """Check only whether this model's step of generation is recorded and replayed. It needs just the config."""
    json: bool = False
    """Print the results as JSON."""
