"""`fnqlora generate`."""

from typing import Any

import jinja2

from fnqlora.cli.flags import GenerateFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.core import keys
from fnqlora.core.generate import generate
from fnqlora.errors import UserError
from fnqlora.runs.run import Run
from fnqlora.runs.trained import Trained, open_run
from fnqlora.train import answers


def main(flags: GenerateFlags) -> None:
    trained = open_run(
        Run(flags.run, CONSOLE), flags.step, flags.model, flags.quantize, start(flags.device), flags.dtype
    )
    prompt = _prompt(trained, flags.prompt, flags.system)
    model, base = trained.open_base()
    stop = answers.stop_tokens(model, trained.tokenizer, trained.chat)
    options: dict[str, Any] = {"max_new_tokens": flags.max_new_tokens, "stop": stop}
    if flags.temperature:
        options |= {"key": keys.key(flags.seed), "temperature": flags.temperature, "top_p": flags.top_p}
    for title, lora in [("Base", None), ("Adapter", trained.lora)] if flags.compare else [("", trained.lora)]:
        (tokens,) = generate(model, base.read(CONSOLE), lora, [prompt], **options)
        CONSOLE.show(*([f"--- {title}"] if title else []), answers.text(trained.tokenizer, tokens, stop))


def _prompt(trained: Trained, prompt: str, system: str | None) -> list[int]:
    if not trained.chat:
        if system is not None:
            raise UserError("This adapter was trained without a chat template. Leave --system out.")
        return trained.tokenizer(prompt)["input_ids"]
    turns = [
        {"role": role, "content": text} for role, text in (("system", system), ("user", prompt)) if text is not None
    ]
    try:
        return trained.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
    except jinja2.TemplateError as error:
        raise UserError(f"The chat template refuses this conversation: {error}. Leave --system out.") from error
