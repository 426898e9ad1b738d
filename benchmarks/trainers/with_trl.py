"""TRL's SFTTrainer with PEFT and bitsandbytes, on examples that are already tokenised."""

import argparse
import json
import tempfile
from pathlib import Path

import datasets
import trl
import trl_common

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("examples", type=Path)
parser.add_argument("--micro-batch", type=int, default=1)
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--compile", action="store_true")
args = parser.parse_args()
steps = json.loads(args.examples.read_text())

rows = [
    {"input_ids": ids, "labels": [token if target else -100 for token, target in zip(ids, mask, strict=True)]}
    for step in steps
    for ids, mask in step
]
trainer = trl.SFTTrainer(
    trl_common.base(args.model),
    trl.SFTConfig(
        tempfile.mkdtemp(dir=args.examples.parent),
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=len(steps[0]) // args.micro_batch,
        gradient_checkpointing=args.checkpointing,
        torch_compile=args.compile,
        train_sampling_strategy="sequential",
        **trl_common.SETTINGS,
    ),
    train_dataset=datasets.Dataset.from_list(rows),
    peft_config=trl_common.LORA,
)
trl_common.train(trainer)
