"""Counts the chat templates in TRL's package for which the loss masks are right.

    python benchmarks/chat_templates.py

Each template runs on a byte-level tokenizer that has its control tokens. `{% generation %}` markers are
taken out first, so that the masks are always derived. The checks share no code with the derivation:

- The tokens are those of `apply_chat_template`. An end token may follow where the template writes none.
- Each reply is in one stretch of targets, which ends in a control token. No other turn's text is in any.
- Where the template has markers, or has a `_training` twin with markers that writes the same text, the
  targets are those of transformers' own mask, apart from white space at their ends.
"""

import itertools
import re
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from fnqlora.data import DataConfig, load, prompts
from fnqlora.data.messages import Chat, turn
from fnqlora.errors import UserError

MARKERS = re.compile(r"(\{%-?)\s*(end)?generation\s*(-?%\})")
CONTROL = re.compile(r"<[|\uff5c][^\s<>'\"{}]+>|<[a-z_]+\|>|</?(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
ROLE_TOKENS = ["<|user|>", "<|assistant|>", "<|system|>", "</assistant>"]  # that the pattern cannot find

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "A city"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Rain", "parameters": SCHEMA}}]
CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "Oslo"}},
}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


EXCHANGES = turns(("user", "Ask one"), ("assistant", "Reply one"), ("user", "Ask two"), ("assistant", "Reply two"))
CASES = {
    "one exchange": {"messages": EXCHANGES[:2]},
    "two exchanges": {"messages": EXCHANGES},
    "system turn": {"messages": turns(("system", "Rules here")) + EXCHANGES},
    "tool call": {
        "tools": TOOLS,
        "messages": [
            EXCHANGES[0],
            {"role": "assistant", "content": "", "tool_calls": [CALL]},
            {"role": "tool", "content": "Result here", "name": "forecast", "tool_call_id": CALL["id"]},
            EXCHANGES[1],
        ],
    },
}


def byte_tokenizer(source):
    vocabulary = {byte: index for index, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({*CONTROL.findall(source), *ROLE_TOKENS}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def stretches(tokenizer, ids, mask):
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([int(token) for token, _ in run]).strip() for target, run in runs if target]


def check(source, reference, row):
    """The verdict on one conversation, and a detail."""
    tokenizer = byte_tokenizer(source)
    tokenizer.chat_template = MARKERS.sub(lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source)
    try:
        data = load([row], tokenizer, DataConfig(max_length=20_000))
    except UserError as error:
        return "refused", str(error)
    ((ids, mask),) = data[0]
    ours = stretches(tokenizer, ids, mask)

    def transformers(template, **options):
        if "strftime_now" in template:  # the same fixed date
            template = data.template.removesuffix(tokenizer.chat_template) + template
        parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in row["messages"]]
        return tokenizer.apply_chat_template(
            parts if "parted" in data.template else row["messages"],
            tools=row.get("tools"),
            chat_template=template,
            return_dict=True,
            **options,
        )

    expected = transformers(source)["input_ids"]
    if expected not in (ids.tolist(), ids.tolist()[:-1]):
        return "wrong", "the tokens differ"
    replies = [m["content"] or "Oslo" for m in row["messages"] if m["role"] == "assistant"]
    others = [m["content"] for m in row["messages"] if m["role"] != "assistant"]
    ends = tuple(tokenizer.get_added_vocab())
    if len(ours) != len(replies) or any(
        reply not in target or not target.endswith(ends) or any(text in target for text in others)
        for reply, target in zip(replies, ours, strict=True)
    ):
        return "wrong", ours
    if MARKERS.search(reference):
        marked = transformers(reference, return_assistant_tokens_mask=True)
        if marked["input_ids"] == ids.tolist():
            theirs = stretches(tokenizer, marked["input_ids"], marked["assistant_masks"])
            return ("right, equal to the markers", "") if ours == theirs else ("differs", f"{ours} | {theirs}")
    return "right", ""


def check_inference(source):
    """With the markers left in: whether generation starts where the targets do, and stops at their end token."""
    tokenizer = byte_tokenizer(source)
    tokenizer.chat_template = source
    try:
        ((ids, mask),) = load([CASES["one exchange"]], tokenizer)[0]
    except UserError:
        return "refused"
    prompt = prompts.Prompter(tokenizer, as_trained=True).of_chat(Chat([turn("user", "Ask one")]))
    stops = prompts.end_of_turn(tokenizer)
    starts = prompt == ids[: len(prompt)].tolist() and mask[len(prompt)]
    reply = tokenizer.decode(list(itertools.takewhile(lambda token: token not in stops, ids[len(prompt) :])))
    ends = set(stops) & set(ids[mask]) & set(tokenizer.get_added_vocab().values()) and "Reply one" in reply
    return "right" if starts and ends else "wrong"


def main():
    paths = sorted((Path(find_spec("trl").origin).parent / "chat_templates").glob("*.jinja"))
    counts = {case: Counter() for case in CASES}
    for path in paths:
        twin = path.with_stem(f"{path.stem}_training")
        source, reference = path.read_text(), (twin if twin.exists() else path).read_text()
        for case, row in CASES.items():
            verdict, detail = check(source, reference, row)
            counts[case][verdict] += 1
            if detail:
                print(f"{path.stem}, {case}: {verdict}: {detail}")
    print(f"\n{len(paths)} templates")
    for case, verdicts in counts.items():
        print(f"{case}: {dict(sorted(verdicts.items()))}")
    inference = {path.stem: check_inference(path.read_text()) for path in paths}
    print(
        f"inference: {dict(Counter(inference.values()))}", *(name for name in inference if inference[name] != "right")
    )


if __name__ == "__main__":
    main()
