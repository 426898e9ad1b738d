"""What images change in a pass: some rows' embeddings, and in some families positions and who sees whom."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fnqlora.errors import UserError
from fnqlora.models import families, seam
from fnqlora.models.model import Model
from fnqlora.models.vision import image
from fnqlora.models.vision.image import FEATURES, Image
from fnqlora.ops.packing import Ahead, Layout


class Placed(NamedTuple):
    """An image in a batch."""

    example: Tensor  # its example's index
    places: Tensor  # its positions there
    grid: Tensor
    inputs: dict[str, Tensor]  # none if it lies in a prefix that another example computes


def place(
    examples: Sequence[np.ndarray], images: Sequence[Sequence[Image]], borrowed: Sequence[int]
) -> tuple[Placed, ...]:
    """`borrowed` is how many of each example's first tokens have no rows of their own. It never splits an image."""
    placed, inputs = [], dict[str, dict[str, Tensor]]()
    for number, (tokens, its_images) in enumerate(zip(examples, images, strict=True)):
        for each, places in zip(its_images, image.places(tokens, its_images), strict=True):
            if (is_computed := places[0] >= borrowed[number]) and each.key not in inputs:
                inputs[each.key] = each.read()
            where = torch.tensor(number, device="cpu"), torch.from_numpy(places), _grid(each)
            placed.append(Placed(*where, inputs[each.key] if is_computed else {}))
    return tuple(placed)


def check(model: Model) -> None:
    if reason := families.why_blind(model.skeleton.config):
        raise UserError(f"{model.name} cannot be given images: {reason}.")


def encode(model: Model, inputs: Mapping[str, Tensor], operands: seam.Operands) -> Tensor:
    """An image's features. Each goes through the tower alone, so that none depends on its neighbours."""
    return model.skeleton.tower.features(model.read_tower(), operands, model.tower_settings, inputs)


def shift(model: Model, images: Sequence[Image]) -> int:
    """What these add to the position of each token after them."""
    if not families.has_position_axes(model.skeleton.config):
        return 0
    return sum(int(model.skeleton.tower.positions(_grid(x), x.tokens).max()) + 1 - x.tokens for x in images)


@contextlib.contextmanager
def showing(
    values: seam.Values, images: Sequence[Placed], inputs: dict[str, Any], layout: Layout
) -> Iterator[tuple[dict[str, Any], Layout]]:
    """The text model's arguments and the layout with the images in them. The seams must be connected."""
    model, config = values.model, values.model.skeleton.config
    if not images and not (model.tower_targets and values.lora and torch.is_grad_enabled()):
        yield inputs, layout
        return
    bounds = _numpy(layout.host_bounds)
    computed = [each for each in images if each.inputs]
    rows = [_numpy(each.places) + _first_row(bounds, int(each.example)) for each in computed]
    every_row = _upload(model, np.concatenate([np.zeros(0, np.int64), *rows]))
    features = _features(values, computed, rows)

    # Gemma 4 also looks each token up for every block.
    inputs = inputs | {"input_ids": inputs["input_ids"].index_fill(1, every_row, model.config.pad_token_id or 0)}
    if images and families.has_position_axes(config):
        inputs["position_ids"] = inputs["position_ids"] + _upload(model, _offsets(model, images, bounds))[:, None]
    if len(features) > 1:
        mask = torch.zeros_like(inputs["input_ids"], dtype=torch.bool).index_fill_(1, every_row, True)
        inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": list(features[1:])}
    if computed and (two_way := families.two_way_layers(config)):
        layout = layout._replace(ahead=_ahead(model, computed, bounds, only_sliding=two_way == "sliding"))

    embedding = next(site.seam for site in model.skeleton.outer if site.name == model.skeleton.embedding)
    look_up: Any = embedding.handler
    embedding.handler = lambda ids: look_up(ids).index_copy(1, every_row, features[:1])
    try:
        yield inputs, layout
    finally:
        embedding.handler = look_up


def _features(values: seam.Values, images: list[Placed], rows: list[np.ndarray]) -> Tensor:
    model = values.model
    adapted = {name: values.lora[name] for name in model.tower_targets if name in values.lora}
    if not images:  # It has no rows, but any gradient's path, so that a sharded base gathers alike on every rank.
        like = adapted[model.tower_targets[0]]["lora_A"] if adapted else torch.empty(0, device=model.device)
        return like.flatten()[:0].view(1, 0, model.config.hidden_size).to(model.dtype)

    def of(placed: Placed, row: int) -> Tensor:
        if FEATURES not in placed.inputs:
            seeds = {name: {"seed": values.seeds[name][row]} for name in adapted if name in values.seeds}
            found = encode(model, placed.inputs, {name: {**x, **seeds.get(name, {})} for name, x in adapted.items()})
        elif adapted:
            raise UserError("These images have been through the frozen tower, and this adapter changes the tower.")
        else:
            found = placed.inputs[FEATURES].to(model.device, non_blocking=True)
        if found.shape[1] != len(placed.places):
            raise UserError(
                f"The tower of {model.name} gives {found.shape[1]:,} tokens for an image, where the processor made "
                f"room for {len(placed.places):,}. Use the model's own tokenizer, and check `processor_kwargs`."
            )
        return found.to(model.dtype)

    return torch.cat([of(placed, int(its_rows[0])) for placed, its_rows in zip(images, rows, strict=True)], 1)


def _offsets(model: Model, images: Sequence[Placed], bounds: np.ndarray) -> np.ndarray:
    """(axes, rows): what to add to the positions. An image takes fewer of them than it has tokens."""
    offsets = np.zeros((3, bounds[0, -1]), np.int64)
    for each in images:
        number, count = int(each.example), len(each.places)
        rows = _numpy(each.places) + _first_row(bounds, number)
        positions = _numpy(model.skeleton.tower.positions(each.grid.cpu(), count))
        offsets[:, max(rows[-1] + 1, bounds[0, number]) : bounds[0, number + 1]] += positions.max() + 1 - count
        if each.inputs:
            offsets[:, rows] += positions - np.arange(count)
    return offsets


def _ahead(model: Model, images: list[Placed], bounds: np.ndarray, only_sliding: bool) -> Ahead | None:
    """Placeholders see each other if no other token stands between them."""
    queries, keys = [], []
    for number in dict.fromkeys(int(each.example) for each in images):
        places = np.concatenate([_numpy(each.places) for each in images if each.example == number])
        for run in (run for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1) if len(run) > 1):
            queries.append(run[-2::-1] + _first_row(bounds, number))
            keys.append(run[:0:-1] + bounds[1, number])
    if not queries:
        return None
    ends = torch.from_numpy(np.cumsum([[0, *map(len, queries)]] * 2, 1, dtype=np.int32))
    indices = (_upload(model, np.concatenate(each)) for each in (queries, keys))
    return Ahead(ends, ends.to(model.device, non_blocking=True), next(indices), next(indices), only_sliding)


def _first_row(bounds: np.ndarray, example: int) -> int:
    """Where the example's position 0 would be, if it had borrowed nothing."""
    return int(bounds[0, example + 1] - (bounds[1, example + 1] - bounds[1, example]))


def _grid(each: Image) -> Tensor:
    return torch.tensor(each.grid, dtype=torch.int64, device="cpu")


def _numpy(x: Tensor) -> np.ndarray:
    """Also under `torch.func`, where a tensor has no storage to share."""
    return np.array(x.tolist(), np.int64)


def _upload(model: Model, values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64)).to(model.device, non_blocking=True)
