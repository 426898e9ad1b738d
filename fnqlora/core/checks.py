"""Refusing a tree or a batch that was not made for the model."""

from collections.abc import Iterable, Mapping

from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import tree
from fnqlora.core.batch import Batch
from fnqlora.errors import UserError
from fnqlora.models.base import Base, PlainBase
from fnqlora.models.model import Model
from fnqlora.models.vision import sight
from fnqlora.ops import dtensors, formats

_AN_IMAGE = 4  # placeholders in a row. Fewer may be a text that names the token.


def checked_batch(batch: Batch) -> Batch:
    if not isinstance(batch, Batch):
        raise UserError(f"Expected a batch, found a {type(batch).__name__}. Make one with fq.pack.")
    return batch


def checked_batches(batches: Iterable[Batch]) -> list[Batch]:
    if isinstance(batches, Batch):
        raise UserError("Expected a list of micro-batches. Pass [batch].")
    return [checked_batch(batch) for batch in batches]


def check_tokens(model: Model, tokens: Tensor) -> None:
    vocabulary = model.vocab_size
    if tokens.is_cpu and (largest := int(tokens.max())) >= vocabulary:
        raise UserError(
            f"Token {largest} is outside the vocabulary of {model.name}, which has {vocabulary} entries. "
            "Tokenise with the model's own tokenizer. In Python, name any tokens that you added in trainable_tokens."
        )


def check_images(model: Model, tokens: Tensor, has_images: bool) -> None:
    """Placeholders without their images would be read as text."""
    if has_images:
        return sight.check(model)
    token = getattr(model.skeleton.config, "image_token_id", None)
    if token is None or not tokens.is_cpu or len(tokens) < _AN_IMAGE:
        return
    if (tokens == token).unfold(0, _AN_IMAGE, 1).all(1).any():
        raise UserError("A sequence has an image's tokens, but no image. Pass its dataset's images(item) with it.")


def check_length(model: Model, tokens: int, cure: str = "Shorten it, as `max_length={}` does.") -> None:
    if (limit := model.skeleton.position_limit) and tokens > limit:
        fault = f"A sequence has {tokens:,} tokens, but {model.name} has only {limit:,} positions."
        raise UserError(f"{fault} {cure.format(limit)}")


def checked_base(model: Model, base: TensorDict | Base, to_run: bool = True) -> Base:
    """Unless it is `to_run`, a plain base may be on any device."""
    result = base if isinstance(base, Base) else PlainBase(tree.named(base))
    linears = set(model.skeleton.block_linears)
    with compat.without_subclass_hooks():  # or each look at an NF4 leaf's shape is a call into torchao
        check_leaves("base", result.leaves, model.skeleton.shapes)
        for name, leaf in result.leaves.items():
            if to_run and isinstance(result, PlainBase) and leaf.device != model.device:
                _check_place(model, name, leaf)
            if leaf.requires_grad:
                raise UserError(f"The base leaf {name} requires grad, but the base is frozen. Detach it.")
            if formats.is_quantized(leaf) and name.removesuffix(".weight") not in linears:
                raise UserError(
                    f"The base leaf {name} is {formats.of(leaf).NAME.upper()}. Only the blocks' linear weights can be."
                )
    return result


def _check_place(model: Model, name: str, leaf: Tensor) -> None:
    if leaf.device.type == model.device.type and model.device.index is None:
        return
    if not (name in model.host_leaves and leaf.is_cpu):
        raise UserError(
            f"The base leaf {name} is on {leaf.device}, but the model is on {model.device}. "
            "Move the base there with fq.shard(model, base, fq.Placement()), or load the model with that `device`."
        )


def checked_lora(model: Model, lora: TensorDict | None) -> dict[str, Tensor]:
    """The adapter's leaves by name, gathered if they are sharded."""
    if lora is None:
        return {}
    leaves = tree.named(lora)
    check_leaves("adapter", leaves, model.lora_shapes)
    devices = {x.device for x in leaves.values()} - {model.device}
    if devices and (stray := [name for name, x in leaves.items() if x.device.type != model.device.type]):
        raise UserError(f"The adapter leaf {stray[0]} is not on {model.device}. Move the tree with .to(model.device).")
    sharded = [x for x in leaves.values() if isinstance(x, dtensors.DTensor)]
    if any(x.requires_grad for x in sharded):
        raise UserError("A sharded adapter cannot require grad. Differentiate with fq.value_and_grad.")
    return dict(zip(leaves, dtensors.gather(list(leaves.values())), strict=True)) if sharded else leaves


def check_leaves(what: str, found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    cure = "Pass the tree that was made for this model."
    if missing := expected.keys() - found.keys():
        raise UserError(f"The {what} lacks the leaf {min(missing)} ({len(missing)} missing in all). {cure}")
    if len(found) > len(expected):
        extra = found.keys() - expected.keys()
        raise UserError(f"The {what} has an unexpected leaf {min(extra)} ({len(extra)} in all). {cure}")
    for name, want in expected.items():
        leaf = found[name]
        if not isinstance(leaf, Tensor):
            raise UserError(f"The {what} leaf {name} is a {type(leaf).__name__}, not a tensor. {cure}")
        if leaf.shape != want.shape or (leaf.dtype != want.dtype and not formats.is_quantized(leaf)):
            if leaf.shape == (0,):
                raise UserError(f"This {what} was donated to a step. To keep one, donate a state made of fq.tree.copy.")
            raise UserError(
                f"The {what} leaf {name} is {tuple(leaf.shape)} {leaf.dtype}, "
                f"where {tuple(want.shape)} {want.dtype} is expected. {cure}"
            )
