"""An exported adapter, against the trained one."""

from pathlib import Path

import torch
from tensordict import TensorDict
from torch import Tensor

from fnqlora.core.checks import checked_lora
from fnqlora.io.adapters.reader import load_adapter
from fnqlora.models.model import Model
from fnqlora.runs.export_check.failure import mismatch
from fnqlora.runs.trained import Trained


def check_adapter(folder: Path, trained: Trained) -> int:
    """Each adapted module must give the trained one's outputs for a few rows. Returns their number.

    The base is the same for both, so it is not read.
    """
    expected = _adapter_outputs(trained.model, trained.lora)
    model, lora = load_adapter(folder, trained.model)
    found = _adapter_outputs(model, lora)
    for name, output in expected.items():
        if name not in found or found[name].shape != output.shape or _relative(found[name], output) > 1e-5:
            raise mismatch(f"The exported adapter's {name} does not compute what the trained one's does.")

    rows, found_rows = _table_rows(trained.model, trained.lora), _table_rows(model, lora)
    # Beside a LoRA on a table, rows are saved in a copy of it, where one that never moved is not told from the base's.
    in_a_copy = not set(model.skeleton.tables).isdisjoint(model.targets)
    for (table, token), row in rows.items():
        found_row = found_rows.get((table, token))
        if not (in_a_copy if found_row is None else torch.equal(found_row, row)):
            raise mismatch(f"The exported adapter lacks the trained row of token {token} in {table}.")
    return len(trained.model.targets)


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
