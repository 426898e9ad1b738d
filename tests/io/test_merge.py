import json
import shutil

import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.io.export import model_folder
from tests import families, helpers

SEQUENCES = helpers.examples()[0]
TABLES = ["--lora.targets", "all-linear", "lm_head", "embed_tokens"]


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen2", []), ("qwen2", [*TABLES, "--lora.dora"]), ("gemma3", TABLES), ("gpt2", []), ("multimodal", [])],
)
def test_transformers_loads_the_merged_model(family, options, flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(model_folder, "SHARD_BYTES", 40_000)
    folder, run = tmp_path / "model", tmp_path / "run"
    families.save_config(
        families.multimodal("gemma3") if family == "multimodal" else families.config_of(family), folder
    )
    output = cli("train", *flags, "--model", folder, *options, "--optim.lr", 0.02, "--out", run)
    assert ("unties" in output) == bool(options)

    for choice, quantize in ("original", "none"), ("dequantized", "nf4"):
        cli("export", run, "--format", "merged", "--base", choice, "--to", tmp_path / choice)
        merged, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / choice, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
        model, base = fq.load(folder, quantize=quantize, device="cpu")
        model, lora = fq.load_adapter(run, model)
        helpers.assert_close(helpers.stock_logits(merged, SEQUENCES), fq.apply(model, base, lora, fq.pack(SEQUENCES)))
        assert len(list((tmp_path / choice).glob("*.safetensors"))) > 1


def test_exports_carry_the_template_and_take_a_step_and_a_dtype(flags, cli, tmp_path):
    run, short = tmp_path / "run", tmp_path / "short"
    flags += ["--optim.schedule", "constant", "--checkpoint.every", 1]
    cli("train", *flags, "--out", run)
    cli("train", *flags, "--max-steps", 2, "--out", short)
    cli("export", run, "--step", 2, "--to", tmp_path / "two" / "adapter")
    assert fq.tree.equal(helpers.adapter_file(tmp_path / "two"), helpers.adapter_file(short))

    cli("export", run, "--format", "merged", "--dtype", "bfloat16", "--to", tmp_path / "merged")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    assert json.loads((tmp_path / "merged" / "generation_config.json").read_text())["eos_token_id"] == [2]
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    (example,) = fq.data.load([{"messages": turns}], fq.testing.tiny_tokenizer())[0]
    for folder in run / "adapter", tmp_path / "two" / "adapter", tmp_path / "merged":
        ids = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, return_dict=False)
        assert ids[: len(example.input_ids)] == example.input_ids.tolist()

    assert "never overwritten" in cli("export", run, "--to", tmp_path / "merged", fails=True)
    assert "It has: 1, 2, 3" in cli("export", run, "--step", 9, "--to", tmp_path / "x", fails=True)
    other = families.save("llama2", tmp_path / "other", hidden_size=64, intermediate_size=128, num_key_value_heads=2)
    assert "not those" in cli("export", run, "--format", "merged", "--model", other, "--to", tmp_path / "x", fails=True)


def test_a_merged_folder_is_whole_and_says_what_it_was_merged_into(tiny, flags, cli, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    for name in "config.json", "tokenizer_config.json":
        remote = {"auto_map": {"AutoModel": "mine.Model"}}
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | remote))
    cli("train", *flags, "--model", model, "--out", tmp_path / "run")
    (model / "tokenizer.model").write_bytes(b"pieces")
    for base in "original", "dequantized":
        folder = tmp_path / f"into {base[0]}"
        assert f"is the {base} one" in cli(
            "export", tmp_path / "run", "--format", "merged", "--base", base, "--to", folder
        )
        assert json.loads((folder / "fnqlora.json").read_text())["merged_into"] == base
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"
        assert not [file for file in folder.glob("*.json") if "auto_map" in file.read_text()]


def test_an_embedding_that_is_longer_than_the_head_stays_whole(flags, cli, tmp_path):
    text = families.SMALL | {"cross_attention_layers": [1], "num_hidden_layers": 3}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_global_layers": 1}
    vision |= {"attention_heads": 2, "image_size": 28, "intermediate_layers_indices": [0], "vision_output_dim": 32}
    torch.manual_seed(0)
    config = transformers.MllamaConfig(text_config=text, vision_config=vision, image_token_index=259)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder := tmp_path / "model")
    fq.testing.tiny_tokenizer().save_pretrained(folder)
    cli("train", *flags, "--model", folder, "--optim.lr", 0.02, "--out", tmp_path / "run")
    cli("export", tmp_path / "run", "--format", "merged", "--to", tmp_path / "merged")
    model, base = fq.load(folder, device="cpu")
    expected = fq.apply(model, base, fq.load_adapter(tmp_path / "run", model)[1], fq.pack(SEQUENCES))
    helpers.assert_close(helpers.stock_logits(helpers.stock(tmp_path / "merged"), SEQUENCES), expected)
