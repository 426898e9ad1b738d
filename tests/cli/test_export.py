"""With default flags, an export is the model that was trained, and one that is not is never written."""

import json
import re
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers

import fnqlora as fq
from fnqlora.cli import main
from fnqlora.io.adapters import writer
from fnqlora.io.export import chat_template, merge, rounding
from tests import families, helpers

SEQUENCES = helpers.examples()[0]
BATCH = fq.pack(SEQUENCES)
DOWN = "model.layers.1.mlp.down_proj.weight"
SAMPLING = {"do_sample": True, "temperature": 5.0, "repetition_penalty": 3.0, "max_length": 20, "eos_token_id": 2}


def tensors(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def half(tiny, tmp_path_factory):
    """A base in bfloat16, as published ones are."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("half") / "model")
    transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def small_adapter(base_folder, to, quantize="none", size=1e-4, **settings):
    """Its update is mostly below half a unit in bfloat16's last place."""
    model, base = fq.load(base_folder, fq.LoraConfig(**settings), quantize=quantize, device="cpu")
    lora = helpers.trained_lora(model, base)
    for name, leaf in fq.tree.named(lora).items():
        leaf *= size / 0.05 if name.endswith("lora_B") else 1
    fq.save_adapter(to, model, lora, fq.load_tokenizer(base_folder))
    return model, base, lora


@pytest.mark.parametrize("kind", ["system", "prompt"])
def test_transformers_answers_a_bare_question_as_generate_does(kind, tiny, tmp_path, cli):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(SAMPLING))
    rows = [{"system": "Be {{ brief }}."} if kind == "system" else {}] * 2
    rows = [row | {"prompt": text, "completion": text * 3} for row, text in zip(rows, "ab", strict=True)]
    data = ["--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows)]
    data += ["--data.prompt", "Say {prompt}!", "--data.completion", "{completion}"] if kind == "prompt" else []
    cli("train", "--model", model, *data, "--device", "cpu", "--max-steps", 1, "--out", tmp_path / "run")
    output = cli("export", tmp_path / "run", "--format", "merged", "--to", tmp_path / "merged")
    assert re.search(r"next token at (\d+) of \1 places", output) and "holds the run's" in output

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    served = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    inputs = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], add_generation_prompt=True)
    start = "<s>System: Be {{ brief }}.\n\nUser: a" if kind == "system" else "<s>User: Say a!"
    assert tokenizer.decode(inputs["input_ids"]) == f"{start}\n\nAssistant:"
    reply = served.generate(torch.tensor([inputs["input_ids"]]))[0, len(inputs["input_ids"]) :].tolist()
    model, base = fq.load(model, device="cpu")
    model, lora = fq.load_adapter(tmp_path / "run", model)
    assert len(reply) > 20 and [reply] == fq.generate(model, base, lora, [inputs["input_ids"]], max_new_tokens=256)
    served.save_pretrained(tmp_path / "again")  # which refuses a generation config that contradicts itself


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_stochastic_rounding_is_unbiased_and_seeded(dtype):
    values = torch.tensor([0.0, 1.0, 1.0002, -1.0002, 0.99990, -3e-8, 2e-6, 300.05])
    many = values.repeat(20_000, 1).T
    rounded = rounding.stochastic(many, dtype, "a")
    assert rounded.dtype == dtype and all(len(row.unique()) == 2 for row in rounded[2:])
    gaps = (rounded.amax(1).double() - rounded.amin(1).double()).abs()
    assert ((rounded.double().mean(1) - values).abs() <= 0.015 * gaps).all() and not gaps[:2].any()
    assert torch.equal(rounded, rounding.stochastic(many, dtype, "a"))
    assert not torch.equal(rounded, rounding.stochastic(many, dtype, "b"))


@pytest.mark.parametrize(("dtype", "size"), [("auto", 1e-4), ("float16", 1e-5)])
def test_16_bits_keep_a_small_update_and_are_the_same_bytes_each_time(dtype, size, half, tmp_path, cli):
    model, _, _ = small_adapter(half, tmp_path / "adapter", size=size)
    for name in "one", "two":
        cli("export", tmp_path / "adapter", "--format", "merged", "--dtype", dtype, "--to", tmp_path / name)
    assert (tmp_path / "one" / "model.safetensors").read_bytes() == (
        tmp_path / "two" / "model.safetensors"
    ).read_bytes()

    before, after = tensors(half), tensors(tmp_path / "one")
    exact = peft.PeftModel.from_pretrained(helpers.stock(half), tmp_path / "adapter").merge_and_unload().state_dict()
    nearest = {key: x.to(after[key].dtype) for key, x in exact.items() if key in after}

    def kept(weights):
        keys = [f"{name}.weight" for name in model.targets]
        gain, update = (torch.cat([(w[k].float() - before[k]).flatten() for k in keys]) for w in (weights, exact))
        return float(gain @ update / (update @ update))

    assert kept(after) == pytest.approx(1, abs=0.1) and kept(nearest) < 0.6
    assert torch.equal(after["model.norm.weight"], nearest["model.norm.weight"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_what_transformers_keeps_in_float32_stays_so(dtype, tmp_path, cli):
    folder = families.save("deepseek-v3" if dtype == torch.bfloat16 else "gpt-oss", tmp_path / "model")
    small_adapter(folder, tmp_path / "adapter", "nf4", size=0.05)
    options = "--format", "merged", "--dtype", str(dtype).removeprefix("torch.")
    cli("export", tmp_path / "adapter", *options, "--to", tmp_path / "merged")
    original, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype).state_dict()
        for path in (folder, tmp_path / "merged")
    )
    kept = {key for key, x in original.items() if x.dtype == torch.float32}
    assert kept and kept == {key for key, x in tensors(tmp_path / "merged").items() if x.dtype == torch.float32}
    assert all(torch.equal(merged[key], original[key]) for key in kept)


def changing_the_file(change):
    def plant(monkeypatch):
        def write_documents(folder, *rest, real=merge.model_folder.write_documents):
            real(folder, *rest)
            change(folder)

        monkeypatch.setattr(merge.model_folder, "write_documents", write_documents)

    return plant


def one_wrong_weight(folder):
    weights = {key: x.clone() for key, x in tensors(folder).items()}
    weights[DOWN][3, 5] += 0.01
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def another_activation(folder):
    (folder / "config.json").write_text((folder / "config.json").read_text().replace('"silu"', '"relu"'))


def half_the_scale(weight, a, b, scale, magnitude, real=merge.merge_):
    real(weight, a, b, scale / 2, magnitude)


FAULTS = {
    "nearest": (lambda m: m.setattr(rounding, "stochastic", lambda x, dtype, seed: x.to(dtype)), "adapter's update"),
    "scale": (lambda m: m.setattr(merge, "merge_", half_the_scale), "logits differ"),
    "weight": (changing_the_file(one_wrong_weight), f"{DOWN} in the merged model differs"),
    "config": (changing_the_file(another_activation), "logits differ"),
    "template": (lambda m: m.setattr(chat_template, "_default_system", lambda _: []), "chat template"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_the_check_and_leaves_nothing(fault, half, tmp_path, cli, monkeypatch):
    model, _, lora = small_adapter(half, tmp_path / "adapter", size=0.05 if fault == "scale" else 1e-4)
    writer.write_adapter(tmp_path / "adapter", model, lora, None, {"chat": True, "system": "Be brief."})
    plant, message = FAULTS[fault]
    plant(monkeypatch)
    assert message in cli(
        "export", tmp_path / "adapter", "--format", "merged", "--to", tmp_path / "a" / "b", fails=True
    )
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_another_base_is_the_user_s_choice_and_another_program_s_adapter_gets_the_original(tiny, tmp_path, cli):
    small_adapter(tiny, tmp_path / "adapter", "nf4", size=0.05)
    export = "export", tmp_path / "adapter", "--format", "merged", "--to"
    output = cli(*export, tmp_path / "original", "--base", "original")
    assert "some answers differ" in output and float(re.search(r"divergence of (\S+)", output)[1]) > 1e-5

    (tmp_path / "adapter" / "fnqlora.json").unlink()
    assert "does not say" in cli(*export, tmp_path / "foreign")
    expected = peft.PeftModel.from_pretrained(helpers.stock(tiny), tmp_path / "adapter").merge_and_unload().state_dict()
    for folder in "original", "foreign":
        helpers.assert_close(tensors(tmp_path / folder)[DOWN], expected[DOWN])


@pytest.mark.parametrize(("family", "settings"), [("llama2", {"dora": True, "rslora": True}), ("mixtral", {})])
def test_an_exported_adapter_has_one_rank_and_one_alpha(family, settings, tmp_path, cli, monkeypatch):
    folder = families.save(family, tmp_path / "model")
    patterns = {"rank_pattern": {"q_proj": 2, "down_proj": 12}, "alpha_pattern": {"v_proj": 50}}
    model, base, lora = small_adapter(folder, tmp_path / "adapter", size=0.05, **patterns, **settings)
    assert "same outputs" in cli("export", tmp_path / "adapter", "--to", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert config["r"] == 12 and not {"rank_pattern", "alpha_pattern"} & config.keys()
    theirs = peft.PeftModel.from_pretrained(helpers.stock(folder), tmp_path / "out")
    helpers.assert_close(helpers.stock_logits(theirs, SEQUENCES), fq.apply(model, base, lora, BATCH))
    card = (tmp_path / "out" / "README.md").read_text()
    flags = ["cannot have DoRA"] if settings else ["--max-lora-rank 16", "--enable-mixed-moe-lora-format"]
    assert all(words in card for words in [*flags, "not quantised in training"])

    monkeypatch.setattr(writer, "_config", lambda model, real=writer._config: real(model) | {"lora_alpha": 3})
    assert "does not compute" in cli("export", tmp_path / "adapter", "--to", tmp_path / "wrong", fails=True)
    assert not (tmp_path / "wrong").exists()


def test_an_export_goes_into_the_working_directory_and_a_hopeless_one_is_refused_first(
    tiny, tmp_path, cli, monkeypatch
):
    small_adapter(tiny, tmp_path / "adapter")
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    main(["export", "../adapter", "--format", "merged", "--to", "."])
    assert tensors(tmp_path / "here").keys() == tensors(tiny).keys()
    assert "is no folder" in cli("export", "no run", "--to", "config.json/new", fails=True)
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    assert "100 B are free" in cli("export", "../adapter", "--format", "merged", "--to", "../full", fails=True)


def test_fnqlora_opens_an_export_without_what_was_added_to_its_template(tiny, tmp_path, cli):
    rows = [{"system": "Be brief.", "prompt": text, "chosen": "Yes", "rejected": "No"} for text in "ab"]
    data = "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows), "--data.prompt", "Say {prompt}!"
    train = "train", *data, "--loss", "dpo", "--device", "cpu", "--max-steps", 1
    run, adapter, merged = (tmp_path / name for name in ("run", "adapter", "merged"))
    cli(*train, "--model", tiny, "--out", run)
    assert "system turn and --data.prompt" in cli("export", run, "--to", adapter)
    cli("export", adapter, "--format", "merged", "--to", merged)
    for folder in adapter, merged:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        text = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
        assert text == "<s>System: Be brief.\n\nUser: Say a!"

    for more in [], ["--system", ""]:
        question = "--prompt", "a", "--max-new-tokens", 8, *more
        assert cli("generate", adapter, *question) == cli("generate", run, *question)
    assert "another chat" not in cli(*train, "--model", tiny, "--lora.init-from", adapter, "--out", tmp_path / "on")
    rows = [{"prompt": "Say a!", "completion": "x"}, {"prompt": "b", "completion": "y"}]
    on_the_export, on_the_base = (fq.data.load(rows, fq.load_tokenizer(folder)) for folder in (merged, tiny))
    assert [x.input_ids.tolist() for (x,) in on_the_export] == [x.input_ids.tolist() for (x,) in on_the_base]
