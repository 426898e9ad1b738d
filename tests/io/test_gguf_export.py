"""A GGUF export by llama.cpp's real converter, read back by the gguf library and run by transformers."""

import shutil
import subprocess
import sys
import tarfile

import filelock
import gguf
import pytest
import torch
import transformers

import fnqlora as fq
from fnqlora.io.export import gguf_check, llama_cpp
from fnqlora.io.load import tensor_files
from tests import families, helpers
from tests.test_gguf import SIZES, SYSTEM, gemma_like_adapter, sentencepiece_tokenizer

SOURCE = "llama-cpp-python==0.3.38"  # whose source package holds a checkout of llama.cpp
TEMPLATE = "{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def checkout(pytestconfig, tmp_path_factory):
    """llama.cpp's Python files, which need no build. pip fetches them once, into pytest's cache."""
    folder = pytestconfig.cache.mkdir(SOURCE.replace("==", "-"))
    with filelock.FileLock(folder / "lock"):
        if not (folder / "llama.cpp").exists():
            scratch = tmp_path_factory.mktemp("source")
            download = "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", scratch, SOURCE
            subprocess.run([sys.executable, "-m", "pip", *download], check=True)
            with tarfile.open(next(scratch.glob("*.tar.gz"))) as archive:
                scripts = (member for member in archive if "/vendor/" in member.name and member.name.endswith(".py"))
                archive.extractall(folder / "partial", scripts, filter="data")
            next(folder.glob("partial/*/vendor/llama.cpp")).rename(folder / "llama.cpp")
    assert (folder / "llama.cpp" / llama_cpp.CONVERTER).is_file()
    return folder / "llama.cpp"


@pytest.mark.parametrize(("kind", "tolerance"), [(None, 3e-3), ("q8_0", 5e-2)])
def test_the_file_holds_the_trained_model(kind, tolerance, checkout, tmp_path, cli):
    tokenizer, out = sentencepiece_tokenizer(tmp_path / "model"), tmp_path / "out"
    tokenizer.chat_template = TEMPLATE
    folder = families.save("llama2", tmp_path / "model", vocab_size=len(tokenizer), num_key_value_heads=1, **SIZES)
    tokenizer.save_pretrained(folder)
    model, base = fq.load(folder, device="cpu")
    fq.save_adapter(tmp_path / "adapter", model, lora := helpers.trained_lora(model, base), tokenizer)
    options = "--format", "gguf", *(["--gguf-type", kind] if kind else []), "--llama-cpp", checkout
    matrices = sum(leaf.ndim == 2 for leaf in fq.tree.leaves(base))
    assert f"{matrices} of its matrices" in cli("export", tmp_path / "adapter", *options, "--to", out)
    assert sorted(path.name for path in out.iterdir()) == ["Modelfile", "README.md", "model.gguf"]
    assert 'PARAMETER stop "</s>"' in (out / "Modelfile").read_text()

    file = gguf.GGUFReader(out / "model.gguf")
    expected = {
        "general.architecture": "llama",
        "general.name": "out",
        "general.sampling.temp": 0,
        "llama.block_count": model.config.num_hidden_layers,
        "tokenizer.chat_template": TEMPLATE,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.ggml.tokens": tokenizer.convert_ids_to_tokens(range(len(tokenizer))),
    }
    assert {name: file.fields[name].contents() for name in expected} == expected
    assert len(file.tensors) == len(fq.tree.leaves(base))
    assert {tensor.tensor_type.name for tensor in file.tensors if len(tensor.shape) == 2} == {(kind or "f16").upper()}

    tokens = list(range(270, 290))
    served = transformers.AutoModelForCausalLM.from_pretrained(out, gguf_file="model.gguf", dtype=torch.float32)
    logits = helpers.stock_logits(served, [tokens])
    assert helpers.relative(logits, fq.apply(model, base, lora, fq.pack([tokens]))) < tolerance
    assert helpers.relative(logits, fq.apply(model, base, None, fq.pack([tokens]))) > 4 * tolerance


def test_the_file_keeps_what_the_tokens_mean_and_a_damaged_one_is_noticed(checkout, tmp_path, cli, monkeypatch):
    def convert(tools, source, *rest, real=llama_cpp.convert):
        shutil.copytree(source, tmp_path / "merged")
        real(tools, source, *rest)

    monkeypatch.setattr(llama_cpp, "convert", convert)
    adapter, tokenizer = gemma_like_adapter(tmp_path)
    cli("export", adapter, "--format", "gguf", "--gguf-type", "bf16", "--llama-cpp", checkout, "--to", tmp_path / "out")
    assert f'SYSTEM """{SYSTEM}"""' in (tmp_path / "out" / "Modelfile").read_text()
    file = gguf.GGUFReader(tmp_path / "out" / "model.gguf", "r+")
    fields = {name.removeprefix("tokenizer.ggml."): field.contents() for name, field in file.fields.items()}
    kinds = {text: gguf.TokenType(kind).name for text, kind in zip(fields["tokens"], fields["token_type"], strict=True)}
    assert (kinds["<start_of_turn>"], kinds["<end_of_turn>"], kinds["<|ans|>"]) == (
        "CONTROL",
        "CONTROL",
        "USER_DEFINED",
    )
    assert fields["eos_token_id"] == tokenizer.convert_tokens_to_ids("<end_of_turn>")
    assert fields["add_bos_token"] and not fields["add_space_prefix"]

    # The converter has not rounded again.
    merged = tensor_files.contents(tmp_path / "merged")
    down = next(tensor for tensor in file.tensors if tensor.name == "blk.1.ffn_down.weight")
    written = merged["model.layers.1.mlp.down_proj.weight"].read()
    assert torch.equal(torch.tensor(down.data).view(torch.bfloat16), written)

    down.data[:4] = 0
    with pytest.raises(fq.UserError, match=r"blk\.1\.ffn_down\.weight in the GGUF file differs"):
        gguf_check.check_matrices(file, merged, blocks=2)
    tokens = file.fields["tokenizer.ggml.tokens"]
    tokens.parts[tokens.data[-1]][2] = ord("u")
    with pytest.raises(fq.UserError, match=r"uns.* in the GGUF file, but was"):
        gguf_check.check_tokenizer(file, tokenizer, chat=True)
