"""Messages name arguments of the Python API. Here those become the flags that a user of the command line types."""

import ast
import re
import shlex
from typing import Any

from fnqlora import settings
from fnqlora.cli.flags.inference import OF_TOOLS
from fnqlora.cli.flags.training import TrainFlags

# A user's own text, which messages quote, comes first, so that it stays as it is.
_SPAN = re.compile(r"""(?<!\w)'[^'\n]*'(?!\w)|(?<!\w)"[^"\n]*"(?!\w)|`([^`\n]+)`""")
_OF_GENERATE = ("max_new_tokens", "temperature", "repetition_penalty")
_OF_EVAL = ("choices", "tasks", "limit", "shots", "max_requests", "predictions", "exact_match")
_OF_EXPORT = ("llama_cpp", "gguf_type", "format")
_OF_OTHER_COMMANDS: tuple[str, ...] = ("step", "devices", "samples", "tokens", *_OF_GENERATE, *_OF_EVAL, *_OF_EXPORT)
_OF_OTHER_COMMANDS += ("tools", "environment", *OF_TOOLS, "host", "port")
_FLAGS = {
    argument: f"--{name.replace('_', '-')}"
    for name in [*settings.flatten(settings.to_json(TrainFlags())), *_OF_OTHER_COMMANDS]
    for argument in (name, name.replace(".", "_"), name.rpartition(".")[2])
} | {
    "name": "--model",
    "load": "--model",
    "lora": "--lora.init-from",
    "load_adapter": "--lora.init-from",
    "dataset": "--data",
    "held_out": "--data.eval-fraction or --data.eval-path",
    "preference": "--loss dpo",
    "marked": "--loss kto",
    "loss_fn": "--loss",
    "metrics": "--metric",
    "optimizer": "--optim",
    "revision": "--revision",
    "learning_rate": "--optim.lr",
}


def as_flags(message: str) -> str:
    return _SPAN.sub(lambda match: (match[1] and _flags(match[1])) or match[0], message)


def _flags(arguments: str) -> str | None:
    """For `max_length`, `shard=2, replicate=1` or `load('gpt2')`. None for anything else."""
    try:
        call: Any = ast.parse(f"f({arguments})", mode="eval").body
        pairs = [(x.func.id, x.args[0]) if isinstance(x, ast.Call) else (ast.unparse(x), None) for x in call.args]  # type: ignore[attr-defined]
        pairs += [(keyword.arg, keyword.value) for keyword in call.keywords]
        return " ".join(_FLAGS[name] + (_words(ast.literal_eval(value)) if value else "") for name, value in pairs)
    except (SyntaxError, ValueError, LookupError, AttributeError):
        return None


def _words(value: Any) -> str:
    if isinstance(value, tuple):
        return "".join(map(_words, value))
    if value is True:
        return ""
    return f' "{value}"' if re.fullmatch(r"\{[\w .-]+\}", str(value)) else f" {shlex.quote(str(value))}"
