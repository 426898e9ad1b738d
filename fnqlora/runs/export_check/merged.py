"""A merged model's logits, against the trained model's."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import forward
from fnqlora.core.batch import Batch, pack
from fnqlora.core.checks import checked_lora
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import BadRow
from fnqlora.io.export.merge import Target
from fnqlora.io.load import hub, loader
from fnqlora.models.base import Base
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model
from fnqlora.ops import backend
from fnqlora.runs.export_check.failure import mismatch
from fnqlora.runs.export_check.weights import Change, WeightComparison, dense, rounding_noise
from fnqlora.runs.trained import Trained

_TEXTS = (
    "My card was charged twice this morning. Can you refund one of the payments?",
    "Sam has 3 boxes of 12 pens and gives 7 away. 3 * 12 - 7 = 29, so 29 are left.",
    "def mean(xs):\n    return sum(xs) / len(xs)\n\nprint(mean([1, 2, 3]))",
    "It was late in the autumn, and the road to the village had not been mended for years.",
)
_TOKENS = 32  # in a row
_FLOAT32_NOISE = 1e-3  # relative, in a token's logits
_MARGIN = 4  # times the noise that rounding is expected to cause


class Agreement(NamedTuple):
    """Of a merged model with the trained one."""

    tokens: int
    same: int  # how often the likeliest next token is the same
    kl: float  # in nats a token
    kept: float | None  # the share of the adapter's update that the weights hold. None if there is no update.


def check_merged(folder: Path, trained: Trained, as_trained: Target, target: Target) -> Agreement:
    """The folder must be the adapter over `target`, up to rounding. Each pass holds one block at a time."""
    written, batch = _opened(folder, target.model), _rows(trained)
    comparison = WeightComparison(target, checked_lora(target.model, trained.lora), written)
    # Those round the activations too, which no merged model does.
    integers = "int8" in (target.model.quantize, target.model.matmul)
    in_floats = target._replace(model=dataclasses.replace(target.model, matmul="float"))
    expected = _logits(in_floats, trained.lora, batch, comparison.visit, decoded=integers)
    for name, source in target.weights.adapted_in_the_tower(target.model).items():
        comparison.visit(name, target.weights.load(source).float())
    kept = comparison.kept()
    found = _logits(written, None, batch)
    if found.shape != expected.shape:
        raise mismatch(f"The merged model has {found.shape[1]} tokens, not {expected.shape[1]}.")

    distance, limit = _distance(found, expected), _FLOAT32_NOISE
    if distance > limit:
        limit += _MARGIN * _distance(_logits(written, None, batch, rounding_noise(written)), found)
    if not distance <= limit:
        difference = f"differ from the trained model's by {distance:.2%}, of which rounding explains {limit:.2%}"
        raise mismatch(f"The merged model's logits {difference}.")

    if integers or target is not as_trained:
        expected = _logits(as_trained, trained.lora, batch)
    kl = torch.nn.functional.kl_div(found.log_softmax(1), expected.log_softmax(1), reduction="sum", log_target=True)
    same = int((found.argmax(1) == expected.argmax(1)).sum())
    return Agreement(len(found), same, max(0.0, float(kl) / len(found)), kept)


class _Streamed(Base):
    """A base that is read a site at a time, with each leaf put through `change`."""

    def __init__(self, source: Target, change: Change) -> None:
        self._model, self._weights, self._change = source.model, source.weights, change
        self._sources = source.weights.sources(source.model.skeleton)
        self._sites = {site.name: site for site in source.model.skeleton.sites}
        loose = {leaf: self._read(leaf, leaf) for leaf in source.model.skeleton.loose}
        self.leaves = source.model.base_shapes | loose

    def use(self, site: str, f: Callable[[Mapping[str, Tensor]], Any], in_backward: bool = True) -> Any:
        return f({leaf: self._read(name, leaf) for name, leaf in self._sites[site].leaves.items()})

    def _read(self, name: str, leaf: str) -> Tensor:
        return self._change(name, self._weights.read_leaf(self._model, leaf, self._sources[leaf], self._model.device))


def _opened(folder: Path, like: Model) -> Target:
    name = str(folder.resolve())
    model = loader.describe(name, hub.load_config(name), LoraConfig(), "none", like.device, torch.float32)
    return Target(*loader.open_weights(model))


def _rows(trained: Trained) -> Batch:
    """A few texts, behind the end of a real prompt. The last row has some of the tokens whose rows were trained."""
    model, prompter = trained.model, trained.prompter()
    rows = [prompter.of_text(text)[:_TOKENS] for text in _TEXTS]
    if trained.chat:
        with contextlib.suppress(BadRow):
            prompt = prompter.of_chat(Chat([turn("user", _TEXTS[0])]))
            rows[0] = prompt[:1] + prompt[1:][1 - _TOKENS :]
    if embedding := model.trained_rows.get(model.skeleton.embedding):
        rows[-1] = [*rows[-1][: _TOKENS // 2], *embedding.tokens[-_TOKENS // 2 :]]
    return pack([[token % model.vocab_size for token in row][: model.skeleton.position_limit] for row in rows])


@torch.no_grad()
def _logits(
    source: Target, lora: TensorDict | None, batch: Batch, change: Change = lambda _, x: x, decoded: bool = False
) -> Tensor:
    base = _Streamed(source, lambda name, leaf: change(name, dense(leaf) if decoded else leaf))
    return forward.apply(dataclasses.replace(source.model, backend=backend.PORTABLE), base, lora, batch)


def _distance(logits: Tensor, reference: Tensor) -> float:
    """For the median token, since rounding may send a few to other experts."""
    logits, reference = (x - x.mean(1, keepdim=True) for x in (logits, reference))
    return float(((logits - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)).median())
