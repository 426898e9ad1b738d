"""What a GPU can do, and launching our Triton kernels on it."""

import functools
import importlib
import os
import shlex
from typing import Any

import torch

from fnqlora import checksums, devices, folders
from fnqlora.errors import first_line
from fnqlora.ops.backend import KernelError

capability = functools.cache(devices.capability)


def has_flash_attention() -> bool:
    return torch.backends.cuda.is_flash_attention_available() or not torch.cuda.is_available()


def launch(kernel: str, function: str, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `function`, such as "rowwise.norm" of `kernels/`, for the back end's `kernel`. It begins with a tensor."""
    if args[0].is_meta or not all(grid):
        return
    try:
        with torch.cuda.device(args[0].device):
            triton_function(function)[grid](*args, **options)
    except Exception as error:  # Triton's own, its compilers' and the driver's are of many types.
        if devices.is_out_of_memory(error):
            raise
        raise KernelError(kernel, getattr(error, "error_message", None) or first_line(error)) from error


@functools.cache
def triton_function(name: str) -> Any:
    wrap_compiler()
    module, function = name.split(".")
    return getattr(importlib.import_module(f"fnqlora.ops.cuda.kernels.{module}"), function)


def wrap_compiler() -> None:
    """Triton takes all of CC for the name of one program, so a command with arguments is put into a script."""
    if len(words := shlex.split(os.environ.get("CC", ""))) > 1:
        script = folders.user_cache() / "kernels" / f"cc-{checksums.of_json(words)}"
        if not os.access(script, os.X_OK):
            script.parent.mkdir(parents=True, exist_ok=True)
            script.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            script.chmod(0o755)
        os.environ["CC"] = str(script)


def tiles(size: int, tile: int) -> int:
    return -(-size // tile)


def next_power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
