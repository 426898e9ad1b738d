"""What a user should know of a model before it runs: what will be slow, large or left out."""

from fnqlora.console import format_bytes
from fnqlora.models import families
from fnqlora.models.model import Model
from fnqlora.ops import backend


def of(model: Model) -> list[str]:
    checks = _missing_fla, _emulated_integers, _unreached_experts, _dense_experts, _beyond_peft
    return [message for check in checks if (message := check(model))]


def _could_use(model: Model, *kernels: str) -> bool:
    """On this machine. One that the user chose to skip needs no warning."""
    if model.backend.KERNELS and not model.backend.kernels:
        return True
    return not set(kernels).isdisjoint(backend.for_device(model.device, model.dtype).kernels)


def _missing_fla(model: Model) -> str | None:
    if not model.skeleton.recurrent or _could_use(model, "fla"):
        return None
    slow = "so linear attention takes a portable path, which gives the same results more slowly"
    if "fla" not in model.backend.KERNELS or model.dtype.itemsize != 2:
        return f"The fast fla kernels need a GPU and 16 bits, {slow}."
    return f"The fast fla kernels are missing, {slow}. Run: pip install fla-core"


def _emulated_integers(model: Model) -> str | None:
    multiply = ("integer-matmul", "int8") if model.device.type == "cpu" else ("integer-matmul",)
    if "int8" not in (*model.formats, model.matmul) or _could_use(model, *multiply):
        return None
    setting = "matmul" if model.matmul == "int8" else "quantize"
    return (
        f"`{setting}='int8'` is computed in floats here, which gives the same results but no gain in speed. "
        "Integers need an x86 CPU with AVX2 and a C compiler, or a GPU from the T4 on."
    )


def _unreached_experts(model: Model) -> str | None:
    if not model.skeleton.has_foreign_experts:
        return None
    return (
        f"The experts of {model.name} do not have transformers' experts interface. "
        "They stay unquantised and frozen, and only the other layers are adapted."
    )


def _dense_experts(model: Model) -> str | None:
    if model.kept_leaves is None:
        return None
    stacks = [f"{name}.weight" for name in model.skeleton.experts]
    if not stacks or not model.kept_leaves.keys().isdisjoint(stacks):
        return None
    size = format_bytes(sum(model.base_shapes[name].nbytes for name in stacks))
    return (
        f"{model.name} is quantised, but its experts are kept unquantised, and take {size}. "
        "To have them in NF4, pass the original model."
    )


def _beyond_peft(model: Model) -> str | None:
    refused = {name for name in model.targets if families.is_refused_by_peft(model.skeleton.config, name)}
    if not refused:
        return None
    others = tuple(dict.fromkeys(name.rpartition(".")[2] for name in model.targets if name not in refused))
    return f"PEFT will not load an adapter of this model's out_proj. Export it merged, or pass `targets={others!r}`."
