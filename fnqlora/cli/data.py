"""`fnqlora data`: what will be learned, shown without loading any weights."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import rich.console
from rich.text import Text

from fnqlora.cli import values
from fnqlora.cli.flags.training import ShowDataFlags
from fnqlora.cli.startup import CONSOLE, start
from fnqlora.console import printable
from fnqlora.data import Dataset, Example, marked
from fnqlora.data.images import showing
from fnqlora.data.report import counted, of_held_out, summary
from fnqlora.io.export import predictions

BINS, BAR = 10, 40
SHOWN = 1200  # characters of one stretch of a sample
SIDES = ("chosen", "rejected")


def main(flags: ShowDataFlags) -> None:
    start()
    tokenizer = values.model_tokenizer(flags)
    objective = values.objective(flags)
    train, held_out = values.training_data(flags, tokenizer, objective, CONSOLE)
    show_data(train, held_out, tokenizer, samples=flags.samples, dump=flags.dump)
    if objective.agent and objective.agent.schemas:
        CONSOLE.show("", "Each prompt will also list these tools:", json.dumps(objective.agent.schemas, indent=2))


def show_data(train: Dataset, held_out: Dataset | None, tokenizer: Any, *, samples: int, dump: Path | None) -> None:
    console = rich.console.Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    split = held_out if held_out is not None and held_out.store is train.store else None
    CONSOLE.say(*summary(train), *of_held_out(train, held_out), "", *_histogram(train.lengths))

    for index in np.linspace(0, len(train) - 1, min(samples, len(train))).round().astype(int):
        item, images = train[index], train.images(index)
        for side, example in zip(SIDES if len(item) == 2 else [""], item, strict=True):
            side = ("bad", "good")[int(train.extras[marked.COLUMN][index])] if train.stats.marked else side
            title = f"Example {index + 1} {side}".strip()
            counts = f"{counted(len(example.mask), 'token')}, {counted(example.mask.sum(), 'target')}"
            console.print(f"\n{title}: {counts}, shown between [[ and ]]", style="bold")
            for image in images:
                console.print(printable(f"{image.tokens:,} image tokens for {image.picture.name}"))
            console.print(_highlighted(example, images, tokenizer))
    if dump is not None:
        CONSOLE.show(f"\nWrote {counted(_dump(train, split, Path(dump)), 'example')} to {dump}")


def _histogram(lengths: np.ndarray) -> list[str]:
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // BINS + 1
    counts = np.bincount((lengths - low) // width)
    lines = [f"Lengths in tokens: shortest {low:,}, median {np.median(lengths):,.0f}, longest {high:,}"]
    for index, number in enumerate(counts):
        first, bar = low + index * width, "#" * int(np.ceil(BAR * number / counts.max()))
        lines.append(f"{first:>7,} to {min(first + width - 1, high):<7,} {bar:<{BAR}} {number:,}")
    return lines


def _highlighted(example: Example, images: Sequence[Any], tokenizer: Any) -> Text:
    text, end, before = Text(), 0, ""
    for target, run in itertools.groupby(example.mask):
        end += len(list(run))
        # Decoded from the start each time: on its own, a stretch can lose its leading space.
        so_far = tokenizer.decode(example.input_ids[:end].tolist(), clean_up_tokenization_spaces=False)
        piece, before = printable(showing.shortened(so_far[len(before) :], images, tokenizer)), so_far
        if len(piece) > SHOWN:
            piece = f"{piece[: SHOWN // 2]} (... {len(piece) - SHOWN:,} characters ...) {piece[-SHOWN // 2 :]}"
        text.append(f"[[{piece}]]" if target else piece, style="bold green" if target else "dim")
    return text


def _dump(train: Dataset, split: Dataset | None, path: Path) -> int:
    """Writes the examples in file order, those that `split` holds out among them."""
    views = [train] if split is None else [train, split]
    order = sorted((at, side, i) for side, view in enumerate(views) for i, at in enumerate(view.positions))
    marks = [view.extras[marked.COLUMN] for view in views if train.stats.marked]
    with predictions.whole_file(path) as file:
        for _, held, index in order:
            for side, row in zip(SIDES, views[held].token_rows(index), strict=False):
                row |= {"side": side} if train.holds_pairs else {}
                row |= {marked.COLUMN: bool(marks[held][index])} if train.stats.marked else {}
                row |= {"held_out": bool(held)} if split is not None else {}
                print(json.dumps(row), file=file)
    return len(order) * len(train[0])
