"""The bytes that one pass through the model works in, beside the weights."""

import dataclasses

import torch

from fnqlora import devices
from fnqlora.core import divergence
from fnqlora.core.generation import limits
from fnqlora.models.layers import MLP_SLICE
from fnqlora.models.model import Model
from fnqlora.ops import logprobs
from fnqlora.ops.portable import int8
from fnqlora.planner.activations import Saved
from fnqlora.planner.workload import Share

_BYTES_OF_A_SAMPLED_LOGIT = 20  # itself, and the four copies in float32 that drawing a token makes


@dataclasses.dataclass(frozen=True)
class Passes:
    model: Model
    saved: Saved
    device: str
    teacher: Model | None = None

    def training(self, share: Share) -> float:
        model, rows = self.model, share.rows
        blocks = self._blocks(rows)
        on_host = devices.is_gpu(self.device) and "activations" in model.offload
        inputs = 0 if on_host else model.remat * self.block_input(rows)
        # One block's gradients in flight, and its activations if they are recomputed.
        working = self._largest_block(rows) * (1.5 if model.remat else 0.5)
        working += self._frozen_products(rows) + self._attention_backward(share)
        if model.lora.dropout:
            working += 3 * self.block_input(rows)  # a copy for each of q, k and v
        return sum(blocks[model.remat :]) + inputs + max(working, self._loss(rows))

    def evaluation(self, rows: int) -> float:
        """Without a gradient, a block's activations are freed before the next block runs."""
        return max(self._largest_block(rows) + self._frozen_products(rows), self._loss(rows))

    def sampling(self, footprint: limits.Footprint) -> float:
        """A recording's memory stays while prompts are computed."""
        return (
            self._largest_block(footprint.rows) + self._frozen_products(footprint.rows) + self.sampled_logits(footprint)
        )

    def sampled_logits(self, footprint: limits.Footprint) -> int:
        return _BYTES_OF_A_SAMPLED_LOGIT * footprint.sequences * self.model.vocab_size

    def block_input(self, rows: int) -> int:
        return rows * self.model.skeleton.head_shape[1] * self.model.dtype.itemsize

    def _blocks(self, rows: int) -> list[int]:
        sliced = self.saved.mlp if rows > MLP_SLICE else 0
        return [rows * (size - sliced) for size in self.saved.blocks]

    def _largest_block(self, rows: int) -> int:
        return max(self._blocks(rows)) + (MLP_SLICE * self.saved.mlp if rows > MLP_SLICE else 0)

    def _loss(self, rows: int) -> int:
        model = self.model
        if self.teacher:  # Both models' hidden states, and the gradient of one in float32, beside a few rows' logits
            widths = model.skeleton.head_shape[1], self.teacher.skeleton.head_shape[1]
            states = rows * (self.saved.outside + 8 * widths[0] + widths[1] * model.dtype.itemsize)
            return states + divergence.working_bytes(torch.device(self.device), model.dtype, model.vocab_size, rows)
        tile_rows, tile_columns = logprobs.tile_shape(torch.device(self.device), rows)
        per_logit = 20 if model.skeleton.head.name in (*model.targets, *model.trained_rows) else 10
        return rows * self.saved.outside + per_logit * min(rows, tile_rows) * min(model.vocab_size, tile_columns)

    def _attention_backward(self, share: Share) -> int:
        """Shared keys and values are gathered, and have gradients of that size, which are summed in float32."""
        model, item = self.model, self.model.dtype.itemsize
        keys = max(limits.key_width(model, block) for block in model.skeleton.blocks)
        gathered = share.gathered_keys * keys * (4 * item + 4)
        kernels = model.backend.kernels
        if "efficient-attention" not in kernels or "flash-attention" in kernels:
            return gathered
        # That kernel takes a key head for each query head, and sums the queries' gradient over padded examples.
        heads = getattr(model.config, "num_attention_heads", 0)
        queries = heads * (getattr(model.config, "head_dim", None) or 0) or model.skeleton.head_shape[1]
        repeated = max(share.rows, share.gathered_keys) * queries * 4 * item if queries > keys else 0
        return gathered + repeated + share.padded_rows * queries * 4

    def _frozen_products(self, rows: int) -> int:
        model = self.model
        if not devices.is_gpu(self.device):
            return 0
        decoded = self._decoded() * model.dtype.itemsize
        if "int8" not in (model.quantize, model.matmul):
            return decoded
        return max(decoded if model.lora.dora else 0, self._in_integers(rows))

    def _decoded(self) -> int:
        """The most weights that are dense at once on a GPU: two projections, DoRA's in float32, or some experts."""
        skeleton, sizes = self.model.skeleton, [0]
        for name in skeleton.block_linears:
            module = skeleton.adaptable[name]
            count = 2
            if stack := skeleton.experts.get(name):
                shape = stack.experts, stack.out_features, stack.in_features
                count = self.model.backend.experts_decoded_at_once(shape)
            sizes.append(count * module.out_features * module.in_features)
        return max(sizes)

    def _in_integers(self, rows: int) -> int:
        """The most bytes that an integer product works in on a GPU: 32-bit sums, codes, and a weight's.

        Those are transposed in backward, and under `matmul="int8"` they are made first.
        """
        skeleton, sizes = self.model.skeleton, [0]
        copies = 1 if self.model.quantize == "int8" else 2
        routed = rows * (getattr(self.model.config, "num_experts_per_tok", None) or 8)
        for name in skeleton.block_linears:
            module = skeleton.adaptable[name]
            summed = routed if name in skeleton.experts else min(rows, int8.TOKENS_AT_ONCE)
            widest = max(module.out_features, module.in_features)
            sizes.append(5 * summed * widest + copies * self.model.base_shapes[f"{name}.weight"].numel())
        return max(sizes)
