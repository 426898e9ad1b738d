"""Reading an export back, to compare it with the model that was trained. It needs none of the training data."""

from fnqlora.runs.export_check.adapter import check_adapter
from fnqlora.runs.export_check.merged import Agreement, check_merged
from fnqlora.runs.export_check.prompt import check_prompt, has_the_image_settings

__all__ = ["Agreement", "check_adapter", "check_merged", "check_prompt", "has_the_image_settings"]
