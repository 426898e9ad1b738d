"""Self-contained HTML pages: one for a run, and one for a sweep."""

from collections.abc import Callable, Iterable, Sequence
from operator import methodcaller
from typing import Any

from fnqlora import settings
from fnqlora.runs import charts, class_report, metrics, page
from fnqlora.runs.page import paragraph, table
from fnqlora.runs.record import Record
from fnqlora.runs.run import Run
from fnqlora.runs.scores import Scores


def write_run(
    run: Run, record: Record, defaults: dict[str, Any], answers: Sequence[Sequence[Any]],
    by_class: dict[str, Any] | None, thumbnails: Callable[[int], list[bytes]],
) -> None:  # fmt: skip
    """Each of `answers` is a held-out prompt, the data's reply, the model's, and its reasoning.

    `thumbnails` are those of an item of the training set.
    """
    rows, scores = metrics.read(run.path), run.scores()
    of_metrics = {f"Held-out {name}": methodcaller("get", f"eval_{name}") for name in record.metrics}
    further = {
        name: chart for name, chart in charts.of_aux(rows).items() if name.removeprefix("eval_") not in record.metrics
    }
    ranking = next(iter(of_metrics), "Held-out loss")
    sections = [paragraph(_summary(record, rows, scores))]
    sections += [charts.draw({"": rows}, of_metrics | charts.USUAL | further, {ranking: scores.best()})]
    whose = "the final adapter" if record.adapter_step is None else f"step {record.adapter_step}"
    sections += class_report.sections(by_class, whose) if by_class else ()
    if answers:
        header = ["Prompt", "In the data", f"From {whose}", *["Its reasoning"] * any(row[3] for row in answers)]
        sections += ["<h2>Held-out answers</h2>", table(header, (row[: len(header)] for row in answers))]
    if samples := metrics.read(run.path, metrics.SAMPLES):
        steps = samples[0]["step"], samples[len(samples) // 2]["step"], samples[-1]["step"]
        samples = [row for row in samples if row["step"] in steps]
        shown_once = {row["step"]: row for row in reversed(samples) if "item" in row}
        for row in shown_once.values():
            row["prompt"] = page.Illustrated(row["prompt"], thumbnails(row["item"]))
        said, title = ("Episode", "episodes") if "episode" in samples[0] else ("Reply", "replies")
        header = ["Step", "Prompt", said, *["Reward"] * ("grpo" in record.fixed)]
        shown = ([row[name] for name in ("step", "prompt", "reply", "reward")][: len(header)] for row in samples)
        sections += [f"<h2>Sampled {title}</h2>", table(header, shown)]

    def named(name: str) -> str:
        return run.console.spell(f"`{name}`").strip("`")

    values, usual = settings.flatten(record.settings), settings.flatten(defaults)
    changed = [(named(name), value, usual.get(name)) for name, value in values.items() if value != usual.get(name)]
    every = [(named(name), value) for name, value in values.items() if value not in (None, [])]
    sections += ["<h2>Settings that differ from the defaults</h2>"]
    sections += [table(["Setting", "Value", "Default"], changed) if changed else "<p>None.</p>"]
    sections += ["<details><summary>All settings</summary>", table(["Setting", "Value"], every), "</details>"]
    sections += ["<h2>Chosen for this machine</h2>", table([], record.chosen.items())]
    page.write(run.report, sections)


def write_sweep(sweep: Run, ranking: Sequence[tuple[str, str]], headline: str, remarks: Sequence[str]) -> None:
    """`ranking` pairs each run's folder name with its result."""
    runs = {name: metrics.read(sweep.path / name) for name, _ in ranking}
    trained = "reward" if any("reward" in row for rows in runs.values() for row in rows) else "loss"
    curves: charts.Charts = {trained.title(): methodcaller("get", trained)}
    curves[f"Held-out {headline}"] = methodcaller("get", f"eval_{headline}")
    sections = [table(["Run", f"Held-out {headline}"], ranking), paragraph(remarks), charts.draw(runs, curves, {})]
    page.write(sweep.report, sections)


def _summary(record: Record, rows: list[metrics.Row], scores: Scores) -> Iterable[str]:
    steps, name = [row for row in rows if "tokens" in row], scores.headline
    yield f"{record.settings['model']}, {len(steps):,} of {record.steps:,} steps."
    if record.settings["random_weights"]:
        yield "RANDOM WEIGHTS: a dry run."
    if record.finished and len(steps) < record.steps:
        out_of_patience = scores.is_out_of_patience(record.settings.get("patience"))
        cause = f"the held-out {name} had ceased to improve" if out_of_patience else "a callback asked"
        yield f"It stopped early, as {cause}."
    if len(rewards := [row["reward"] for row in steps if row.get("reward") is not None]) > 1:
        yield f"The reward went from {rewards[0]:.4f} to {rewards[-1]:.4f}."
    if (best := scores.best()) is not None:
        if len(scores.rows) > 1:
            first, last = scores.value(min(scores.rows)), scores.value(max(scores.rows))
            yield f"Held-out {name} went from {first:.4f} to {last:.4f}."
        yield f"The best held-out {name} was {scores.value(best):.4f}, at step {best}."
    if steps:
        tokens, seconds = (sum(row[name] for row in steps) for name in ("tokens", "seconds"))
        yield f"{tokens:,} tokens at {tokens / seconds:,.0f} a second."
