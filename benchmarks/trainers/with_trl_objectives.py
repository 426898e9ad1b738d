"""TRL's trainers for benchmarks/objectives.py, with PEFT, over bitsandbytes' NF4 or over dense bases."""

import argparse
import sys
import tempfile
from pathlib import Path

import datasets
import transformers
import trl
import trl_common
from trl.experimental import gkd

sys.path.insert(0, str(Path(__file__).parents[1]))

from objectives import NEW, ROWS, TURNS, grpo, warehouse

parser = argparse.ArgumentParser()
parser.add_argument("kind")
parser.add_argument("model")
parser.add_argument("teacher")
parser.add_argument("rows", type=Path)
parser.add_argument("--micro-batch", type=int)
parser.add_argument("--dense", action="store_true")
parser.add_argument("--dtype")
args = parser.parse_args()

model, rows = trl_common.base(args.model, args.dense, args.dtype), args.rows
dataset = datasets.Dataset.from_json(str(rows), cache_dir=str(rows.parent))
settings = trl_common.SETTINGS | {
    "output_dir": tempfile.mkdtemp(dir=rows.parent),
    "per_device_train_batch_size": args.micro_batch,
    "gradient_accumulation_steps": (grpo.PROMPTS * grpo.SAMPLES if args.kind == "tools" else ROWS) // args.micro_batch,
    "gradient_checkpointing": False,
    "bf16": args.dtype == "bfloat16",
    "logging_steps": 1,
    "report_to": "none",
}
common = {"processing_class": transformers.AutoTokenizer.from_pretrained(rows.parent / "tokenizer")}
common |= {"peft_config": trl_common.LORA}
if "distill" in args.kind:
    common["teacher_model"] = trl_common.base(args.teacher, args.dense, args.dtype)

if args.kind == "tools":
    limits = {"max_completion_length": NEW, "max_tool_calling_iterations": TURNS}
    config = trl.GRPOConfig(num_generations=grpo.SAMPLES, shuffle_dataset=False, **limits, **settings)
    trainer = trl.GRPOTrainer(model, grpo.variety, config, dataset, tools=[warehouse.stock], **common)
elif args.kind == "kto":
    datasets.Dataset.shuffle = lambda self, *_, **__: self  # It would shuffle once, and the rows are in our order.
    trainer = trl.KTOTrainer(model, args=trl.KTOConfig(**settings), train_dataset=dataset, **common)
elif args.kind == "distill":  # Its DistillationTrainer only samples.
    config = gkd.GKDConfig(lmbda=0.0, beta=1.0, temperature=1.0, train_sampling_strategy="sequential", **settings)
    dataset = dataset.map(
        lambda row: {"messages": row["prompt"] + row["completion"]}, remove_columns=["prompt", "completion"]
    )
    trainer = gkd.GKDTrainer(model, args=config, train_dataset=dataset, **common)
else:
    config = trl.DistillationConfig(max_completion_length=NEW, shuffle_dataset=False, **settings)
    trainer = trl.DistillationTrainer(model, args=config, train_dataset=dataset, **common)
trl_common.train(trainer)
