"""`fnqlora sweep`: ordinary runs, one after another, over one base and one pass of tokenising."""

import dataclasses
import itertools
import math
from pathlib import Path

from fnqlora import settings
from fnqlora.cli import train
from fnqlora.cli.flags.training import RECORDS, SWEPT, SweepFlags, TrainFlags
from fnqlora.errors import UserError
from fnqlora.runs import record, report
from fnqlora.runs.run import Run
from fnqlora.train import inputs, resuming
from fnqlora.train.job import Job
from fnqlora.train.observers.stopping import Diverged
from fnqlora.train.running import run_job


def main(flags: SweepFlags) -> None:
    if not flags.data.holds_out:
        raise UserError("A sweep ranks runs by held-out loss. Pass --data.eval-fraction or --data.eval-path.")
    combinations = _combinations(flags)
    sweep, device = train.open_folder(flags, f"{Path(flags.model).name}-sweep")
    runs = {name: Run(sweep.path / name, sweep.console, ranks=sweep.ranks) for name in combinations}
    with sweep.claim(flags.resume, RECORDS["sweep"]), train.saying_how_to_resume("sweep", sweep, more_to_do=True):
        # All share the layout of the one that needs the most memory.
        largest = max(combinations.values(), key=lambda run_flags: (run_flags.lora.rank, run_flags.lora.dropout))
        prepared = train.prepare(largest, sweep, device, next(iter(runs.values())).read())

        def job_of(name: str) -> Job:
            with_folder = dataclasses.replace(combinations[name], resume=True, out=str(runs[name].path))
            if (saved := runs[name].read()) and saved.finished:  # What is new may be for the other runs.
                with_folder = dataclasses.replace(with_folder, given=())
            return train.job(with_folder, runs[name], prepared)

        for job in map(job_of, runs):  # Any of them is refused before anything is trained or written.
            inputs.check_settings(job, resuming.check_same(job.run, resuming.fixed_values(job), job.request.settings))
        if sweep.ranks.is_main:
            stored = record.Record(flags.to_json(), {}, {"ranks": sweep.ranks.size}, 0, chat=False)
            record.write(sweep.path / RECORDS["sweep"], stored)

        for number, name in enumerate(runs, 1):
            sweep.console.say("", f"Run {number} of {len(runs)}: {name}")
            try:
                run_job(job_of(name))
            except Diverged as error:
                sweep.console.warn(str(error))
        if sweep.ranks.is_main:
            _rank(sweep, runs, bool(flags.patience), prepared.objective.headline)


def _combinations(flags: SweepFlags) -> dict[str, TrainFlags]:
    """Each run's flags, by the name of its folder."""
    axes = {name: dict.fromkeys(getattr(flags, axis)) for axis, name in SWEPT.items() if getattr(flags, axis)}
    if not axes:
        raise UserError("There is nothing to sweep. Pass lists such as --lrs 1e-4 3e-4 or --ranks 4 16.")
    runs, common = {}, TrainFlags(**settings.fields_of(flags, TrainFlags))
    for chosen in itertools.product(*axes.values()):
        run_flags, parts = dataclasses.replace(common, given=(*flags.given, *axes)), []
        for dotted, value in zip(axes, chosen, strict=True):
            section, name = dotted.split(".")
            changed = dataclasses.replace(getattr(run_flags, section), **{name: value})
            run_flags = dataclasses.replace(run_flags, **{section: changed})
            parts.append(f"{name}{value}")
        runs["-".join(parts)] = run_flags
    return runs


def _rank(sweep: Run, runs: dict[str, Run], by_best: bool, headline: str) -> None:
    """By each run's last held-out loss. But with patience, by its best, since a run may end past that."""

    def final_loss(run: Run) -> float:
        saved, losses = run.read(), run.held_out_losses()
        if not (saved and saved.finished and losses):
            return math.inf
        return min(losses.values()) if by_best else losses[max(losses)]

    results = sorted((final_loss(run), name) for name, run in runs.items())
    sign = 1 if headline == "loss" else -1
    ranking = [(name, f"{sign * loss + 0:.4f}" if loss < math.inf else "diverged") for loss, name in results]
    report.write_sweep(sweep, ranking, headline)
    sweep.console.show(
        "",
        f"Held-out {headline}{' at --step best' * by_best}, the best first:",
        *(f"  {loss:>9}  {runs[name].path}" for name, loss in ranking),
    )
    sweep.console.show(f"Their curves are in {sweep.report}")
