"""Self-contained HTML pages: one for a run, and one for a sweep."""

import html
from collections.abc import Iterable, Sequence
from operator import methodcaller
from pathlib import Path
from typing import Any

from fnqlora import settings
from fnqlora.io import files
from fnqlora.runs import charts, metrics
from fnqlora.runs.record import Record
from fnqlora.runs.run import Run, best_step

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
svg { width: 100%; height: auto } table { border-collapse: collapse } details { margin-top: 1rem; cursor: pointer }
td, th { text-align: left; vertical-align: top; padding: .15rem 1.5rem .15rem 0; border-bottom: 1px solid #e4e4e4 }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 6rem; max-width: 24rem }
"""


def write_run(run: Run, record: Record, defaults: dict[str, Any], answers: Sequence[Sequence[str]]) -> None:
    """Each of `answers` is a held-out prompt, the data's reply, the model's, and its reasoning."""
    rows, losses = metrics.read(run.path), run.held_out_losses()
    figure = charts.draw({"": rows}, charts.USUAL | charts.of_aux(rows), best_step(losses))
    sections = [f"<p>{html.escape(' '.join(_summary(record, rows, losses)))}</p>", figure]
    if answers:
        whose = "the final adapter" if record.adapter_step is None else f"step {record.adapter_step}"
        header = ["Prompt", "In the data", f"From {whose}", *["Its reasoning"] * any(row[3] for row in answers)]
        sections += ["<h2>Held-out answers</h2>", _table(header, (row[: len(header)] for row in answers))]
    if samples := metrics.read(run.path, metrics.SAMPLES):
        steps = samples[0]["step"], samples[len(samples) // 2]["step"], samples[-1]["step"]
        shown = (
            [row[name] for name in ("step", "prompt", "reply", "reward")] for row in samples if row["step"] in steps
        )
        sections += ["<h2>Sampled replies</h2>", _table(["Step", "Prompt", "Reply", "Reward"], shown)]

    def named(name: str) -> str:
        return run.console.spell(f"`{name}`").strip("`")

    values, usual = settings.flatten(record.settings), settings.flatten(defaults)
    changed = [(named(name), value, usual.get(name)) for name, value in values.items() if value != usual.get(name)]
    every = [(named(name), value) for name, value in values.items() if value not in (None, [])]
    sections += ["<h2>Settings that differ from the defaults</h2>"]
    sections += [_table(["Setting", "Value", "Default"], changed) if changed else "<p>None.</p>"]
    sections += ["<details><summary>All settings</summary>", _table(["Setting", "Value"], every), "</details>"]
    sections += ["<h2>Chosen for this machine</h2>", _table([], record.chosen.items())]
    _write(run.report, sections)


def write_sweep(sweep: Run, ranking: Sequence[tuple[str, str]], headline: str) -> None:
    """`ranking` pairs each run's folder name with its result."""
    runs = {name: metrics.read(sweep.path / name) for name, _ in ranking}
    losses = {title: charts.USUAL[title] for title in ("Loss", "Held-out loss")}
    if headline != "loss":
        losses = {name: methodcaller("get", name) for name in (headline, f"eval_{headline}")}
    _write(sweep.report, [_table(["Run", f"Held-out {headline}"], ranking), charts.draw(runs, losses)])


def _summary(record: Record, rows: list[metrics.Row], losses: dict[int, float]) -> Iterable[str]:
    steps = [row for row in rows if "tokens" in row]
    yield f"{record.settings['model']}, {len(steps):,} of {record.steps:,} steps."
    if record.settings["random_weights"]:
        yield "RANDOM WEIGHTS: a dry run."
    if record.finished and len(steps) < record.steps:
        yield "It stopped early, as the held-out loss had ceased to fall."
    if len(rewards := [row["reward"] for row in steps if row.get("reward") is not None]) > 1:
        yield f"The reward went from {rewards[0]:.4f} to {rewards[-1]:.4f}."
    if (best := best_step(losses)) is not None:
        if len(losses) > 1:
            yield f"Held-out loss went from {losses[min(losses)]:.4f} to {losses[max(losses)]:.4f}."
        yield f"The best held-out loss was {losses[best]:.4f}, at step {best}."
    if steps:
        tokens, seconds = (sum(row[name] for row in steps) for name in ("tokens", "seconds"))
        yield f"{tokens:,} tokens at {tokens / seconds:,.0f} a second."


def _write(path: Path, sections: list[str]) -> None:
    title = html.escape(path.resolve().parent.name)
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    files.write_text(path, "\n".join([head, f"<h1>{title}</h1>", *sections, "</html>\n"]))


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def text(value: Any) -> str:
        return "\n".join(map(text, value)) if isinstance(value, list) else "" if value is None else str(value)

    cells = ("<tr>" + "".join(f"<td>{html.escape(text(value))}" for value in row) for row in rows)
    return "<table><tr>" + "".join(f"<th>{name}" for name in header) + "".join(cells) + "</table>"
