"""What a run tells its user: what it chose, and how it ended."""

import math

from fnqlora.console import format_bytes
from fnqlora.planner import advice
from fnqlora.planner.plan import Plan
from fnqlora.runs import checkpoint
from fnqlora.train.job import Job


def announce(job: Job, plan: Plan) -> None:
    run, model, config = job.run, plan.model, job.config
    items = "prompts" if job.dataset.holds_prompts else "pairs" if job.dataset.holds_pairs else "examples"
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
    run, scores = job.run, job.run.scores()
    if step < job.steps:
        cause = "`patience` ran out" if scores.is_out_of_patience(job.config.patience) else "a callback asked"
        run.console.say(f"Stopped early at step {step}, as {cause}.")
    if (best := scores.best()) is not None and not math.isnan(scores.value(best)):
        use = "" if best == step else " fnqlora eval, generate and export take it with --step best."
        if (saved := run.read()) and saved.adapter_step == best != step:
            use = " The adapter is that step's. fnqlora eval, generate and export take the last with --step last."
        use = use if best == run.best_checkpoint(scores) else " It has no checkpoint."
        run.console.show(f"The best held-out {scores.headline} was {scores.value(best):.4f}, at step {best}.{use}")
    run.console.say(f"The adapter is in {run.adapter}" + f", and a report in {run.report}" * run.report.is_file())
