"""What the data layer needs of a transformers tokenizer, on a copy of its own."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

from fnqlora import checksums
from fnqlora.errors import UserError


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise UserError(f"Data needs a fast tokenizer (tokenizer.json), not {type(tokenizer).__name__}.")
        if tokenizer.eos_token is None:
            raise UserError("The tokenizer has no EOS token. Set eos_token in its tokenizer_config.json.")
        # transformers leaves the padding and truncation of its last call set on the backend.
        self.backend = type(tokenizer.backend_tokenizer).from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.size: int = max(self.backend.get_vocab().values()) + 1
        self.named: dict[str, Any] = dict(tokenizer.special_tokens_map)  # bos_token, eos_token, ...
        self.eos_id: int = tokenizer.eos_token_id
        adds_bos = self.backend.encode("a").ids[:1] == [tokenizer.bos_token_id]
        self.bos_id: int | None = tokenizer.bos_token_id if adds_bos else None
        self.context: int | None = tokenizer.model_max_length if tokenizer.model_max_length < 2**31 else None

        added = self.backend.get_added_tokens_decoder()
        self.control_ids = {index for index, token in added.items() if token.special}
        names = {added[index].content for index in self.control_ids} | {tokenizer.eos_token}
        self.control = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
        self._a_word: list[int] = self.encode(["a"])[0].ids

    def digest(self) -> str:
        return checksums.of_bytes([json.dumps([self.backend.to_str(), self.named, self.context], default=str).encode()])

    def encode(self, texts: list[str]) -> list[Any]:
        return self.backend.encode_batch(texts, add_special_tokens=False)

    def overlapping(self, ids: Any, offsets: list[tuple[int, int]], start: int, end: int) -> slice:
        """The tokens of a span of the text, but for a header token that swallows the white space after it."""
        first = bisect_right(offsets, start, key=itemgetter(1))
        first += first < len(offsets) and offsets[first][0] < start and ids[first] in self.control_ids
        return slice(first, bisect_left(offsets, end, key=itemgetter(0)))

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode([token for token in ids if 0 <= token < self.size], skip_special_tokens=False)

    def decode_within(self, ids: Sequence[int]) -> str:
        """As they read after others. Some tokenizers drop a space that starts a text."""
        return self.decode([*self._a_word, *ids]).removeprefix(self.decode(self._a_word))
