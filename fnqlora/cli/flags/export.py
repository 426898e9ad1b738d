"""The flags of export."""

import dataclasses
from pathlib import Path
from typing import Literal

from fnqlora.cli.flags.inference import RunFlags
from fnqlora.cli.flags.training import Dtype
from fnqlora.errors import UserError

GGUF_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportFlags(RunFlags):
    """Write a run's adapter in PEFT's format, or merged into its base: as a Hugging Face model, or as GGUF."""

    to: Path
    """A new folder."""
    format: Literal["peft", "merged", "gguf"] = "peft"
    """The adapter alone, a whole model, or one for llama.cpp and Ollama."""
    base: Literal["original", "dequantized"] | None = None
    """What to merge into: the unquantised weights, or their quantised values. The default is what training had."""
    original: str | None = None
    """If the base is a quantised checkpoint, the unquantised model to merge into. It implies --base original."""
    dtype: Dtype = "auto"
    """Of the merged weights. The default is the base's own."""
    gguf_type: Literal["f16", "bf16", "f32", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None = None
    """The default is f16, or the type of --dtype. Those below q8_0 also need llama-quantize."""
    llama_cpp: Path | None = None
    """A folder that holds llama.cpp's converter and programs, if they are not on the PATH."""

    def __post_init__(self) -> None:
        if self.format == "peft" and (self.base, self.original, self.dtype) != (None, None, "auto"):
            raise UserError("--base, --original and --dtype apply to a merged model. Pass --format merged.")
        if self.format != "gguf" and (self.gguf_type or self.llama_cpp):
            raise UserError("--gguf-type and --llama-cpp apply to GGUF. Pass --format gguf.")
        if self.original and self.base == "dequantized":
            raise UserError("--original and --base dequantized name different weights to merge into. Keep one.")
        if self.dtype != "auto" and self.gguf_type in GGUF_FLOATS and GGUF_FLOATS[self.gguf_type] != self.dtype:
            raise UserError("--dtype and --gguf-type name different dtypes. Keep one.")
