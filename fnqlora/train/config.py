"""The settings of the loop. They are `fit`'s arguments, and flags of `train`."""

import dataclasses
import re
from typing import Literal, get_args

from fnqlora.errors import UserError, require_at_least, require_at_most, require_counts, require_positive, require_seed
from fnqlora.settings import Fixed

Switch = Literal["auto", "on", "off"]
Sink = Literal["tensorboard", "wandb"]
Threads = Literal["auto", "off"]
Direction = Literal["reverse", "forward"]
MAX_NEW_TOKENS = 2**20


@dataclasses.dataclass(frozen=True)
class OptimConfig:
    """AdamW."""

    lr: Fixed[float] = 3e-4
    """The peak learning rate."""
    weight_decay: Fixed[float] = 0.0
    """Decoupled weight decay."""
    warmup_steps: Fixed[int | None] = None
    """Steps over which the rate rises. The default is a twentieth of the run, and at most 100."""
    schedule: Fixed[Literal["cosine", "linear", "constant"]] = "cosine"
    """How the rate falls to 0 after the warm-up."""
    clip: Fixed[float] = 1.0
    """The largest global norm of the gradient. 0 turns clipping off."""
    lora_plus: Fixed[float] = 1.0
    """LoRA+: how many times faster B learns than A."""

    def __post_init__(self) -> None:
        require_positive(lr=self.lr, lora_plus=self.lora_plus)
        require_at_least(0, weight_decay=self.weight_decay, warmup_steps=self.warmup_steps, clip=self.clip)


def check_episode_limits(section: str, max_turns: int | None, tokens: int | None, seconds: float | None) -> None:
    require_counts(**{f"{section}max_turns": max_turns, f"{section}max_result_tokens": tokens})
    require_at_most(MAX_NEW_TOKENS, **{f"{section}max_result_tokens": tokens})
    require_positive(**{f"{section}tool_timeout": seconds})
    require_at_most(86_400, **{f"{section}tool_timeout": seconds})


@dataclasses.dataclass(frozen=True)
class GrpoConfig:
    """For --loss grpo: several replies are sampled for each prompt, and the better ones become more likely."""

    reward: tuple[str, ...] = ()
    """One of --metric's, or FILE.py:NAME for a function with TRL's signature. Several are summed."""
    samples: int = 8
    """Replies for each prompt."""
    max_new_tokens: int = 256
    """A longer reply is cut off. With tools, it is for all of an episode's replies together."""
    temperature: float = 1.0
    """Of the sampling, and of the probabilities in the loss."""
    beta: float = 0.0
    """The weight of the KL divergence from the starting adapter."""
    tools: tuple[str, ...] = ()
    """Functions that the model may call, as FILE.py:NAME. They have type hints and a docstring, and may be async."""
    environment: str | None = None
    """FILE.py:NAME of a class as for TRL's environment_factory: reset, public methods as tools, and get_reward."""
    max_turns: int = 10
    """How often in an episode the model's calls are answered."""
    max_result_tokens: int = 1024
    """For all the results of an episode. Those of one turn are cut to half of what is left."""
    tool_timeout: float = 30.0
    """Seconds after which a call's result is an error."""
    tool_threads: Threads = "auto"
    """auto runs plain tools side by side, unless they use SQLite or SIGALRM. off runs each on the main thread."""

    def __post_init__(self) -> None:
        if self.tool_threads not in get_args(Threads):
            raise UserError(f"`grpo.tool_threads` is {self.tool_threads!r:.40}. Pass auto or off.")
        check_episode_limits("grpo.", self.max_turns, self.max_result_tokens, self.tool_timeout)
        require_counts(**{"grpo.samples": self.samples, "grpo.max_new_tokens": self.max_new_tokens})
        require_at_least(2, **{"grpo.samples": self.samples})
        require_at_most(4096, **{"grpo.samples": self.samples})
        require_at_most(MAX_NEW_TOKENS, **{"grpo.max_new_tokens": self.max_new_tokens})
        require_positive(**{"grpo.temperature": self.temperature})
        require_at_least(0, **{"grpo.beta": self.beta})


@dataclasses.dataclass(frozen=True)
class KtoConfig:
    """For --loss kto: replies that are marked good become more likely, and those marked bad less."""

    beta: float = 0.1
    """How closely it keeps to the starting adapter."""
    bad_weight: float = 1.0
    """The weight of a bad row, where a good one has 1."""

    def __post_init__(self) -> None:
        require_positive(**{"kto.beta": self.beta, "kto.bad_weight": self.bad_weight})


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    """For --loss distill: the model learns a teacher's probabilities of every token."""

    teacher: str | None = None
    """A preset, a hub id, a model's folder, a run or an adapter, with the same vocabulary."""
    revision: str | None = None
    """Of a teacher on the hub. The commit is recorded, and the run keeps to it."""
    kl: Direction = "reverse"
    """reverse keeps to what the teacher finds likely. forward covers all that it does."""
    max_new_tokens: int = 512
    """Of a reply that is sampled, for a row that has only a prompt."""
    sample_all: bool = False
    """Sample for every row, and leave any reply that it has unused."""

    def __post_init__(self) -> None:
        require_counts(**{"distill.max_new_tokens": self.max_new_tokens})
        require_at_most(MAX_NEW_TOKENS, **{"distill.max_new_tokens": self.max_new_tokens})
        if self.kl not in get_args(Direction):
            raise UserError(f"`distill.kl` is {self.kl!r:.40}. Pass reverse or forward.")


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """Checkpoints. One is always written at the end, on Ctrl-C or SIGTERM, and at the best evaluation."""

    every: int | None = None
    """Steps between checkpoints. The default is one every 10 minutes."""
    keep: int = 3
    """How many of the newest are kept, beside the best."""

    def __post_init__(self) -> None:
        require_counts(checkpoint_every=self.every, checkpoint_keep=self.keep)


@dataclasses.dataclass(frozen=True)
class FitConfig:
    batch_size: Fixed[int] = 8
    """Examples in one optimizer step, over all ranks. DPO counts pairs, and GRPO prompts."""
    epochs: int | None = None
    """Passes over the data. The default is one, or as many as --max-steps takes."""
    max_steps: int | None = None
    """The most steps to take."""
    seed: Fixed[int] = 0
    """Chooses the adapter's first values, the order of the data, dropout and the held-out share."""
    metric: tuple[str, ...] = ()
    """Generate replies to the held-out rows, and score them: exact-match (a classifier's accuracy), last-number,
    valid-json, json-fields, tool-calls or FILE.py:NAME. The first chooses the best step, which becomes the adapter."""
    eval_every: int | None = None
    """Steps between evaluations of the held-out set. The default is 10 in a run, fewer if they are slow."""
    patience: int | None = None
    """Stop after this many evaluations in a row that are no better than the best."""
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    log_to: tuple[Sink, ...] = ()
    """Also send the metrics there."""
    micro_tokens: int | None = None
    """The most tokens in one forward pass, after prefixes are shared. The default is planned."""
    remat: str = "auto"
    """Blocks recomputed in backward to save memory: auto, none, all or a number."""
    share_prefixes: Switch = "auto"
    """Compute once the tokens that examples begin with. auto does where the result is known to be the same."""
    memory_gb: float | None = None
    """GiB on each device to plan for. The default is what is free, but on a CPU at most a quarter of all."""
    profile: bool = False
    """Write a torch profiler trace of a few steps to profile.json in the run's folder."""

    def __post_init__(self) -> None:
        require_counts(batch_size=self.batch_size, epochs=self.epochs, max_steps=self.max_steps)
        require_counts(eval_every=self.eval_every, patience=self.patience, micro_tokens=self.micro_tokens)
        require_positive(memory_gb=self.memory_gb)
        require_at_most(1_000_000, batch_size=self.batch_size)
        require_seed(self.seed)
        if self.remat not in ("auto", "none", "all") and not re.fullmatch("[0-9]{1,6}", self.remat):
            raise UserError(f"`remat` is {self.remat!r:.40}. Pass auto, none, all or a number of blocks.")
        if self.share_prefixes not in get_args(Switch):
            raise UserError(f"`share_prefixes` is {self.share_prefixes!r}. Pass auto, on or off.")
        if unknown := set(self.log_to) - set(get_args(Sink)):
            raise UserError(f"`log_to` names {min(unknown)!r}. Pass tensorboard, wandb or both.")

    @property
    def may_recompute(self) -> bool:
        return self.remat not in ("none", "0")

    def total_steps(self, items: int) -> int:
        epoch = -(-items // self.batch_size)
        if self.epochs is None:
            return self.max_steps or epoch
        return min(self.epochs * epoch, self.max_steps or self.epochs * epoch)
