"""TRL's SFTTrainer on pictures, with the text model's linear layers adapted and the tower frozen."""

import argparse
import json
from pathlib import Path

import datasets
import peft
import torch
import transformers
import trl
import trl_common

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("steps", type=Path)
parser.add_argument("processor_kwargs", type=json.loads)
parser.add_argument("dtype")
parser.add_argument("base", choices=["dense", "nf4"])
parser.add_argument("micro_batch", type=int)
args = parser.parse_args()

steps = json.loads(args.steps.read_text())
rows = datasets.Dataset.from_list([row for step in steps for row in step]).cast_column("image", datasets.Image())
nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True,
    bnb_4bit_quant_type="nf4",
    bnb_4bit_compute_dtype=args.dtype,
    llm_int8_skip_modules=["model.vision_model", "model.connector", "lm_head"],
)
model = transformers.AutoModelForImageTextToText.from_pretrained(
    args.model, quantization_config=nf4 if args.base == "nf4" else None, dtype=getattr(torch, args.dtype)
)
config = trl_common.sft_config(args.steps.parent, len(steps[0]), args.micro_batch, args.dtype, max_length=None)
trl_common.train(
    trl.SFTTrainer(
        model,
        config,
        train_dataset=rows,
        processing_class=transformers.AutoProcessor.from_pretrained(args.model, **args.processor_kwargs),
        peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules=r".*text_model.*_proj", task_type="CAUSAL_LM"),
    )
)
