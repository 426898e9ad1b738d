"""What a run tells its user: what it chose, and how it ended."""

import math

from fnqlora.console import format_bytes
from fnqlora.planner import advice
from fnqlora.planner.plan import Plan
from fnqlora.runs import checkpoint
from fnqlora.runs.run import best_step
from fnqlora.train.job import Job


def announce(job: Job, plan: Plan) -> None:
    run, model, config, items = job.run, plan.model, job.config, job.objective.reads or "examples"
    run.console.say(
        repr(model),
        f"{job.steps:,} steps of {config.batch_size} {items} into {run.path}: {plan.grid}",
        f"  micro-batches of up to {plan.micro_tokens:,} tokens, remat {model.remat} of "
        f"{len(model.skeleton.blocks)} blocks, compile {'on' if model.compile else 'off'}, shared prefixes "
        f"{'on' if plan.share_prefixes else 'off'}, predicted peak {format_bytes(plan.peak_bytes)}"
        + (f", and {advice.host_memory(plan)}" if plan.offloads else ""),
    )
    if model.unties:
        run.console.warn(
            "The head and the embedding are tied, and the adapter makes them differ, so it cannot be merged "
            "into one tied weight. fnqlora export unties them; PEFT's own merge would be wrong."
        )
    if (config.memory_gb or plan.on_gpu) and not plan.fits:
        resumed = bool(checkpoint.steps(run.checkpoints))
        cure = advice.find(plan, pin=resumed, keep_result=resumed)
        run.console.warn(f"This run may not fit in {advice.room(plan)}. {cure}")


def conclude(job: Job, step: int) -> None:
    """A `headline` other than the loss is its negative."""
    run, losses, headline = job.run, job.run.held_out_losses(), job.objective.headline
    if (best := best_step(losses)) is not None and losses[best] < math.inf:
        if step < job.steps:
            run.console.say(f"Stopped early at step {step}, as `patience` ran out.")
        use = "" if best == step else " fnqlora eval, generate and export take it with --step best."
        if (saved := run.read()) and saved.adapter_step == best:
            use = " The adapter is that step's. fnqlora eval, generate and export take the last with --step last."
        use = use if best == run.best_checkpoint(losses) else " It has no checkpoint."
        value = losses[best] if headline == "loss" else 0 - losses[best]
        run.console.say(f"The best held-out {headline} was {value:.4f}, at step {best}.{use}")
    run.console.say(f"The adapter is in {run.adapter}" + f", and a report in {run.report}" * run.report.is_file())
