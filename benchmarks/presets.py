"""The planner's predictions for the presets on 80 GiB GPUs, at rank 8 with examples of 2,048 tokens."""

import harness

from fnqlora.cli.flags.plan import PlanFlags
from fnqlora.cli.plan import summarise
from fnqlora.io.load.presets import PRESETS
from fnqlora.sharding.spec import Placement

LEAN = {"remat": "all", "micro_tokens": 2048, "offload": ("activations", "embedding")}

results = {}
for name, devices in [*((name, 1) for name in PRESETS), ("llama3.1-70b", 8)]:
    common = {"model": name, "device": "cuda", "devices": devices, "batch_size": 8 * devices, "memory_gb": 80}
    common["placement"] = Placement(shard=devices)
    default, lean = summarise(PlanFlags(**common)), summarise(PlanFlags(**common, **LEAN))
    results[f"`{name}`" + f" sharded over {devices} GPUs" * (devices > 1)] = {
        "parameters": f"{default['parameters']:,}",
        "base GiB": default["memory_bytes"]["base"] / 2**30,
        "micro-tokens": default["micro_tokens"],
        "remat": default["remat"],
        "peak GiB": default["peak_bytes"] / 2**30,
        "lean peak GiB": lean["peak_bytes"] / 2**30,
    }
harness.report(results, None)
