"""TRL's SFTTrainer with PEFT and bitsandbytes, on examples that are already tokenised."""

import argparse
import json
import tempfile
from pathlib import Path

import bitsandbytes
import datasets
import gate
import peft
import torch
import transformers
import trl

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("examples", type=Path)
parser.add_argument("--micro-batch", type=int, default=1)
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
steps = json.loads(args.examples.read_text())


class Gate(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        gate.wait()


nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.float32
)
model = transformers.AutoModelForCausalLM.from_pretrained(
    args.model, quantization_config=nf4, dtype=torch.float32, device_map="cpu"
)
assert any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in model.modules())
rows = [
    {"input_ids": ids, "labels": [token if target else -100 for token, target in zip(ids, mask, strict=True)]}
    for step in steps
    for ids, mask in step
]
trainer = trl.SFTTrainer(
    model,
    trl.SFTConfig(
        tempfile.mkdtemp(dir=args.examples.parent),
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=len(steps[0]) // args.micro_batch,
        gradient_checkpointing=args.checkpointing,
        torch_compile=args.compile,
        train_sampling_strategy="sequential",
        learning_rate=3e-4,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
    ),
    train_dataset=datasets.Dataset.from_list(rows),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Gate()],
)
for parameter in trainer.model.parameters():  # TRL puts adapters in bfloat16, which is slow on most CPUs
    if parameter.requires_grad:
        parameter.data = parameter.data.float()
trainer.train()
