import dataclasses

import pytest
import safetensors.torch
import torch
import transformers

import fnqlora as fq
from fnqlora.models import probe
from tests import families, helpers
from tests.helpers import assert_close, examples, gradients, trained_lora

SEQUENCES, MASKS = examples((20, 5, 13, 2))
BATCH = fq.pack(SEQUENCES, MASKS)


def fresh_logits(folder, base=None):
    """A new model for each example, since dynamic RoPE remembers the longest that it has seen."""
    return torch.cat([helpers.stock_logits(helpers.stock(folder, base), [s]) for s in SEQUENCES])


def compare_with_peft(folder, tmp_path):
    model, base = fq.load(folder, quantize="none", device="cpu")
    assert_close(fq.apply(model, base, None, BATCH), fresh_logits(folder), 1e-4)

    model, base = fq.load(folder, fq.LoraConfig(rank=2), device="cpu")
    lora = trained_lora(model, base)
    peft = helpers.in_peft(folder, model, base, lora, tmp_path)
    order = sorted(zip(SEQUENCES, MASKS, strict=True), key=lambda pair: len(pair[0]))
    (loss := helpers.stock_loss(peft, *zip(*order, strict=True))).backward()
    ours = f"{model.skeleton.backbone_name}.layers"
    grads = helpers.peft_gradients(peft)
    expected = loss, {name.replace("model.language_model.layers", ours): grad for name, grad in grads.items()}
    assert_close(gradients(model, base, lora, BATCH), expected, 1e-4)
    assert_close(gradients(dataclasses.replace(model, remat=9), base, lora, BATCH), expected, 1e-4)
    peft.save_pretrained(tmp_path / "theirs")
    assert fq.tree.equal(fq.load_adapter(tmp_path / "theirs", model)[1], lora)
    return model, base, lora


@pytest.mark.parametrize("name", [*families.FAMILIES, *families.OTHERS])
def test_logits_gradients_and_generation_equal_transformers_and_peft(name, tmp_path):
    folder = families.save(name, tmp_path / "model")
    model, base, lora = compare_with_peft(folder, tmp_path)
    assert model.skeleton.packed == (name != "bloom")

    prompts = [SEQUENCES[2], SEQUENCES[2][:6] + SEQUENCES[1], SEQUENCES[3]]
    ours = fq.generate(model, base, lora, prompts, max_new_tokens=8, stop=[])
    for prompt, tokens in zip(prompts, ours, strict=True):
        peft = helpers.in_peft(folder, model, base, lora, tmp_path)
        options = {"max_new_tokens": 8, "eos_token_id": None, "use_cache": name != "phi3-long-rope"}
        assert tokens == peft.generate(input_ids=torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5", "qwen3.5-moe"])
def test_the_text_model_inside_a_multimodal_checkpoint(name, tmp_path):
    config = families.multimodal(name)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    _, base, _ = compare_with_peft(tmp_path / "model", tmp_path)
    assert not any("vis" in leaf for leaf in fq.tree.named(base))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "gpt-oss" else pytest.mark.slow) for n in families.FAMILIES]
)
def test_a_compiled_step_equals_an_eager_one(name, tmp_path):
    model, base = fq.load(families.save(name, tmp_path), fq.LoraConfig(rank=2), device="cpu", remat=1)
    lora = trained_lora(model, base)
    assert_close(*(gradients(m, base, lora, BATCH) for m in (dataclasses.replace(model, compile=True), model)), 1e-4)


def test_one_compilation_serves_all_blocks_and_shapes():
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    eager, base = fq.testing.tiny_model(fq.LoraConfig(rank=2, dora=True, dropout=0.1))
    model, lora = dataclasses.replace(eager, compile=True, remat=1), trained_lora(eager, base)
    saved = []
    for lengths in (20, 5, 13), (64,), (3, 4, 5, 6, 7, 8), (3,):
        batch = fq.pack(*examples(lengths))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            ours = gradients(model, base, lora, batch, fq.key(0))
        assert_close(ours, gradients(eager, base, lora, batch, fq.key(0)), 1e-4)
        if lengths != (64,):  # which is also the width
            assert not any(x.is_floating_point() and x.numel() == 128 * 64 for x in saved)
        saved.clear()
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama2", {"attention_bias": True, "mlp_bias": True, "sliding_window": 3}),  # a window that it ignores
        ("llama2", {"hidden_act": "relu"}),
        ("phi3", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen3", {"hidden_size": 64, "intermediate_size": 128, "attention_bias": True}),
        ("gemma", {"hidden_act": "gelu"}),
    ],
)
def test_the_fused_modules_follow_a_familys_options(name, changes, tmp_path):
    compare_with_peft(families.save(name, tmp_path / "model", **changes), tmp_path)


def test_bfloat16_keeps_positions_apart_and_stays_close(tmp_path):
    folder = families.save("llama2", tmp_path)
    model, base = fq.load(folder, device="cpu", dtype="bfloat16")
    cos, _ = model.skeleton.backbone.rotary_emb(torch.ones(1, dtype=torch.bfloat16), torch.tensor([[256, 257]]))
    assert_close(cos[0, :, 0], torch.tensor([256.0, 257.0]).cos(), 1e-2)
    exact, exact_base = fq.load(folder, device="cpu")
    lora, batch = trained_lora(exact, exact_base), fq.pack(*examples((300, 40)))
    ours, expected = gradients(model, base, lora, batch), gradients(exact, exact_base, lora, batch)
    assert_close(ours[0], expected[0], 2e-3)
    assert_close(ours[1], expected[1], 6e-2)


@pytest.mark.parametrize(("kind", "reason"), [("t5", "not a causal"), ("bert", "cannot be trained")])
def test_other_architectures_are_refused_with_the_reason(kind, reason, tmp_path):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(fq.UserError, match=reason):
        fq.load(tmp_path, random_weights=True)


def test_the_check_at_load_finds_leaking_state_and_an_unknown_head(monkeypatch):
    monkeypatch.setattr(probe.families, "FAMILIES", {})
    assert probe.choose_attention(families.config_of("qwen3.5")) == "fnqlora"
    monkeypatch.setattr(probe.families, "is_gated_delta_net", lambda module: False)
    assert probe.choose_attention(families.config_of("qwen3.5")) == "sdpa"
    forward = transformers.Olmo2ForCausalLM.forward

    def capped(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = 30 * (output.logits / 30).tanh()
        return output

    monkeypatch.setattr(transformers.Olmo2ForCausalLM, "forward", capped)
    with pytest.raises(fq.UserError, match="its head"):
        probe.choose_attention(families.config_of("olmo2"))


@pytest.mark.hub
def test_the_real_smollm2_equals_transformers():
    model, base = fq.load("smollm2-135m", quantize="none", device="cpu")
    sequences = fq.load_tokenizer("smollm2-135m")(["The capital of France is Paris.", "2 + 2 = 4"])["input_ids"]
    expected = helpers.stock_logits(helpers.stock(model.name), sequences)
    assert_close(fq.apply(model, base, None, fq.pack(sequences)), expected, 1e-4)


def test_gemma_3n_needs_no_library_for_its_vision_tower(tmp_path):
    text = families.save("gemma3n", tmp_path / "text")
    transformers.Gemma3nConfig(text_config=families.config_of("gemma3n")).save_pretrained(tmp_path / "model")
    stored = safetensors.torch.load_file(text / "model.safetensors")
    renamed = {key.replace("model.", "model.language_model.", 1): x for key, x in stored.items()}
    safetensors.torch.save_file(renamed, tmp_path / "model" / "model.safetensors")
    model, base = fq.load(tmp_path / "model", quantize="none", device="cpu")
    assert_close(fq.apply(model, base, None, BATCH), fresh_logits(text), 1e-4)
    fq.save_adapter(tmp_path / "adapter", model, trained_lora(model, base))
    assert all(key.startswith("base_model.model.model.language_model.") for key in helpers.adapter_file(tmp_path))
