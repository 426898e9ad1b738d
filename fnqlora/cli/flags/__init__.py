"""Each command's flags. They are apart from the commands, so that help and a mistyped flag do not wait for torch."""

from fnqlora.cli.flags.check import CheckFlags
from fnqlora.cli.flags.export import ExportFlags
from fnqlora.cli.flags.inference import ChatFlags, EvalFlags, GenerateFlags, ServeFlags
from fnqlora.cli.flags.plan import PlanFlags
from fnqlora.cli.flags.quantize import QuantizeFlags
from fnqlora.cli.flags.training import ShowDataFlags, SweepFlags, TrainFlags

COMMANDS: dict[str, type] = {  # Each has a module of its name, whose `main` takes these.
    "train": TrainFlags,
    "data": ShowDataFlags,
    "plan": PlanFlags,
    "quantize": QuantizeFlags,
    "eval": EvalFlags,
    "generate": GenerateFlags,
    "chat": ChatFlags,
    "serve": ServeFlags,
    "export": ExportFlags,
    "sweep": SweepFlags,
    "check": CheckFlags,
}
