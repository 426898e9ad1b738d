"""Rows to examples: renders them, tokenises in batches, masks, and applies the length rule."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from fnqlora.data import records
from fnqlora.data.cache import Entry, hash_of
from fnqlora.data.config import DataConfig
from fnqlora.data.dataset import Example, KeptRow
from fnqlora.data.images import marks, pictures, placing
from fnqlora.data.images.processor import Processed, Processor, check_placeholders
from fnqlora.data.images.stored import Watched
from fnqlora.data.messages import Chat
from fnqlora.data.rendering import Renderer
from fnqlora.data.rows import BadColumn, BadRow, ColumnName, Passage
from fnqlora.data.shapes import Content, Kind, Pair, Prompt, TokenIds, chats_of
from fnqlora.data.sources import DataSource
from fnqlora.data.spans import Rendered
from fnqlora.data.stats import Stats, Where, count
from fnqlora.data.template import Template, settle, with_defaults
from fnqlora.errors import UserError
from fnqlora.models.vision.image import Image, within

BATCH_ROWS, BATCH_CHARACTERS = 512, 1 << 19
_MAX_NAMED = 50  # unused fields, whose names may be data themselves

Item = tuple[Example, ...]
Pending = tuple[Where, records.ParsedRow, list[Rendered], Sequence[Processed]]


def over_the_context(tokens: int) -> str:
    return f"over the model's context of {tokens:,} tokens"


class Encoder:
    """One pass over the sources. `stats` is complete when `items` is exhausted."""

    def __init__(
        self, template: Template, processor: Processor, config: DataConfig, kind: Kind, keep_rows: bool
    ) -> None:
        self.template, self.vocabulary, self.config = template, template.vocabulary, config
        self.kind, self.keep_rows = kind, keep_rows
        self.stats, self._processor = Stats(marked=kind == "marked examples"), processor
        self._has_met_an_image = False
        self._skipped = ""  # the reason under which bad rows are counted
        self._document: list[int] = []  # the tokens of plain text that are in no window yet
        context = self.vocabulary.context
        self._limit = config.max_length or context or math.inf
        self._window = config.window(context)
        self._cuts = config.max_length is not None and config.overlong == "cut"
        self._over = f"over `max_length={config.max_length}`" if config.max_length else over_the_context(context or 0)

    @cached_property
    def _renderer(self) -> Renderer:
        template = settle(with_defaults(self.template, self.config.keywords))
        self.stats.template, self.stats.template_source = template.name, template.source
        return Renderer(template)

    def items(self, sources: list[DataSource]) -> Iterator[Entry | Watched]:
        self.stats.sources = [source.name for source in sources]
        batch: list[Pending] = []
        size = 0
        for index, source in enumerate(sources):
            for pending in self._read(index, source):
                if isinstance(pending, Watched):
                    yield pending
                    continue
                batch.append(pending)
                _, (_, record, *_), rendered, images = pending
                size += sum(BATCH_CHARACTERS for image in images if image.picture.path is None)
                size += len(record.ids) if isinstance(record, TokenIds) else sum(len(r.text) for r in rendered)
                if len(batch) >= BATCH_ROWS or size >= BATCH_CHARACTERS:
                    yield from self._tokenise(batch)
                    batch, size = [], 0
        yield from self._tokenise(batch)

    def _read(self, index: int, source: DataSource) -> Iterator[Pending | Watched]:
        def note(text: str) -> None:
            count(self.stats.file_notes, text, Where(index, ""))

        where, has_headers = None, False
        for place, row in records.read(
            source, self.config, self.kind, note, self.vocabulary.decode, self._processor.exists
        ):
            where = Where(index, place)
            self.stats.rows += 1
            try:
                if isinstance(row, BadRow):
                    raise row
                self.stats.rows -= isinstance(row.record, Passage) and not row.record.last
                self.stats.shapes += [row.shape] * (row.shape not in self.stats.shapes)
                if not has_headers:
                    has_headers = True
                    self.stats.headers += [[name, name.written] for name in row.columns if isinstance(name, ColumnName)]
                self._count_fields(row, where)
                if reason := row.dropped or _reason_without_targets(row.record, self.kind):
                    count(self.stats.dropped, reason, where)
                else:
                    shown = marks.pictures_of(row.record)
                    yield from (Watched.of(picture.path) for picture in shown if picture.path)
                    images = self._measure(row.record, shown)
                    yield where, row, self._with_images(row.record, self._render(row.record, where), images), images
            except BadRow as fault:
                if isinstance(fault, BadColumn):
                    raise UserError(f"{source.name}, {place}: {fault}") from None
                if not self.config.skip_bad_rows:
                    is_news = self.stats.rows > 1 and "skip_bad_rows" not in str(fault)
                    hint = " (`skip_bad_rows` skips and counts such rows.)" if is_news else ""
                    raise UserError(f"{source.name}, {place}: {fault}{hint}") from None
                self._skipped = self._skipped or f"bad input, such as: {fault}"
                count(self.stats.dropped, self._skipped, where)
        if where is None:
            raise UserError(f"{source.name} is empty: it holds no rows.")

    def _count_fields(self, row: records.ParsedRow, where: Where) -> None:
        stats = self.stats
        stats.ignored += [name for name in row.ignored if name not in stats.ignored]
        stats.image_columns += [name for name in row.image_columns if name not in stats.image_columns]
        for name in row.unused:
            count(stats.unused, name if name in stats.unused or len(stats.unused) < _MAX_NAMED else "...", where)
        for column, fault in row.unless_read.items():
            first = next((key for key in stats.unless_read if key.startswith(f"{column}\n")), f"{column}\n{fault}")
            count(stats.unless_read, first, where)

    def _render(self, record: Content, where: Where) -> list[Rendered]:
        if isinstance(record, TokenIds):
            if outside := [token for token in record.ids if not 0 <= token < self.vocabulary.size]:
                fault = f"holds {outside[0]}, but the tokenizer has {self.vocabulary.size:,} tokens"
                raise BadRow(f"field 'input_ids' {fault}. Tokenise with this model's tokenizer.")
            return []
        if isinstance(record, Passage):
            eos = self.vocabulary.named["eos_token"]
            ended = record.last and record.text.rstrip().endswith(eos)  # or white space would hide that it has its EOS
            rendered, texts = [Rendered(record.text.rstrip() if ended else record.text, [], [])], [record.text]
        else:
            as_prompt = isinstance(record, Prompt)
            rendered = [each for chat in chats_of(record) for each in self._render_chat(chat, as_prompt)]
            texts = self._texts_without_markup(record)
        notes = {note: None for each in rendered for note in each.notes}
        if any(map(self.vocabulary.control.search, texts)):
            notes["the text holds a control token, which the model reads as that token"] = None
        for note in notes:
            count(self.stats.noted, note, where)
        return rendered

    def _measure(self, record: Content, shown: Sequence[pictures.Picture]) -> list[Processed]:
        self._has_met_an_image |= bool(shown)
        may_see = self._processor.exists and not self.config.as_in_format_2
        if may_see and marks.has_a_bare_mark(record, anywhere=self._has_met_an_image):
            raise BadRow(marks.BARE)
        return list(map(self._processor.measure, shown))

    def _with_images(self, record: Content, rendered: list[Rendered], images: Sequence[Processed]) -> list[Rendered]:
        if not images:
            return rendered
        if isinstance(record, TokenIds):
            check_placeholders(np.array(record.ids), images)
        in_stages = isinstance(record, Chat) and len(rendered) > 1
        expanded = [self._processor.expand(each, images, may_end_early=in_stages) for each in rendered]
        for encoding in self.vocabulary.encode([each.text for each in expanded[-1:]]):
            check_placeholders(ids := np.array(encoding.ids), within(ids, images) or images if in_stages else images)
        return expanded

    def _texts_without_markup(self, record: Content) -> list[str]:
        texts = records.texts(record)
        has_any = any(map(self.vocabulary.control.search, texts)) and not self.config.as_in_format_2
        return [] if has_any and self._renderer.written_out.describes(chats_of(record)[0]) else texts

    def _render_chat(self, chat: Chat, as_prompt: bool) -> list[Rendered]:
        first = chat.turns[0].message
        tools = json.dumps(chat.tools, default=str) if chat.tools else ""
        self.stats.narrow_common(first["content"] if first["role"] == "system" else "", tools)
        self.stats.placing = placing.narrowed(self.stats.placing, placing.of(chat))
        renderer, every_token = self._renderer.with_keywords(chat.keywords), self.config.train_on_all
        if self.config.as_in_format_2:
            return [Rendered(renderer.as_it_is(chat), [], []) if as_prompt else renderer.whole(chat, every_token)]
        return [Rendered(renderer.prompt(chat), [], [])] if as_prompt else renderer.examples(chat, every_token)

    def _tokenise(self, batch: list[Pending]) -> Iterator[Entry]:
        encodings = iter(self.vocabulary.encode([each.text for _, _, rendered, _ in batch for each in rendered]))
        for where, parsed, rendered, images in batch:
            record = parsed.record
            columns = pictures.without_content(parsed.columns) if images and self.keep_rows else parsed.columns
            row = _kept(record, columns, where) if self.keep_rows else None
            if isinstance(record, Passage):
                windows = self._windows(next(encodings).ids, record.last)
                yield from (Entry(window, parsed.extras, row) for window in windows)
                continue
            if isinstance(record, TokenIds):
                mask = np.array(record.mask, bool) | self.config.train_on_all
                examples, key = [Example(np.array(record.ids, np.int32), mask)], None
            else:
                examples = [self._masked(next(encodings), each) for each in rendered]
                key = _key([*parsed.content, *(image.digest for image in images)])
            for ids, mask in examples if images else ():
                mask[ids == images[0].token] = False
            for number, group in enumerate([examples] if isinstance(record, Pair) else [[each] for each in examples]):
                shown = within(group[0].input_ids, images)
                item = self._fit_prompt(group, where) if isinstance(record, Prompt) else self._fit(group, shown, where)
                if item:
                    kept = row and self._with_whole(row, record, images, number, group[0], item[0])
                    yield Entry(item, parsed.extras, kept, key, images[: len(shown)])

    def _with_whole(
        self, row: KeptRow, record: Content, images: Sequence[Processed], number: int, whole: Example, example: Example
    ) -> KeptRow:
        """A reference is never cut, and is told from its prompt."""
        if self.config.train_on_all and isinstance(record, Chat):
            rendered = self._renderer.with_keywords(record.keywords).examples(record)[number]
            rendered = self._processor.expand(rendered, images, may_end_early=True) if images else rendered
            whole = self._masked(self.vocabulary.encode([rendered.text])[0], rendered)
        elif len(whole.mask) == len(example.mask):
            return row
        return row._replace(whole=(whole.input_ids.tolist(), whole.mask.tolist()))

    def _fit_prompt(self, examples: list[Example], where: Where) -> Item | None:
        """Cut short, it would ask something else."""
        if len(examples[0].mask) <= self._limit:
            return tuple(examples)
        count(self.stats.dropped, self._over, where)
        return None

    def _masked(self, encoding: Any, rendered: Rendered) -> Example:
        """A token is a target when it overlaps a span."""
        ids, offsets = np.array(encoding.ids, np.int32), encoding.offsets
        mask = np.zeros(len(ids), bool)
        for span in rendered.spans:
            mask[self.vocabulary.overlapping(ids, offsets, *span)] = True
        return Example(ids, mask)

    def _fit(self, examples: list[Example], images: Sequence[Image], where: Where) -> Item | None:
        limit, over = self.config.max_length, self._over
        for example in examples:
            example.mask[:1] = False
        overlong = any(len(example.mask) > self._limit for example in examples)
        item = tuple(Example(ids[:limit], mask[:limit]) for ids, mask in examples)

        if not all(example.mask.any() for example in examples):
            reason = "no target"
        elif overlong and not self._cuts:
            reason = over
        elif overlong and len(within(item[0].input_ids, images)) < len(images):
            reason = f"{over}, and an image is never cut"
        elif overlong and not all(example.mask.any() for example in item):
            reason = f"no target within `max_length={limit}`"
        elif len(item) == 2 and np.array_equal(item[0].input_ids, item[1].input_ids):
            reason = "chosen and rejected are the same"
        else:
            if overlong:
                count(self.stats.cut, over, where)
            if len(item) == 2:
                _share_prompt(*item)
            return item
        count(self.stats.dropped, reason, where)
        return None

    def _windows(self, ids: list[int], last: bool) -> Iterator[Item]:
        """Each window opens with BOS, or else with the token before it, so every token is a target once."""
        bos, eos, limit = self.vocabulary.bos_id, self.vocabulary.eos_id, self._window
        tokens = self._document + ids
        if bos is not None and tokens[:1] != [bos]:
            tokens.insert(0, bos)
        if last and tokens[-1:] != [eos]:
            tokens.append(eos)
        start = 0
        while len(tokens) - start >= (2 if last else limit):
            window = np.array(tokens[start : start + limit], np.int32)
            window[0] = window[0] if bos is None else bos
            yield (Example(window, np.arange(len(window)) > 0),)
            start += limit - 1
        self._document = [] if last else [tokens[start] if bos is None else bos, *tokens[start + 1 :]]


def _kept(record: Content, columns: Mapping[Any, Any], where: Where) -> KeptRow:
    chat = next(iter(chats_of(record)), Chat([]))
    as_messages, reference = record[1:] if isinstance(record, Prompt) else (True, None)
    messages = [{name: value for name, value in turn.message.items() if name != "images"} for turn in chat.turns]
    named = {str(name): value for name, value in columns.items()}
    return KeptRow(messages, chat.tools, as_messages, reference, named, *where)


def _key(content: list[str]) -> int:
    """White space makes no difference."""
    return hash_of("\0".join(" ".join(text.split()) for text in content).encode())


def _reason_without_targets(record: Content, kind: Kind) -> str | None:
    if isinstance(record, TokenIds):
        return None
    if isinstance(record, Passage):
        return None if record.text.strip() else "empty text"
    for chat in chats_of(record):
        if not chat.turns:
            return "no prompt" if isinstance(record, Prompt) else "no target"
        for message, *_ in chat.turns:
            if message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message):
                return "an empty assistant turn"
        asked = [message["content"] for message, *_ in chat.turns if message["role"] == "user"]
        if not all(map(str.strip, asked[:-1] if kind == "tasks" else asked)):
            return "an empty user turn"
    return None


def _share_prompt(chosen: Example, rejected: Example) -> None:
    """Where one reply's first token merges with the prompt's last, both replies start there."""
    starts = int(chosen.mask.argmax()), int(rejected.mask.argmax())
    for example, start in zip((chosen, rejected), starts, strict=True):
        example.mask[min(starts) : start] = True
