"""The flags of train, and of the commands that take them too."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Suppress

from fnqlora import settings
from fnqlora.data.config import DataConfig
from fnqlora.data.shapes import Kind
from fnqlora.errors import UserError, require_at_least, require_at_most, require_positive
from fnqlora.io.load.presets import PRESETS
from fnqlora.models.lora_config import LoraConfig
from fnqlora.runs import record, sweeps
from fnqlora.sharding.spec import Placement
from fnqlora.train.config import DistillConfig, FitConfig, GrpoConfig, KtoConfig, OptimConfig

Quantize = Literal["nf4", "int8", "none"]
Matmul = Literal["float", "int8"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
LOSSES: dict[str, Kind] = {  # and what each reads
    "sft": "examples",
    "dpo": "pairs",
    "kto": "marked examples",
    "grpo": "prompts",
    "distill": "examples or prompts",
}
RECORDS = {"train": record.NAME, "sweep": sweeps.NAME}  # where each command that resumes keeps its flags


@dataclasses.dataclass(frozen=True)
class LoraFlags(LoraConfig):
    """The adapter: y = W x + (alpha / rank) B A x."""

    rank_pattern: Suppress[Any] = ()  # These four come from an adapter, from --add-tokens, or from Python.
    alpha_pattern: Suppress[Any] = ()
    trainable_tokens: Suppress[Any] = ()
    vocab_size: Suppress[int | None] = None
    init_from: str | None = None
    """Start from this PEFT adapter or run. Its rank, alpha, targets and kind are used, and so are its model and its
    templates unless flags name others."""
    allow_other_base: bool = False
    """Start from it even on other weights than it was trained on."""


@dataclasses.dataclass(frozen=True)
class SourceFlags(DataConfig):
    """What one of several sources in a config file may set."""

    weight: float = 1.0


@dataclasses.dataclass(frozen=True)
class DataFlags(DataConfig):
    """Where the data is, and how its rows become examples. A --config file can list several sources."""

    sources: Suppress[tuple[dict[str, Any], ...]] = ()  # what each sets for itself
    # Of a stored run's training set, and of its held-out set if it recorded that. See `Format2Config`.
    format_2_fingerprints: Suppress[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sources and self.path:
            raise UserError("data has both a path and sources. List that path among the sources.")
        self.each_source()

    @property
    def given(self) -> bool:
        return bool(self.path or self.sources)

    @property
    def holds_out(self) -> bool:
        configs = [self, *(config for config, _ in self.each_source())]
        return not self.given or any(config.eval_path or config.eval_fraction for config in configs)

    def each_source(self) -> list[tuple[DataConfig, float]]:
        """With its weight. What a source leaves out is as for all the data, but for the held-out files."""
        found: list[tuple[DataConfig, float]] = []
        for overrides in self.sources:
            common: dict[str, Any] = settings.fields_of(self, DataConfig) | {"eval_path": ()}
            common |= {"eval_fraction": 0.0} if overrides.get("eval_path") else {}
            try:
                source = SourceFlags(**common | overrides)
                require_positive(weight=source.weight)
                require_at_most(1000, weight=source.weight)
            except UserError as error:
                raise UserError(f"In source {len(found) + 1}, {', '.join(overrides['path'])}: {error}") from None
            found.append((DataConfig(**settings.fields_of(source, DataConfig)), source.weight))
        return found


@dataclasses.dataclass(frozen=True)
class _Inputs:
    """The first flags of train. A dataclass lists the fields of its last base first."""

    config: str | None = None
    """A YAML file of settings, nested as the flags are, or a run's config.json. Flags override it."""
    model: str = "smollm2-135m"
    """A preset such as llama2-7b, a hub id or a folder."""
    revision: str | None = None
    """A branch, a tag or a commit of a hub model. The commit is recorded, and the run keeps to it."""
    quantize: Quantize = "nf4"
    """How the frozen base is stored. int8 is twice nf4's size, but faster and nearly exact. none is plain LoRA.
    A checkpoint that is quantised already stays as it is under nf4, and is converted under the others."""
    matmul: Matmul = "float"
    """int8 multiplies the base and the head in integers, however they are stored: an 8-bit base's speed in a 4-bit
    one's memory, for a little rounding. The run remembers it."""
    random_weights: bool = False
    """Use the model's true shapes with random values and no download. For benchmarks and dry runs."""
    lora: LoraFlags = dataclasses.field(default_factory=LoraFlags)
    add_tokens: tuple[str, ...] = ()
    """Special tokens to add to the tokenizer, or that it has. Their rows of the embedding and the head are trained."""
    data: DataFlags = dataclasses.field(default_factory=DataFlags)
    loss: str = "sft"
    """sft is cross-entropy on the targets. dpo needs prompt/chosen/rejected data, and kto replies that are marked good
    or bad. grpo needs prompts and a reward, and distill a teacher. FILE.py:NAME is your own loss_fn."""
    dpo_beta: float = 0.1
    """How closely DPO keeps to its reference."""
    grpo: GrpoConfig = dataclasses.field(default_factory=GrpoConfig)
    kto: KtoConfig = dataclasses.field(default_factory=KtoConfig)
    distill: DistillConfig = dataclasses.field(default_factory=DistillConfig)
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    out: str | None = None
    """The run's folder. The default is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, or start it if it has no checkpoint. Flags left out are taken from there."""


@dataclasses.dataclass(frozen=True)
class TrainFlags(FitConfig, _Inputs):
    """Fine-tune a model. With no flags, a small model learns a built-in task."""

    device: str = "auto"
    """cpu, cuda or cuda:N. The default is a GPU if there is one."""
    dtype: Dtype = "auto"
    """For computing. The default is bfloat16 on a GPU or a CPU that has it, float16 on an older GPU if the model
    tolerates it, and otherwise float32. A resumed run keeps its own. Adapters stay in float32."""
    skip_kernels: tuple[str, ...] = ()
    """Use the portable path in place of these fast ones, or of all. fnqlora check lists the names."""
    deterministic: bool = False
    """Use GPU kernels that repeat bit for bit. The CPU always does."""
    compile: Literal["on", "off"] = "off"
    """Run the blocks through torch.compile. On a CPU that is slower than the fused kernels that it replaces."""
    offload: tuple[Literal["activations", "embedding"], ...] = ()
    """Keep in host memory the inputs of recomputed blocks, the input embedding, or both."""
    placement: Placement = dataclasses.field(default_factory=Placement)
    given: Suppress[tuple[str, ...]] = ()  # the dotted names that a flag or a config file set, even to the default

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(dpo_beta=self.dpo_beta)
        if self.loss not in LOSSES and not all(self.loss.rpartition(":")):
            raise UserError(f"--loss is {self.loss!r}. Pass {', '.join(LOSSES)}, or FILE.py:NAME for your own.")
        if blank := [token for token in self.add_tokens if not token.strip()]:
            raise UserError(f"--add-tokens has {blank[0]!r}. Pass tokens of visible text, in quotes, such as '<tool>'.")
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the folder of the run to continue.")

    @property
    def reads(self) -> Kind | None:
        """What the objective will read the rows as."""
        if self.loss == "distill" and self.distill.sample_all:
            return "prompts"
        return "tasks" if self.loss == "grpo" and self.grpo.environment else LOSSES.get(self.loss)

    def to_json(self) -> dict[str, Any]:
        """As a run records them, with paths made absolute, so that it resumes from any directory."""

        def absolute(name: Any) -> Any:
            return os.path.abspath(name) if name and os.path.exists(name) else name

        def of_a_model(name: str | None) -> Any:
            return name if name in PRESETS else absolute(name)

        def in_a_file(function: str) -> str:
            path, colon, name = function.rpartition(":")
            return absolute(path) + colon + name

        stored = settings.to_json(self) | {"config": None, "out": None, "resume": False}
        del stored["given"]
        for data in stored["data"], *stored["data"]["sources"]:
            data |= {name: list(map(absolute, data[name])) for name in ("path", "eval_path") if name in data}
            data |= {"template": absolute(data["template"])} if "template" in data else {}
        stored["lora"]["init_from"] = absolute(self.lora.init_from)
        stored["grpo"]["reward"] = list(map(in_a_file, self.grpo.reward))
        stored["grpo"]["tools"] = list(map(in_a_file, self.grpo.tools))
        stored["grpo"]["environment"] = self.grpo.environment and in_a_file(self.grpo.environment)
        stored["distill"]["teacher"] = of_a_model(self.distill.teacher)
        stored["metric"] = list(map(in_a_file, self.metric))
        return stored | {"model": of_a_model(self.model), "loss": in_a_file(self.loss)}


@dataclasses.dataclass(frozen=True)
class ShowDataFlags(TrainFlags):
    """Show what train would learn from the data, without loading weights."""

    samples: int = 3
    """How many examples to show."""
    dump: Path | None = None
    """Write every kept example here, in file order, as JSON Lines with input_ids and mask."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(0, samples=self.samples)


@dataclasses.dataclass(frozen=True)
class SweepFlags(TrainFlags):
    """Train every combination of some settings over one copy of the base, and rank them."""

    lrs: tuple[float, ...] = ()
    """Values of --optim.lr."""
    ranks: tuple[int, ...] = ()
    """Values of --lora.rank."""
    alphas: tuple[float, ...] = ()
    """Values of --lora.alpha."""
    dropouts: tuple[float, ...] = ()
    """Values of --lora.dropout."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if (count := math.prod(len(set(getattr(self, axis))) or 1 for axis in sweeps.AXES)) > 1000:
            raise UserError(f"The lists make {count:,} runs, over the limit of 1,000. Shorten them.")
        for axis, name in sweeps.AXES.items():
            section, _, field = name.partition(".")
            for value in getattr(self, axis):
                dataclasses.replace(getattr(self, section), **{field: value})  # which checks it
