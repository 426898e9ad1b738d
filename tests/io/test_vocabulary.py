"""Adapters that train rows of the embedding and the head, or resize them."""

import json

import peft
import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.ops import logprobs
from tests import families, helpers
from tests.helpers import assert_close, gradients, trained_lora

BOTH = ["embed_tokens", "lm_head"]
NEW = [261, 7, 259, 260]
# PEFT's settings, and the size of the vocabulary, which is 259 in the base.
MADE_ELSEWHERE = {
    "whole": ({"modules_to_save": BOTH}, 259),
    "whole head": ({"modules_to_save": ["lm_head"]}, 259),
    "whole embedding, grown": ({"modules_to_save": ["embed_tokens"]}, 262),
    "whole, grown": ({"modules_to_save": BOTH}, 262),
    "whole, shrunk": ({"modules_to_save": BOTH}, 250),
    "whole, kept tied": ({"modules_to_save": BOTH, "ensure_weight_tying": True}, 262),
    "tokens": ({"trainable_token_indices": [9, 7]}, 259),
    "tokens, grown": ({"trainable_token_indices": NEW}, 262),
    "tokens of both": ({"trainable_token_indices": dict.fromkeys(BOTH, NEW)}, 262),
    "other tokens for each": ({"trainable_token_indices": {"embed_tokens": [7], "lm_head": [8, 9]}}, 259),
    "grown and frozen": ({}, 262),
    "shrunk and frozen": ({}, 250),
    "grown under a LoRA": ({"target_modules": ["q_proj", *BOTH]}, 262),
    "a LoRA on one, the other whole": ({"target_modules": ["q_proj", "lm_head"], "modules_to_save": BOTH[:1]}, 262),
}


def sequences(size):
    return [[5, 7, size - 1, 9, size - 3, 8, 7], [size - 2, 100, size - 1]]


def resized(folder, size):
    model = helpers.stock(folder)
    model.resize_token_embeddings(size, mean_resizing=False)
    return model


@pytest.mark.parametrize("family", ["llama2", "gemma", "phi"], ids=["untied", "tied and scaled", "with a bias"])
@pytest.mark.parametrize("case", MADE_ELSEWHERE)
def test_it_loads_trains_on_and_exports_with_pefts_logits(family, case, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(logprobs, "tile_shape", lambda *_: (6, 130))  # New tokens are in two tiles, and fill one.
    (settings, size), folder = MADE_ELSEWHERE[case], families.save(family, tmp_path / "model")
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | settings)
    theirs = peft.get_peft_model(resized(folder, size), config).eval()
    for parameter in (p for p in theirs.parameters() if p.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path / "theirs")

    model, base = fq.load(folder, quantize="none", device="cpu")
    model, lora = fq.load_adapter(tmp_path / "theirs", model)
    tokens, masks = sequences(size), [[1] * len(each) for each in sequences(size)]
    batch = fq.pack(tokens)
    assert_close(fq.apply(model, base, lora, batch), helpers.stock_logits(theirs, tokens))
    (loss := helpers.stock_loss(theirs, tokens, masks)).backward()
    ours, grads = gradients(model, base, lora, batch)
    assert_close(ours, loss)
    if size <= 259 or case in ("whole, grown", "tokens of both"):  # Otherwise we train new rows that PEFT does not.
        squares = sum(p.grad.square().sum() for p in theirs.parameters() if p.grad is not None)
        assert_close(fq.optim.global_norm(grads), squares.sqrt(), 1e-2 if family == "phi" else 1e-5)

    lora = fq.tree.map(lambda x, grad: x - 0.1 * grad, lora, grads)
    expected = fq.apply(model, base, lora, batch)
    fq.save_adapter(tmp_path / "ours", model, lora)
    assert_close(
        helpers.stock_logits(peft.PeftModel.from_pretrained(resized(folder, size), tmp_path / "ours"), tokens), expected
    )
    again, read = fq.load_adapter(tmp_path / "ours", model)
    assert_close(fq.apply(again, base, read, batch), expected)
    assert "same outputs" in cli("export", tmp_path / "ours", "--to", tmp_path / "again")
    cli("export", tmp_path / "ours", "--format", "merged", "--base", "original", "--to", tmp_path / "merged")
    assert_close(helpers.stock_logits(helpers.stock(tmp_path / "merged"), tokens), expected)


@pytest.mark.parametrize("rows", [slice(7, 9), slice(None)])
def test_a_copy_of_a_table_that_differs_from_the_bases_is_used(rows, tiny, tmp_path):
    stock = helpers.stock(tiny)
    stock.get_input_embeddings().weight.data[rows] += 1
    theirs = peft.get_peft_model(stock, peft.LoraConfig(target_modules=["q_proj"]))
    theirs.save_pretrained(tmp_path, save_embedding_layers=True)
    model, base = fq.load(tiny, quantize="none", device="cpu")
    model, lora = fq.load_adapter(tmp_path, model)
    assert len(lora["model", "embed_tokens", "rows"]) == len(range(259)[rows]) and "lm_head" not in lora
    assert_close(fq.apply(model, base, lora, fq.pack(sequences(259))), helpers.stock_logits(theirs, sequences(259)))


@pytest.mark.parametrize("family", ["llama2", "gemma", "phi"])
def test_a_new_adapter_starts_as_the_base_with_new_rows_at_the_mean(family, tmp_path):
    folder = families.save(family, tmp_path)
    model, base = fq.load(folder, fq.LoraConfig(trainable_tokens=NEW), quantize="none", device="cpu")
    theirs, batch = resized(folder, 262), fq.pack(sequences(262))
    for table in (p for p in theirs.parameters() if len(p) == 262):
        table.data[259:] = table[:259].mean(0)
    for lora in None, fq.init_lora(fq.key(0), model, base):
        assert_close(fq.apply(model, base, lora, batch), helpers.stock_logits(theirs, sequences(262)))
        assert_close(fq.loss(model, base, lora, batch), helpers.stock_loss(theirs, sequences(262), [[1] * 7, [1] * 3]))
    lora = trained_lora(model, base)
    assert_close(
        torch.func.grad(lambda p: fq.loss(model, base, p, batch))(lora), gradients(model, base, lora, batch)[1]
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"modules_to_save": "norm"}, "only embed_tokens and lm_head"),
        ({"modules_to_save": "lm_head", "targets": "lm_head"}, "Keep one"),
        ({"trainable_tokens": [300], "vocab_size": 300}, "Raise that"),
        ({"trainable_tokens": ["<a>"]}, "token ids"),
        ({"trainable_tokens": [-1]}, "token ids"),
        ({"trainable_tokens": [3], "targets": "lm_head", "dora": True}, "`dora`"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 0}}, "alpha_pattern"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(fq.UserError, match=message):
        fq.testing.tiny_model(fq.LoraConfig(**settings))


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_are_learned_resumed_and_exported(tied, cli, tmp_path):
    folder, run = families.save("llama2", tmp_path / "model", tie_word_embeddings=tied), tmp_path / "run"
    rows = [{"prompt": "<ask>" + str(n) * 4, "completion": "<odd>" if n % 2 else "<even>"} for n in (2, 3)]
    data = "--data.path", helpers.write_jsonl(tmp_path / "rows.jsonl", rows)
    flags = "--model", folder, *data, "--device", "cpu", "--quantize", "none", "--batch-size", 2, "--optim.lr", 0.01
    flags += "--optim.schedule", "constant", "--optim.warmup-steps", 0
    cli("train", *flags, "--add-tokens", "<ask>", "<odd>", "<even>", "--max-steps", 20, "--out", run)
    cli("train", "--resume", "--out", run, "--max-steps", 80)
    trained = {key: len(x) for key, x in helpers.adapter_file(run).items() if "lora_" not in key}
    assert list(trained.values()) == [3] * (1 if tied else 2)
    compared = cli("generate", run, "--prompt", "<ask>3333", "--compare", "--max-new-tokens", 3)
    assert compared.endswith("--- Adapter\n<odd>\n")
    assert json.loads(cli("eval", run, *data, "--exact-match", "--json"))["adapter"]["exact_match"] == 1

    cli("export", run, "--step", 80, "--to", tmp_path / "peft")
    cli("export", run, "--format", "merged", "--to", tmp_path / "merged")
    for auto, path in (peft.AutoPeftModelForCausalLM, "peft"), (transformers.AutoModelForCausalLM, "merged"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / path)
        turns = [{"role": "user", "content": "<ask>2222"}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        answer = auto.from_pretrained(tmp_path / path).generate(input_ids=torch.tensor([ids]), max_new_tokens=2)
        assert tokenizer.decode(answer[0, len(ids) :], skip_special_tokens=True) == " <even>"

    cli("train", *flags, "--lora.init-from", run, "--max-steps", 1, "--out", tmp_path / "on")
    assert helpers.metrics(tmp_path / "on")[0]["loss"] == pytest.approx(helpers.metrics(run)[-1]["loss"], rel=0.2)
    assert "does not train" in cli("train", *flags, "--lora.init-from", run, "--add-tokens", "<more>", fails=True)
    assert "cannot be resumed" in cli("train", "--resume", "--out", run, "--add-tokens", "<ask>", fails=True)


def test_a_token_that_was_added_before_keeps_its_settings(flags, cli, tmp_path):
    folder, tokenizer = families.save("llama2", tmp_path / "model", vocab_size=264), fq.testing.tiny_tokenizer()
    tokenizer.add_tokens([transformers.AddedToken("<think>", special=False, rstrip=True)])
    tokenizer.save_pretrained(folder)
    cli(
        "train",
        *flags,
        "--model",
        folder,
        "--add-tokens",
        "<think>",
        "<new>",
        "--max-steps",
        1,
        "--out",
        tmp_path / "run",
    )
    added = fq.load_tokenizer(tmp_path / "run" / "adapter").added_tokens_decoder
    assert added[259] == tokenizer.added_tokens_decoder[259] and added[260].special
    model, _ = fq.load_adapter(tmp_path / "run", fq.load(folder, device="cpu")[0])
    assert (model.vocab_size, model.lora.trainable_tokens) == (264, (259, 260))


AS_TALL = {
    "a projection": lambda: families.config_of("llama2", intermediate_size=259),
    "a router": lambda: families.config_of("olmoe", num_experts=259, intermediate_size=4, num_hidden_layers=1),
    "a table of positions": lambda: transformers.GPT2Config(**families.SMALL | {"max_position_embeddings": 259}),
}


@pytest.mark.parametrize("matrix", AS_TALL)
def test_a_matrix_that_happens_to_be_as_tall_as_the_vocabulary_does_not_stop_it_growing(matrix, tmp_path, cli):
    folder = families.save_config(AS_TALL[matrix](), tmp_path / "model")
    config = fq.LoraConfig(targets="lm_head" if matrix == "a table of positions" else "q_proj", trainable_tokens=NEW)
    model, base = fq.load(folder, config, quantize="none", device="cpu")
    tall = [name for name, leaf in fq.tree.named(base).items() if leaf.ndim == 2 and len(leaf) == 259]
    assert {name.removesuffix(".weight") for name in tall} - set(model.skeleton.tables)
    lora = trained_lora(model, base)
    fq.save_adapter(tmp_path / "adapter", model, lora)
    cli("export", tmp_path / "adapter", "--format", "merged", "--to", tmp_path / "merged")
    merged = helpers.stock_logits(helpers.stock(tmp_path / "merged"), sequences(262))
    assert merged.shape[1] == 262
    assert_close(fq.apply(model, base, lora, fq.pack(sequences(262))), merged)


@pytest.mark.parametrize(("family", "rows"), [("gemma4", 259), ("gemma3n", 259), ("gemma3n", 250)])
def test_a_second_table_of_tokens_stops_it_growing_but_not_its_rows_training(family, rows, tmp_path):
    folder = families.save(family, tmp_path, vocab_size_per_layer_input=rows)
    with pytest.raises(fq.UserError, match=r"embed_tokens_per_layer\.weight also has a row for each token"):
        fq.load(folder, fq.LoraConfig(trainable_tokens=NEW), device="cpu")
    assert fq.load(folder, fq.LoraConfig(trainable_tokens=[7]), device="cpu")[0].vocab_size == 259
