import dataclasses
import json

import peft
import pytest
import safetensors.torch
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import fnqlora as fq
from fnqlora.ops import formats
from tests import families, helpers
from tests.helpers import assert_close, examples, gradients, trained_lora

SEQUENCES, MASKS = examples((20, 5, 13, 2))
BATCH = fq.pack(SEQUENCES, MASKS)
SGD = fq.optim.scale_by_learning_rate(1.0)


def loaded(name, folder, quantize="nf4", changes=None, **settings):
    folder = families.save(name, folder / "model", **changes or {})
    model, base = fq.load(folder, fq.LoraConfig(rank=2, **settings), quantize=quantize, device="cpu")
    return folder, model, base, trained_lora(model, base)


def test_experts_are_quantised_and_adapted_and_routers_are_neither(tmp_path):
    _, model, base, lora = loaded("qwen3.5-moe", tmp_path)
    mlp, adapted = base["model", "layers", "0", "mlp"], lora["model", "layers", "0", "mlp"]
    assert all(formats.is_quantized(mlp["experts", name, "weight"]) for name in ("gate_up_proj", "down_proj"))
    assert not any(formats.is_quantized(mlp[name, "weight"]) for name in ("gate", "shared_expert_gate"))
    assert set(adapted.keys()) == {"experts", "shared_expert"}
    assert adapted["experts", "gate_up_proj", "lora_B"].shape == (12, 48, 2)

    dense = fq.with_lora(model, fq.LoraConfig(targets="dense-linear")).targets
    assert set(dense) == {name for name in model.targets if ".experts." not in name}
    usual = fq.with_lora(model, fq.LoraConfig(targets=("gate_proj", "up_proj", "down_proj"))).targets
    assert set(usual) == {name for name in model.targets if ".mlp." in name}
    with pytest.raises(fq.UserError, match="dense-linear"):
        fq.with_lora(model, fq.LoraConfig(dora=True))


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gpt-oss", "deepseek-v3"])
def test_every_token_is_routed_alone(name, tmp_path):
    _, model, base, lora = loaded(name, tmp_path, dropout=0.3)
    state = fq.init_state(lora, SGD, fq.key(1))
    apart = [fq.pack([SEQUENCES[i] for i in ids], [MASKS[i] for i in ids], ids=ids) for ids in ([3, 1], [2], [0])]
    whole = fq.train_step(model, SGD, base, state, [BATCH])
    assert_close(fq.train_step(model, SGD, base, state, apart), whole, 1e-4)
    assert_close(fq.train_step(model, SGD, base, state, [fq.pack(SEQUENCES, MASKS, pad_to=64)]), whole, 1e-4)

    related = [SEQUENCES[0], SEQUENCES[0][:9] + SEQUENCES[1], SEQUENCES[2], SEQUENCES[0][:15] + SEQUENCES[3]]
    shared = fq.pack(related, share_prefixes=True)
    assert len(shared.tokens) == 40
    expected = gradients(model, base, lora, fq.pack(related))
    assert_close(gradients(model, base, lora, shared), expected, 1e-4)
    assert_close(torch.func.grad(lambda p: fq.loss(model, base, p, shared))(lora), expected[1], 1e-4)


def test_dropout_reaches_the_experts(tmp_path):
    _, model, base, lora = loaded("mixtral", tmp_path, dropout=0.3, targets="down_proj")
    assert len({float(fq.loss(model, base, lora, BATCH, key)) for key in (None, fq.key(0), fq.key(1))}) == 3


@pytest.mark.parametrize("remat", [0, 2])
def test_no_stack_is_ever_dense_on_the_cpu(remat, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256}
    _, model, base, lora = loaded("mixtral", tmp_path, changes=sizes)
    largest = [0]

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if torch.is_tensor(result) and result.is_floating_point():
                largest[0] = max(largest[0], result.numel())
            return result

    with Watching():
        gradients(dataclasses.replace(model, remat=remat), base, lora, BATCH)
    assert 0 < largest[0] <= 512 * 128  # one expert's larger projection


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3-moe", "dense-linear"),
        ("qwen3-moe", ("experts.down_proj",)),
        ("qwen3.5-moe", ("all-linear", "gate", "shared_expert_gate")),
        ("qwen3.5-moe", "dense-linear"),
        ("gpt-oss", ("q_proj", "layers.1.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj", "router")),
        ("deepseek-v3", ("all-linear", "gate")),
    ],
)
def test_peft_takes_any_choice_of_targets(name, targets, tmp_path):
    deeper = {"num_hidden_layers": 4, "layer_types": families.LINEAR["layer_types"] * 2} if "3.5" in name else {}
    settings = {"targets": targets, "dropout": 0.1, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate": 7}}
    folder, model, base, lora = loaded(name, tmp_path, changes=deeper, **settings)
    theirs = helpers.in_peft(folder, model, base, lora, tmp_path)
    (loss := helpers.stock_loss(theirs, SEQUENCES, MASKS)).backward()
    assert_close(gradients(model, base, lora, BATCH), (loss, helpers.peft_gradients(theirs)), 1e-4)
    again, read = fq.load_adapter(tmp_path / "adapter", model)
    assert fq.tree.equal(read, lora) and fq.loss(again, base, read, BATCH) == fq.loss(model, base, lora, BATCH)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3-moe", {"target_modules": "all-linear"}),
        ("qwen3-moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
        (
            "qwen3-moe",
            {"target_modules": ["q_proj", "gate"], "alpha_pattern": {"gate": 9}, "rank_pattern": {"gate": 1}},
        ),
        (
            "gpt-oss",
            {"target_modules": [], "target_parameters": ["k_proj.weight"], "alpha_pattern": {"k_proj.weight": 9}},
        ),
        ("gemma3n", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": ["w1", "w2", "w3", "gate"]}),
        ("gpt-oss", {"target_modules": "all-linear", "target_parameters": ["1.mlp.experts.down_proj"]}),
        ("granite-moe", {"target_modules": [], "target_parameters": ["gate_up_proj"], "rank_pattern": {"1.*proj": 5}}),
    ],
)
def test_an_adapter_that_peft_made_loads(name, settings, tmp_path):
    folder, model, base, _ = loaded(name, tmp_path, "none")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(helpers.stock(folder), config).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    model, lora = fq.load_adapter(tmp_path / "theirs", model)
    assert_close(fq.apply(model, base, lora, BATCH), helpers.stock_logits(theirs, SEQUENCES), 1e-4)


@pytest.mark.parametrize(("name", "rslora"), [("mixtral", False), ("qwen3-moe", True)])
def test_an_adapter_with_a_pair_for_each_expert_loads(name, rslora, tmp_path):
    """As PEFT wrote them under transformers 4. The reference has each pair merged into the file's own tensor."""
    folder, model, base, _ = loaded(name, tmp_path, "none")
    stored, pairs = safetensors.torch.load((folder / "model.safetensors").read_bytes()), {}
    generator, scale = torch.Generator().manual_seed(0), 5 / 3 ** (0.5 if rslora else 1)
    for key in [key for key, x in stored.items() if ".layers." in key and x.ndim == 2]:
        a, b = (0.1 * torch.randn(n, 3, generator=generator) for n in stored[key].T.shape)
        module = f"base_model.model.{key.removesuffix('.weight')}"
        pairs |= {f"{module}.lora_A.weight": a.T.contiguous(), f"{module}.lora_B.weight": b}
        stored[key] = stored[key] + scale * b @ a.T
    assert any(".experts.11." in key for key in pairs)
    safetensors.torch.save_file(pairs, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 3, "lora_alpha": 5, "use_rslora": rslora}))
    adapted, lora = fq.load_adapter(tmp_path, model)
    safetensors.torch.save_file(stored, folder / "model.safetensors", {"format": "pt"})
    assert_close(fq.apply(adapted, base, lora, BATCH), helpers.stock_logits(helpers.stock(folder), SEQUENCES), 1e-4)

    safetensors.torch.save_file(
        {k: x for k, x in pairs.items() if ".3." not in k}, tmp_path / "adapter_model.safetensors"
    )
    with pytest.raises(fq.UserError, match="experts"):
        fq.load_adapter(tmp_path, model)


@pytest.mark.parametrize("name", [*families.MIXTURES, "multimodal", "stacked"])
def test_a_run_merges_into_the_files_own_layout(name, flags, cli, tmp_path):
    folder, run = tmp_path / "model", tmp_path / "run"
    if name == "multimodal":
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(families.multimodal("qwen3.5-moe")).save_pretrained(folder)
        fq.testing.tiny_tokenizer().save_pretrained(folder)
    else:
        config = families.config_of("mixtral" if name == "stacked" else name)
        families.save_config(config, folder, save_original_format=name != "stacked")
    cli("train", *flags, "--model", folder, "--optim.lr", 0.02, "--max-steps", 2, "--out", run)
    for choice, quantize in ("original", "none"), ("dequantized", "nf4"):
        cli("export", run, "--format", "merged", "--base", choice, "--to", tmp_path / choice)
        keys = (safetensors.safe_open(each / "model.safetensors", "pt").keys() for each in (folder, tmp_path / choice))
        assert set(next(keys)) == set(next(keys))
        model, base = fq.load(folder, quantize=quantize, device="cpu")
        model, lora = fq.load_adapter(run, model)
        expected = fq.apply(model, base, lora, BATCH)
        assert_close(helpers.stock_logits(helpers.stock(tmp_path / choice), SEQUENCES), expected, 1e-4)


@pytest.mark.parametrize("missing", [".11.w1.", ".11."])
def test_a_missing_expert_is_named(missing, tmp_path):
    file = families.save("mixtral", tmp_path) / "model.safetensors"
    stored = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file({key: x for key, x in stored.items() if missing not in key}, file)
    with pytest.raises(fq.UserError, match=r"layers\.0\.mlp\.experts\.gate_up_proj.*config\.json says \(12, 96, 32\)"):
        fq.load(tmp_path, device="cpu")


def test_a_router_that_transformers_keeps_in_float32_stays_so(tmp_path):
    model, base = fq.load(families.save("deepseek-v3", tmp_path), device="cpu", dtype="bfloat16")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).state_dict()
    dense = {name: x for name, x in fq.tree.named(base).items() if not formats.is_quantized(x)}
    assert fq.tree.equal(dense, {name: theirs[name] for name in dense})
    assert gradients(model, base, trained_lora(model, base), BATCH)[0].isfinite()


def test_offloaded_experts_give_the_same_bits(tmp_path):
    folder, model, base, lora = loaded("gpt-oss", tmp_path)
    offloaded = fq.load(folder, model.lora, device="cpu", remat=1, placement=fq.Placement(cpu_offload=True))
    assert fq.tree.equal(gradients(*offloaded, lora, BATCH), gradients(model, base, lora, BATCH))


@pytest.mark.parametrize("kind", ["minimax", "deepseek_v32"])
def test_families_that_mix_dtypes_train_in_bfloat16(kind, tmp_path):
    settings = families.MIXTURES["deepseek-v3"][1] if kind == "deepseek_v32" else families.LOCAL_EXPERTS
    folder = families.save_config(transformers.AutoConfig.for_model(kind, **families.SMALL | settings), tmp_path)
    narrow, wide = (fq.load(folder, device="cpu", dtype=dtype) for dtype in ("bfloat16", "float32"))
    lora = trained_lora(*wide)
    assert_close(gradients(*narrow, lora, BATCH)[0], gradients(*wide, lora, BATCH)[0], 3e-2)


@pytest.mark.parametrize(("kind", "warning"), [("jetmoe", "stay unquantised"), ("mamba", "PEFT will not load")])
def test_what_a_family_cannot_have_is_said_at_load(kind, warning, tmp_path):
    transformers.AutoConfig.for_model(kind, **families.SMALL | {"kv_channels": 8}).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=warning):
        fq.load(tmp_path, device="cpu", random_weights=True)
