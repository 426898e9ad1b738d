"""The base's processor, for an adapter or a merged model, with the settings that it was trained under."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnqlora.io import files


def write(folder: Path, source: Path, keywords: Mapping[str, Any]) -> None:
    """The chat template is the tokenizer's, in a file of its own."""
    for file in source.glob("*processor_config.json"):
        document = without_remote_code(files.read_json(file))
        document.pop("chat_template", None)
        section = document if file.name == "preprocessor_config.json" else document.get("image_processor")
        if isinstance(section, dict):
            section.update(keywords)
        (folder / file.name).write_text(json.dumps(document, indent=2) + "\n")


def without_remote_code(value: Any) -> Any:
    """`auto_map` names files that are not copied. The model was run with transformers' own code."""
    if not isinstance(value, dict):
        return value
    return {name: without_remote_code(item) for name, item in value.items() if name != "auto_map"}
