"""`fq.load` of a transformers model equals that of its files."""

import copy

import peft
import pytest
import torch
import transformers

import fnqlora as fq
from tests import families, helpers


@pytest.mark.parametrize("name", ["llama2", "qwen2", "gpt2", "mixtral", "gpt-oss", "qwen3.5"])
@pytest.mark.parametrize("quantize", ["nf4", "none"])
def test_it_gives_the_same_base_and_shares_no_memory(name, quantize, tmp_path):
    folder = families.save(name, tmp_path)
    module = helpers.stock(folder)
    weights, config = copy.deepcopy(module.state_dict()), module.config.to_dict()
    (model, base), (of_files, expected) = (fq.load(each, quantize=quantize, device="cpu") for each in (module, folder))
    assert fq.tree.equal(module.state_dict(), weights) and module.config.to_dict() == config
    for x in module.parameters():
        x.data.zero_()
    batch = fq.pack(*helpers.examples())
    assert fq.tree.equal(base, expected) and model.stop_tokens == of_files.stop_tokens
    assert torch.equal(fq.apply(model, base, None, batch), fq.apply(of_files, expected, None, batch))


def test_its_run_opens_on_files_with_the_same_values_and_on_no_others(tiny, sums, cli, tmp_path):
    module, dataset = helpers.stock(tiny), fq.data.load(sums, fq.load_tokenizer(tiny))
    fq.fit(*fq.load(module, device="cpu"), dataset, tmp_path / "same", max_steps=1)
    assert "10 examples" in cli("eval", tmp_path / "same", "--data.path", sums)

    module.model.norm.weight.data.mul_(2)
    unnamed = transformers.LlamaForCausalLM(transformers.LlamaConfig(**module.config.to_dict() | {"_name_or_path": ""}))
    for name, each in {"changed": module, "unnamed": unnamed}.items():
        fq.fit(*fq.load(each, device="cpu"), dataset, run := tmp_path / name, max_steps=1)
        assert "save_pretrained" in cli("generate", run, "--prompt", "a", fails=True)
        each.save_pretrained(saved := tmp_path / f"{name}-base")
        assert "merged model" in cli(
            "export", run, "--model", saved, "--format", "merged", "--to", tmp_path / f"{name}-out"
        )


def test_what_is_no_plain_causal_model_is_refused(tiny):
    with torch.device("meta"):
        hollow = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(tiny))
    adapted = peft.get_peft_model(helpers.stock(tiny), peft.LoraConfig())
    cases = {
        "meta device": hollow,
        "merge_and_unload": adapted,
        "no head": helpers.stock(tiny).model,
        "is a Linear": torch.nn.Linear(1, 1),
    }
    for message, module in cases.items():
        with pytest.raises(fq.UserError, match=message):
            fq.load(module)
