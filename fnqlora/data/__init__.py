"""Files -> conversations -> tokens and masks -> the examples of step n."""

from fnqlora.data.config import DataConfig
from fnqlora.data.dataset import Dataset, Example
from fnqlora.data.loading import load
from fnqlora.data.steps import batches

__all__ = ["DataConfig", "Dataset", "Example", "batches", "load"]
