import dataclasses

import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fnqlora as fq
from fnqlora.core import flat
from fnqlora.io.load.loader import describe
from fnqlora.models import layers
from fnqlora.ops import custom, hashing, logprobs
from fnqlora.ops.backend import Backend
from tests import families, helpers
from tests.helpers import assert_close, examples, gradients, trained_lora
from tests.ops.backends import using

EVERYTHING = ("all-linear", "lm_head", "embed_tokens")
SGD = fq.optim.scale_by_learning_rate(1.0)  # shows the gradient's scale, which Adam would hide
SEQUENCES, MASKS = examples()
BATCH = fq.pack(SEQUENCES, MASKS)


def setup(optimizer=SGD, **settings):
    model, base = fq.testing.tiny_model(fq.LoraConfig(rank=4, **settings))
    return model, base, fq.init_state(trained_lora(model, base), optimizer, fq.key(1))


@pytest.mark.parametrize("quantize", ["nf4", "none"])
@pytest.mark.parametrize(
    "settings", [{}, {"dora": True}, {"rslora": True, "targets": ("q_proj", "layers.1.mlp.up_proj")}]
)
def test_steps_equal_peft_with_torchs_adamw(tiny, tmp_path, quantize, settings):
    model, base = fq.load(tiny, fq.LoraConfig(rank=4, **settings), quantize=quantize, device="cpu")
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(1e-3, weight_decay=0.1))
    first = trained_lora(model, base)
    state = fq.init_state(first, optimizer, fq.key(1))
    peft = helpers.in_peft(tiny, model, base, first, tmp_path).train()
    theirs = helpers.peft_leaves(peft)
    reference = torch.optim.AdamW(theirs.values(), 1e-3, weight_decay=0.1)
    for step in range(4):
        sequences, masks = examples(seed=step)
        state, metrics = fq.train_step(model, optimizer, base, state, [fq.pack(sequences, masks)])
        reference.zero_grad()
        (loss := helpers.stock_loss(peft, sequences, masks)).backward()
        norm = torch.nn.utils.clip_grad_norm_(theirs.values(), 1.0)
        reference.step()
        assert_close([metrics["loss"], metrics["grad_norm"]], [loss, norm])
    assert_close(state.lora, theirs)
    assert not any(fq.tree.leaves(fq.tree.map(lambda a, b: (a == b).all(), first, state.lora)))


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_on_the_head_and_embedding_equal_pefts(tiny, tmp_path, dora, monkeypatch):
    monkeypatch.setattr(logprobs, "tile_shape", lambda *_: (6, 86))  # the last tile has one column
    model, base, state = setup(targets=EVERYTHING, dora=dora)
    peft = helpers.in_peft(tiny, model, base, state.lora, tmp_path)
    helpers.stock_loss(peft, SEQUENCES, MASKS).backward()
    assert_close(fq.apply(model, base, state.lora, BATCH), helpers.stock_logits(peft, SEQUENCES))
    assert_close(
        gradients(model, base, state.lora, BATCH)[1], {n: p.grad for n, p in helpers.peft_leaves(peft).items()}
    )


@pytest.mark.parametrize("dora", [False, True])
def test_dropout_equals_pefts_under_the_same_mask(tiny, tmp_path, dora, monkeypatch):
    def every_third(x, *_):
        return x * (torch.arange(x.shape[-1]) % 3 > 0) * 1.5

    monkeypatch.setattr(hashing, "dropout", lambda x, seeds, _: every_third(x).expand(*seeds.shape, -1))
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda self, x: every_third(x))
    model, base, state = setup(dropout=0.3, dora=dora)
    model = using(model, model.backend.without(["dropout"]))  # The kernel is compared with the formula elsewhere.
    peft = helpers.in_peft(tiny, model, base, state.lora, tmp_path).train()
    helpers.stock_loss(peft, SEQUENCES, MASKS).backward()
    ours = gradients(model, base, state.lora, BATCH, fq.key(0))[1]
    assert_close(ours, {name: p.grad for name, p in helpers.peft_leaves(peft).items()})


@pytest.mark.parametrize("settings", [{}, {"dora": True, "targets": EVERYTHING}])
def test_a_new_adapter_changes_nothing(settings):
    model, base, _ = setup(**settings)
    assert_close(fq.apply(model, base, fq.init_lora(fq.key(0), model, base), BATCH), fq.apply(model, base, None, BATCH))


@pytest.mark.parametrize("division", [[[0], [1], [2], [3]], [[3, 1], [2, 0]], [[2], [0, 3, 1]]])
def test_any_division_into_micro_batches_equals_the_whole(division):
    model, base, state = setup(dropout=0.3, targets=EVERYTHING)
    parts = [fq.pack([SEQUENCES[i] for i in ids], [MASKS[i] for i in ids], ids=ids) for ids in division]
    assert_close(fq.train_step(model, SGD, base, state, parts), fq.train_step(model, SGD, base, state, [BATCH]))


def test_dropout_follows_the_key_the_step_and_the_example():
    model, base, state = setup(dropout=0.3)
    variants = [(state, BATCH), (state._replace(key=fq.key(2)), BATCH), (state._replace(step=state.step + 1), BATCH)]
    variants.append((state, fq.pack(SEQUENCES, MASKS, ids=[4, 5, 6, 7])))
    losses = {float(fq.train_step(model, SGD, base, s, [batch])[1]["loss"]) for s, batch in variants}
    without = fq.loss(model, base, state.lora, BATCH)
    assert len(losses | {float(without)}) == 5
    assert without == fq.loss(fq.with_lora(model, fq.LoraConfig(rank=4)), base, state.lora, BATCH)


@pytest.mark.parametrize("options", [{"remat": 1}, {"remat": 2}, {"remat": 2, "offload": ("activations", "embedding")}])
def test_rematerialised_equals_plain_and_saves_less(options):
    model, base, state = setup(dropout=0.3, dora=True)

    def run(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.nbytes) or x, lambda x: x):
            return gradients(model, base, state.lora, BATCH, fq.key(0)), sum(saved)

    (plain, more), (lean, less) = run(model), run(dataclasses.replace(model, **options))
    assert fq.tree.equal(plain, lean) and less < 0.7 * more


@pytest.mark.parametrize("remat", [0, 2])
def test_an_mlp_in_slices_equals_the_whole(remat, monkeypatch):
    model, base, state = setup(dropout=0.3)
    whole = gradients(model, base, state.lora, BATCH, fq.key(0))
    monkeypatch.setattr(layers, "MLP_SLICE", 16)
    assert_close(gradients(dataclasses.replace(model, remat=remat), base, state.lora, BATCH, fq.key(0)), whole)


def test_shared_prefixes_change_nothing_and_are_refused_with_dropout():
    model, base, state = setup(targets=EVERYTHING)
    sequences = [SEQUENCES[2] + s for s in SEQUENCES] + [SEQUENCES[2], SEQUENCES[2] + SEQUENCES[0][:7], SEQUENCES[1]]
    plain, shared = fq.pack(sequences), fq.pack(sequences, share_prefixes=True)
    assert len(shared.tokens) < len(plain.tokens) / 2
    assert_close(*(fq.apply(model, base, state.lora, batch) for batch in (shared, plain)))
    assert_close(*(fq.train_step(model, SGD, base, state, [batch]) for batch in (shared, plain)))
    with pytest.raises(fq.UserError, match="dropout"):
        fq.train_step(setup(targets=EVERYTHING, dropout=0.1)[0], SGD, base, state, [shared])


def test_a_step_is_pure():
    optimizer, random_state = fq.optim.adamw(1e-2), torch.get_rng_state()
    model, base, state = setup(optimizer, dropout=0.3)
    before = fq.tree.copy((base, state, BATCH))
    first, second = (fq.train_step(model, optimizer, base, state, [BATCH, BATCH]) for _ in range(2))
    assert fq.tree.equal(first, second) and fq.tree.equal((base, state, BATCH), before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(x.requires_grad for x in fq.tree.leaves((first, state)))


def test_models_over_one_skeleton_do_not_disturb_each_other():
    model, base, state = setup()
    model = dataclasses.replace(model, remat=2)
    other = fq.with_lora(model, fq.LoraConfig(rank=4, alpha=1))
    both = fq.value_and_grad(lambda p: fq.loss(model, base, p, BATCH) + fq.loss(other, base, p, BATCH))(state.lora)
    assert_close(both, fq.tree.map(torch.add, *(gradients(m, base, state.lora, BATCH) for m in (model, other))))


@pytest.mark.parametrize("spoil", [lambda t: t * torch.nan, lambda t: t + torch.inf, lambda t: (t - t.detach()).sqrt()])
def test_what_is_not_finite_never_reaches_the_adapter(spoil):
    optimizer = fq.optim.adamw(1e-2)
    model, base, state = setup(optimizer)
    loss_fn = lambda *args: (spoil(fq.loss(*args)), 1, {})  # noqa: E731
    new, metrics = fq.train_step(model, optimizer, base, state, [BATCH], loss_fn=loss_fn)
    assert metrics["skipped"] and new.step == 1 and fq.tree.equal(new[:2], state[:2])


def test_batches_without_targets():
    model, base, state = setup()
    empty = fq.pack([[4, 5]], [[0, 0]])
    assert fq.loss(model, base, state.lora, empty) == 0
    assert fq.train_step(model, SGD, base, state, [empty])[1]["skipped"]
    assert_close(*(fq.train_step(model, SGD, base, state, b)[0] for b in ([empty, BATCH], [BATCH])))


def test_a_users_loss_accumulates_with_its_aux():
    def squared(model, base, lora, batch, key):
        logprobs = fq.token_logprobs(model, base, lora, batch, key)
        return logprobs.square().sum(), batch.target_weights.sum(), {"nll": -logprobs.sum()}

    model, base, state = setup()
    parts = [fq.pack([s], [m]) for s, m in zip(SEQUENCES, MASKS, strict=True)]
    new, metrics = fq.train_step(model, SGD, base, state, parts, loss_fn=squared)
    loss, grads = fq.value_and_grad(lambda p: fq.token_logprobs(model, base, p, BATCH).square().mean())(state.lora)
    assert_close([metrics["loss"], metrics["nll"]], [loss, fq.loss(model, base, state.lora, BATCH)])
    assert_close(new.lora, fq.tree.map(torch.sub, state.lora, grads))


@pytest.mark.parametrize("from_adapter", [False, True])
def test_dpo_equals_a_direct_computation_with_peft(tiny, tmp_path, from_adapter):
    model, base, state = setup()
    sequences = [SEQUENCES[0] + [7, 8], SEQUENCES[0] + [9], SEQUENCES[2] + [5], SEQUENCES[2] + [6, 6, 6]]
    masks = [[int(i >= n) for i in range(len(s))] for s, n in zip(sequences, (13, 13, 20, 20), strict=True)]
    start = trained_lora(model, base, seed=1) if from_adapter else None
    reference = helpers.in_peft(tiny, model, base, start, tmp_path) if from_adapter else helpers.stock(tiny, base)
    policy = helpers.in_peft(tiny, model, base, state.lora, tmp_path)
    ratios = helpers.stock_logprobs(policy, sequences, masks) - helpers.stock_logprobs(reference, sequences, masks)
    (loss := -torch.nn.functional.logsigmoid(0.5 * (ratios[::2] - ratios[1::2])).mean()).backward()

    batch = fq.pack(sequences, masks, groups=[0, 0, 1, 1], share_prefixes=True)
    new, metrics = fq.train_step(model, SGD, base, state, [batch], loss_fn=fq.dpo_loss(0.5, start))
    assert_close(metrics["loss"], loss)
    grads = {name: p.grad for name, p in helpers.peft_leaves(policy).items()}
    assert_close(fq.tree.map(torch.sub, state.lora, new.lora), grads, 1e-4)
    with pytest.raises(fq.UserError, match="pairs"):
        fq.train_step(model, SGD, base, state, [fq.pack(sequences)], loss_fn=fq.dpo_loss())


@pytest.mark.parametrize("settings", [{}, {"dora": True, "dropout": 0.1, "targets": EVERYTHING}])
def test_a_step_reads_no_value_from_its_device(tiny, settings):
    """On the meta device any wait for a value fails, as does any tensor left on the CPU."""
    config = transformers.AutoConfig.from_pretrained(tiny)
    model = describe("tiny", config, fq.LoraConfig(**settings), "nf4", torch.device("meta"), "bfloat16", remat=1)
    base, schedule = fq.tree.nest(model.base_shapes), fq.optim.warmup_cosine_decay_schedule(0, 1, 2, 9)
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(schedule, weight_decay=0.1))
    state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(1))
    state, metrics = fq.train_step(model, optimizer, base, state, [BATCH, BATCH])
    assert all(x.is_meta for x in fq.tree.leaves((state.lora, state.opt_state, metrics))) and state.step == 1


def test_a_users_optimizer_gets_the_true_leaves_and_ours_give_the_same_joined():
    shapes = []

    def spy(updates, state, params):
        shapes.append({name: x.shape for name, x in fq.tree.named(updates).items()})
        return updates, state

    ours = fq.optim.chain(
        fq.optim.clip_by_global_norm(0.1), fq.optim.adamw(1e-2, weight_decay=0.1), fq.optim.lora_plus(4)
    )
    mixed = fq.optim.chain(ours, fq.optim.GradientTransformation(lambda _: (), spy))
    model, base, joined = setup(ours, dora=True, targets=EVERYTHING)
    apart = fq.init_state(joined.lora, mixed, joined.key)
    for _ in range(3):
        joined, apart = (fq.train_step(model, o, base, s, [BATCH])[0] for o, s in ((ours, joined), (mixed, apart)))
    assert_close((joined.lora, joined.opt_state), (apart.lora, apart.opt_state[0]))
    assert shapes == [{name: x.shape for name, x in model.lora_shapes.items()}] * 3


def test_leaves_of_a_step_behave_as_tensors_of_their_own(tmp_path):
    model, base, state = setup()
    lora = fq.train_step(model, SGD, base, state, [BATCH])[0].lora
    safetensors.torch.save_file(fq.tree.named(lora), tmp_path / "leaves")
    assert fq.tree.equal(safetensors.torch.load_file(tmp_path / "leaves"), fq.tree.named(lora))

    optimizer = torch.optim.SGD([x.requires_grad_() for x in fq.tree.leaves(lora)], 0.1)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(fq.loss(model, base, lora, BATCH))
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0]


def test_a_loss_may_use_the_adapters_leaves():
    def penalised(model, base, lora, batch, key):
        return fq.loss(model, base, lora, batch) + sum(x.square().sum() for x in fq.tree.leaves(lora)) / 2, 1, {}

    model, base, state = setup()
    new, _ = fq.train_step(model, SGD, base, state, [BATCH], loss_fn=penalised)
    assert_close(new.lora, fq.tree.map(torch.neg, gradients(model, base, state.lora, BATCH)[1]), 1e-4)


@pytest.mark.parametrize("good", [True, False])
def test_choosing_on_the_device_in_runs(good, monkeypatch):
    class OnDevice(torch.Tensor):
        is_cpu = False
        __torch_function__ = torch._C._disabled_torch_function_impl

    monkeypatch.setattr(flat, "BUCKET", 10)
    old = [torch.ones(2, 3), torch.tensor(4), torch.ones(3), torch.ones(0, 3), torch.ones(2, 2), torch.ones(11), 7]
    new = [x + 1 for x in old]
    chosen = list(new)
    flat.select_(torch.tensor(good).as_subclass(OnDevice), chosen, old)
    assert fq.tree.equal(chosen, new if good else old)


def test_an_adapted_head_is_read_once_for_thousands_of_tokens(tiny, monkeypatch):
    config = transformers.AutoConfig.from_pretrained(tiny, vocab_size=128_256)
    model = describe("tiny", config, fq.LoraConfig(targets="lm_head"), "nf4", torch.device("meta"), "bfloat16")
    base, rows, product = fq.tree.nest(model.base_shapes), [], Backend.matmul
    monkeypatch.setattr(Backend, "matmul", lambda b, x, w, *rest: rows.append(w[0][1]) or product(b, x, w, *rest))
    fq.token_logprobs(model, base, fq.init_lora(fq.key(0), model, base), fq.pack([[5] * 4000]))
    assert sum(count for count in rows if count > 128) == 128_256


def test_unusual_but_legal_calls_never_reach_a_kernel_in_the_wrong_type():
    model, base, state = setup(dropout=0.1)
    expected = gradients(model, base, state.lora, BATCH, fq.key(0))
    assert_close(gradients(model, base, state.lora, BATCH._replace(bounds=BATCH.bounds.long()), fq.key(0)), expected)

    lora = fq.tree.map(lambda x: x.clone().requires_grad_(), state.lora)
    loss = fq.loss(model, base, lora, BATCH, fq.key(0))
    with torch.autocast("cpu"):  # around the backward pass alone
        assert_close(list(torch.autograd.grad(loss, fq.tree.leaves(lora))), fq.tree.leaves(expected[1]), 1e-2)
    with torch.autocast("cpu"):
        assert_close(gradients(model, base, state.lora, BATCH, fq.key(0)), expected, 0.1)


def test_a_wrong_tree_names_its_leaf():
    model, base, state = setup()
    name = "model.layers.1.mlp.up_proj"
    flat, nest = fq.tree.named(state.lora), fq.tree.nest
    for lora in (
        {k: v for k, v in flat.items() if k != f"{name}.lora_A"},
        flat | {f"{name}.lora_C": torch.ones(1)},
        flat | {f"{name}.lora_B": torch.ones(128, 5)},
    ):
        with pytest.raises(fq.UserError, match=f"{name}.lora_"):
            fq.loss(model, base, nest(lora), BATCH)
    with pytest.raises(fq.UserError, match=f"{name}.weight"):
        fq.loss(model, nest(fq.tree.named(base) | {f"{name}.weight": torch.ones(2, 2)}), None, BATCH)
    with pytest.raises(fq.UserError, match="vocabulary"):
        fq.loss(model, base, None, fq.pack([[1, 259]]))


def test_aux_values_are_added_by_name():
    model, base = fq.testing.tiny_model()
    optimizer, given = fq.optim.adamw(0.1), iter([{"a": 1, "c": 3}, {"b": 100, "a": 5}, {}, {}])
    state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(1))
    batches = [fq.pack([[1, 2]])] * 4
    _, metrics = fq.train_step(model, optimizer, base, state, batches, loss_fn=lambda *_: (0.0, 1, next(given)))
    assert [float(metrics[name]) for name in "abc"] == [1.5, 25, 0.75]


@pytest.mark.parametrize("name", ["lr", "loss", "grad_norm", "skipped", "tokens"])
def test_aux_cannot_replace_a_metric_of_the_step(name):
    model, base, state = setup()
    with pytest.raises(fq.UserError, match=f"aux has the key '{name}'"):
        fq.train_step(model, SGD, base, state, [BATCH], loss_fn=lambda *a: (fq.loss(*a), 1, {name: 5.0}))


@pytest.mark.parametrize("quantize", ["nf4", "int8", "none"])
@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "qwen3.5"])
def test_the_portable_step_runs_on_another_kind_of_device_without_float64(name, quantize, tmp_path):
    """The meta device stands for one that has no back end of ours, and no float64, as Apple's has none."""
    config = transformers.AutoConfig.from_pretrained(families.save(name, tmp_path))
    model = describe(name, config, fq.LoraConfig(dropout=0.1), quantize, torch.device("meta"), "float32")
    schedule, base, dtypes = (
        fq.optim.warmup_cosine_decay_schedule(0, 1e-3, 2, 9),
        fq.tree.nest(model.base_shapes),
        set(),
    )
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(schedule, weight_decay=0.1))
    state = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(0))

    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            dtypes.update(x.dtype for x in fq.tree.leaves(result) if torch.is_tensor(x) and x.is_meta)
            return result

    with Dtypes():
        new, metrics = fq.train_step(model, optimizer, base, state, [BATCH])
    assert not model.backend.kernels and metrics["loss"].is_meta and new.step == 1
    assert torch.float32 in dtypes and torch.float64 not in dtypes


@pytest.mark.parametrize("family", ["llama2", "gpt2", "mixtral", "gpt-oss"])
def test_a_recomputed_block_does_not_do_its_last_product_again(family, tmp_path, monkeypatch):
    model, base = fq.load(families.save(family, tmp_path), device="cpu")
    lora, batch, products = helpers.trained_lora(model, base), fq.pack(*helpers.examples()), []
    fill = custom.fill
    monkeypatch.setattr(
        custom, "fill", lambda later, work, *args: fill(later, lambda: products.append(1) or work(*args))
    )
    expected, in_a_pass = helpers.gradients(model, base, lora, batch), len(products)
    products.clear()
    blocks = len(model.skeleton.blocks)
    assert fq.tree.equal(helpers.gradients(dataclasses.replace(model, remat=blocks), base, lora, batch), expected)
    assert len(products) == 2 * in_a_pass - blocks
