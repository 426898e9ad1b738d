"""The settings of a run: the flags of `train`, and their form in `config.json`."""

import dataclasses
import math
import os
from typing import Any, Literal

from fnqlora.data.config import DataConfig
from fnqlora.errors import UserError
from fnqlora.io.presets import PRESETS
from fnqlora.models.lora_config import LoraConfig
from fnqlora.sharding.spec import Placement

Switch = Literal["auto", "on", "off"]
Quantize = Literal["nf4", "none"]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]


def at_least(flag: str, value: float | None, least: float, *, above: bool = False) -> None:
    if value is not None and not (least <= value < math.inf and not (above and value == least)):
        raise UserError(f"{flag} is {value}. Pass a number {'above' if above else 'of at least'} {least}.")


@dataclasses.dataclass(frozen=True)
class LoraFlags(LoraConfig):
    """The adapter: y = W x + (alpha / rank) B A x."""

    init_from: str | None = None
    """Start from this PEFT adapter or finished run. Its rank, alpha, targets and kind are used."""

    def settings(self) -> LoraConfig:
        return LoraConfig(**{field.name: getattr(self, field.name) for field in dataclasses.fields(LoraConfig)})


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    """AdamW."""

    lr: float = 3e-4
    """The peak learning rate."""
    weight_decay: float = 0.0
    """Decoupled weight decay."""
    warmup_steps: int | None = None
    """Steps over which the rate rises. The default is a twentieth of the run, and at most 100."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the rate falls to 0 after the warm-up."""
    clip: float = 1.0
    """The largest global norm of the gradient. 0 turns clipping off."""
    lora_plus: float = 1.0
    """LoRA+: how many times faster B learns than A."""

    def __post_init__(self) -> None:
        at_least("--optim.lr", self.lr, 0, above=True)
        at_least("--optim.weight-decay", self.weight_decay, 0)
        at_least("--optim.warmup-steps", self.warmup_steps, 0)
        at_least("--optim.clip", self.clip, 0)
        at_least("--optim.lora-plus", self.lora_plus, 0, above=True)


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints. One is always written at the end, and on Ctrl-C or SIGTERM."""

    every: int | None = None
    """Steps between checkpoints. The default is one every 10 minutes."""
    keep: int = 3
    """How many of the newest are kept."""

    def __post_init__(self) -> None:
        at_least("--checkpoint.every", self.every, 1)
        at_least("--checkpoint.keep", self.keep, 1)


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """Fine-tune a model. With no flags, a small model learns a built-in task."""

    model: str = "smollm2-135m"
    """A preset such as llama2-7b, a hub id or a folder."""
    quantize: Quantize = "nf4"
    """How the frozen base is stored. none is plain LoRA."""
    random_weights: bool = False
    """Use the model's true shapes with random values and no download. For benchmarks and dry runs."""
    lora: LoraFlags = dataclasses.field(default_factory=LoraFlags)
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: Literal["sft", "dpo"] = "sft"
    """sft is cross-entropy on the targets. dpo needs prompt/chosen/rejected data."""
    dpo_beta: float = 0.1
    """How closely DPO keeps to its reference."""
    optim: OptimConfig = dataclasses.field(default_factory=OptimConfig)
    batch_size: int = 8
    """Examples in one optimizer step, over all ranks."""
    epochs: int | None = None
    """Passes over the data. The default is one, or as many as --max-steps takes."""
    max_steps: int | None = None
    """The most steps to take."""
    seed: int = 0
    """Chooses the adapter's first values, the order of the data, dropout and the held-out share."""
    eval_every: int | None = None
    """Steps between evaluations of the held-out set. The default is up to 10 in a run, fewer if they are slow."""
    out: str | None = None
    """The run's folder. The default is a new one under runs/."""
    resume: bool = False
    """Continue the run in --out, or start it if it has no checkpoint. Flags left out are taken from there."""
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()
    """Also send the metrics there."""
    device: str = "auto"
    """cpu, cuda or cuda:N. The default is a GPU if there is one."""
    dtype: Dtype = "auto"
    """For computing. The default is bfloat16 on a GPU that has it, float16 on an older one if the model tolerates
    it, and otherwise float32. Adapters stay in float32."""
    deterministic: bool = False
    """Use CUDA kernels that repeat bit for bit. The CPU always does."""
    micro_tokens: int | None = None
    """The most tokens in one forward pass, after prefixes are shared. The default is planned."""
    remat: str = "auto"
    """Blocks recomputed in backward to save memory: auto, none, all or a number."""
    compile: Switch = "auto"
    """Compile the blocks. auto does only where that was measured to be faster, which so far is nowhere."""
    share_prefixes: Switch = "auto"
    """Compute once the tokens that examples begin with. auto does wherever the result is the same."""
    offload: tuple[Literal["activations", "embedding"], ...] = ()
    """Keep in host memory the inputs of recomputed blocks, the input embedding, or both."""
    memory_gb: float | None = None
    """GiB on each device to plan for. The default is what is free, but on a CPU at most a quarter of all."""
    placement: Placement = dataclasses.field(default_factory=Placement)
    profile: bool = False
    """Write a torch profiler trace of a few steps to profile.json in the run's folder."""

    def __post_init__(self) -> None:
        for name in "batch_size", "epochs", "max_steps", "eval_every", "micro_tokens":
            at_least(f"--{name.replace('_', '-')}", getattr(self, name), 1)
        at_least("--dpo-beta", self.dpo_beta, 0, above=True)
        at_least("--memory-gb", self.memory_gb, 0, above=True)
        if self.remat not in ("auto", "none", "all") and not self.remat.isdecimal():
            raise UserError(f"--remat is {self.remat!r}. Pass auto, none, all or a number of blocks.")
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the folder of the run to continue.")
        if self.share_prefixes == "on" and self.lora.dropout:
            raise UserError("--share-prefixes on would change the result under dropout. Leave one of them out.")


def to_json(config: TrainConfig) -> dict[str, Any]:
    """The settings, with paths made absolute so that the run resumes from any directory."""

    def absolute(name: Any) -> Any:
        return os.path.abspath(name) if name and os.path.exists(name) else name

    names = {field.name for field in dataclasses.fields(TrainConfig)}  # not those that a command adds
    settings = {name: value for name, value in dataclasses.asdict(config).items() if name in names}
    data, lora = settings["data"], settings["lora"]
    data |= {name: [absolute(path) for path in data[name]] for name in ("path", "eval_path")}
    data["template"], lora["init_from"] = absolute(data["template"]), absolute(lora["init_from"])
    return settings | {
        "model": config.model if config.model in PRESETS else absolute(config.model),
        "out": None,
        "resume": False,
    }


def from_json(settings: dict[str, Any], kind: Any = TrainConfig) -> Any:
    types = {field.name: field.type for field in dataclasses.fields(kind)}
    return kind(
        **{
            name: from_json(v, types[name]) if isinstance(v, dict) else tuple(v) if isinstance(v, list) else v
            for name, v in settings.items()
        }
    )


def as_flags(settings: dict[str, Any], prefix: str = "--") -> dict[str, Any]:
    """Nested settings by the names of their flags."""
    flags: dict[str, Any] = {}
    for name, value in settings.items():
        flag = prefix + name.replace("_", "-")
        flags |= as_flags(value, f"{flag}.") if isinstance(value, dict) else {flag: value}
    return flags
