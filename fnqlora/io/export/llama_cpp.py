"""llama.cpp's converter, quantiser and tokeniser: finding them, and running them."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from fnqlora.errors import UserError
from fnqlora.models import families

CONVERTER, QUANTIZER, TOKENIZER = "convert_hf_to_gguf.py", "llama-quantize", "llama-tokenize"
_BY_THE_CONVERTER = ("f16", "bf16", "f32", "q8_0")
_INSIDE = (".", "bin", "build/bin", "vendor/llama.cpp")  # a checkout, an installation, or llama-cpp-python's source
_CURES = {
    CONVERTER: "Run `git clone https://github.com/ggml-org/llama.cpp`, "
    "which needs no build, and pass `llama_cpp='llama.cpp'`.",
    QUANTIZER: "Run `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`, or build it in the checkout. "
    "Or pass `gguf_type='q8_0'`, which needs only the converter.",
}


class Tools(NamedTuple):
    converter: Path
    quantizer: Path | None  # None if the converter writes the type itself
    tokenizer: Path | None  # None if it is not installed
    type: str
    usage: str = ""  # the converter's


def find(folder: Path | None, type: str) -> Tools:
    """Under `folder`, or else on the PATH. Those that `type` needs must also start."""
    if folder is not None and not folder.is_dir():
        raise UserError(f"`llama_cpp` is {folder}, which is no folder. {_CURES[CONVERTER]}")
    places = [*(folder / inside for inside in _INSIDE if folder), *map(Path, filter(None, os.get_exec_path()))]
    names = [CONVERTER] if type in _BY_THE_CONVERTER else [CONVERTER, QUANTIZER]
    found = {name: _first(places, name) for name in names}
    if missing := [name for name in names if not found[name]]:
        where = f"under {folder} or on the PATH" if folder else "on the PATH"
        raise UserError(
            "\n".join(f"GGUF needs llama.cpp's {name}, which is not {where}. {_CURES[name]}" for name in missing)
        )
    tools = Tools(found[CONVERTER], found.get(QUANTIZER), _first(places, TOKENIZER), type)  # type: ignore[arg-type]
    cure = f"Use the script inside a whole checkout. {_CURES[CONVERTER]}"
    return tools._replace(usage=_run([sys.executable, tools.converter, "--help"], cure))


def convert(tools: Tools, source: Path, target: Path, name: str, config: Any) -> None:
    """From a Hugging Face folder. For the quantiser, a 16-bit file lies beside that folder for a while."""
    first = source.with_name("16-bit.gguf") if tools.quantizer else target
    options: list[Any] = ["--outfile", first, "--outtype", "auto" if tools.quantizer else tools.type]
    options.append(f"--model-name={name}")
    if families.may_have_a_draft(config) and "--no-mtp" in tools.usage:
        options.append("--no-mtp")
    cure = "A newer llama.cpp may know this architecture and tokenizer. `format='merged'` needs neither."
    _run([sys.executable, tools.converter, source, *options], cure)
    if tools.quantizer:
        _run([tools.quantizer, first, target, tools.type], "It may be older than the converter. Update it.")
    if not target.is_file():
        raise UserError(f"{tools.quantizer or tools.converter} wrote no file. Check that it is llama.cpp's own.")


def tokenize(program: Path, model: Path, text: str, add_bos: bool) -> list[int]:
    """llama.cpp's ids for a text. It loads only the file's vocabulary."""
    options = ["--ids", "--no-escape", "--log-disable", *([] if add_bos else ["--no-bos"])]
    output = _run([program, "--model", model, "--stdin", *options], "It may be older than the converter.", text)
    try:
        return json.loads(output[output.rindex("[") :])
    except ValueError:
        raise UserError(f"{program} printed no token ids. Check that it is llama.cpp's own.") from None


def _first(places: list[Path], name: str) -> Path | None:
    return next(((place / name).resolve() for place in places if os.path.isfile(place / name)), None)


def _run(command: list[str | Path], cure: str, text: str = "") -> str:
    program = command[command[0] == sys.executable]
    try:
        result = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UserError(f"{program} cannot be started: {error.strerror}.") from error
    if result.returncode:
        last = "\n".join(f"  {line[:300]}" for line in (result.stderr or result.stdout).strip().splitlines()[-3:])
        raise UserError(f"{program} failed:\n{last}\n{cure}")
    return result.stdout
