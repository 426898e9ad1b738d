"""What the TRL trainers share: the base, the adapter, the settings and the gate."""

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

SETTINGS = {"learning_rate": 3e-4, "bf16": False, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
LORA = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


class Gate(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        gate.wait(state.log_history[-1]["loss"] if state.log_history else float("nan"))


def arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("examples", type=Path)
    parser.add_argument("--micro-batch", type=int, default=1)
    parser.add_argument("--dtype", default="float32")
    return parser.parse_args()


def base(name, dense=False, dtype="float32"):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=None if dense else nf4, dtype=getattr(torch, dtype), device_map="cpu"
    )
    assert dense or any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in model.modules())
    return model


def sft_config(folder, batch_size, micro_batch, dtype, **options):
    return trl.SFTConfig(
        tempfile.mkdtemp(dir=folder),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=batch_size // micro_batch,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        logging_steps=1,
        **SETTINGS | {"bf16": dtype == "bfloat16"},
        **options,
    )


def fine_tune(model, args, **options):
    steps = json.loads(args.examples.read_text())
    rows = [
        {"input_ids": ids, "labels": [token if target else -100 for token, target in zip(ids, mask, strict=True)]}
        for step in steps
        for ids, mask in step
    ]
    config = sft_config(args.examples.parent, len(steps[0]), args.micro_batch, args.dtype)
    train(trl.SFTTrainer(model, config, train_dataset=datasets.Dataset.from_list(rows), **options))


def train(trainer):
    trainer.add_callback(Gate())
    for parameter in trainer.model.parameters():  # TRL puts adapters in bfloat16, which is slow without its arithmetic.
        if parameter.requires_grad and not trainer.args.bf16:
            parameter.data = parameter.data.float()
    trainer.train()
