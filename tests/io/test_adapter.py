import json

import peft
import pytest
import torch

import fnqlora as fq
from tests import helpers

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
    ],
)
def test_any_peft_lora_folder_loads(tiny, tmp_path, settings):
    theirs = made_by_peft(tiny, tmp_path, **settings)
    model, base = fq.load(tiny, quantize="none", device="cpu")
    model, lora = fq.load_adapter(tmp_path, model)
    helpers.assert_close(fq.apply(model, base, lora, fq.pack(SEQUENCES)), helpers.stock_logits(theirs, SEQUENCES))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rank_pattern", {"q_proj": 2}),
        ("alpha_pattern", {"q_proj": 2}),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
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
