"""Draws small charts with four trends: a folder with labels.csv to train on, and a folder of others to label.

python examples/draw_charts.py charts
"""

import csv
from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

TRENDS = {"rising": lambda x: x, "falling": lambda x: 1 - x, "peak": lambda x: 1 - abs(2 * x - 1)}
TRENDS["dip"] = lambda x: abs(2 * x - 1)


def draw(path: Path, trend: str, random: np.random.Generator) -> None:
    x = np.linspace(0, 1, random.integers(7, 14))
    y = random.uniform(5, 500) * (0.3 + TRENDS[trend](x) + random.normal(0, 0.06, len(x)))
    figure = Figure((4, 3), dpi=96)
    axes = figure.subplots()
    style = random.choice([axes.bar, axes.plot, axes.scatter, axes.fill_between])
    style(2010 + np.arange(len(x)), y, color=random.uniform(0, 0.8, 3))
    figure.savefig(path)


def main(folder: Path, /, labelled: int = 80, new: int = 12, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    rows = []
    for part, count in ("pictures", labelled), ("new", new):
        (folder / part).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            name, trend = f"{part}/{number:03}.png", list(TRENDS)[number % len(TRENDS)]
            draw(folder / name, trend, random)
            rows += [(name, trend)] if part == "pictures" else []
    with (folder / "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("picture", "trend"), *rows])


if __name__ == "__main__":
    tyro.cli(main)
