"""Getting a tokenizer's meaning through llama.cpp's converter: its tokens' kinds, BOS, stop and template."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import gguf

from fnqlora.data import prompts
from fnqlora.data.template import literal
from fnqlora.data.vocabulary import Vocabulary
from fnqlora.io import files
from fnqlora.io.export.chat_template import MODEL_OPENS_THE_TAG, thinks_by_default
from fnqlora.io.load import hub

_SPACE = "▁"  # SentencePiece's
_QUESTION = [{"role": "user", "content": "a"}]
_PHI_3_TOKENS = {"<unk>", "<s>", "</s>", "<|endoftext|>"}


def prepare(folder: Path, tokenizer: Any, chat: bool) -> None:
    """Rewrite a merged model's small files for the converter. `tokenizer` is the one that was saved there."""
    config = files.read_json(folder / hub.TOKENIZER_CONFIG)
    # transformers keeps these only in tokenizer.json, which the converter does not read beside a tokenizer.model.
    config["added_tokens_decoder"] = {i: token.__getstate__() for i, token in tokenizer.added_tokens_decoder.items()}
    config["eos_token"] = tokenizer.convert_ids_to_tokens(eos_id(tokenizer, chat))
    if _SPACE in "".join(tokenizer.tokenize("a b")):
        config["add_bos_token"] = Vocabulary(tokenizer).bos_id is not None
        config["add_prefix_space"] = _adds_a_space(tokenizer, chat)
    files.write_json(folder / hub.TOKENIZER_CONFIG, config)
    if chat:
        files.write_text(folder / hub.TEMPLATE, chat_template(tokenizer))
    generation = hub.generation_config(folder) | {"temperature": 0.0}  # llama.cpp knows no do_sample.
    files.write_json(folder / hub.GENERATION_CONFIG, generation)


def correct(file: gguf.GGUFReader, tokenizer: Any, words: Collection[int]) -> None:
    """In place, what the converter only guesses. llama.cpp prints no control token, and splits no normal one off."""
    field = file.fields[gguf.Keys.Tokenizer.TOKEN_TYPE]
    for index, token in tokenizer.added_tokens_decoder.items():
        if index >= len(field.data):
            continue
        kind = field.parts[field.data[index]]
        if index in words:
            kind[0] = gguf.TokenType.USER_DEFINED
        elif kind[0] in (gguf.TokenType.NORMAL, gguf.TokenType.UNUSED) and token.special:
            kind[0] = gguf.TokenType.CONTROL
    wanted = {gguf.Keys.Tokenizer.ADD_BOS: Vocabulary(tokenizer).bos_id is not None, gguf.Keys.Tokenizer.ADD_EOS: False}
    for name in wanted.keys() & file.fields.keys():
        field = file.fields[name]
        field.parts[field.data[0]][0] = wanted[name]


def eos_id(tokenizer: Any, chat: bool) -> int:
    """llama.cpp stops at EOS, and at some other tokens that it knows by name. So EOS becomes the end of a turn."""
    ends = prompts.end_of_turn(tokenizer) if chat else []
    return ends[0] if ends else tokenizer.eos_token_id


def chat_template(tokenizer: Any) -> str:
    """The tokenizer's, with those variables fixed for which llama.cpp would pass other values than transformers."""
    source, fixed = tokenizer.chat_template, ""
    if "eos_token" in source and eos_id(tokenizer, chat=True) != tokenizer.eos_token_id:
        fixed += f"{{% set eos_token = {literal(tokenizer.eos_token)} %}}\n"
    if thinks_by_default(tokenizer, source) is False:
        fixed += "{% set enable_thinking = false %}\n"
    for name in "date_string", "datetime":  # which it sets to today's
        if name in source:
            fixed += f"{{% set {name} = fnq_undefined %}}\n"
    if MODEL_OPENS_THE_TAG in source:  # After a bare <think> in the prompt, it would take the reasoning for the answer.
        fixed += f"{{% set {MODEL_OPENS_THE_TAG} = true %}}\n"
    return fixed + source


def model_name(name: str, tokenizer: Any) -> str:
    """llama.cpp lets control tokens swallow the white space after them only in a model that is called Phi-3."""
    added = tokenizer.added_tokens_decoder.values()
    like_phi_3 = {token.content for token in added} >= _PHI_3_TOKENS and any(token.rstrip for token in added)
    return f"{name} (Phi-3)" if like_phi_3 else name


def _adds_a_space(tokenizer: Any, chat: bool) -> bool:
    """llama.cpp adds one both at the start and after each control token, or at neither. transformers may differ."""
    after_a_token = chat and Vocabulary(tokenizer).control.search(
        tokenizer.apply_chat_template(_QUESTION, tokenize=False)
    )
    pieces = tokenizer.tokenize(f"{tokenizer.eos_token}a")[1:] if after_a_token else tokenizer.tokenize("a")
    return pieces[0].startswith(_SPACE)
