"""Pure functions: the forward pass, losses, optimizers, the step, generation, trees, keys and batches."""

from fnqlora.core import optim as optim
from fnqlora.core import tree as tree
