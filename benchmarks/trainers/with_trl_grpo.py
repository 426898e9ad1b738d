"""TRL's GRPOTrainer with PEFT, over bitsandbytes' NF4 or over a dense base."""

import argparse
import sys
import tempfile
from pathlib import Path

import datasets
import trl
import trl_common

sys.path.insert(0, str(Path(__file__).parents[1]))

from grpo import NEW, PROMPTS, SAMPLES, variety

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("rows", type=Path)
parser.add_argument("--micro-batch", type=int, default=4)
parser.add_argument("--dense", action="store_true")
parser.add_argument("--dtype", default="float32")
args = parser.parse_args()

trainer = trl.GRPOTrainer(
    trl_common.base(args.model, args.dense, args.dtype),
    variety,
    trl.GRPOConfig(
        tempfile.mkdtemp(dir=args.rows.parent),
        num_generations=SAMPLES,
        max_completion_length=NEW,
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=PROMPTS * SAMPLES // args.micro_batch,
        gradient_checkpointing=False,
        shuffle_dataset=False,
        report_to="none",
        **trl_common.SETTINGS | {"bf16": args.dtype == "bfloat16"},
    ),
    datasets.Dataset.from_json(str(args.rows), cache_dir=str(args.rows.parent)),
    peft_config=trl_common.LORA,
)
trl_common.train(trainer)
