"""How a step shows the adapter and the optimizer's state to the optimizer, and takes the new ones back."""

import contextlib
from collections.abc import Iterator
from typing import Any

from tensordict import TensorDict
from torch import Tensor

from fnqlora import compat
from fnqlora.core import flat, optim, tree
from fnqlora.errors import UserError
from fnqlora.models.model import Model
from fnqlora.ops import dtensors

Part = tuple[str, ...]  # of the adapter: the names of some buckets


class StateLost(RuntimeError):
    """A donated state was being overwritten when an error came."""


class View:
    """The adapter and the optimizer's state, as the optimizer sees them. Here, as they are."""

    def __init__(self, buckets: flat.Buckets, lora: Any, opt_state: Any) -> None:
        self._buckets, self._state = buckets, (lora, opt_state)
        self.parts: list[Part] = [tuple(buckets.members)]

    def like(self, grads: flat.Flat, part: Part) -> Any:
        """The gradient, in the form of `read`'s parameters."""
        leaves, spec = tree.flatten(self._state[0])
        return spec.unflatten(map(dtensors.place_like, self._buckets.split(grads), leaves))

    def read(self, part: Part) -> Any:
        return self._state

    def write(self, new: Any) -> None:
        """Takes what `read` gave, with new values."""
        self._state = new

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        yield

    def result(self) -> Any:
        return self._state


class _Joined(View):
    """Each tree like the adapter is its buckets, and stays so for the next step."""

    def __init__(self, model: Model, buckets: flat.Buckets, lora: TensorDict, opt_state: Any) -> None:
        super().__init__(buckets, lora, opt_state)
        self._model = model

    def like(self, grads: flat.Flat, part: Part) -> Any:
        return grads

    def read(self, part: Part) -> Any:
        nodes, outline = tree.flatten_above(TensorDict, self._state)
        return outline.unflatten(self._join(node) if isinstance(node, TensorDict) else node for node in nodes)

    def _join(self, node: TensorDict) -> flat.Flat:
        found = flat.still_joined(self._model, node)
        return found.tensors if found else self._buckets.join(_leaves_in(self._buckets, node))

    def result(self) -> Any:
        nodes, outline = tree.flatten_above(dict, self._state)
        return outline.unflatten(flat.Joined(self._buckets, x).as_tree() if isinstance(x, dict) else x for x in nodes)


class _Donated(View):
    """Some buckets at a time, whose new values are copied over the leaves."""

    def __init__(self, buckets: flat.Buckets, lora: TensorDict, opt_state: Any) -> None:
        super().__init__(buckets, lora, opt_state)
        self.parts = buckets.parts()
        self._nodes, self._outline = tree.flatten_above(TensorDict, self._state)
        self._leaves = {i: _leaves_in(buckets, x) for i, x in enumerate(self._nodes) if isinstance(x, TensorDict)}
        self._written: list[Any] = []

    def like(self, grads: flat.Flat, part: Part) -> Any:
        return {name: grads[name] for name in part}

    def read(self, part: Part) -> Any:
        joined = {i: self._buckets.join(leaves, part) for i, leaves in self._leaves.items()}
        return self._outline.unflatten(joined.get(i, node) for i, node in enumerate(self._nodes))

    def write(self, new: Any) -> None:
        self._written = tree.flatten_above(dict, new)[0]
        for i, leaves in self._leaves.items():
            values, self._written[i] = self._buckets.by_index(self._written[i]), None
            compat.foreach_copy_([leaves[index].detach() for index in values], list(values.values()))

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise StateLost("The step failed while it overwrote its state. Go on from a checkpoint.") from error

    def result(self) -> Any:
        for i, leaves in self._leaves.items():
            self._written[i] = tree.nest(dict(zip(self._buckets.names, map(_take_over, leaves), strict=True)))
        return self._outline.unflatten(self._written)


def of(model: Model, optimizer: optim.GradientTransformation, lora: Any, opt_state: Any, donate: bool) -> View:
    """An elementwise optimizer sees buckets, and so takes few launches. Any other may depend on shapes."""
    if found := flat.still_joined(model, lora):
        buckets, sharded = found.buckets, False
    else:
        leaves = tree.named(lora)
        buckets = flat.buckets(model, tuple(leaves))
        sharded = any(isinstance(x, dtensors.DTensor) for x in leaves.values())
    if not optim.is_elementwise(optimizer) or not isinstance(lora, TensorDict) or sharded:
        return View(buckets, lora, opt_state)
    return _Donated(buckets, lora, opt_state) if donate else _Joined(model, buckets, lora, opt_state)


def _leaves_in(buckets: flat.Buckets, node: TensorDict) -> list[Tensor]:
    """Of a tree like the adapter."""
    leaves = tree.named(node)
    if odd := leaves.keys() ^ set(buckets.names):
        raise UserError(f"The adapter and the optimizer's state differ in the leaf {min(odd)}. Use init_state.")
    return list(leaves.values())


def _take_over(donated: Tensor) -> Tensor:
    """A new tensor with its memory. It is left empty, so that whatever still uses it fails, and is not misled."""
    heir = donated.detach()
    donated.data = donated.new_empty(0)
    return heir
