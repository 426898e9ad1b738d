"""Unsloth's loader and adapters under TRL's SFTTrainer, as its manual has them, on examples that are tokenised."""

import unsloth  # isort: skip (It has to come before the libraries that it patches.)

import torch
import trl_common

args = trl_common.arguments()
model, tokenizer = unsloth.FastLanguageModel.from_pretrained(
    args.model, max_seq_length=2048, dtype=getattr(torch, args.dtype), load_in_4bit=True
)
model = unsloth.FastLanguageModel.get_peft_model(
    model, r=8, lora_alpha=16, lora_dropout=0, use_gradient_checkpointing=False,
    target_modules=["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"],
)  # fmt: skip
trl_common.fine_tune(model, args, processing_class=tokenizer)
