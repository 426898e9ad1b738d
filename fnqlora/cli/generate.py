"""`fnqlora generate`."""

from fnqlora.cli import asking, predict, values
from fnqlora.cli.flags.inference import GenerateFlags
from fnqlora.cli.startup import CONSOLE
from fnqlora.core import generation
from fnqlora.core.checks import check_length
from fnqlora.errors import UserError
from fnqlora.evaluate.answers import ReplyFormat
from fnqlora.evaluate.labels import Label
from fnqlora.evaluate.policy import Policy
from fnqlora.models.vision.image import Image, Input


def main(flags: GenerateFlags) -> None:
    trained = values.trained(flags)
    if flags.data.processor_kwargs is not None:
        trained = trained.with_processor_kwargs(flags.data.processor_kwargs)
    if flags.system and not trained.chat:
        raise UserError("This model is prompted without a chat template. Leave --system out.")
    if flags.compare and trained.lora is None:
        raise UserError(f"--compare needs an adapter, and {flags.run} is a bare model. Leave it out.")
    prompter, sampling, room = trained.prompter(flags.system), asking.sampling(flags), asking.room(flags, trained)
    if flags.data.path:
        predict.main(flags, trained, prompter, sampling, room)
        return

    images: tuple[Image, ...] = ()
    if trained.chat or flags.image:
        prompt, images = asking.prompt(trained, prompter, [asking.user_turn(trained, flags.prompt or "", flags.image)])
    elif not (prompt := prompter.of_text(flags.prompt or "")):
        raise UserError("--prompt is empty. Pass some text for the model to continue.")
    replies = ReplyFormat.of(trained.model, trained.tokenizer, trained.chat)
    labels = asking.choices(flags.choices, trained, replies) if flags.choices else None
    check_length(trained.model, len(prompt) + (labels.room if labels else 0), "Shorten --prompt.")
    schema = asking.schema(flags.json_schema, replies, trained.model.vocab_size) if flags.json_schema else None

    model, base = trained.open_base()
    for title, lora in [("Base", None), ("Adapter", trained.lora)] if flags.compare else [("", trained.lora)]:
        policy = Policy(model, base.read(CONSOLE), lora)
        CONSOLE.write(title and f"--- {title}\n")
        if labels:
            labels.choose(policy, [Input(prompt, images)], _show_label)
            continue
        constraint = schema(prompt) if schema else None
        stream = asking.Stream(replies, prompt, trained.notes.get("tools"))
        request = generation.Request(0, prompt, room, constraint, images=images)
        generation.decode(*policy[:3], [request], sampling, replies.stop, stream)
        if constraint and (constraint.fault or stream.is_cut_off):
            cause = constraint.fault or f"it was cut off at `max_new_tokens={room}`. Raise that, or bound the schema"
            raise UserError(f"That reply does not fit the schema: {cause}.")


def _show_label(label: Label) -> None:
    CONSOLE.show(label.text)
    CONSOLE.write_aside(f"confidence {label.confidence:.3f}\n")
