"""The teacher: found by name, compared with the student, and read only when nothing else can be refused."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from tensordict import TensorDict

from fnqlora import checksums
from fnqlora.console import Console
from fnqlora.core import tree
from fnqlora.core.checks import checked_base, checked_lora
from fnqlora.errors import UserError
from fnqlora.io.load import hub, loader, tokenizer
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model
from fnqlora.runs import sweeps, trained
from fnqlora.runs.run import Run
from fnqlora.sharding.base import units_of
from fnqlora.sharding.spec import Grid, Placement
from fnqlora.train import fingerprints

_PADDING = 1024  # entries by which two heads over one vocabulary may differ
_CURE = "Pass a teacher with the model's tokenizer, such as a larger one of its family."


@dataclasses.dataclass(frozen=True)
class Teacher:
    model: Model
    lora: TensorDict | None = None
    base: Any = None  # a tree, a `Base` or an `UnreadBase`. None until it is opened, and if it is the student's.
    shares_the_base: bool = False
    run: trained.Trained | None = None

    def opened(self, student: Model, console: Console) -> "Teacher":
        """Its files are downloaded and checked."""
        if self.base is not None:
            return self
        if self.run:
            model, base = dataclasses.replace(self.run, model=self.model).open_base()
        else:
            random_weights = loader.has_random_weights(student)
            model, base = loader.open_base(self.model, Placement().resolve(1), random_weights, console.warn)
        shares = (model.fingerprint, model.quantize) == (student.fingerprint, student.quantize)
        return dataclasses.replace(self, model=model, base=None if shares else base, shares_the_base=shares)

    def loaded(self, grid: Grid, console: Console) -> "Teacher":
        """In the student's placement."""
        if not isinstance(self.base, loader.UnreadBase):
            return self
        units_of(self.model, grid)  # which refuses a placement that does not suit it
        self.base.grid = grid
        return dataclasses.replace(self, base=self.base.read(console))

    @property
    def identity(self) -> str:
        """For resuming. Every rank asks."""
        model, is_read = self.model, self.base is not None and not isinstance(self.base, loader.UnreadBase)
        of_base = list(fingerprints.of_base(model, self.base).values()) if is_read else model.fingerprint
        of_adapter = None if self.lora is None else [fingerprints.of_adapter(self.lora), model.lora.scale]
        return checksums.of_json([of_base, model.quantize, model.matmul, of_adapter])


def describe(given: Any, revision: str | None, student: Model, its_tokenizer: Any, console: Console) -> Teacher:
    """Only its config and its tokenizer are downloaded. Without the student's tokenizer, only sizes are compared."""
    compares_tokens = its_tokenizer is not None and not loader.has_random_weights(student)
    if not isinstance(given, str | os.PathLike):
        found = _in_memory(given, student)
    elif trained.is_a_model(path := Path(given).expanduser()):
        found = _of_a_model(hub.canonical(given), revision, student, compares_tokens)
    elif path.exists():
        found = _of_a_run(Run(path, console), revision, student)
    else:
        raise UserError(f"`distill.teacher` is {given}, which is no folder, preset or hub id. Check its spelling.")
    _check_sizes(student, found.model.name, found.model.vocab_size)
    if compares_tokens and (own := _tokenizer(found)) is not None:
        _check_tokens(_tokens(its_tokenizer, student), _tokens(own, found.model), found.model.name)
    elif compares_tokens:
        _check_sizes(student, found.model.name, found.model.vocab_size, padding=0)
    return found


def _tokenizer(teacher: Teacher) -> Any:
    """If it has one at hand."""
    if teacher.run:
        return teacher.run.tokenizer
    folder = hub.local_folder(teacher.model.name, teacher.model.revision)
    return tokenizer.load_tokenizer(folder.absolute()) if folder and tokenizer.is_in(folder) else None


def _of_a_model(name: str, revision: str | None, student: Model, needs_files: bool) -> Teacher:
    _check_sizes(student, name, hub.load_config(name, revision, shapes_suffice=True).get_text_config().vocab_size)
    if name == student.name:
        revision = revision or student.revision
    if needs_files:
        revision = hub.commit(name, revision)
        hub.folder(name, revision, tokenizer=True)
    config = hub.load_config(name, revision, shapes_suffice=True)
    model = loader.describe(name, config, LoraConfig(), student.quantize, student.device, student.dtype)
    return _beside(Teacher(dataclasses.replace(model, revision=revision, matmul=student.matmul)), student)


def _of_a_run(run: Run, revision: str | None, student: Model) -> Teacher:
    """As it was trained, at the step that eval would take."""
    step = None
    if found := sweeps.ranked_runs(run.path):
        (winner, *_), step = found
        run = Run(run.path / winner.name, run.console)
    opened = trained.open_run(run, step, student.device, str(student.dtype), base_name=None, revision=revision)
    return _beside(Teacher(opened.model, opened.lora, run=opened), student)


def _beside(teacher: Teacher, student: Model) -> Teacher:
    """With the student's kernels, offload and ranks."""
    model = dataclasses.replace(teacher.model, backend=student.backend, offload=student.offload, ranks=student.ranks)
    shares = (model.name, model.quantize) == (student.name, student.quantize)
    return dataclasses.replace(teacher, model=loader.as_stored(model), shares_the_base=shares)


def _in_memory(given: Any, student: Model) -> Teacher:
    if not (isinstance(given, tuple) and len(given) in (2, 3) and isinstance(given[0], Model)):
        raise UserError(f"`distill.teacher` is {given!r:.80}. Pass a name, a folder, or (model, base[, lora]).")
    model, base, lora = given[0], given[1], given[2] if len(given) == 3 else None
    if model.device != student.device:
        raise UserError(f"The teacher is on {model.device}, and the model on {student.device}. Load both on one.")
    checked_base(model, base)
    lora = None if lora is None else tree.copy(tree.nest(checked_lora(model, lora)))  # Steps may overwrite theirs.
    return Teacher(model, lora, base)


def _check_sizes(student: Model, name: str, size: int, padding: int = _PADDING) -> None:
    if abs(size - student.vocab_size) > padding:
        sizes = f"{size:,} entries, and {student.name} has {student.vocab_size:,}"
        raise UserError(f"The teacher {name} has another vocabulary: {sizes}. {_CURE}")


def _tokens(its_tokenizer: Any, model: Model) -> dict[int, str]:
    """By id, those that the model has a row for."""
    return {index: token for token, index in its_tokenizer.get_vocab().items() if index < model.vocab_size}


def _check_tokens(ours: dict[int, str], theirs: dict[int, str], name: str) -> None:
    if different := [index for index in ours.keys() | theirs.keys() if ours.get(index) != theirs.get(index)]:
        index = min(different)
        own, other = (repr(each[index]) if index in each else "missing" for each in (ours, theirs))
        fault = f"the model's token {index} is {own}, and the teacher's is {other}"
        raise UserError(f"The teacher {name} has another vocabulary: {fault}. {_CURE}")
