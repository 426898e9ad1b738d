"""`fnqlora sweep`: ordinary runs, one after another, over one base and one pass of tokenising."""

import dataclasses
import math
from pathlib import Path

from fnqlora import settings
from fnqlora.cli import train
from fnqlora.cli.flags.training import RECORDS, SweepFlags, TrainFlags
from fnqlora.errors import UserError
from fnqlora.runs import record, report, sweeps
from fnqlora.runs.run import Run
from fnqlora.train import inputs, resuming
from fnqlora.train.job import Job
from fnqlora.train.observers.stopping import Diverged
from fnqlora.train.running import run_job


def main(flags: SweepFlags) -> None:
    if not flags.data.holds_out:
        raise UserError("A sweep ranks runs on held-out rows. Pass --data.eval-fraction or --data.eval-path.")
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
            _rank(sweep, flags)


def _combinations(flags: SweepFlags) -> dict[str, TrainFlags]:
    """Each run's flags, by the name of its folder."""
    if not any(getattr(flags, axis) for axis in sweeps.AXES):
        raise UserError("There is nothing to sweep. Pass lists such as --lrs 1e-4 3e-4 or --ranks 4 16.")
    runs, common = {}, TrainFlags(**settings.fields_of(flags, TrainFlags))
    for folder, point in sweeps.grid(vars(flags)).items():
        runs[folder] = dataclasses.replace(common, given=(*flags.given, *point))
        for section, changes in settings.nest(point).items():
            changed = dataclasses.replace(getattr(common, section), **changes)
            runs[folder] = dataclasses.replace(runs[folder], **{section: changed})
    return runs


def _rank(sweep: Run, flags: SweepFlags) -> None:
    results = sweeps.ranking(sweep.path, vars(flags))
    headline = Run(sweep.path / results[0].name).scores().headline
    ranking = [(name, "diverged" if math.isnan(value) else f"{value + 0:.4f}") for name, value, _ in results]
    edges = (
        [] if results[0].step is None else list(map(sweep.console.spell, sweeps.edges(vars(flags), results[0].name)))
    )
    report.write_sweep(sweep, ranking, headline, edges)
    sweep.console.show(
        "",
        f"Held-out {headline}{' at --step best' * sweeps.is_by_best(vars(flags))}, the best first:",
        *(f"  {value:>9}  {sweep.path / name}" for name, value in ranking),
        *edges,
        f"Their curves are in {sweep.report}. To eval, generate, chat, serve and export, {sweep.path} means the first.",
    )
