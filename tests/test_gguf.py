"""GGUF exports in llama.cpp itself, and in Ollama if that is there. docs/export.md says how to run these."""

import contextlib
import importlib
import io
import json
import os
import shutil
import subprocess

import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora import cli as commands
from fnqlora.data import prompts, task
from fnqlora.data.messages import Chat, turn
from fnqlora.io.adapters.writer import write_adapter
from fnqlora.io.export import llama_cpp
from fnqlora.io.load.presets import PRESETS
from tests import families, helpers
from tests.llama_server import chat, free_port, llama_server, serving

pytestmark = pytest.mark.gguf
SYSTEM = 'It\'s {{ 1 }} {% raw %} \\n <tool_call>\nZoë "said"'
TURNS = (
    "{{ bos_token }}{{ tools | tojson if tools else '' }}"
    "{% for m in messages %}{{ '<start_of_turn>' + m.role + '\n' + m.content + '<end_of_turn>\n' }}{% endfor %}"
    "{{ '<start_of_turn>assistant\n' if add_generation_prompt else '' }}"
)
ROWS = task.generate()[1][:4]
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
LINEAR = {"head_dim": 128, "linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
LINEAR["rope_parameters"] = PRESETS["qwen3.5-2b"].config["rope_parameters"]
EXPERTS = {"moe_intermediate_size": 64}
# By the presets' model_type: the tiny family, its changes, and whether its tokenizer is SentencePiece's.
TINY = {
    "llama": ("llama3.1", {}, False),
    "mistral": ("mistral", {"sliding_window": None}, True),
    "gemma": ("gemma", {"head_dim": 32}, True),
    "gemma3_text": (
        "gemma3",
        {
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "layer_types": None,
            "num_hidden_layers": 6,
            "sliding_window": 64,
        },
        True,
    ),
    "phi3": ("phi3", {"sliding_window": None}, True),
    "qwen2": ("qwen2", {}, False),
    "qwen3": ("qwen3", {"head_dim": 32}, False),
    "qwen3_moe": ("qwen3-moe", EXPERTS | {"mlp_only_layers": []}, False),
    "qwen3_5_text": ("qwen3.5", LINEAR, False),
    "qwen3_5_moe_text": ("qwen3.5-moe", LINEAR | EXPERTS | {"shared_expert_intermediate_size": 64}, False),
    "gpt_oss": ("gpt-oss", {"head_dim": 32, "sliding_window": 64, "swiglu_limit": 7.0}, False),
}
# For these, transformers insists on its own kind.
OWN_TOKENIZERS = {
    "qwen2": ("qwen2", transformers.Qwen2Tokenizer),
    "qwen3_5_moe_text": ("qwen35", transformers.Qwen3_5Tokenizer),
}


def turns(row):
    return [{"role": "system", "content": row["system"]}, {"role": "user", "content": row["prompt"]}]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """The real SmolLM2, taught the built-in task, and its answers."""
    folder = tmp_path_factory.mktemp("gguf")
    commands.main(["train", "--device", "cpu", "--optim.lr", "1e-3", "--max-steps", "16", "--out", str(folder / "run")])
    rows = helpers.write_jsonl(folder / "rows.jsonl", ROWS)
    commands.main(["generate", str(folder / "run"), "--data.path", str(rows), "--to", str(folder / "answers.jsonl")])
    answers = [json.loads(line)["prediction"] for line in (folder / "answers.jsonl").read_text().splitlines()]
    assert all(answer.startswith('{"item"') for answer in answers)
    return folder / "run", answers


@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_k_m"])
def test_llama_cpp_tokenises_answers_and_stops_as_we_do(type, run, tmp_path, cli):
    cli("export", run[0], "--format", "gguf", "--gguf-type", type, "--to", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["Modelfile", "README.md", "model.gguf", "out"]
    assert str(tmp_path).encode() not in (tmp_path / "out" / "model.gguf").read_bytes()
    tokenizer = fq.load_tokenizer(run[0] / "adapter")
    with llama_server(tmp_path / "out" / "model.gguf") as ask:
        for row in *ROWS, {"system": "Log it.", "prompt": "Envía 12 345 cajas  a São Paulo 🙂\n"}:
            (example,) = fq.data.load([row | {"completion": "x"}], tokenizer)[0]
            text = ask("apply-template", messages=turns(row))["prompt"]
            tokens = ask("tokenize", content=text, add_special=True, parse_special=True)["tokens"]
            assert tokens == example.input_ids[: example.mask.argmax()].tolist()
        replies, endings = zip(*(chat(ask, turns(row)[1:]) for row in ROWS), strict=True)
    assert set(endings) == {"stop"} and (type == "q4_k_m" or list(replies) == run[1])


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_prompts_answers_and_stops_as_we_do(run, tmp_path, cli):
    cli("export", run[0], "--format", "gguf", "--to", tmp_path / "out")
    tokenizer = fq.load_tokenizer(run[0] / "adapter")
    with ollama(tmp_path) as ask:

        def reply(messages):
            return ask("api/chat", model="mine", messages=messages, stream=False, options={"num_predict": 48})

        for row, expected in zip(ROWS, run[1], strict=True):
            found = reply(turns(row)[1:])  # The system turn of training is its default.
            assert (found["message"]["content"].strip(), found["done_reason"]) == (expected, "stop")
        longer = [{"role": "system", "content": "Be brief."}, turns(ROWS[0])[1]]
        longer += [{"role": "assistant", "content": "Done."}, turns(ROWS[1])[1]]
        expected = tokenizer.apply_chat_template(longer, add_generation_prompt=True, return_dict=False)
        assert reply(longer)["prompt_eval_count"] == len(expected)


def sentencepiece_tokenizer(folder, symbols=()):
    import sentencepiece

    model, text = io.BytesIO(), (row["prompt"] + row["completion"] for row in task.generate()[0])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=text,
        model_writer=model,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
        user_defined_symbols=list(symbols),
    )
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return transformers.LlamaTokenizer.from_pretrained(folder)


def gemma_like_adapter(folder, **notes):
    """Over a SentencePiece base whose turns have control tokens. It adds the token <|ans|>."""
    tokenizer = sentencepiece_tokenizer(folder / "model", ["<start_of_turn>", "<end_of_turn>"])
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer.add_bos_token, tokenizer.chat_template = True, TURNS
    families.save("llama2", folder / "model", vocab_size=len(tokenizer), num_key_value_heads=1, **SIZES)
    tokenizer.save_pretrained(folder / "model")
    tokenizer.add_tokens(["<|ans|>"], special_tokens=True)
    model, base = fq.load(folder / "model", fq.LoraConfig(trainable_tokens=[len(tokenizer) - 1]), device="cpu")
    notes = {"chat": True, "system": SYSTEM, "prompts": ["Ask «{text}»?"]} | notes
    write_adapter(folder / "adapter", model, helpers.trained_lora(model, base), tokenizer, notes)
    return folder / "adapter", tokenizer


def test_llama_cpp_builds_and_splits_prompts_as_generate_does_and_prints_added_tokens(tmp_path, cli):
    size = {"type": "number", "minimum": -1e-7, "maximum": 3, "default": None, "strict": True}
    function = {"name": "f", "description": SYSTEM, "parameters": {"type": "object", "properties": {"size": size}}}
    tools = [{"type": "function", "function": function}]
    adapter, tokenizer = gemma_like_adapter(tmp_path, tools=tools)
    assert "gives a prompt the same tokens" in cli("export", adapter, "--format", "gguf", "--to", tmp_path / "out")

    prompter, answer = prompts.Prompter(tokenizer, True, SYSTEM, tools), len(tokenizer) - 1
    with llama_server(tmp_path / "out" / "model.gguf") as ask:
        for text in "Où?", "Ask «Où?»?", "Ask «»?", "Ask «é»?", "":
            for system in [], [turn("system", "Mine")]:
                expected = prompter.of_chat(Chat([*system, turn("user", prompts.user_turn(text, "Ask «{text}»?"))]))
                messages = [each.message for each in (*system, turn("user", text))]
                prompt = ask("apply-template", messages=messages)["prompt"]
                assert ask("tokenize", content=prompt, add_special=True)["tokens"] == expected, prompt
        request = {"messages": messages, "max_tokens": 2}
        (choice,) = ask("v1/chat/completions", **request, logit_bias=[[answer, 100]])["choices"]
        assert choice["message"]["content"] == "<|ans|><|ans|>"
        end = tokenizer.convert_tokens_to_ids("<end_of_turn>")
        (choice,) = ask("v1/chat/completions", **request, logit_bias=[[end, 100]])["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("", "stop")


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_has_the_system_turn_and_fills_the_prompt_template(tmp_path, cli):
    adapter, tokenizer = gemma_like_adapter(tmp_path)
    cli("export", adapter, "--format", "gguf", "--to", tmp_path / "out")
    with ollama(tmp_path) as ask:
        assert ask("api/show", model="mine")["system"] == SYSTEM
        for text in "Où?", "Ask «Où?»?", "Ask «»?":
            filled = Chat([turn("user", prompts.user_turn(text, "Ask «{text}»?"))])
            messages = [turn("user", text).message]
            found = ask("api/chat", model="mine", messages=messages, stream=False, options={"num_predict": 1})
            assert found["prompt_eval_count"] == len(prompts.Prompter(tokenizer, True, SYSTEM).of_chat(filled))


@contextlib.contextmanager
def ollama(folder):
    """A server that has the export in `folder / "out"` as the model "mine"."""
    port = free_port()
    env = os.environ | {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    env["OLLAMA_MODELS"] = str(folder / "models")
    with serving(["ollama", "serve"], port, "api/version", env=env) as ask:
        subprocess.run(["ollama", "create", "mine", "--file", folder / "out" / "Modelfile"], env=env, check=True)
        yield ask


def qwens_tokenizer(name, kind, monkeypatch):
    """From the vocabulary that llama.cpp's checkout keeps for its own tests."""
    checkout = llama_cpp.find(None, "f16").converter.parent
    monkeypatch.syspath_prepend(checkout / "gguf-py")
    fields = importlib.import_module("gguf").GGUFReader(checkout / "models" / f"ggml-vocab-{name}.gguf").fields
    tokens, merges = (fields[f"tokenizer.ggml.{name}"].contents() for name in ("tokens", "merges"))
    vocabulary = {token: number for number, token in enumerate(tokens)}
    return kind(vocab=vocabulary, merges=[tuple(pair.split(" ")) for pair in merges])


@pytest.mark.parametrize("model_type", sorted({preset.config["model_type"] for preset in PRESETS.values()}))
def test_each_presets_family_predicts_in_llama_cpp_as_here(model_type, tmp_path, cli, monkeypatch):
    """The converter knows a BPE tokenizer by its output, so the tiny models have SmolLM2's."""
    (family, changes, pieces), folder = TINY[model_type], tmp_path / "model"
    tokenizer = sentencepiece_tokenizer(folder) if pieces else fq.load_tokenizer("smollm2-135m")
    if model_type in OWN_TOKENIZERS:
        tokenizer = qwens_tokenizer(*OWN_TOKENIZERS[model_type], monkeypatch)
    families.save(family, folder, vocab_size=len(tokenizer), **SIZES | changes)
    tokenizer.save_pretrained(folder)
    model, base = fq.load(folder, quantize="none", device="cpu")
    fq.save_adapter(tmp_path / "adapter", model, lora := helpers.trained_lora(model, base), tokenizer)
    cli("export", tmp_path / "adapter", "--format", "gguf", "--gguf-type", "f16", "--to", tmp_path / "out")

    tokens = list(range(270, 290))
    with llama_server(tmp_path / "out" / "model.gguf") as ask:
        found = ask("completion", prompt=tokens, n_predict=1, n_probs=5, temperature=0, logit_bias=[[300, 100]])
    likeliest = found["completion_probabilities"][0]["top_logprobs"]
    ours = fq.apply(model, base, lora, fq.pack([tokens]))[-1].log_softmax(0)
    torch.testing.assert_close(
        ours[[x["id"] for x in likeliest]], torch.tensor([x["logprob"] for x in likeliest]), atol=0.1, rtol=0
    )
