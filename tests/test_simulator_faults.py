"""The simulated GPU catches what a real one would refuse, or get wrong in silence, and allows the correct form."""

import contextvars
import copy
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fnqlora as fq
from tests import helpers, simulator

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = [pytest.mark.cuda, pytest.mark.simulated]
BATCH = fq.pack(*helpers.examples())


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="cuda")


@pytest.fixture
def forbid_waits():
    yield lambda: torch.cuda.set_sync_debug_mode("error")
    torch.cuda.set_sync_debug_mode("default")


# Devices


def test_results_views_copies_and_gradients_are_where_cuda_puts_them():
    host = torch.ones(3, requires_grad=True)
    x = host.cuda()
    on_device = x, x[1:], x * torch.tensor(2.0), x.new_zeros(2), copy.deepcopy(x.detach()), x.sort().indices
    assert {y.device for y in on_device} == {torch.device("cuda", 0)}
    assert x.cpu().is_cpu and torch.zeros_like(x, device="cpu").is_cpu
    x[1:].sum().backward()
    assert host.grad.is_cpu and host.grad.tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    "mix",
    [
        pytest.param(lambda: ones(3) + torch.ones(3), id="add"),
        pytest.param(lambda: torch.cat([ones(3), torch.ones(3)]), id="cat"),
        pytest.param(lambda: torch.stack([ones(), torch.ones(())]), id="stack of scalars"),
        pytest.param(lambda: torch.zeros(()).add_(ones()), id="written scalar"),
        pytest.param(lambda: ones(3).index_select(0, torch.tensor([1])), id="index_select"),
        pytest.param(lambda: torch.ones(3)[ones(1, dtype=torch.int64)], id="device index"),
        pytest.param(lambda: torch.func.vmap(torch.div)(ones(3), torch.ones(3)), id="scalar under vmap"),
        pytest.param(lambda: ThreadPoolExecutor().submit(lambda: ones(3) + torch.ones(3)).result(), id="thread"),
    ],
)
def test_a_host_tensor_meets_a_device_tensor(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()


def test_a_host_generator_draws_on_the_device():
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.randn(3, device="cuda", generator=torch.Generator())


def test_device_memory_is_given_to_numpy_or_c():
    with pytest.raises(TypeError, match="to numpy"):
        ones(3).numpy()
    length, text = ctypes.CDLL(None).strlen, torch.tensor([1, 1, 0], dtype=torch.uint8)
    length.argtypes = [ctypes.c_void_p]
    assert length(text.data_ptr()) == 2
    with pytest.raises(RuntimeError, match="address of device memory"):
        length(text.cuda().data_ptr() + 1)


def test_backward_has_neither_the_callers_thread_nor_its_context():
    setting, seen = contextvars.ContextVar("setting", default=None), []
    setting.set("the caller's")
    for x in torch.ones(()), ones():
        x.requires_grad_().register_hook(lambda grad: seen.append((threading.get_ident(), setting.get())))
        (2 * x).backward()
    assert seen[0] == (threading.get_ident(), "the caller's")
    assert seen[1][0] != threading.get_ident() and seen[1][1] is None


# Waits and counts


@pytest.mark.parametrize(
    "wait",
    [
        pytest.param(lambda x: x.sum().item(), id="item"),
        pytest.param(lambda x: bool(x.any()), id="bool"),
        pytest.param(lambda x: x.tolist(), id="tolist"),
        pytest.param(lambda x: x[x > 0], id="mask"),
        pytest.param(lambda x: x[[0, 1]], id="list index"),
        pytest.param(lambda x: x.nonzero(), id="nonzero"),
        pytest.param(lambda x: x.repeat_interleave(x.long()), id="repeat_interleave"),
        pytest.param(lambda x: torch.tensor([1.0], device="cuda"), id="tensor"),
        pytest.param(lambda x: x.copy_(torch.ones(3)), id="blocking copy"),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_a_hidden_wait(wait, inference, forbid_waits):
    forbid_waits()
    with torch.inference_mode(inference):
        x = torch.ones(3).to("cuda", non_blocking=True)
        with pytest.raises(RuntimeError, match=r"synchronizing CUDA operation.*test_simulator_faults\.py"):
            wait(x)


def test_launches_waits_and_float64_are_counted():
    x = ones(2, 2)
    with simulator.recording() as activity:
        (x.T @ x).view(-1).double().sum().item()
        torch.ones(2).double()
    assert activity.launches == {"mm": 1, "_to_copy": 1, "sum": 1} and activity.waits.total() == 1
    assert {entry.split()[0] for entry in activity.float64} == {"_to_copy", "sum", "_local_scalar_dense"}


# Memory and streams


def test_uninitialised_and_freed_memory_is_read():
    x = torch.empty(3, device="cuda")
    assert x.isnan().all()
    x.zero_().untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed memory"):
        x.sum()
    x.untyped_storage().resize_(12)
    assert x.isnan().all()


def test_memory_is_counted_and_runs_out():
    x, before = ones(2**18), torch.cuda.memory_allocated()
    del x
    assert torch.cuda.memory_allocated() <= before - 2**20
    with simulator.using(memory_gb=0), pytest.raises(torch.OutOfMemoryError):
        ones(1)


def test_the_host_reads_a_copy_that_has_not_arrived():
    host = ones(3).to("cpu", non_blocking=True)
    for read in host.sum, host.tolist, host.numpy:
        with pytest.raises(RuntimeError, match="Race"):
            read()
    torch.cuda.current_stream().record_event().synchronize()
    assert host.tolist() == [1, 1, 1]


def test_the_host_overwrites_what_is_being_copied():
    host = torch.ones(4).pin_memory()
    x = host[:2].to("cuda", non_blocking=True)
    host[2:].zero_()
    with pytest.raises(RuntimeError, match="Race"):
        host.zero_()
    assert x.sum() == 2 and not host.zero_().any()


def test_a_stream_reads_what_another_is_writing():
    with torch.cuda.stream(side := torch.cuda.Stream()):
        x = ones(3)
    with pytest.raises(RuntimeError, match="another stream"):
        x.sum()
    torch.cuda.current_stream().wait_stream(side)
    assert x.sum() == 3


def test_pinning_can_fail():
    for pin in torch.ones(1).pin_memory, lambda: torch.empty(1, pin_memory=True):
        assert pin().is_pinned()
        with simulator.using(pinning=False), pytest.raises(RuntimeError, match="CUDA error"):
            pin()


# torch's kernels


def attend(kernel, dtype, dim=8):
    q, bounds = ones(5, 2, dim, dtype=dtype), torch.tensor([0, 2, 5], dtype=torch.int32, device="cuda")
    if kernel == "flash":
        return torch.ops.aten._flash_attention_forward(q, q, q, bounds, bounds, 3, 3, 0.0, True, False)
    return torch.ops.aten._efficient_attention_forward(*[q[None]] * 3, None, bounds, bounds, 3, 3, 0.0, 2, True)


@pytest.mark.parametrize(
    ("kernel", "sm", "dtype", "dim", "message"),
    [
        ("efficient", 75, torch.bfloat16, 8, "no kernel found"),
        ("efficient", 80, torch.float16, 12, "misaligned"),
        ("flash", 75, torch.float16, 8, "Ampere"),
        ("flash", 80, torch.float32, 8, "fp16 and bf16"),
        ("flash", 90, torch.float16, 512, "at most 256"),
    ],
)
def test_attention_that_the_gpu_lacks(kernel, sm, dtype, dim, message):
    with simulator.using(sm=sm), pytest.raises(RuntimeError, match=message):
        attend(kernel, dtype, dim)


def test_each_attention_kernel_has_its_shape_of_log_sum_exp():
    with simulator.using(sm=80):
        assert attend("efficient", torch.float16)[1].shape == (2, 2, 32)
        assert attend("flash", torch.float16)[1].shape == (2, 5)
        with simulator.using(rocm=True):
            assert attend("flash", torch.float16)[1].shape == (2, 2, 3)


def test_integer_products_that_cublas_lacks():
    a, b = ones(17, 8, dtype=torch.int8), ones(8, 8, dtype=torch.int8)
    assert (torch._int_mm(a, b.T) == 8).all()
    with pytest.raises(RuntimeError, match="greater than 16"):
        torch._int_mm(a[1:], b.T)
    with pytest.raises(RuntimeError, match="not implemented"):
        a @ b


def test_grouped_mm_is_one_kernel_only_on_hopper_and_needs_aligned_rows(forbid_waits):
    x, weights = ones(5, 8, dtype=torch.bfloat16), ones(2, 8, 8, dtype=torch.bfloat16)
    weights[1] *= 2
    offsets, grouped_mm = torch.tensor([1, 4], dtype=torch.int32, device="cuda"), torch.nn.functional.grouped_mm
    assert grouped_mm(x, weights, offs=offsets)[:, 0].nan_to_num(-1).tolist() == [8, 16, 16, 16, -1]
    forbid_waits()
    with simulator.using(sm=90):
        grouped_mm(x, weights, offs=offsets)
        with pytest.raises(RuntimeError, match="16 bytes"):
            grouped_mm(x[:, :6].contiguous(), weights[:, :6], offs=offsets)
    with simulator.using(sm=80), pytest.raises(RuntimeError, match="synchronizing"):
        grouped_mm(x, weights, offs=offsets)


# Triton


@triton.jit
def gather(x, out, start, stride, SIZE: tl.constexpr):
    i = tl.arange(0, SIZE)
    tl.store(out + i, tl.load(x + (start + i * stride) // stride))


@triton.jit
def add_triangle(out):
    """Program p adds 1 + (0 + 1 + ... + p - 1), with a store before its loop parts from the others'."""
    p = tl.program_id(0)
    tl.store(out + p, tl.load(out + p) + 1)
    for i in range(p):
        tl.store(out + p, tl.load(out + p) + i)


def test_programs_that_diverge_each_run_once():
    out = ones(9)
    add_triangle[(9,)](out)
    assert out.tolist() == [2 + p * (p - 1) / 2 for p in range(9)]


@pytest.mark.parametrize(
    ("start", "stride", "room"),
    [
        pytest.param(1, 1, 4, id="load after the end"),
        pytest.param(-1, 1, 4, id="load before the start"),
        pytest.param(0, 1, 3, id="store into a neighbour"),
        pytest.param(0, 2**30, 4, id="int32 overflow"),
    ],
)
def test_a_kernel_leaves_its_tensors(start, stride, room):
    x, out = torch.arange(4.0, device="cuda"), ones(4)
    gather[(1,)](x, out, 0, 2, 4)
    assert torch.equal(out, x)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        gather[(1,)](x, out[:room], start, stride, 4)


def test_a_kernel_gets_a_host_tensor_or_too_large_a_grid():
    with pytest.raises(ValueError, match="cpu tensor"):
        add_triangle[(1,)](torch.ones(1))
    with pytest.raises(RuntimeError, match="grid"):
        add_triangle[(1, 2**16)](ones(1))


# Faults planted under fnqlora's own code, after it has checked its kernels


@pytest.fixture(scope="module")
def loaded(tiny):
    model, base = fq.load(tiny, dtype="float32")
    return model, base, helpers.trained_lora(model, base), BATCH


def test_fnqlora_with_a_wrong_kernel_differs_from_the_cpu(loaded, tiny, monkeypatch):
    expected = helpers.gradients(*fq.load(tiny, device="cpu"), loaded[2].cpu(), BATCH)
    helpers.assert_close(helpers.gradients(*loaded), expected, 1e-3)
    monkeypatch.setattr(tl, "sigmoid", lambda x, sigmoid=tl.sigmoid: sigmoid(1.02 * x))
    with pytest.raises(AssertionError):
        helpers.assert_close(helpers.gradients(*loaded), expected, 1e-3)


def test_fnqlora_with_loads_that_forget_their_masks(loaded, monkeypatch):
    monkeypatch.setattr(tl, "load", lambda pointers, load=tl.load, **options: load(pointers))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        fq.apply(*loaded)


def test_fnqlora_with_a_buffer_that_it_does_not_fill(loaded, monkeypatch):
    assert fq.apply(*loaded).isfinite().all()
    monkeypatch.setattr(tl, "store", lambda *args, **options: None)
    assert fq.apply(*loaded).isnan().all()


def test_fnqlora_with_blocking_copies(loaded, forbid_waits, monkeypatch):
    fq.apply(*loaded)
    forbid_waits()
    fq.apply(*loaded)
    monkeypatch.setattr(torch.Tensor, "to", lambda *args, to=torch.Tensor.to, non_blocking=0, **kw: to(*args, **kw))
    with pytest.raises(RuntimeError, match=r"synchronizing CUDA operation: copy_to_device"):
        fq.apply(*loaded)


def test_fnqlora_without_its_wait_for_offloaded_weights(tiny, monkeypatch):
    model, base = fq.load(tiny, dtype="float32", placement=fq.Placement(cpu_offload=True))
    assert fq.apply(model, base, None, BATCH).isfinite().all()
    for wait in "wait_event", "wait_stream":
        monkeypatch.setattr(torch.cuda.Stream, wait, lambda stream, other: None)
    with pytest.raises(RuntimeError, match="another stream"):
        fq.apply(model, base, None, BATCH)


def test_fnqlora_with_amperes_attention_on_a_t4(tiny):
    if simulator.current().sm < 80:
        pytest.skip("needs Ampere: the model is loaded for that")
    model, base = fq.load(tiny, dtype="bfloat16")
    assert fq.apply(model, base, None, BATCH).isfinite().all()
    with simulator.using(sm=75), pytest.raises(RuntimeError, match=r"Ampere|no kernel found"):
        fq.apply(model, base, None, BATCH)


# Graphs


def captured(f, warm=True, pool=None):
    """The graph and f's result."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        if warm:
            f()
        graph.capture_begin(pool=pool)
        try:
            result = f()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return graph, result


def test_a_capture_does_nothing_and_a_replay_reads_tensors_anew_but_not_numbers():
    x, factor = ones(2), torch.tensor(2.0)
    graph, result = captured(lambda: x.add_(1) * factor)
    assert x.tolist() == [2, 2] and result.isnan().all()
    x.fill_(5), factor.fill_(3)
    with simulator.recording() as activity:
        graph.replay()
    assert result.tolist() == [12, 12] and activity.launches == {"graph": 1}


def test_a_graph_whose_input_was_replaced_has_a_stale_address():
    inputs = [ones(2)]
    graph, _ = captured(lambda: inputs[0] + 1)
    inputs[0] = inputs[0] * 2
    with pytest.raises(RuntimeError, match="Stale address"):
        graph.replay()


def test_graphs_that_share_a_pool_overwrite_each_others_results():
    x, pool = ones(2), torch.cuda.graph_pool_handle()
    (first, result), (second, _) = (captured(lambda: x + 1, pool=pool) for _ in range(2))
    first.replay(), second.replay()
    assert result.isnan().all()


@triton.jit
def never_launched(X):
    tl.store(X, 1.0)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: x.sum().item(), "a wait"),
        (lambda x: torch.cuda.synchronize(), "a wait"),
        (lambda x: x.copy_(torch.ones(2, 2), non_blocking=True), "pageable"),
        (lambda x: x @ x, "cuBLAS"),
        (lambda x: never_launched[(1,)](x), "not been compiled"),
    ],
)
def test_a_capture_refuses(f, cause):
    x = ones(2, 2)
    with pytest.raises(RuntimeError, match="previous error during capture") as raised:
        captured(lambda: f(x), warm=False)
    assert cause in str(raised.value.__context__)


def test_a_failed_capture_spoils_its_stream_until_it_is_ended():
    graph = torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        for cause in "not permitted", "previous error":
            with pytest.raises(RuntimeError, match=cause):
                ones(1).item()
        with pytest.raises(RuntimeError, match="previous error"):
            graph.capture_end()
        assert ones(1).item() == 1
