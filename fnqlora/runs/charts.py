"""Curves of metrics, as SVG."""

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping
from operator import methodcaller
from typing import Any

import numpy as np

from fnqlora.runs.metrics import OWN, Row

Charts = dict[str, Callable[[Row], float | None]]  # by title: a row's value, if it has one
USUAL: Charts = {
    "Loss": lambda row: row.get("loss"),
    "Held-out loss": lambda row: row.get("eval_loss"),
    "Learning rate": lambda row: row.get("lr"),
    "Gradient norm": lambda row: row.get("grad_norm"),
    "Tokens a second": lambda row: row["tokens"] / row["seconds"] if "tokens" in row else None,
    "Peak memory (GiB)": lambda row: row["peak_memory_bytes"] / 2**30 if "tokens" in row else None,
}
_FROM_ZERO = list(USUAL)[2:]
_POINTS = 1000  # a longer curve is averaged down to this many
_DRAWN = ("loss", "eval_loss", "lr", "grad_norm", "tokens", "target_tokens", "skipped")


def of_aux(rows: list[Row]) -> Charts:
    """One for each further value that the loss gave."""
    names = dict.fromkeys(name for row in reversed(rows) for name in row if name not in (*OWN, *_DRAWN))
    ordered = sorted(names, key=lambda name: (name.removeprefix("eval_"), name.startswith("eval_")))
    return {name: methodcaller("get", name) for name in ordered}


def draw(runs: Mapping[str, list[Row]], charts: Charts, best: Mapping[str, int | None]) -> str:
    """`best` has the step to mark, by a chart's title."""
    columns = min(3, len(charts))
    rows = -(-len(charts) // columns)
    with _figure(12, 3.2 * rows + (len(runs) > 1)) as figure:
        for number, (title, value) in enumerate(charts.items(), 1):
            axes = figure.add_subplot(rows, columns, number)
            for name, run_rows in runs.items():
                _plot(axes, name, np.array([(row["step"], y) for row in run_rows if (y := value(row)) is not None]))
            _finish(axes, title)
            if (step := best.get(title)) is not None:
                axes.axvline(step, color="grey", linestyle=":")
                axes.set_title(f"best at step {step}", loc="right", color="grey", fontsize="medium")
        if len(runs) > 1:
            figure.axes[-1].legend(frameon=False)
        return _svg(figure)


def coverage(points: list[dict[str, float]]) -> str:
    """Accuracy against the share of rows that are answered. Some points are marked with their least confidence."""
    with _figure(6, 3.4) as figure:
        axes = figure.add_subplot()
        shares = [(100 * point["coverage"], 100 * point["accuracy"]) for point in points]
        axes.plot(*zip(*shares, strict=True), marker="o", markersize=4)
        for point, place in list(zip(points, shares, strict=True))[2:-4:4]:
            axes.annotate(f"\u2265 {point['confidence']:.3g}", place, (4, 6), textcoords="offset points", color="grey")
        axes.set(xlabel="rows answered, %", ylabel="accuracy on those, %", xlim=(0, 103))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        return _svg(figure)


@contextlib.contextmanager
def _figure(width: float, height: float) -> Iterator[Any]:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"svg.fonttype": "none", "text.parse_math": False}):
        yield Figure(figsize=(width, height), layout="constrained")


def _svg(figure: Any) -> str:
    svg = io.StringIO()
    figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return svg.getvalue()[svg.getvalue().index("<svg") :]


def _plot(axes: Any, label: str, points: np.ndarray) -> None:
    if len(points):
        means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))])
        axes.plot(*means.T, label=label, marker="o" if len(points) < 15 else None, markersize=4)


def _finish(axes: Any, title: str) -> None:
    if not axes.lines:
        axes.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=axes.transAxes)
    elif title in _FROM_ZERO:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.set_title(title, loc="left")
    axes.set_xlabel("step")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
