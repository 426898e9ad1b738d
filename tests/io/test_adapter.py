import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fnqlora as fq
from tests import families, helpers

SEQUENCES = helpers.examples()[0]


def made_by_peft(tiny, folder, safe=True, **settings):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, task_type="CAUSAL_LM", **settings)
    model = peft.get_peft_model(helpers.stock(tiny), config).eval()
    model.save_pretrained(folder, safe_serialization=safe)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_dora": True, "use_rslora": True},
        {"target_modules": r".*1\.mlp\.(up|down)_proj", "safe": False},
        {"target_modules": ["k_proj"], "layers_to_transform": [0]},
        {"target_modules": ["o_proj", "lm_head", "embed_tokens"]},
        {"target_modules": "all-linear", "rank_pattern": {"q_proj": 2, r"1\.mlp\.up_proj": 7, "^model.*k_proj": 1}},
        {"target_modules": "all-linear", "alpha_pattern": {"v_proj": 20}, "use_dora": True},
        {"target_modules": ["q_proj", "k_proj", "lm_head"], "rank_pattern": {"k_proj|lm_head": 8}, "use_rslora": True},
    ],
)
def test_any_peft_lora_folder_loads(tiny, tmp_path, settings):
    theirs = made_by_peft(tiny, tmp_path, **settings)
    model, base = fq.load(tiny, quantize="none", device="cpu")
    model, lora = fq.load_adapter(tmp_path, model)
    helpers.assert_close(fq.apply(model, base, lora, fq.pack(SEQUENCES)), helpers.stock_logits(theirs, SEQUENCES))
    masks = [[1] * len(sequence) for sequence in SEQUENCES]
    helpers.stock_loss(theirs, SEQUENCES, masks).backward()
    helpers.assert_close(helpers.gradients(model, base, lora, fq.pack(SEQUENCES))[1], helpers.peft_gradients(theirs))
    again = helpers.in_peft(tiny, model, base, lora, tmp_path)
    helpers.assert_close(helpers.stock_logits(again, SEQUENCES), helpers.stock_logits(theirs, SEQUENCES))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lora_bias", True),
        ("bias", "all"),
        ("init_lora_weights", "pissa"),
        ("peft_type", "IA3"),
        ("a_future_setting", True),
    ],
)
def test_a_setting_that_we_do_not_implement_is_refused_by_name(tiny, tmp_path, name, value):
    made_by_peft(tiny, tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {name: value}))
    with pytest.raises(fq.UserError, match=name):
        fq.load_adapter(tmp_path, fq.testing.tiny_model()[0])


def test_saving_again_replaces_the_adapter_and_nothing_else(tmp_path):
    model, base = fq.testing.tiny_model()
    (tmp_path / "notes.txt").write_text("mine")
    for seed in 0, 1:
        fq.save_adapter(tmp_path, model, lora := helpers.trained_lora(model, base, seed))
    loaded_model, loaded = fq.load_adapter(tmp_path, fq.with_lora(model, fq.LoraConfig(rank=2)))
    assert loaded_model.lora == model.lora and fq.tree.equal(loaded, lora)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def seeing(name, folder):
    """A multimodal checkpoint, and transformers' model of the class that it was saved from."""
    torch.manual_seed(0)
    stock = transformers.AutoModelForImageTextToText.from_config(families.multimodal(name)).eval()
    stock.save_pretrained(folder)
    return stock


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "smolvlm"])
def test_a_multimodal_checkpoint_s_own_class_takes_the_adapter_and_every_spelling_is_read(name, tmp_path):
    stock, tokens = seeing(name, tmp_path / "model"), [5, 6, 7, 8]
    model, base = fq.load(tmp_path / "model", quantize="none", device="cpu")
    lora = helpers.trained_lora(model, base)
    fq.save_adapter(tmp_path / "adapter", model, lora)
    theirs = peft.PeftModel.from_pretrained(stock, tmp_path / "adapter")
    written = helpers.adapter_file(tmp_path)
    assert peft.get_peft_model_state_dict(theirs).keys() == written.keys()
    expected = fq.apply(model, base, lora, fq.pack([tokens]))
    assert helpers.relative(helpers.stock_logits(theirs, [tokens]), expected) < 1e-4

    for prefix in "model.", "model.language_model.", "language_model.model.":
        spelled = {f"base_model.model.{prefix}{key[key.index('layers.') :]}": x for key, x in written.items()}
        safetensors.torch.save_file(spelled, tmp_path / "adapter" / "adapter_model.safetensors")
        assert fq.tree.equal(fq.load_adapter(tmp_path / "adapter", model)[1], lora)


def test_a_refusal_gives_the_real_cause(tiny, tmp_path):
    def refusal(stock, folder, targets, **more):
        peft.get_peft_model(stock, peft.LoraConfig(target_modules=targets, **more)).save_pretrained(
            tmp_path / "adapter"
        )
        with pytest.raises(fq.UserError) as caught:
            fq.load_adapter(tmp_path / "adapter", fq.load(folder, device="cpu")[0])
        return str(caught.value)

    for message, cause in (
        (refusal(helpers.stock(tiny), tiny, ["q_proj"], modules_to_save=["norm"]), "a whole weight that was trained"),
        (refusal(seeing("gemma3", tmp_path / "model"), tmp_path / "model", ["patch_embedding"]), "no linear layer of"),
    ):
        assert cause in message and "made for" not in message
    other = families.save("llama2", tmp_path / "other")
    assert f"Its base had other sizes. It was made for {other}" in refusal(helpers.stock(other), tiny, ["q_proj"])


def test_a_transposed_weight_that_was_targeted_as_a_parameter_is_refused(tmp_path):
    folder = families.save("gpt2", tmp_path / "model")
    made_by_peft(folder, tmp_path, target_modules=[], target_parameters=["attn.c_proj.weight"])
    with pytest.raises(fq.UserError, match="target_parameters"):
        fq.load_adapter(tmp_path, fq.load(folder, device="cpu")[0])
