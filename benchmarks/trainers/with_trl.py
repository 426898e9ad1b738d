"""TRL's SFTTrainer with PEFT and bitsandbytes, on examples that are already tokenised."""

import trl_common

args = trl_common.arguments()
trl_common.fine_tune(trl_common.base(args.model, dtype=args.dtype), args, peft_config=trl_common.LORA)
