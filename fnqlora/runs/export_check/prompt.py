"""An export's tokenizer and chat template, against the prompts that generate builds."""

import dataclasses
from pathlib import Path

from fnqlora.data import column_templates, prompts
from fnqlora.data.images.processor import Processor
from fnqlora.data.messages import Chat, turn
from fnqlora.data.rows import IMAGE_MARK, BadRow
from fnqlora.io.export import chat_template
from fnqlora.io.load.tokenizer import load_tokenizer
from fnqlora.runs.export_check.failure import mismatch
from fnqlora.runs.trained import Trained

_QUESTION = "Where is my order, number 12 345?"


def check_prompt(folder: Path, trained: Trained) -> tuple[str, list[int]] | None:
    """A bare question must get the tokens that generate gives it. Returns the prompt, unless generate has none."""
    served = load_tokenizer(folder)
    if not trained.chat:
        if served(_QUESTION)["input_ids"] != trained.tokenizer(_QUESTION)["input_ids"]:
            raise mismatch("The exported tokenizer splits text differently from the run's.")
        return _QUESTION, trained.prompter().of_text(_QUESTION)

    question = filled = _QUESTION
    if (template := chat_template.prompt_template(trained.notes)) is not None:
        template = template.replace(IMAGE_MARK, "") if trained.sees else template
        filled = _QUESTION.join(column_templates.split(template)[0])
        question = _QUESTION if len(column_templates.placeholders(template)) == 1 else filled
        filled = prompts.user_turn(question, template)
    # Where no text has just the tokens that stood before a reply, the generation prompt is the nearest.
    prompters = trained.prompter(), dataclasses.replace(trained, notes=trained.notes | {"sampled": True}).prompter()
    try:
        expected = [prompter.of_chat(Chat([turn("user", filled)])) for prompter in prompters]
    except BadRow:
        return None
    text = served.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, tokenize=False
    )
    if (tokens := served(text, add_special_tokens=False)["input_ids"]) not in expected:
        raise mismatch("The exported chat template or tokenizer does not give the run's prompts.")
    return text, tokens


def has_the_image_settings(folder: Path, trained: Trained) -> bool:
    """Whether the folder's processor, given no keywords, treats images as the run did."""
    ours, theirs = trained.prompter().processor, Processor(load_tokenizer(folder), {})
    return all(ours.extent_of(size) == theirs.extent_of(size) for size in ((640, 480), (2400, 600)))
