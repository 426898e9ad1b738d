"""Tokens to a `Reply`, by a response template in transformers' format that is derived from the chat template."""

from fnqlora.data.replies.parser import ReplyParser, response_template
from fnqlora.data.replies.reader import Reply

__all__ = ["Reply", "ReplyParser", "response_template"]
