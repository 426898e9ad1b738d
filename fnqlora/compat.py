"""Every use of another library's private name. `tests/test_compat.py` says what each is relied on to do."""

import contextlib
import functools
import importlib
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors
from torch.distributed.tensor import DTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torchao.quantization.quantize_.workflows.nf4.nf4_tensor import SubclassTensorArgs

# One operation on a list of tensors, in a few launches.
foreach_add, foreach_add_ = torch._foreach_add, torch._foreach_add_
foreach_mul, foreach_mul_ = torch._foreach_mul, torch._foreach_mul_
foreach_div, foreach_div_ = torch._foreach_div, torch._foreach_div_
foreach_lerp, foreach_addcmul_ = torch._foreach_lerp, torch._foreach_addcmul_
foreach_sqrt, foreach_norm = torch._foreach_sqrt, torch._foreach_norm
foreach_copy_ = torch._foreach_copy_
flatten_and_join = _flatten_dense_tensors

int_mm = torch._int_mm  # of 8-bit matrices, with 32-bit sums

# The kernels behind scaled_dot_product_attention, which gives no log-sum-exp and takes no packed examples.
flash_attention = torch.ops.aten._flash_attention_forward.default
flash_attention_backward = torch.ops.aten._flash_attention_backward.default
efficient_attention = torch.ops.aten._efficient_attention_forward.default
efficient_attention_backward = torch.ops.aten._efficient_attention_backward.default
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

are_aliases = torch._C._is_alias_of  # type: ignore[attr-defined]
in_transform = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
in_autocast = torch._C._is_any_autocast_enabled
without_transforms = torch._C._DisableFuncTorch
without_autocast = torch._C._DisableAutocast
without_subclass_hooks = torch._C.DisableTorchFunctionSubclass

# The stack of this thread's `DispatchMode`s. One is not on it while it handles an operation.
count_modes, mode_at = torch._C._len_torch_dispatch_stack, torch._C._get_dispatch_stack_at
without_modes = torch._C._DisableTorchDispatch

# For a tensor subclass without storage of its own.
wrapper_tensor: Any = Tensor._make_wrapper_subclass
no_torch_function: Any = torch._C._disabled_torch_function_impl
COPIES = tuple(getattr(torch.ops.aten, name).default for name in ("detach", "alias", "clone", "_to_copy"))

pytree_leaves, pytree_map_only = _pytree.tree_leaves, _pytree.tree_map_only
NF4Metadata = SubclassTensorArgs
tensordict_items = operator.attrgetter("_tensordict")


class DispatchMode(TorchDispatchMode):
    """Sees each of torch's operations, in `__torch_dispatch__`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled under it, and importing the compiler takes seconds.


def transforms() -> list[str]:
    """The kinds of `torch.func` transform that enclose this call: "Grad", "Vmap" or "Jvp"."""
    return [level.key().name for level in torch._C._functorch.get_interpreter_stack() or ()]


def register_pytree_like(kind: type, like: type) -> None:
    """`torch.func` goes by exact types, so it has to be told of a subclass."""
    known = _pytree.SUPPORTED_NODES[like]
    with_keys = known.flatten_with_keys_fn
    _pytree.register_pytree_node(kind, known.flatten_fn, known.unflatten_fn, flatten_with_keys_fn=with_keys)


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this when the backward pass in progress has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_id() -> int:
    """From a hook: tells the backward pass in progress from all others."""
    return torch._C._current_graph_task_id()


def in_backward_pass() -> bool:
    return backward_id() != -1


def process_groups() -> list[Any]:
    """Those that this process is in, or none before `init_process_group`."""
    return list(torch.distributed.distributed_c10d._world.pg_map)


def writes(op: Any) -> bool:
    """Whether an aten operation changes one of its arguments."""
    return op._schema.is_mutable


def depends_on_values(op: Any) -> bool:
    """Whether an aten operation gives Python a tensor's values, or has a result whose size depends on them."""
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def version(x: Tensor) -> int:
    """It rises when the tensor is changed in place. One that was made in inference mode has none."""
    return 0 if x.is_inference() else x._version


def stop_allocating_to(index: int, pool: Any) -> None:
    """After a GPU's capture that failed. torch 2.11 does not, and then cannot free its cache."""
    with contextlib.suppress(AttributeError, RuntimeError):
        getattr(torch._C, f"_{torch.accelerator.current_accelerator()}_endAllocateToPool")(index, pool)


def is_view(x: Tensor) -> bool:
    return x._is_view()


def storage_id(x: Tensor) -> int:
    """Tells storages apart on the meta device too, where all have the address 0."""
    return x.untyped_storage()._cdata


def buffers(module: nn.Module) -> dict[str, Any]:
    """A module's own buffers, the empty ones included. As attributes, each costs a Python call."""
    return module._buffers


def set_buffers(module: nn.Module, tensors: dict[str, Any]) -> None:
    """Gives a shallow copy of a module buffers of its own."""
    module._buffers = tensors


def dtensor_like(like: Any, shard: Tensor) -> DTensor:
    """`DTensor.from_local` would move a shard that is on the host to the mesh's device."""
    return DTensor(shard, like._spec, requires_grad=False)


def unchecked_tensordict(kind: type[TensorDict], items: dict[str, Any]) -> TensorDict:
    return kind._new_unsafe(items, torch.Size(), nested=False)


class DeferrableTensorDict(TensorDict):
    """One that can take its entries from another, which is made only when they are first read."""

    @classmethod
    def deferred(cls, make: Callable[[], TensorDict]) -> TensorDict:
        result = unchecked_tensordict(cls, {})
        del result._tensordict
        result.__dict__["_make"] = make
        return result

    @functools.cached_property
    def _tensordict(self) -> Any:  # type: ignore[override]
        if make := pending(self):
            # The entries must not depend on where they happen to be read first.
            with torch._C._DisableFuncTorch(), torch.inference_mode(False), torch.enable_grad():
                self.__dict__.setdefault("_tensordict", make()._tensordict)  # Another thread may have been quicker.
            self.__dict__.pop("_make", None)
        return self.__dict__["_tensordict"]

    def __getstate__(self) -> dict[str, Any]:
        _ = self._tensordict
        return super().__getstate__()


def pending(tree: Any) -> Callable[[], TensorDict] | None:
    """What would make a deferred TensorDict's entries, if nothing has read them yet."""
    return tree.__dict__.get("_make") if isinstance(tree, DeferrableTensorDict) else None


def general_graphs() -> contextlib.AbstractContextManager[Any]:
    """The compiler's settings for one function that serves many blocks, whose buffers vary in length."""
    return torch._dynamo.config.patch(
        recompile_limit=256, force_nn_module_property_static_shapes=False, force_parameter_static_shapes=False
    )


def mark_dynamic(x: Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, dim)


def is_compiler_error(error: BaseException) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def gate_experts(experts: Any, rows: Tensor) -> Tensor:
    """What a family's experts do between their two projections."""
    return experts._apply_gate(rows)


def has_plain_gate(experts: Any) -> bool:
    """Whether that is `act_fn(first half) * second half`."""
    return type(experts)._apply_gate.__name__ == "_default_apply_gate"


def normalize_experts(experts: Any, rows: Tensor, owners: Tensor) -> Tensor:
    """What those with `has_post_expert_norm` do after the second."""
    return experts._apply_post_expert_norm(rows, owners)


def kept_in_float32(model: Any) -> list[str]:
    """Patterns for the weights that transformers loads in float32 whatever the model's dtype."""
    return list(model._keep_in_fp32_modules_strict or ())


def never_quantized(model: Any) -> list[str]:
    """Patterns for the modules that transformers does not hand to a quantiser, whatever the config says."""
    return list(model._keep_in_fp32_modules or ())


def processor_class(name: str | None, folder: Any) -> Any:
    """By its name, or else by the type of the folder's model.

    Without torchvision transformers hides Pixtral's, which takes one function from a module that needs that. The
    module's twin for Pillow has the same function.
    """
    import transformers
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    name = name or PROCESSOR_MAPPING_NAMES[transformers.AutoConfig.from_pretrained(folder).model_type]
    if name != "PixtralProcessor" or transformers.utils.is_torchvision_available():
        return getattr(transformers, name)
    package = "transformers.models.pixtral"
    sys.modules[f"{package}.image_processing_pixtral"] = importlib.import_module(
        f"{package}.image_processing_pil_pixtral"
    )
    return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
