"""A task that needs a tool, for examples/warehouse.yaml. No stock can be guessed: each episode draws its own."""

import random
import re

ITEMS = ["bolts", "lamps", "chairs", "cables", "boxes", "gloves", "ropes", "buckets", "hammers", "nails", "tiles"]


class Warehouse:
    def reset(self, **kwargs):
        self.counts = {item: random.randint(10, 99) for item in ITEMS}
        self.item = random.choice(ITEMS)
        return f"How many {self.item} are in stock?"

    def stock(self, item: str) -> int:
        """Count an item in the warehouse.

        Args:
            item: Its name.
        """
        return self.counts[item]

def right(completions, environments):
    return [float(re.findall(r"\d+", c[-1]["content"])[-1:] == [str(e.counts[e.item])]) for c, e in zip(completions, environments)]
