"""A mixture of experts in transformers with bitsandbytes and PEFT, adapted where all-linear adapts it."""

import argparse
from pathlib import Path

import bare_loop
import peft
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("examples", type=Path)
parser.add_argument("--micro-batch", type=int)
parser.add_argument("--dtype")
parser.add_argument("--experts")
args = parser.parse_args()
dtype = getattr(torch, args.dtype)

nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
)
model = transformers.AutoModelForCausalLM.from_pretrained(
    args.model, dtype=dtype, quantization_config=nf4, device_map="cpu", experts_implementation=args.experts
)
model.gradient_checkpointing_enable({"use_reentrant": False})
settings = peft.LoraConfig(
    r=8,
    lora_alpha=16,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
    target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    task_type="CAUSAL_LM",
)
bare_loop.train(peft.get_peft_model(model, settings).train(), args.examples, args.micro_batch, "cpu")
