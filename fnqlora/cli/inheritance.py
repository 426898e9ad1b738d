"""What a run takes from the one that `--lora.init-from` names, unless it is told otherwise."""

from pathlib import Path
from typing import Any

from fnqlora.io import files
from fnqlora.runs import record

_TEMPLATE = "chat_template.jinja"


def of_the_run(start: Path) -> dict[str, Any]:
    """The base as it was stored and multiplied, and the seed, so that what was trained on is not held out now."""
    if saved := record.of(start):
        found = {"model": saved.settings["model"], "revision": saved.revision, "seed": saved.settings["seed"]}
    elif (start / "adapter_config.json").exists():
        config = files.read_json(start / "adapter_config.json")
        found = {"model": config.get("base_model_name_or_path"), "revision": config.get("revision")}
    else:
        return {}
    notes = record.notes_of(start)
    found |= {name: notes.get(name) for name in ("quantize", "matmul")}
    return {name: value for name, value in found.items() if isinstance(value, str | int) and value}


def of_the_data(start: Path) -> list[dict[str, Any]]:
    """Settings to try in turn. The last has no template over columns, as the new rows may have a shape of their own."""
    notes = record.notes_of(start)
    trained_with = notes.get("data", {})
    common = {"ignore": trained_with.get("ignore", [])}
    saved = [folder / _TEMPLATE for folder in (start / "adapter", start / "tokenizer", start)]
    if notes.get("chat", True) and (template := next(filter(Path.exists, saved), None)):
        common["template"] = str(template)
    common |= {name: trained_with[name] for name in ("image", "processor_kwargs") if trained_with.get(name)}
    if (prompt := trained_with.get("prompt")) is None:
        return [common]
    asked = common | {"prompt": prompt}
    return [asked | {"completion": trained_with.get("completion")}, asked, common]
