"""The tokenizer and the generation config with which other programs prompt and decode as `fnqlora generate` does."""

import contextlib
import copy
from collections.abc import Collection, Mapping
from typing import Any

from tokenizers import AddedToken

from fnqlora.data import exported_template, prompts, replies
from fnqlora.data.rows import BadRow
from fnqlora.io.export import chat_template
from fnqlora.io.load import hub, loader
from fnqlora.io.load.tokenizer import is_in, load_tokenizer
from fnqlora.models.model import Model


def served_tokenizer(tokenizer: Any, notes: Mapping[str, Any]) -> Any:
    """A copy, whose chat template also does all that the run's `notes` say of its prompts."""
    served = copy.deepcopy(tokenizer)
    if isinstance(served.chat_template, str):  # It may be an export's already.
        served.chat_template = exported_template.unwrap(served.chat_template)
    if notes.get("chat", bool(served.chat_template)):
        served.response_template = replies.response_template(served)  # by which servers find reasoning and calls
        with contextlib.suppress(BadRow):  # Another program's adapter may have a template that we cannot prompt with.
            served.chat_template = chat_template.with_defaults(served, notes)
    return served


def added_words(model: Model, tokenizer: Any, stop: Collection[int]) -> list[int]:
    """The tokens that the user added, but for those that structure a chat."""
    if not model.trained_rows or loader.has_random_weights(model):
        return []
    if not is_in(hub.folder(model.name, model.revision)):
        return []
    known = load_tokenizer(model.name, revision=model.revision).get_added_vocab()
    named = set(map(str, tokenizer.special_tokens_map.values()))
    source = str(tokenizer.chat_template or "")
    new = {text: index for text, index in tokenizer.get_added_vocab().items() if text not in known}
    return [index for text, index in new.items() if index not in stop and text not in named and text not in source]


def with_words(tokenizer: Any, words: Collection[int]) -> Any:
    """A copy that saves these as no special tokens, since servers leave those out of a reply."""
    result = copy.deepcopy(tokenizer)
    for index in words:
        state = result.added_tokens_decoder[index].__getstate__()
        result.add_tokens([AddedToken(**state | {"special": False})])
    return result


def generation_config(of_the_base: Mapping[str, Any], stop: list[int], notes: Mapping[str, Any]) -> dict[str, Any]:
    """Greedy, with none of the base's sampling, penalties or limits. Without a limit, transformers stops after 20."""
    kept = {name: of_the_base[name] for name in ("bos_token_id", "pad_token_id") if name in of_the_base}
    return kept | {"eos_token_id": stop, "do_sample": False, "max_new_tokens": prompts.room_for_a_reply(notes)}
