"""Self-contained HTML pages: one for a run, and one for a sweep."""

import html
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fnqlora.io import files
from fnqlora.run import metrics
from fnqlora.run.config import as_flags
from fnqlora.run.record import Record

NAME = "report.html"
_POINTS = 1000  # a longer curve is averaged down to this many
_CHARTS = {
    "Loss": lambda row: row.get("loss"),
    "Held-out loss": lambda row: row.get("eval_loss"),
    "Learning rate": lambda row: row.get("lr"),
    "Gradient norm": lambda row: row.get("grad_norm"),
    "Tokens a second": lambda row: row["tokens"] / row["seconds"] if "tokens" in row else None,
    "Peak memory (GiB)": lambda row: row["peak_memory_bytes"] / 2**30 if "tokens" in row else None,
}
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
svg { width: 100%; height: auto } table { border-collapse: collapse }
td, th { text-align: left; padding: .15rem 1.5rem .15rem 0; border-bottom: 1px solid #e4e4e4; overflow-wrap: anywhere }
"""


def write_run(folder: Path, record: Record) -> None:
    rows = metrics.read(folder)
    steps = [row for row in rows if "tokens" in row]
    held_out = [row["eval_loss"] for row in rows if row.get("eval_loss") is not None]
    summary = [f"{record.settings['model']}, {len(steps):,} of {record.steps:,} steps."]
    summary += ["RANDOM WEIGHTS: a dry run."] if record.settings["random_weights"] else []
    summary += [f"Held-out loss went from {held_out[0]:.4f} to {held_out[-1]:.4f}."] if held_out else []
    if steps:
        tokens, seconds = (sum(row[name] for row in steps) for name in ("tokens", "seconds"))
        summary.append(f"{tokens:,} tokens at {tokens / seconds:,.0f} a second.")
    sections = [
        f"<p>{html.escape(' '.join(summary))}</p>",
        _figure({"": rows}, list(_CHARTS)),
        "<h2>Chosen for this machine</h2>" + _table(as_flags(record.chosen, "").items()),
        "<h2>Settings</h2>" + _table((k, v) for k, v in as_flags(record.settings).items() if v not in (None, [], ())),
    ]
    _write(folder, sections)


def write_sweep(folder: Path, ranking: Sequence[tuple[str, str]]) -> None:
    """`ranking` pairs each run's folder name with its result."""
    runs = {name: metrics.read(folder / name) for name, _ in ranking}
    _write(folder, [_table([("Run", "Held-out loss"), *ranking]), _figure(runs, ["Loss", "Held-out loss"])])


def _write(folder: Path, sections: list[str]) -> None:
    title = html.escape(folder.resolve().name)
    head = f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title><style>{_STYLE}</style>'
    files.write_text(folder / NAME, "\n".join([head, f"<h1>{title}</h1>", *sections, "</html>\n"]))


def _table(rows: Iterable[tuple[str, Any]]) -> str:
    def text(value: Any) -> str:
        return html.escape(" ".join(map(str, value)) if isinstance(value, list | tuple) else str(value))

    return "<table>" + "".join(f"<tr><th>{text(k)}<td>{text(v)}" for k, v in rows) + "</table>"


def _figure(runs: dict[str, list[metrics.Row]], titles: list[str]) -> str:
    import matplotlib
    import numpy as np
    from matplotlib.figure import Figure

    columns = min(3, len(titles))
    figure = Figure(figsize=(12, 3.2 * len(titles) // columns + (len(runs) > 1)), layout="constrained")
    for axes, title in zip(figure.subplots(len(titles) // columns, columns).flat, titles, strict=True):
        for name, rows in runs.items():
            points = np.array([(row["step"], y) for row in rows if (y := _CHARTS[title](row)) is not None])
            if len(points):
                means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))])
                axes.plot(*means.T, label=name, marker="o" if len(points) < 15 else None, markersize=4)
        if not axes.lines:
            axes.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=axes.transAxes)
        elif "loss" not in title.lower():
            axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
        axes.set_title(title, loc="left")
        axes.set_xlabel("step")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    if len(runs) > 1:
        figure.axes[-1].legend(frameon=False)
    svg = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]
