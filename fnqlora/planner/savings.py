"""What a step that has run out of memory can try, without a change to its result."""

from collections.abc import Iterator

import numpy as np

from fnqlora.planner.plan import Plan


def retreats(plan: Plan, lengths: np.ndarray) -> Iterator[tuple[str, Plan]]:
    """Ways to need less memory for examples of these lengths, each with the setting that it changes."""
    blocks = len(plan.model.skeleton.blocks)
    total, longest, ranks = int(lengths.sum()), int(lengths.max()), plan.grid.world_size
    share = longest if len(lengths) <= ranks else min(total, total // ranks + longest)  # the most that a rank gets
    rows = min(plan.micro_tokens, share)
    halved = plan.replace(micro_tokens=max(rows // 2, 1))
    divisible = rows > longest  # An example is never split.
    if divisible and halved.micro_tokens >= plan.profile.micro_tokens[-1]:
        yield "micro_tokens", halved
    if plan.model.remat < blocks:
        yield "remat", plan.replace(remat=min(blocks, plan.model.remat + -(-blocks // 4)))
    if divisible:
        yield "micro_tokens", halved
