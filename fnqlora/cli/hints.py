"""The setting that a user meant by a name that is none of ours."""

import difflib
from collections.abc import Collection

# What TRL, PEFT, torchtune, Axolotl and LLaMA-Factory call them.
_OTHER_NAMES = {
    "model": "model_name model_name_or_path model_id base_model",
    "quantize": "load_in_4bit load_in_8bit quantize_base quantization quantization_bit",
    "lora.rank": "r lora_r",
    "lora.targets": "target_modules lora_target lora_target_modules lora_attn_modules",
    "lora.vision": "finetune_vision_layers freeze_vision_tower",
    "data.image": "image_column",
    "data.processor_kwargs": "max_pixels image_max_pixels image_size",
    "lora.dora": "use_dora",
    "lora.rslora": "use_rslora",
    "lora.init_from": "adapter adapter_name_or_path lora_model_dir",
    "data.path": "data dataset datasets dataset_name data_files train_file train_data train_dataset",
    "data.eval_path": "eval_dataset eval_file validation_file test_datasets",
    "data.eval_fraction": "val_size val_set_size test_size validation_split",
    "data.max_length": "max_seq_len max_seq_length sequence_len seq_len cutoff_len context_length",
    "data.template": "chat_template chat_template_path prompt_template",
    "data.template_kwargs": "chat_template_kwargs enable_thinking",
    "data.train_on_all": "train_on_input train_on_inputs train_on_prompt",
    "optim.lr": "learning_rate",
    "optim.schedule": "scheduler lr_scheduler lr_scheduler_type",
    "optim.warmup_steps": "warmup warmup_ratio num_warmup_steps",
    "optim.clip": "max_grad_norm clip_grad_norm grad_clip",
    "batch_size": "per_device_train_batch_size train_batch_size gradient_accumulation_steps micro_batch_size",
    "epochs": "num_epochs num_train_epochs n_epochs",
    "max_steps": "steps num_steps iters",
    "metric": "metrics metric_for_best_model compute_metrics",
    "eval_every": "eval_steps",
    "patience": "early_stopping early_stopping_patience",
    "checkpoint.every": "save_steps",
    "checkpoint.keep": "save_total_limit",
    "out": "output output_dir save_dir",
    "resume": "resume_from_checkpoint",
    "remat": "gradient_checkpointing enable_activation_checkpointing",
    "dtype": "bf16 fp16 torch_dtype precision",
    "compile": "torch_compile",
    "log_to": "report_to metric_logger",
    "grpo.reward": "reward_funcs",
    "grpo.samples": "num_generations",
    "grpo.max_new_tokens": "max_completion_length",
    "grpo.environment": "environment_factory",
    "grpo.max_turns": "max_tool_calling_iterations",
    "kto.bad_weight": "undesirable_weight",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "dpo_beta": "beta",
}


def meant(name: str, known: Collection[str]) -> str | None:
    """One of the dotted names `known`. The name may be misspelt, at the wrong depth, or another trainer's."""
    spellings = {
        spelling: candidate
        for candidate in known
        for spelling in (candidate.rpartition(".")[2], candidate.replace(".", "_"), candidate)
    }
    spellings |= {other: ours for ours, others in _OTHER_NAMES.items() if ours in known for other in others.split()}
    name = name.lower().replace("-", "_")[:100]
    section, _, last = name.rpartition(".")
    siblings = [candidate for candidate in known if section and candidate.startswith(f"{section}.")]
    if last in spellings and (spellings[last] in siblings or not siblings):
        return spellings[last]
    near = difflib.get_close_matches(name, siblings, 1, 0.8) or difflib.get_close_matches(name, spellings, 1)
    return spellings.get(last) or (spellings[near[0]] if near else None)
