"""The flags of the commands that open a run, and run it."""

import dataclasses
from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from fnqlora import settings
from fnqlora.cli.flags.training import Dtype, Matmul, Quantize
from fnqlora.data import loading
from fnqlora.data.config import DataConfig
from fnqlora.data.shapes import AS_PROMPTS, Kind
from fnqlora.errors import UserError, require_at_least, require_at_most, require_positive, require_seed
from fnqlora.train.config import MAX_NEW_TOKENS, Threads, check_episode_limits

# The data flags of generate.
OF_QUESTIONS = ("path", "prompt", "shape", "encoding", "skip_bad_rows", "ignore", "image", "processor_kwargs")
OF_TOOLS = ("max_turns", "max_result_tokens", "tool_timeout", "tool_threads")  # the limits of an episode


@dataclasses.dataclass(frozen=True, kw_only=True)
class _WhichWeights:
    step: int | Literal["best", "last"] | None = None
    """The checkpoint of this step, of the best held-out result, or the newest. The default is the best if the run
    had a --metric or ran out of patience, and otherwise the last."""
    model: str | None = None
    """Where the base model is now, if it has moved."""
    revision: str | None = None
    """Of a base on the hub. The default is the commit that was trained on."""


@dataclasses.dataclass(frozen=True)
class RunFlags(_WhichWeights):
    run: Positional[Path]
    """A run's folder, a sweep's, which means its winner, or a PEFT adapter's. But for export, also a bare model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class _HowToRun(_WhichWeights):
    quantize: Quantize | None = None
    """How the base is stored. The default is as in training, and for a bare model as in its files."""
    matmul: Matmul | None = None
    """The arithmetic of the base and the head. The default is as in training."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    dtype: Dtype = "auto"
    """For computing. The default is the device's fastest, but on a CPU float32 for a run that was trained in that."""
    skip_kernels: tuple[str, ...] = ()
    """Use the portable path in place of these fast ones, or of all. fnqlora check lists the names."""


@dataclasses.dataclass(frozen=True)
class InferenceFlags(_HowToRun, RunFlags):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToolFlags:
    tools: tuple[str, ...] = ()
    """Functions that the model may call, as FILE.py:NAME. Those of training run only if they are named here."""
    environment: str | None = None
    """FILE.py:NAME of an environment, as for --grpo.environment."""
    max_turns: int | None = None
    """How often in a row the model's calls are answered. The default is the run's, or 10."""
    max_result_tokens: int | None = None
    """For all the results of those. The default is the run's, or 1,024."""
    tool_timeout: float | None = None
    """Seconds after which a call's result is an error. The default is the run's, or 30."""
    tool_threads: Threads | None = None
    """off runs plain tools in turn on the main thread. The default is the run's, or auto."""

    def __post_init__(self) -> None:
        check_episode_limits("", self.max_turns, self.max_result_tokens, self.tool_timeout)

    @property
    def has_tools(self) -> bool:
        return bool(self.tools or self.environment)


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalFlags(ToolFlags, InferenceFlags):
    """Score the base and the adapter, on --data.path or the run's held-out set. Or on standard --tasks."""

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    exact_match: bool = False
    """Also generate each last reply, and count those that equal the data's."""
    predictions: Path | None = None
    """Do that, and write each row to this new .jsonl or .csv file, with prediction, reference and correct."""
    metric: tuple[str, ...] = ()
    """Generate, and score the replies as train's --metric does. The default is the run's built-in ones."""
    choices: tuple[str, ...] = ()
    """Answer each row with the likeliest of these labels, or with auto of the training labels."""
    tasks: tuple[str, ...] = ()
    """Run these tasks of lm-evaluation-harness instead: names, or .yaml files. It needs the extra tasks."""
    limit: int | None = None
    """The most rows of each task."""
    shots: int | None = None
    """Examples before each row of a task. The default is the task's own."""
    base: bool = True
    """Score the base model too."""
    json: bool = False
    """Print the results as JSON."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, limit=self.limit)
        require_at_least(0, shots=self.shots)
        _check_choices(self.choices)

    def kind_of_rows(self, as_trained: Kind | None) -> Kind | None:
        """What to read --data.path as."""
        if self.environment or (self.tools and as_trained in AS_PROMPTS):
            return "tasks" if self.environment else "prompts"
        if self.tools:
            return loading.kind_for_any_use(self.data) or "examples or prompts"
        return loading.kind_to_score(self.data, as_trained)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingFlags(InferenceFlags):
    system: str | None = None
    """A system turn. The default is the one that all the training data had, and "" is none."""
    max_new_tokens: int | None = None
    """Stop after this many tokens, if the turn has not ended. The default is 256, in a chat 1,024, or twice the
    longest reply of training if that is more."""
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

    def __post_init__(self) -> None:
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


@dataclasses.dataclass(frozen=True, kw_only=True)
class GenerateFlags(DecodingFlags):
    """Answer a prompt, or each row of a file. The templates are those of training."""

    prompt: str | None = None
    """The user's turn. It fills the run's --data.prompt. For one with several columns, write a JSON object."""
    image: tuple[Path, ...] = ()
    """Images for that turn. They stand at its <image> marks, or as in training."""
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    to: Path | None = None
    """With --data.path, a new .jsonl or .csv file for its rows, each with its prediction."""
    choices: tuple[str, ...] = ()
    """Answer with the likeliest of these labels, or with auto of the training labels, and give its confidence."""
    json_schema: Path | None = None
    """A file with a JSON schema, which every reply is held to."""
    compare: bool = False
    """Show the base model's answer too."""

    def __post_init__(self) -> None:
        if (self.prompt is None and not self.image) != bool(self.data.path):
            raise UserError("Pass either --prompt, --image or both, or else --data.path and --to.")
        if bool(self.to) != bool(self.data.path):
            raise UserError("--data.path and --to go together: the rows, and the file for their predictions.")
        if self.compare and self.data.path:
            raise UserError("--compare is for one --prompt. fnqlora eval compares the base and the adapter on a file.")
        super().__post_init__()
        _check_choices(self.choices)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChatFlags(ToolFlags, DecodingFlags):
    """Talk to a run or a model in the terminal. The templates are those of training."""

    def __post_init__(self) -> None:
        ToolFlags.__post_init__(self)
        DecodingFlags.__post_init__(self)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ServeFlags(_HowToRun):
    """Answer OpenAI's clients with one or more runs over one base. It needs the extra serve."""

    runs: Positional[tuple[Path, ...]]
    """Runs, sweeps, adapters or a bare model. A request's model is one of their folders' names."""
    port: int = 8000
    """0 takes a free one."""
    host: str = "127.0.0.1"
    """Any address but loopback needs a key in FNQLORA_API_KEY."""
    system: str | None = None
    """A system turn for requests that have none. The default is the one that all the training data had."""
    max_requests: int = 256
    """The most prompts that are being answered or wait. Another gets the status 429."""

    def __post_init__(self) -> None:
        if not self.runs:
            raise UserError("Name at least one run or model to serve.")
        require_at_least(0, port=self.port)
        require_at_most(65535, port=self.port)
        require_at_least(1, max_requests=self.max_requests)

    def of_one(self, run: Path) -> InferenceFlags:
        return InferenceFlags(run, **settings.fields_of(self, _HowToRun))


def _check_choices(choices: tuple[str, ...]) -> None:
    if not all(map(str.strip, choices)):
        raise UserError("--choices has an empty label. Leave it out.")
    if choices not in ((), ("auto",)) and len(set(map(str.strip, choices))) < 2:
        raise UserError("--choices has one label, which leaves no choice. Separate them by spaces, or pass auto.")
    if len(choices) > 10_000:
        raise UserError(f"--choices has {len(choices):,} labels, over the limit of 10,000. Pass fewer.")
