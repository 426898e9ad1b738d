"""Opening what a run left, an adapter or a bare model, to evaluate, generate or export."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import torch
from tensordict import TensorDict

from fnqlora import devices
from fnqlora.data import exported_template, prompts
from fnqlora.data.images import placing
from fnqlora.data.messages import Chat, Turn
from fnqlora.data.prompts import Prompter
from fnqlora.data.rows import DataRow
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.adapters import reader
from fnqlora.io.load import hub, in_memory, loader, tokenizer
from fnqlora.io.load.presets import PRESETS
from fnqlora.io.load.quantized import kinds
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model, with_lora
from fnqlora.runs import checkpoint
from fnqlora.runs.record import Record, notes_of
from fnqlora.runs.run import Run
from fnqlora.sharding.spec import Placement

Step = int | Literal["best", "last"] | None
_FROM_MEMORY = "Its base was a model in memory. Write that with save_pretrained, and pass the folder as `model`."


@dataclasses.dataclass(frozen=True)
class Trained:
    run: Run
    model: Model
    lora: TensorDict | None  # None for a bare model
    tokenizer: Any  # with the template used in training
    record: Record | None  # None unless it is a run
    notes: dict[str, Any]  # see `Record.notes`. Another program's adapter has none.
    any_base: bool = False  # An adapter on its own may be tried on a base that the user names.

    @property
    def chat(self) -> bool:
        return self.notes.get("chat", bool(self.tokenizer.chat_template))

    @property
    def can_chat(self) -> bool:
        """Also if it was trained on plain text, and its base has a template."""
        return self.chat or bool(self.tokenizer.chat_template)

    @property
    def sees(self) -> bool:
        """Whether it was trained on images."""
        return "images" in self.notes

    def filled(self, chat: Chat) -> Chat:
        """With each of the user's turns in the run's template over columns."""
        templates = prompts.templates_of(self.notes)

        def fill(message: DataRow) -> str:
            if self.sees or "images" in message:
                return prompts.filled_beside_images(message["content"], len(message.get("images", ())), templates)
            return prompts.filled(message["content"], templates)

        return self.arranged(_with_user_turns(chat, fill))

    def arranged(self, chat: Chat) -> Chat:
        """With each turn's images on the side of its text where training always had them."""
        known = self.notes.get("images", {})
        return _with_user_turns(chat, lambda x: placing.arranged(x["content"], known if "images" in x else {}))

    def with_processor_kwargs(self, text: str) -> "Trained":
        return dataclasses.replace(
            self, notes=self.notes | {"data": self.notes.get("data", {}) | {"processor_kwargs": text}}
        )

    def prompter(self, system: str | None = None) -> Prompter:
        """The default `system` is the one that all the training data had."""
        as_trained = "chat" in self.notes and not self.notes.get("sampled")
        system = self.notes.get("system") if system is None else system
        return Prompter(
            self.tokenizer, as_trained, system, self.notes.get("tools"), prompts.processor_keywords(self.notes)
        )

    def open_base(self, to_run: bool = True) -> tuple[Model, loader.UnreadBase]:
        """Its files must be the ones that were trained on. Kernels are checked only if it is `to_run`."""
        random_weights = bool(self.record and self.record.settings["random_weights"])
        tell = self.run.console.warn if to_run else None
        model, base = loader.open_base(self.model, Placement().resolve(1), random_weights, tell)
        if not self.notes.get("random_weights") and not base.has_fingerprint(self.notes.get("model")):
            fault = f"The weights of {model.name} are not those that were trained on."
            if not self.any_base:
                was_in_memory = self.notes["model"].startswith(in_memory.OF_VALUES)
                raise UserError(f"{fault} {_FROM_MEMORY if was_in_memory else 'Pass them with `model`.'}")
            self.run.console.warn(fault)
        return model, base


def _with_user_turns(chat: Chat, text_of: Callable[[DataRow], str]) -> Chat:
    def changed(each: Turn) -> Turn:
        return each._replace(message=each.message | {"content": text_of(each.message)})

    return chat._replace(turns=[changed(each) if each.message["role"] == "user" else each for each in chat.turns])


def open_run(
    run: Run, step: Step, device: torch.device, dtype: str, *, base_name: str | None, revision: str | None,
    quantize: str | None = None, matmul: str | None = None, skip_kernels: tuple[str, ...] = (),
) -> Trained:  # fmt: skip
    """The base's name, revision, format and arithmetic default to those of training."""
    saved, path = run.read(), run.path
    if saved is None and not (path / reader.CONFIG).exists():
        raise UserError(f"{path} is neither a run nor an adapter. Pass the folder that train printed.")
    if saved is None and step is not None:
        raise UserError(f"{path} is an adapter, which has no checkpoints. Leave `step` out, or pass the run.")
    step, notes = _step_to_read(run, saved, step) if saved else None, notes_of(path)
    random_weights = bool(saved and saved.settings["random_weights"])
    if notes.get("random_weights"):
        run.console.warn("RANDOM WEIGHTS: this was a dry run.")
    name, revision = _base(path, saved, base_name, revision)
    revision = hub.commit(name, revision) if revision or not random_weights else None
    config = hub.load_config(name, revision, shapes_suffice=random_weights)
    quantize, matmul = quantize or notes.get("quantize") or "nf4", matmul or notes.get("matmul") or "float"
    dtype = dtype_for(dtype, notes.get("dtype"), device)
    model = loader.describe(
        name, config, LoraConfig(), quantize, device, dtype, skip_kernels=skip_kernels, matmul=matmul
    )
    model = dataclasses.replace(model, revision=revision)
    model = model if random_weights else _with_its_stops(model)

    if saved is None or (saved.finished and step == saved.adapter_step and run.adapter.exists()):
        model, lora = reader.load_adapter(path, model)
        notes |= {"training": run.summary(saved, step)} if saved else _summary_in(path)
    else:
        model, lora, step = _from_checkpoint(run, saved, step, model)
        notes |= {"training": run.summary(saved, step)}
    trained_with = _tokenizer(run.tokenizer if saved else path, name, revision)
    tokenizer.set_context(trained_with, config)
    trained_with.name_or_path = str(hub.local_folder(name, revision) or "")  # where its processor is
    return Trained(run, model, lora, trained_with, saved, notes, any_base=saved is None and base_name is not None)


def is_a_model(path: Path) -> bool:
    """A model's folder, a preset or a hub id. A name within a folder that exists is a run that does not."""
    if path.exists():
        return (path / "config.json").is_file() and not (path / reader.CONFIG).exists() and Run(path).read() is None
    is_like_an_id = len(path.parts) == 2 and not path.is_absolute() and path.parts[0] != "runs"
    return str(path) in PRESETS or (is_like_an_id and not path.parent.exists())


def open_model(
    run: Run, device: torch.device, dtype: str, *, revision: str | None, quantize: str | None, matmul: str | None,
    skip_kernels: tuple[str, ...],
) -> Trained:  # fmt: skip
    """By default it is as its files have it. Quantising a merged export again would lose much of what it learned."""
    name = hub.canonical(run.path.resolve() if run.path.exists() else run.path)
    revision = hub.commit(name, revision)
    config = hub.load_config(name, revision)
    quantize = quantize or ("nf4" if kinds.require_readable(name, config) else "none")
    options: dict[str, Any] = {"skip_kernels": skip_kernels, "matmul": matmul or "float"}
    model = loader.describe(name, config, LoraConfig(), quantize, device, dtype, **options)
    its_tokenizer = tokenizer.load_tokenizer(name, revision=revision)
    if isinstance(its_tokenizer.chat_template, str):  # An export's holds the prompts of its training.
        its_tokenizer.chat_template = exported_template.as_its_own(its_tokenizer.chat_template)
    model = _with_its_stops(dataclasses.replace(model, revision=revision))
    for_images = files.read_notes(hub.folder(name, revision)).get("processor_kwargs")  # of a merged export
    return Trained(
        run, model, None, its_tokenizer, None, {"data": {"processor_kwargs": for_images}} if for_images else {}
    )


def _with_its_stops(model: Model) -> Model:
    """So that prompts, labels and rows can be checked before any weight is downloaded."""
    return dataclasses.replace(model, stop=hub.generation_stops(hub.folder(model.name, model.revision)))


def dtype_for(asked: str, trained_in: Any, device: torch.device) -> str:
    """By default, what was trained in float32 is used so on a CPU. A GPU might lack the memory for that."""
    return "float32" if (asked, trained_in) == ("auto", "float32") and not devices.is_gpu(device) else asked


def starting_adapter(run: Run, model: Model) -> tuple[Model, TensorDict]:
    """As `load_adapter`, but of a run that is unfinished, the newest checkpoint's."""
    if (saved := run.read()) and not (saved.finished and run.adapter.exists()):
        return _from_checkpoint(run, saved, None, model)[:2]
    return reader.load_adapter(run.path, model)


def _tokenizer(folder: Path, name: str, revision: str | None) -> Any:
    if (folder / hub.TOKENIZER_CONFIG).exists():
        return tokenizer.load_tokenizer(folder)
    of_the_base = tokenizer.load_tokenizer(name, revision=revision)
    of_the_base.chat_template = tokenizer.saved_template(folder) or of_the_base.chat_template
    return of_the_base


def _summary_in(folder: Path) -> dict[str, Any]:
    return {name: value for name, value in files.read_notes(folder).items() if name == "training"}


def _base(path: Path, saved: Record | None, name: str | None, revision: str | None) -> tuple[str, str | None]:
    """The base's name and revision. The one that was recorded holds for the hub model that it was recorded for."""
    if saved:
        stored, commit = saved.settings["model"], saved.revision
    else:
        config = files.read_json(path / reader.CONFIG)
        stored, commit = config.get("base_model_name_or_path"), config.get("revision")
    if not (name or stored):
        raise UserError(f"{path / reader.CONFIG} does not name its base model. Pass `model`.")
    if not name and stored == in_memory.UNNAMED:
        raise UserError(f"{path} names no files. {_FROM_MEMORY}")
    chosen = hub.canonical(name or stored)
    return chosen, revision or (commit if hub.is_hub_id_of(chosen, stored) else None)


def _step_to_read(run: Run, saved: Record, asked: Step) -> int | None:
    """None is the last."""
    if asked is None and saved.finished:  # A run that an earlier release wrote has its last step in `adapter/`.
        return run.default_step(saved) if saved.adapter_step is None else saved.adapter_step
    if asked is None and saved.metrics and (best := run.default_step(saved)) is not None:
        run.console.warn(f"{run.path} is unfinished. Using its best step so far, {best} of {saved.steps}.")
        return best
    return _best(run) if asked == "best" else None if asked == "last" else asked


def _best(run: Run) -> int:
    scores = run.scores()
    if (step := run.best_checkpoint(scores)) is None:
        cause = "no checkpoint that was evaluated" if scores.rows else "no held-out set"
        raise UserError(f"{run.path} has {cause}, so none is the best. Leave `step` out, or pass a number.")
    if step != scores.best():
        run.console.warn(f"The best step, {scores.best()}, has no checkpoint. Using {step}, the best that has one.")
    return step


def _from_checkpoint(run: Run, saved: Record, step: int | None, model: Model) -> tuple[Model, TensorDict, int]:
    chosen = checkpoint.choose(run.checkpoints, step, run.console.warn)
    if chosen is None:
        raise UserError(f"{run.path} has no checkpoint yet. Continue it with `resume=True, out={str(run.path)!r}`.")
    if step is None and not saved.finished:
        run.console.warn(f"{run.path} is unfinished. Using its checkpoint of step {chosen} of {saved.steps}.")
    model = with_lora(model, LoraConfig(**{k: v for k, v in saved.fixed["lora"].items() if k != "init_from"}))
    return model, checkpoint.read_adapter(run.checkpoints, chosen, model), chosen
