"""What the TRL trainers share: the base, the adapter, the settings and the gate."""

import bitsandbytes
import gate
import peft
import torch
import transformers

SETTINGS = {"learning_rate": 3e-4, "bf16": False, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
LORA = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")


class Gate(transformers.TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        gate.wait()


def base(name, dense=False):
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.float32,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=None if dense else nf4, dtype=torch.float32, device_map="cpu"
    )
    assert dense or any(isinstance(module, bitsandbytes.nn.Linear4bit) for module in model.modules())
    return model


def train(trainer):
    trainer.add_callback(Gate())
    for parameter in trainer.model.parameters():  # TRL puts adapters in bfloat16, which is slow on most CPUs
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    trainer.train()
