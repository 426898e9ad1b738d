"""SmolVLM-256M on drawn charts, beside TRL on the same images and settings, and at ten times as many images.

python benchmarks/vision.py speed
python benchmarks/vision.py memory
"""

import csv
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Literal

import harness
import tyro

from fnqlora.data.steps import step_items
from fnqlora.io.load import hub

MODEL, QUESTION, EPOCHS = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is the trend?", 5


def main(
    what: Literal["speed", "memory"], /, images: int = 32, batch: int = 8, tiles: bool = False,
    peer: tuple[str, str, int] | None = None,
):  # fmt: skip
    """
    Args:
        images: in an epoch.
        batch: examples in a step.
        tiles: split each image into 13 tiles, as the processor does by default. Otherwise it is one.
        peer: TRL's dtype, base (dense or nf4) and micro-batch. By default heats choose them.
    """
    with tempfile.TemporaryDirectory() as name:
        setup = Setup(Path(name), images, batch, json.dumps({"do_image_splitting": tiles}))
        harness.report(speed(setup, peer) if what == "speed" else memory(setup), None)


class Setup:
    def __init__(self, scratch, images, batch, keywords):
        self.scratch, self.images, self.batch, self.keywords = scratch, images, batch, keywords
        self.model = hub.folder(MODEL, weights=True)
        os.environ["FNQLORA_CACHE"] = str(scratch / "cache")

    def draw(self, count, seed=0):
        folder, script = self.scratch / f"charts-{count}", Path(__file__).parents[1] / "examples" / "draw_charts.py"
        command = sys.executable, script, folder, "--labelled", count, "--new", 0, "--seed", seed
        subprocess.run(list(map(str, command)), check=True)
        return folder / "labels.csv"

    def ours(self, table, steps):
        """Its first turn is the encoding."""
        data = "--data.path", table, "--data.prompt", QUESTION, "--data.completion", "{trend}"
        flags = "--model", self.model, *data, "--data.processor-kwargs", self.keywords, "--batch-size", self.batch
        return harness.ours(*flags, "--device", "cpu", steps=steps, scratch=self.scratch)

    def theirs(self, table, steps, *choice):
        with table.open(newline="") as file:
            rows = [
                {
                    "image": str(table.parent / row["picture"]),
                    "prompt": [{"role": "user", "content": QUESTION}],
                    "completion": [{"role": "assistant", "content": row["trend"]}],
                }
                for row in csv.DictReader(file)
            ]
        in_order = [[rows[i] for i in step_items(len(rows), self.batch, 0, step)] for step in range(steps + 1)]
        (path := self.scratch / "steps.json").write_text(json.dumps(in_order))
        return harness.Trainer("with_trl_vision", self.model, path, self.keywords, *choice)


def speed(setup, peer):
    table, an_epoch = setup.draw(setup.images), setup.images // setup.batch
    peer = peer or heats(setup, table)
    theirs, ours = setup.theirs(table, EPOCHS * an_epoch, *peer), setup.ours(table, EPOCHS * an_epoch)
    ours.step()
    for _ in range(EPOCHS * an_epoch):
        theirs.step()
        ours.step()
    results = {}
    for name, trainer, before in ("fnqlora", ours, 1), ("TRL, {}, {}, batch {}".format(*peer), theirs, 0):
        trainer.stop()
        results[name] = {
            "start s": trainer.startup,
            "encoding s": sum(trainer.seconds[:before], 0.0),
            "first epoch s": sum(trainer.seconds[: before + an_epoch]),
            "five epochs s": sum(trainer.seconds),
            "peak GiB": trainer.peak_bytes / 2**30,
            "first loss": trainer.losses[before],
        }
    own, other = results.values()
    return results | {"ratio": {name: other[name] / own[name] for name in ("first epoch s", "five epochs s")}}


def heats(setup, table):
    seconds = {}
    for choice in itertools.product(
        harness.cpu_dtypes()[:1], ("dense", "nf4"), sorted({1, setup.batch // 2, setup.batch})
    ):
        trainer = setup.theirs(table, 2, *choice)
        for _ in range(2):
            trainer.step()
        trainer.stop()
        seconds[choice] = trainer.seconds[-1]
        print(f"TRL {choice}: {seconds[choice]:.1f} s", file=sys.stderr)
    return min(seconds, key=seconds.get)


def memory(setup):
    """The same number of steps, which is one epoch of the larger set."""
    results, steps = {}, 10 * setup.images // setup.batch
    for count in setup.images, 10 * setup.images:
        trainer = setup.ours(setup.draw(count, seed=count), steps)
        for _ in range(1 + steps):
            trainer.step()
        trainer.stop()
        results[f"{count} images"] = {"encoding s": trainer.seconds[0], "peak GiB": trainer.peak_bytes / 2**30}
    return results


if __name__ == "__main__":
    tyro.cli(main)
