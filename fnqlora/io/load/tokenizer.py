"""Tokenizers: a model's own, or one of bytes that needs no download."""

import contextlib
import os
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from fnqlora.data import exported_template, prompts
from fnqlora.errors import UserError
from fnqlora.io import files
from fnqlora.io.load import hub
from fnqlora.models import families
from fnqlora.models.model import Model

_NO_LIMIT = int(1e30)  # as transformers writes it


def load_tokenizer(name: str | os.PathLike[str], *, revision: str | None = None) -> Any:
    """The tokenizer of a preset, a hub id, a model's folder or an adapter's.

    Its `model_max_length` is the model's context, by which `fq.data.load` goes.
    """
    source = hub.canonical(name)
    folder = hub.folder(source, hub.commit(source, revision) if revision else None, tokenizer=True)
    if not is_in(folder):
        raise UserError(f"{name} has no tokenizer. Save the model's tokenizer there, with save_pretrained.")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise UserError(f"The tokenizer in {folder} cannot be loaded: {error}") from error
    if not tokenizer.chat_template and (folder / hub.PROCESSOR_TEMPLATE).exists():
        tokenizer.chat_template = files.read_json(folder / hub.PROCESSOR_TEMPLATE).get("chat_template")
    tokenizer.init_kwargs.pop("auto_map", None)  # It names code that is not run, and not saved with the tokenizer.
    with contextlib.suppress(UserError):  # An adapter's folder has no config.
        set_context(tokenizer, hub.load_config(str(folder.absolute())))
    return tokenizer


def set_context(tokenizer: Any, config: Any) -> None:
    """What a tokenizer comes with is often another model's, or none."""
    tokenizer.model_max_length = families.context(config) or _NO_LIMIT


def is_in(folder: Path) -> bool:
    return any((folder / file).exists() for file in hub.VOCABULARIES)


def adopt_tokens(tokenizer: Any, folder: Path) -> None:
    """Add the tokens that an adapter's own tokenizer has added, if it has one. They must get the same ids."""
    if not is_in(folder):
        return
    known = tokenizer.added_tokens_decoder
    for index, token in sorted(load_tokenizer(folder).added_tokens_decoder.items()):
        if index not in known:
            tokenizer.add_tokens([token], special_tokens=token.special)
        if index not in known and tokenizer.convert_tokens_to_ids(token.content) != index:
            raise UserError(f"The tokenizer in {folder} does not extend the model's. Pass the model that it was for.")


def saved_template(folder: Path) -> str | None:
    file = folder / hub.TEMPLATE
    return exported_template.unwrap(file.read_text("utf-8")) if file.exists() else None


def stop_tokens(model: Model, tokenizer: Any, chat: bool) -> list[int]:
    """The model's own, the tokenizer's EOS, and the token that its template ends a reply with."""
    ends = [] if tokenizer is None else [tokenizer.eos_token_id, *(prompts.end_of_turn(tokenizer) if chat else [])]
    return [token for token in dict.fromkeys([*model.stop_tokens, *ends]) if token is not None]


def tokenizer_at_hand(name: str) -> Any:
    """For random weights: the model's tokenizer if it needs no download, or else the byte tokenizer."""
    folder = hub.local_folder(name)
    if folder and is_in(folder):
        return load_tokenizer(folder)
    config = hub.load_config(name, shapes_suffice=True)
    tokenizer = byte_tokenizer(config.get_text_config().vocab_size)
    set_context(tokenizer, config)
    return tokenizer


def byte_tokenizer(size: int = 259) -> Any:
    """Padding, beginning, end, a token for each byte, and unused ones up to `size`. It has no chat template."""
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    symbols = [*special.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"<unused{i}>" for i in range(len(symbols), size)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
