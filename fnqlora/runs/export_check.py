"""Reading an export back, to compare it with the model that was trained. It needs none of the training data."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core import forward
from fnqlora.core.batch import Batch, pack
from fnqlora.core.checks import checked_lora
from fnqlora.data import column_templates, prompts
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import BadRow
from fnqlora.errors import UserError
from fnqlora.io.adapters.reader import load_adapter
from fnqlora.io.export import chat_template, merge
from fnqlora.io.export.merge import Target
from fnqlora.io.load import hub, loader
from fnqlora.io.load.tokenizer import load_tokenizer
from fnqlora.models.base import Base
from fnqlora.models.lora_config import LoraConfig
from fnqlora.models.model import Model
from fnqlora.ops import backend, decoding, formats
from fnqlora.runs.trained import Trained

QUESTION = "Where is my order, number 12 345?"
_TEXTS = (
    "My card was charged twice this morning. Can you refund one of the payments?",
    "Sam has 3 boxes of 12 pens and gives 7 away. 3 * 12 - 7 = 29, so 29 are left.",
    "def mean(xs):\n    return sum(xs) / len(xs)\n\nprint(mean([1, 2, 3]))",
    "It was late in the autumn, and the road to the village had not been mended for years.",
)
_TOKENS = 32  # in a row
_FLOAT32_NOISE = 1e-3  # relative, in a token's logits
_MARGIN = 4  # times the noise that rounding is expected to cause
_AT_ONCE = 2**22
_CURE = "Nothing was written. This is a fault of fnqlora or of the disk, so please report it if it happens again."

Change = Callable[[str, Tensor], Tensor]  # of a leaf, given the name of the weight that it holds


class Agreement(NamedTuple):
    """Of a merged model with the trained one."""

    tokens: int
    same: int  # how often the likeliest next token is the same
    kl: float  # in nats a token
    kept: float | None  # the share of the adapter's update that the weights hold. None if there is no update.


def check_merged(folder: Path, trained: Trained, as_trained: Target, target: Target) -> Agreement:
    """The folder must be the adapter over `target`, up to rounding. Each pass holds one block at a time."""
    written, batch = _opened(folder, target.model), _rows(trained)
    comparison = _WeightComparison(target, checked_lora(target.model, trained.lora), written)
    integers = target.model.quantize == "int8"  # whose activations are rounded too, which no merged model does
    expected = _logits(target, trained.lora, batch, comparison.visit, decoded=integers)
    kept = comparison.kept()
    found = _logits(written, None, batch)
    if found.shape != expected.shape:
        raise UserError(f"The merged model has {found.shape[1]} tokens, not {expected.shape[1]}. {_CURE}")

    distance, limit = _distance(found, expected), _FLOAT32_NOISE
    if distance > limit:
        limit += _MARGIN * _distance(_logits(written, None, batch, _rounding_noise(written)), found)
    if not distance <= limit:
        difference = f"differ from the trained model's by {distance:.2%}, of which rounding explains {limit:.2%}"
        raise UserError(f"The merged model's logits {difference}. {_CURE}")

    if integers or target is not as_trained:
        expected = _logits(as_trained, trained.lora, batch)
    kl = torch.nn.functional.kl_div(found.log_softmax(1), expected.log_softmax(1), reduction="sum", log_target=True)
    same = int((found.argmax(1) == expected.argmax(1)).sum())
    return Agreement(len(found), same, max(0.0, float(kl) / len(found)), kept)


def check_adapter(folder: Path, trained: Trained) -> int:
    """Each adapted module must give the trained one's outputs for a few rows. Returns their number.

    The base is the same for both, so it is not read.
    """
    expected = _adapter_outputs(trained.model, trained.lora)
    model, lora = load_adapter(folder, trained.model)
    found = _adapter_outputs(model, lora)
    for name, output in expected.items():
        if name not in found or found[name].shape != output.shape or _relative(found[name], output) > 1e-5:
            raise UserError(f"The exported adapter's {name} does not compute what the trained one's does. {_CURE}")

    rows, found_rows = _table_rows(trained.model, trained.lora), _table_rows(model, lora)
    # Beside a LoRA on a table, rows are saved in a copy of it, where one that never moved is not told from the base's.
    in_a_copy = not set(model.skeleton.tables).isdisjoint(model.targets)
    for (table, token), row in rows.items():
        if not torch.equal(found_rows[table, token], row) if (table, token) in found_rows else not in_a_copy:
            raise UserError(f"The exported adapter lacks the trained row of token {token} in {table}. {_CURE}")
    return len(trained.model.targets)


def check_prompt(folder: Path, trained: Trained) -> tuple[str, list[int]] | None:
    """A bare question must get the tokens that generate gives it. Returns the prompt, unless generate has none."""
    served = load_tokenizer(folder)
    if not trained.chat:
        if served(QUESTION)["input_ids"] != trained.tokenizer(QUESTION)["input_ids"]:
            raise UserError(f"The exported tokenizer splits text differently from the run's. {_CURE}")
        return QUESTION, trained.prompter().of_text(QUESTION)

    question = filled = QUESTION
    if (template := chat_template.prompt_template(trained.notes)) is not None:
        filled = QUESTION.join(chat_template.split(template)[0])
        question = QUESTION if len(column_templates.placeholders(template)) == 1 else filled
        filled = prompts.user_turn(question, template)
    # Where no text has just the tokens that stood before a reply, the generation prompt is the nearest.
    prompters = trained.prompter(), dataclasses.replace(trained, notes=trained.notes | {"sampled": True}).prompter()
    try:
        expected = [prompter.of_chat(Chat([turn("user", filled)])) for prompter in prompters]
    except BadRow:
        return None
    text = served.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    if (tokens := served(text, add_special_tokens=False)["input_ids"]) not in expected:
        raise UserError(f"The exported chat template or tokenizer does not give the run's prompts. {_CURE}")
    return text, tokens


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


class _WeightComparison:
    """Sees the base's leaves go by. Logits cannot show a small update, or one row, under 16 bits' noise."""

    def __init__(self, target: Target, adapter: dict[str, Tensor], written: Target) -> None:
        self._model, self._adapter, self._written = target.model, adapter, written
        self._sources = written.weights.sources(written.model.skeleton)
        self._overlap = self._size = self._variance = 0.0  # sums over the update's elements

    def visit(self, name: str, leaf: Tensor) -> Tensor:
        skeleton, owners = self._model.skeleton, self._written.model.skeleton.head.leaves
        if not leaf.is_floating_point() or (source := self._sources.get(owners.get(name, name))) is None:
            return leaf
        module, _, attribute = name.rpartition(".")
        before = skeleton.to_stock(name, _dense(leaf))
        exact = merge.merged_tensor(self._model, self._adapter, name, before, requantize=False)
        stored = self._written.weights.load(source)
        if stored.shape != exact.shape or not _is_rounded(stored, exact):
            raise UserError(f"{source.key} in the merged model differs from the trained one's beyond rounding. {_CURE}")
        if module in self._model.targets and attribute == "weight" and before.shape == exact.shape:
            self._measure(before, exact, stored)
        return leaf

    def _measure(self, before: Tensor, exact: Tensor, stored: Tensor) -> None:
        for old, new, rounded in zip(*map(_pieces, (before, exact, stored)), strict=True):
            update = new - old
            self._overlap += float(update.dot(rounded - old))
            self._size += float(update.dot(update))
            self._variance += float((update * _spacing(new, stored.dtype) / 2).square().sum())

    def kept(self) -> float | None:
        """The projection of what the weights gained on the update, as a share of that."""
        if not self._size:
            return None
        share, chance = self._overlap / self._size, math.sqrt(self._variance) / self._size
        if abs(share - 1) > 0.02 + 6 * chance:
            raise UserError(f"The merged weights hold {share:.0%} of the adapter's update. {_CURE}")
        return share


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
    base = _Streamed(source, lambda name, leaf: change(name, _dense(leaf) if decoded else leaf))
    return forward.apply(dataclasses.replace(source.model, backend=backend.PORTABLE), base, lora, batch)


def _rounding_noise(written: Target) -> Change:
    """Moves each weight about as far as storing it did."""
    sources, generator = written.weights.sources(written.model.skeleton), torch.Generator().manual_seed(0)
    owners = written.model.skeleton.head.leaves

    def change(name: str, leaf: Tensor) -> Tensor:
        if leaf.is_floating_point():
            dtype = written.weights.stored[sources[owners.get(name, name)].key].abstract().dtype
            for piece in leaf.view(-1).split(_AT_ONCE):
                piece += _spacing(piece, dtype) * (torch.rand(len(piece), generator=generator) - 0.5)
        return leaf

    return change


def _is_rounded(stored: Tensor, exact: Tensor) -> bool:
    for rounded, piece in zip(_pieces(stored), _pieces(exact), strict=True):
        in_float32 = 1e-5 * piece.abs().max()  # Sums may be taken in another order.
        if not ((rounded - piece).abs() <= _spacing(piece, stored.dtype) + in_float32).all():
            return False
    return True


def _spacing(x: Tensor, dtype: torch.dtype) -> Tensor:
    """At least the gap between the values of `dtype` around `x`, and at most twice that."""
    kind = torch.finfo(dtype)
    return x.abs().clamp(min=kind.smallest_normal) * kind.eps


def _pieces(x: Tensor) -> Any:
    return (piece.float() for piece in x.reshape(-1).split(_AT_ONCE) if len(piece))


def _dense(leaf: Tensor) -> Tensor:
    return decoding.dequantize(leaf) if formats.is_quantized(leaf) else leaf


def _distance(logits: Tensor, reference: Tensor) -> float:
    """For the median token, since rounding may send a few to other experts."""
    logits, reference = (x - x.mean(1, keepdim=True) for x in (logits, reference))
    return float(((logits - reference).norm(dim=1) / reference.norm(dim=1).clamp(min=1e-30)).median())


def _relative(x: Tensor, reference: Tensor) -> float:
    return float((x - reference).norm() / reference.norm().clamp(min=1e-30))


def _adapter_outputs(model: Model, lora: TensorDict) -> dict[str, Tensor]:
    """What each module's LoRA adds for a few random rows, and the other leaves but tables' rows as they are."""
    leaves = checked_lora(model, lora)
    outputs = {name: leaf for name, leaf in leaves.items() if name.endswith("lora_magnitude")}
    for name in model.targets:
        a, b = leaves[f"{name}.lora_A"], leaves[f"{name}.lora_B"]
        rows = torch.randn(a.shape[-1], 4, generator=torch.Generator().manual_seed(0))
        outputs[name] = model.configs[name].scale * b @ (a @ rows)
    return outputs


def _table_rows(model: Model, lora: TensorDict) -> dict[tuple[str, int], Tensor]:
    leaves = checked_lora(model, lora)
    return {
        (table, token): row
        for table, (owner, tokens) in model.trained_rows.items()
        for token, row in zip(tokens, leaves[f"{owner}.rows"], strict=True)
    }
