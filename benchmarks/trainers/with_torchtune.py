"""torchtune 0.6.1's QLoRA model, loss and compilation, in the order of its single-device recipe."""

import argparse
import functools
import json
from pathlib import Path

import gate
import safetensors.torch
import torch
from torchtune import training
from torchtune.models import convert_weights, llama2
from torchtune.modules import RotaryPositionalEmbeddings, TiedLinear, peft
from torchtune.modules.loss import CEWithChunkedOutputLoss

parser = argparse.ArgumentParser()
parser.add_argument("model", type=Path)
parser.add_argument("examples", type=Path)
parser.add_argument("--micro-batch", type=int, default=1)
parser.add_argument("--dtype", default="float32")
args = parser.parse_args()
torch.set_default_dtype(dtype := getattr(torch, args.dtype))
config = json.loads((args.model / "config.json").read_text())
heads = {"num_heads": config["num_attention_heads"], "num_kv_heads": config["num_key_value_heads"]}

peft.lora.to_nf4 = functools.partial(peft.lora.to_nf4, scaler_block_size=64)  # 256 does not divide 576 x 576
model = llama2.lora_llama2(
    ["q_proj", "k_proj", "v_proj", "output_proj"],
    apply_lora_to_mlp=True,
    vocab_size=config["vocab_size"],
    num_layers=config["num_hidden_layers"],
    embed_dim=config["hidden_size"],
    intermediate_dim=config["intermediate_size"],
    max_seq_len=2048,
    lora_rank=8,
    lora_alpha=16,
    quantize_base=True,
    **heads,
)
del model.output
model.output = TiedLinear(model.tok_embeddings)
rope = RotaryPositionalEmbeddings(config["hidden_size"] // heads["num_heads"], 2048, config["rope_theta"])
for layer in model.layers:
    layer.attn.pos_embeddings = rope
stored = {name: x.to(dtype) for name, x in safetensors.torch.load_file(args.model / "model.safetensors").items()}
assert not model.load_state_dict(convert_weights.hf_to_tune(stored, dim=config["hidden_size"], **heads), False)[1]
del stored

adapter = peft.get_adapter_params(model)
peft.set_trainable_params(model, adapter)
optimizer = torch.optim.AdamW(adapter.values(), 3e-4, fused=True)
loss_fn = CEWithChunkedOutputLoss()
model.set_num_output_chunks(loss_fn.num_output_chunks)
training.compile_model(model, verbose=False)
training.compile_loss(loss_fn, verbose=False)

pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
for step in json.loads(args.examples.read_text()):
    gate.wait()
    targets = sum(sum(mask) for _, mask in step)
    for start in range(0, len(step), args.micro_batch):
        ids, mask = (pad(list(map(torch.tensor, x))) for x in zip(*step[start : start + args.micro_batch], strict=True))
        labels = ids.masked_fill(~mask, -100).roll(-1, 1)
        (loss_fn(model(ids), labels) * mask.sum() / targets).backward()
    torch.nn.utils.clip_grad_norm_(adapter.values(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
