"""transformers' own vision tower and projector, without weights."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from fnqlora import compat
from fnqlora.models import families, layers, stock
from fnqlora.ops import hashing


class TowerLinear(layers.Linear):
    """Its rows are patches, which have no words for dropout of their own. They count on from the image's."""

    seed: Tensor | None

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, transposed=False)
        self.add_buffers("seed")

    def forward(self, inputs: Tensor) -> Tensor:
        if self.seed is None:
            return super().forward(inputs)
        patches = torch.arange(inputs.numel() // self.in_features, device=inputs.device)
        self.seeds = hashing.mix(self.seed ^ hashing.mix(patches))
        try:
            return super().forward(inputs)
        finally:
            self.seeds = None


class Tower:
    """All of a checkpoint that lies outside its text model. Names are those of the class that it was saved from."""

    def __init__(self, config: Any, dtype: torch.dtype, device: torch.device) -> None:
        self._whole, self._lock = stock.build_seeing(config, dtype), layers.Lock()
        self._config, self._device = config, device
        text = {*stock.backbone_of(self._whole).modules(), self._whole.get_output_embeddings()}
        modules = {name: module for name, module in self._whole.named_modules() if module not in text}
        stored = ((name, x) for name, x in self._whole.state_dict().items() if name.rpartition(".")[0] in modules)
        # Sound is not run, but an adapter's layers for it are kept.
        self.shapes = {name: x.to("meta") for name, x in stored if not families.is_for_sound(name)}
        self.adaptable = {name: TowerLinear(m) for name, m in modules.items() if families.is_linear(m)}
        self.linears = [name for name in self.adaptable if f"{name}.weight" in self.shapes]
        self._dtype, self._paths = dtype, {name: name for name in (*self.shapes, *self.adaptable)}

        for module in modules.values():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(device))
        for name, linear in self.adaptable.items():
            self._whole.set_submodule(name, linear)
        self.blocks = [name for name, module in modules.items() if families.is_block(module)]
        for block in self.blocks:
            self._whole.set_submodule(block, _Recomputed(modules[block], self._lock))
            inside = (name for name in self._paths if name.startswith(f"{block}."))
            self._paths |= {name: f"{block}.inner{name.removeprefix(block)}" for name in inside}

    def features(
        self, weights: Mapping[str, Tensor], operands: Mapping[str, Mapping[str, Tensor]],
        settings: Mapping[layers.StandIn, layers.Settings], inputs: Mapping[str, Tensor],
    ) -> Tensor:  # fmt: skip
        """Of one image: (1 + the text blocks that get more of it, tokens, width). `operands` are by linear layer."""
        tensors = {self._paths[name]: weight for name, weight in weights.items()}
        tensors |= {f"{self._paths[name]}.{role}": x for name, each in operands.items() for role, x in each.items()}
        encode = self._whole.base_model.get_image_features
        accepted = inspect.signature(encode).parameters
        taken = {name: self._on_the_device(x) for name, x in inputs.items() if name in accepted}
        with self._lock:
            layers.configure(settings)
            call = functools.partial(encode, **taken, return_dict=True)
            output = functional_call(layers.Calling([self._whole]), {f"0.{p}": x for p, x in tensors.items()}, (call,))
        return torch.stack([_rows(each) for each in (output.pooler_output, *output.get("deepstack_features", ()))])

    def positions(self, grid: Tensor, tokens: int) -> Tensor:
        """(axes, tokens), of an image that begins at position 0."""
        placeholders = torch.full((1, tokens), self._config.image_token_id, device="cpu")
        where = {"mm_token_type_ids": torch.ones_like(placeholders), "image_grid_thw": grid[None]}
        return self._whole.base_model.get_rope_index(placeholders, **where)[0][:, 0]

    def _on_the_device(self, x: Tensor) -> Tensor:
        return x.to(self._device, self._dtype if x.is_floating_point() else x.dtype)


def _rows(features: Tensor | list[Tensor]) -> Tensor:
    return torch.cat([part.flatten(0, -2) for part in ([features] if isinstance(features, Tensor) else features)])


class _Recomputed(layers.Wrapper):
    """An image has many times more patches than tokens, so a block that is trained never keeps its activations."""

    def __init__(self, inner: nn.Module, lock: layers.Lock) -> None:
        super().__init__(inner)
        self.lock = lock

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or compat.transforms():
            return self.inner(*args, **kwargs)
        tensors, call = layers.captured(self.inner, self.lock)
        return checkpoint(lambda *args: call(tensors, args, kwargs), *args, **layers.CHECKPOINT)
