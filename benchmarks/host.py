"""The host's share of a step, beside transformers with PEFT and bitsandbytes: python benchmarks/host.py

A Llama of 32 blocks, 64 wide, on 4 tokens, so that arithmetic is negligible. One thread, and CPU seconds for
one optimizer step of one micro-batch, in float32, at rank 8 on every linear layer. The trainers take turns.
"""

import statistics
import tempfile
import time
from pathlib import Path

import harness
import launches
import peft
import torch
import transformers
import tyro

import fnqlora as fq
from fnqlora.io.load import hub

TOKENS = [1, 5, 9, 2]
CONFIG = transformers.LlamaConfig(
    vocab_size=256, hidden_size=64, intermediate_size=128, num_hidden_layers=32, num_attention_heads=4
)


def ours(folder, quantize="nf4", dropout=0.0):
    model, base = fq.load(folder, fq.LoraConfig(dropout=dropout), quantize=quantize, device="cpu", dtype="float32")
    optimizer = fq.optim.chain(fq.optim.clip_by_global_norm(1.0), fq.optim.adamw(3e-4))
    state, batches = fq.init_state(fq.init_lora(fq.key(0), model, base), optimizer, fq.key(1)), [fq.pack([TOKENS])]

    def step():
        nonlocal state
        state, _ = fq.train_step(model, optimizer, base, state, batches)

    return step


def theirs(folder, quantized=True, dropout=0.0):
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    options = {"quantization_config": nf4} if quantized else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, device_map="cpu", **options)
    settings = peft.LoraConfig(r=8, lora_alpha=16, lora_dropout=dropout, target_modules="all-linear")
    model, ids = peft.get_peft_model(model, settings).train(), torch.tensor([TOKENS])
    adapter = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(adapter, 3e-4, fused=True)

    def step():
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(adapter, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def host_time(steps):
    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoModelForCausalLM.from_config(CONFIG).save_pretrained(folder)
        trainers = {
            "PEFT with bitsandbytes": theirs(folder),
            "PEFT with bitsandbytes, dropout": theirs(folder, dropout=0.1),
            "PEFT, dense": theirs(folder, quantized=False),
            "fnqlora": ours(folder),
            "fnqlora, dropout": ours(folder, dropout=0.1),
            "fnqlora, dense": ours(folder, quantize="none"),
        }
        seconds = {name: [] for name in trainers}
        for _ in range(steps + 3):
            for name, step in trainers.items():
                began = time.process_time()
                step()
                seconds[name].append(time.process_time() - began)
    peer = seconds["PEFT with bitsandbytes"][3:]
    return {
        name: {
            "ms": 1000 * statistics.median(own[3:]),
            "ratio": statistics.median(a / b for a, b in zip(own[3:], peer, strict=True)),
        }
        for name, own in seconds.items()
    }


def launch_counts():
    """For the true shapes, on 8 examples of 200 tokens."""
    batch, results = fq.pack([[5] * 200] * 8), {}
    for name in "llama2-7b", "llama3.1-8b":
        config = hub.load_config(hub.canonical(name), shapes_suffice=True)
        plain, dropout = fq.LoraConfig(), fq.LoraConfig(dropout=0.1)
        counts = {
            "plain": launches.count(config, plain, batch),
            "dropout": launches.count(config, dropout, batch),
            "remat": launches.count(config, plain, batch, remat="all"),
            "int8": launches.count(config, plain, batch, quantize="int8"),
            "NF4 in integers": launches.count(config, plain, batch, matmul="int8"),
        }
        results[name] = {f"launches, {case}": count.total() for case, count in counts.items()}
    return results


def main(steps: int = 40, json: Path | None = None):
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    harness.report(host_time(steps) | launch_counts(), json)


if __name__ == "__main__":
    tyro.cli(main)
