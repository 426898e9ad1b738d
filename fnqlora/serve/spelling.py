"""Tokens as text and as bytes."""

import functools
import re

from transformers.convert_slow_tokenizer import bytes_to_unicode

from fnqlora.data.vocabulary import Vocabulary


class Spelling:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary, self.text = vocabulary, vocabulary.decode_within

    def bytes(self, token: int) -> list[int]:
        """A token may be a part of a character."""
        if "\ufffd" not in (text := self.text([token])):
            return list(text.encode())
        piece = self._vocabulary.backend.id_to_token(token)
        if found := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return [int(found[1], 16)]
        return [_byte_of()[char] for char in piece] if set(piece) <= _byte_of().keys() else list(text.encode())


@functools.cache
def _byte_of() -> dict[str, int]:
    """Each character of a byte-level vocabulary."""
    return {char: byte for byte, char in bytes_to_unicode().items()}
