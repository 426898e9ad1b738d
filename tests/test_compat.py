"""What each private name of another library is relied on to do. A failure here means that the library has changed."""

import ast
import copy
import inspect
import re

import pytest
import torch
from tensordict import TensorDict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers.integrations import moe

from fnqlora import compat
from fnqlora.models import stock
from tests import families
from tests.helpers import ROOT

A, B = torch.tensor([1.0, 4.0]), torch.tensor([2.0, 8.0])


def test_operations_on_lists():
    for found, wanted in (
        (compat.foreach_add([A], [B]), A + B),
        (compat.foreach_mul([A], 2.0), A * 2),
        (compat.foreach_div([A], [B]), A / B),
        (compat.foreach_lerp([A], [B], 0.25), A.lerp(B, 0.25)),
        (compat.foreach_sqrt([A]), A.sqrt()),
        (compat.foreach_norm([A]), A.norm()),
        ([compat.flatten_and_join([A[None], B])], torch.cat([A, B])),
    ):
        assert torch.allclose(found[0], wanted)
    x = [A.clone()]
    compat.foreach_add_(x, 1.0)
    compat.foreach_mul_(x, [B])
    compat.foreach_div_(x, 2.0)
    compat.foreach_addcmul_(x, [A], [B], 3.0)
    assert torch.equal(x[0], (A + 1) * B / 2 + 3 * A * B)


@pytest.mark.parametrize(
    ("operator", "arguments", "results"),
    [
        (compat.flash_attention, "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal", 5),
        (compat.flash_attention_backward, "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k", 3),
        (compat.efficient_attention, "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k", 6),
        (compat.efficient_attention_backward, "grad_out_ query key value bias out cu_seqlens_q cu_seqlens_k", 4),
        (compat.cpu_attention, "query key value dropout_p is_causal attn_mask scale", 2),
        (compat.cpu_attention_backward, "grad_out query key value out logsumexp dropout_p is_causal attn_mask", 3),
    ],
    ids=str,
)
def test_attention_kernels_keep_their_signatures(operator, arguments, results):
    names = [argument.name for argument in operator._schema.arguments]
    assert names[: len(arguments.split())] == arguments.split() and len(operator._schema.returns) == results


def test_enclosing_transforms_are_seen():
    seen = []

    def f(x):
        seen.append((compat.in_transform(), compat.is_transformed(x), compat.transforms()))
        return x.sum()

    f(A)
    torch.func.vmap(torch.func.grad(f))(A)
    torch.func.jvp(f, (A,), (B,))
    assert seen == [(False, False, []), (True, True, ["Vmap", "Grad"]), (True, True, ["Jvp"])]


def test_autocast_and_subclass_hooks_can_be_turned_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return "heard"

    with torch.autocast("cpu"):
        assert compat.in_autocast()
        with compat.without_autocast():
            assert (A[None] @ B[:, None]).dtype == torch.float32
    loud = A.as_subclass(Loud)
    with compat.without_subclass_hooks():
        assert loud.shape == (2,)
    assert loud.shape == "heard" and not compat.in_autocast()


def test_types_can_join_torch_s_trees():
    class Tree(TensorDict):
        pass

    compat.register_pytree_like(Tree, TensorDict)
    assert [id(x) for x in compat.pytree_leaves([A, Tree(b=B)])] == [id(A), id(B)]


def test_a_backward_pass_has_one_id_of_its_own():
    ids = []
    for _ in range(2):
        first = torch.ones(2, requires_grad=True) * 2
        for x in first, (second := first * 2):
            x.register_hook(lambda _: ids.append(compat.backward_id()))
        second.sum().backward()
    assert ids[0] == ids[1] != ids[2] == ids[3]


def test_a_recomputation_is_told_from_the_first_pass():
    seen, x = [], torch.ones(2, requires_grad=True)
    checkpoint(lambda x: seen.append(compat.in_backward_pass()) or x.sin(), x, use_reentrant=False).sum().backward()
    assert seen == [False, True]


def test_tensors_that_share_memory_are_aliases():
    assert compat.are_aliases(A[:1], A[1:]) and not compat.are_aliases(A, A.clone())


def test_a_process_group_is_found_by_its_description():
    dist = torch.distributed
    assert not compat.process_groups()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ours = dist.new_group(backend="gloo", group_desc="ours")
        assert [group for group in compat.process_groups() if group.group_desc == "ours"] == [ours]
    finally:
        dist.destroy_process_group()
    assert not compat.process_groups()


def test_nf4_s_metadata_keeps_its_fields():
    metadata = compat.NF4Metadata(A.shape, A.stride(), 0, A.dtype, A.device, False)
    assert (metadata.original_shape, metadata.dtype, metadata.requires_grad) == (A.shape, A.dtype, False)


def test_a_hook_can_wait_for_the_end_of_backward():
    x, seen = A.clone().requires_grad_(), []
    y = x * 2
    y.register_hook(lambda _: compat.after_backward(lambda: seen.append(x.grad.tolist())))
    y.sum().backward()
    assert seen == [[2, 2]]


def test_views_and_storages_are_told_apart_on_the_meta_device():
    x, y = torch.empty(4, device="meta"), torch.empty(4, device="meta")
    assert compat.is_view(x[1:]) and not compat.is_view(x)
    assert compat.storage_id(x[1:]) == compat.storage_id(x) != compat.storage_id(y)


def test_a_module_s_buffers_are_a_dict_that_can_be_replaced():
    module = torch.nn.Module()
    module.register_buffer("empty", None)
    twin = copy.copy(module)
    compat.set_buffers(twin, {"empty": A})
    assert compat.buffers(module) == {"empty": None} and twin.empty is A


def test_a_dtensor_is_made_around_a_shard():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        like = DTensor.from_local(A, init_device_mesh("cpu", (1,)), [Shard(0)])
        made = compat.dtensor_like(like, B)
        assert made.placements == like.placements and made.to_local().data_ptr() == B.data_ptr()
    finally:
        torch.distributed.destroy_process_group()


def test_a_tensordict_is_read_and_made_without_checks():
    made = compat.unchecked_tensordict(TensorDict, {"a": A, "inner": TensorDict(b=B)})
    assert made["inner", "b"] is B and compat.tensordict_items(made)["a"] is A


def test_a_deferred_tensordict_makes_its_entries_once_when_they_are_read():
    made = []
    deferred = compat.DeferrableTensorDict.deferred(make := lambda: made.append(1) or TensorDict(a=A))
    assert compat.pending(deferred) is make and deferred.batch_size == () and not made
    assert deferred["a"] is A and list(deferred.keys()) == ["a"] and made == [1]
    assert compat.pending(deferred) is None is compat.pending({"a": A})


def test_the_compiler_s_settings_and_errors():
    graphs = []

    def failing(graph, inputs):
        raise RuntimeError("no compiler")

    double = torch.compile(lambda x: 2 * x, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=None)
    with compat.general_graphs():
        for length in 3, 5:
            compat.mark_dynamic(x := torch.ones(length), 0)
            double(x)
    with pytest.raises(RuntimeError) as caught:
        torch.compile(lambda x: x + 1, backend=failing)(A)
    assert len(graphs) == 1 and compat.is_compiler_error(caught.value) and not compat.is_compiler_error(RuntimeError())


def test_tensors_are_copied_as_a_list():
    targets = [torch.zeros(2), torch.zeros(2)]
    compat.foreach_copy_(targets, [A, B])
    assert torch.equal(torch.stack(targets), torch.stack([A, B]))


def test_bytes_are_multiplied_with_32_bit_sums():
    a, b = torch.full((32, 64), 127, dtype=torch.int8), torch.full((8, 64), -127, dtype=torch.int8)
    assert torch.equal(compat.int_mm(a, b.T), a.int() @ b.T.int())


def test_what_experts_do_between_and_after_their_projections():
    plain, own = (
        stock.outline(families.config_of(name)).model.layers[0].mlp.experts for name in ("mixtral", "gpt-oss")
    )
    assert compat.has_plain_gate(plain) and not compat.has_plain_gate(own)
    assert compat.gate_experts(plain, A) == torch.nn.functional.silu(A[0]) * A[1]
    hook = re.search(r"self\.(\w+post_expert_norm)\(proj_out, ", inspect.getsource(moe))
    if hasattr(plain, "has_post_expert_norm"):  # which the oldest transformers lacks
        setattr(plain, hook[1], torch.mul)
        assert torch.equal(compat.normalize_experts(plain, A, B), A * B)


def test_transformers_names_what_it_keeps_in_float32():
    assert "e_score_correction_bias" in compat.kept_in_float32(stock.outline(families.config_of("deepseek-v3")))
    assert compat.kept_in_float32(stock.outline(families.config_of("llama2"))) == []
    assert "input_layernorm" in compat.never_quantized(stock.outline(families.config_of("gpt-oss")))


def test_a_subclass_without_storage_sees_each_operation():
    class Spy(torch.Tensor):
        __torch_function__ = compat.no_torch_function

        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            seen.append(op)
            return (
                args[0] if compat.writes(op) else op(*compat.pytree_map_only(Spy, lambda _: A.clone(), args), **kwargs)
            )

    spy, seen = compat.wrapper_tensor(Spy, A.shape, dtype=A.dtype), []
    assert torch.equal(spy.clone(), A) and spy.double().dtype == torch.float64 and set(seen) < set(compat.COPIES)
    spy.zero_()
    assert [compat.writes(op) for op in seen] == [False, False, True]


def test_a_mode_sees_operations_and_is_on_the_stack_but_while_it_handles_one():
    class Spy(compat.DispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append((compat.depends_on_values(op), compat.count_modes()))
            return op(*args, **kwargs or {})

    seen, first = [], A[0]
    with Spy() as spy:
        assert compat.count_modes() == 1 and compat.mode_at(0) is spy
        A.sin(), A.nonzero(), first.item()
        with compat.without_modes():
            A.cos()
    assert seen == [(False, 0), (True, 0), (True, 0)]


def test_a_version_rises_with_a_change_in_place():
    x = A.clone()
    before = compat.version(x)
    x[:1].zero_()
    with torch.inference_mode():
        assert compat.version(x) > before == compat.version(A.clone())


def test_a_pool_of_a_failed_capture_is_ended_by_the_accelerator_s_own_function(monkeypatch):
    ended = []
    assert hasattr(torch._C, "_cuda_endAllocateToPool") or not torch.version.cuda
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *given: ended.append(given), raising=False)
    compat.stop_allocating_to(0, (0, 1))
    assert ended == [(0, (0, 1))]


def test_a_tensor_that_is_made_without_transforms_is_plain():
    made = []

    def f(x):
        with compat.without_transforms():
            made.append(A.clone())
        assert compat.is_transformed(A.clone()) and not compat.is_transformed(made[0])
        return x.sum()

    torch.func.grad(f)(A)


def test_a_processor_s_class_is_found_by_name_or_by_its_model(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "mistral3"}')
    for name in None, "LlavaProcessor":
        found = compat.processor_class(name, tmp_path)
        assert found.__name__ == (name or "PixtralProcessor") and "image_processor" in found.get_attributes()


def test_each_name_is_tested_here():
    defined = set()
    for node in ast.parse((ROOT / "fnqlora" / "compat.py").read_text()).body:
        targets = [name.id for t in getattr(node, "targets", []) for name in ast.walk(t) if isinstance(name, ast.Name)]
        defined.update([node.name] if isinstance(node, ast.FunctionDef) else targets)
    here = ast.walk(ast.parse((ROOT / "tests" / "test_compat.py").read_text()))
    assert defined - {node.attr for node in here if isinstance(node, ast.Attribute)} == set()
