"""`fnqlora serve`."""

import dataclasses
import os
from pathlib import Path

from fnqlora.cli import values
from fnqlora.cli.flags.inference import ServeFlags
from fnqlora.cli.parsing import with_the_winner
from fnqlora.cli.startup import CONSOLE
from fnqlora.errors import UserError
from fnqlora.runs.trained import Trained
from fnqlora.serve import address, app, process
from fnqlora.serve.scheduler import Scheduler
from fnqlora.serve.served import Served


def main(flags: ServeFlags) -> None:
    with address.bound(flags.host, flags.port) as listener:
        opened = [(trained, *trained.open_base()) for trained in _over_one_base(flags)]
        runs = [dataclasses.replace(trained, model=model) for trained, model, _ in opened]
        for run in runs[1:]:
            _refuse_another_base(runs[0], run)
        runs = [
            dataclasses.replace(run, model=dataclasses.replace(run.model, tower=runs[0].model.tower)) for run in runs
        ]
        served = [
            Served(name, run, flags.system, 1 / len(runs)) for name, run in zip(_names(flags.runs), runs, strict=True)
        ]
        models = dict(zip(map(str, flags.runs), served, strict=True)) | {each.name: each for each in served}
        scheduler = Scheduler(served, opened[0][2].read(CONSOLE), CONSOLE)

        def ready() -> None:
            key = f"Clients need the key in {address.KEY}." if address.key() else "It needs no key."
            names = ", ".join(each.name for each in served)
            CONSOLE.show(f"Serving {names} at {address.url(listener)}", f"{key} Ctrl-C stops it.")

        process.run(app.create(models, scheduler, address.key(), flags.max_requests), scheduler, listener, ready)


def _over_one_base(flags: ServeFlags) -> list[Trained]:
    """A bare model beside runs is their base, as they have it."""
    each = [with_the_winner(flags.of_one(run)) for run in flags.runs]
    found = list(map(values.trained, each))
    if first := next((trained.model for trained in found if trained.lora is not None), None):
        alike = {"quantize": first.quantize, "dtype": str(first.dtype).removeprefix("torch.")}
        bare = [i for i, trained in enumerate(found) if trained.lora is None]
        for i in bare:
            found[i] = values.trained(dataclasses.replace(each[i], **alike))  # type: ignore[arg-type]
    return found


def _refuse_another_base(first: Trained, other: Trained) -> None:
    both = f"{first.run.path} and {other.run.path}"
    if first.model.fingerprint != other.model.fingerprint:
        bases = f"{first.model.name} and {other.model.name}"
        raise UserError(f"{both} have different bases, {bases}. Start a server for each.")
    for name in "quantize", "dtype":
        if len(found := {str(getattr(each.model, name)).removeprefix("torch.") for each in (first, other)}) > 1:
            raise UserError(
                f"{both} have their base in {' and '.join(sorted(found))}. Start a server for each, or pass "
                f"`{name}` to serve both in one way."
            )


def _names(runs: tuple[Path, ...]) -> list[str]:
    """Each folder's own name, with as few of its parents as tell it from the others. A hub id stays whole."""
    paths = [Path(os.path.abspath(run)) if run.exists() else run for run in runs]
    if len(set(paths)) < len(paths):
        raise UserError("A run is named twice. Name it once.")

    def name(path: Path) -> str:
        if not path.is_absolute():
            return str(path)
        counts = range(1 + (path.name == "adapter"), len(path.parts))
        unique = (n for n in counts if all(other.parts[-n:] != path.parts[-n:] for other in paths if other != path))
        return "/".join(path.parts[-next(unique, len(path.parts) - 1) :])

    return list(map(name, paths))
