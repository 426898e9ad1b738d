"""Tiny tokenizers, chat templates in the styles of well-known models, and ways to read a dataset."""

import itertools
import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

CONTROL = [
    *("<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    *("<start_of_turn>", "<end_of_turn>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
]
MERGES = [
    ("Ċ", "Ċ"),
    ("Ġ", "Ġ"),
    ("Ġ", "B"),
    ("Ġ", "b"),
    ("Ċ", "Ġ"),
]  # tokens that can straddle a turn's start


def each_turn(body, before="", after=""):
    return before + "{% for m in messages %}" + body + "{% endfor %}" + after


def prompt(text):
    return "{% if add_generation_prompt %}{{ '" + text + "' }}{% endif %}"


NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
CHATML_PROMPT = prompt("<|im_start|>assistant\n")
LLAMA3_TURN = "{{ '<|start_header_id|>' + m.role + '<|end_header_id|>\n\n' + m.content|trim + '<|eot_id|>' }}"
LLAMA3_HEADER = "<|start_header_id|>assistant<|end_header_id|>\n\n"
STYLES = {
    "chatml": each_turn("{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}", after=CHATML_PROMPT),
    "llama2": each_turn(
        "{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content|trim + ' [/INST]' }}"
        "{% elif m.role == 'assistant' %}{{ ' ' + m.content|trim + ' ' + eos_token }}{% endif %}"
    ),
    "llama3": each_turn(LLAMA3_TURN, "{{ bos_token }}", prompt(LLAMA3_HEADER)),
    "llama3, always prompting": each_turn(LLAMA3_TURN, "{{ bos_token }}", "{{ '" + LLAMA3_HEADER + "' }}"),
    "mistral": each_turn(
        NO_SYSTEM + "{{ '[INST] ' + m.content + ' [/INST]' if m.role == 'user' else m.content + eos_token }}",
        "{{ bos_token }}",
    ),
    "gemma": each_turn(
        NO_SYSTEM + "{{ '<start_of_turn>' + ('user' if m.role == 'user' else 'model') + '\n' }}"
        "{{ m.content|trim + '<end_of_turn>\n' }}",
        "{{ bos_token }}",
        prompt("<start_of_turn>model\n"),
    ),
    "phi3": each_turn(
        "{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}",
        after="{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
    ),
    # Only the last reply has its reasoning, so no earlier rendering is a prefix of a later one.
    "qwen3": each_turn(
        "{% set thought, _, reply = m.content.rpartition('</think>') %}{{ '<|im_start|>' + m.role + '\n' }}"
        "{% if m.role == 'assistant' and loop.last %}"
        "{{ '<think>' + thought.removeprefix('<think>') + '</think>' }}{% endif %}"
        "{{ reply + '<|im_end|>\n' }}",
        after=CHATML_PROMPT,
    ),
    "glm": each_turn("{{ '<|' + m.role + '|>\n' + m.content }}", after=prompt("<|assistant|>\n")),
}


def make_tokenizer(template=STYLES["chatml"], *, adds_bos=False, greedy_headers=False):
    """Byte-level, with a few merges. EOS is the pad token too."""
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [left + right for left, right in MERGES]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, MERGES))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(token, rstrip=greedy_headers) for token in CONTROL])
    if adds_bos:
        bos = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", pad_token="</s>", chat_template=template
    )


def chat(*texts, system=None):
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def shown(tokenizer, example):
    """The example's text, with each stretch of targets in guillemets."""
    runs = itertools.groupby(zip(*example, strict=True), key=lambda pair: pair[1])
    texts = [(target, tokenizer.decode([int(token) for token, _ in run])) for target, run in runs]
    return "".join(f"«{text}»" if target else text for target, text in texts)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
