"""The flags of the commands that open a run, and run it."""

import dataclasses
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from fnqlora.cli.flags.training import Dtype, Matmul, Quantize
from fnqlora.data.config import DataConfig
from fnqlora.errors import UserError, require_at_least, require_at_most, require_positive, require_seed
from fnqlora.train.config import MAX_NEW_TOKENS

OF_QUESTIONS = ("path", "prompt", "shape", "encoding", "skip_bad_rows", "ignore")  # the data flags of generate


@dataclasses.dataclass(frozen=True)
class RunFlags:
    run: Positional[Path]
    """A run's folder, or a PEFT adapter's."""
    step: int | Literal["best", "last"] | None = None
    """The checkpoint of this step, of the lowest held-out loss, or the newest. The default is the best if the run
    ran out of patience, and otherwise the last."""
    model: str | None = None
    """Where the base model is now, if it has moved."""
    revision: str | None = None
    """Of a base on the hub. The default is the commit that was trained on."""


@dataclasses.dataclass(frozen=True)
class InferenceFlags(RunFlags):
    quantize: Quantize | None = None
    """How the base is stored. The default is as in training."""
    matmul: Matmul | None = None
    """The arithmetic of the base and the head. The default is as in training."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    dtype: Dtype = "auto"
    """For computing. The default is the device's fastest, but on a CPU float32 for a run that was trained in that."""
    skip_kernels: tuple[str, ...] = ()
    """Use the portable path in place of these fast ones, or of all. fnqlora check lists the names."""


@dataclasses.dataclass(frozen=True)
class EvalFlags(InferenceFlags):
    """Loss and perplexity of the base and the adapter, on --data.path or the run's held-out set."""

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    exact_match: bool = False
    """Also generate each last reply, and count those that equal the data's."""
    predictions: Path | None = None
    """Do that, and write each row to this new .jsonl or .csv file, with prediction, reference and correct."""
    base: bool = True
    """Score the base model too."""
    json: bool = False
    """Print the results as JSON."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateFlags(InferenceFlags):
    """Answer a prompt, or each row of a file, with a trained adapter. The templates are those of training."""

    prompt: str | None = None
    """The user's turn. It fills the run's --data.prompt. For one with several columns, write a JSON object."""
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    to: Path | None = None
    """With --data.path, a new .jsonl or .csv file for its rows, each with its prediction."""
    system: str | None = None
    """A system turn before it. The default is the one that all the training data had, and "" is none."""
    max_new_tokens: int | None = None
    """Stop after this many tokens, if the turn has not ended. The default is 256, or twice the longest reply of
    training if that is more."""
    temperature: float = 0.0
    """0 is greedy. Above that, sample."""
    top_p: float = 1.0
    """Sample from the likeliest tokens that have this much probability together."""
    top_k: int | None = None
    """Sample from this many of the likeliest tokens."""
    repetition_penalty: float = 1.0
    """Above 1, tokens that the prompt or the answer has already become less likely."""
    seed: int = 0
    """For sampling."""
    compare: bool = False
    """Show the base model's answer too."""

    def __post_init__(self) -> None:
        if (self.prompt is None) != bool(self.data.path):
            raise UserError("Pass either --prompt, or --data.path and --to.")
        if bool(self.to) != bool(self.data.path):
            raise UserError("--data.path and --to go together: the rows, and the file for their predictions.")
        if self.compare and self.data.path:
            raise UserError("--compare is for one --prompt. fnqlora eval compares the base and the adapter on a file.")
        require_at_least(1, max_new_tokens=self.max_new_tokens, top_k=self.top_k)
        require_at_most(MAX_NEW_TOKENS, max_new_tokens=self.max_new_tokens)
        require_at_least(0, temperature=self.temperature)
        require_positive(temperature=self.temperature or None)
        require_seed(self.seed)
        if not 0 < self.top_p <= 1 or (self.top_p != 1 and not self.temperature):
            raise UserError("--top-p must be above 0 and at most 1, and needs a --temperature above 0.")
        if self.top_k is not None and not self.temperature:
            raise UserError("--top-k needs a --temperature above 0.")
        require_positive(repetition_penalty=self.repetition_penalty)
