"""TRL's GRPOTrainer with PEFT, over bitsandbytes' NF4 or over float32."""

import argparse
import sys
import tempfile
from pathlib import Path

import datasets
import gate
import peft
import torch
import transformers
import trl

sys.path.insert(0, str(Path(__file__).parents[1]))

from grpo import NEW, PROMPTS, SAMPLES, variety

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("rows", type=Path)
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--dense", action="store_true")
args = parser.parse_args()


class Gate(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        gate.wait()


nf4 = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.float32
)
trainer = trl.GRPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(
        args.model, quantization_config=None if args.dense else nf4, dtype=torch.float32, device_map="cpu"
    ),
    variety,
    trl.GRPOConfig(
        tempfile.mkdtemp(dir=args.rows.parent),
        num_generations=SAMPLES,
        max_completion_length=NEW,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // args.micro_batch,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        learning_rate=3e-4,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
    ),
    datasets.Dataset.from_json(str(args.rows), cache_dir=str(args.rows.parent)),
    peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    callbacks=[Gate()],
)
for parameter in trainer.model.parameters():  # TRL puts adapters in bfloat16, which is slow on most CPUs
    if parameter.requires_grad:
        parameter.data = parameter.data.float()
trainer.train()
