"""Functions in a user's Python file, which behaves as a module that was imported."""

import asyncio
import functools
import importlib
import importlib.machinery
import importlib.util
import itertools
import sys
import threading
import traceback
import types
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from fnqlora import checksums
from fnqlora.errors import UserError


def functions(
    path: Path, names: list[str], argument: str, accepts: Callable[[Any], bool] = callable
) -> list[tuple[Any, str]]:
    """Each with what tells it from others."""
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UserError(f"`{argument}` names {path}, which cannot be read: {error.strerror}. Check the path.") from None
    digest = checksums.of_bytes([source])
    try:
        module = _import(path.resolve(), source, digest)
    except (Exception, SystemExit) as error:
        raise UserError(f"`{argument}` names {path}, which fails to load:\n{trace(error)}") from error
    for name in names:
        if not accepts(getattr(module, name, None)):
            defined = [n for n, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
            raise UserError(
                f"{path} defines no function {name!r} for `{argument}`. It has: {', '.join(defined) or 'none'}."
            )
    return [(getattr(module, name), f"{name} in a file with SHA-256 {digest}") for name in names]


def wait_for(awaitable: Awaitable[Any], seconds: float | None = None) -> Any:
    """On the one loop of the process, to which the user's locks and connections stay bound.

    It is cancelled `seconds` after it has begun.
    """

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            async with asyncio.timeout(seconds):
                return await awaitable, None
        except (Exception, SystemExit, KeyboardInterrupt) as error:  # The last two would end the loop.
            return None, error

    result, error = asyncio.run_coroutine_threadsafe(outcome(), _event_loop()).result()
    if error:
        raise error
    return result


def is_a_library_s(function: types.FunctionType) -> bool:
    file = function.__code__.co_filename
    package = (function.__module__ or "").partition(".")[0]
    return (package in ("fnqlora", *sys.stdlib_module_names) and package != "__main__") or "-packages" in file


def trace(error: BaseException) -> str:
    """From the first frame that is the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith("fnqlora."):
        frames = frames.tb_next
    lines = traceback.format_exception(type(error), error, frames, chain=False)
    return "".join(lines[bool(frames) :]).rstrip()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """On a thread of its own, since a notebook's already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user's coroutines", daemon=True).start()
    return loop


def _import(path: Path, source: bytes, digest: str) -> types.ModuleType:
    """Under its own name, so that pickle, other processes, relative imports and its neighbours find it."""
    packages = list(itertools.takewhile(lambda folder: (folder / "__init__.py").exists(), path.parents))
    root = str((packages[-1] if packages else path).parent)
    name = ".".join([*(package.name for package in reversed(packages)), path.stem])
    sys.path.insert(0, root)  # While it loads, its neighbours come before installed modules, and afterwards behind.
    importlib.invalidate_caches()
    try:
        if not _is_free(name, path):
            name = f"{path.stem.replace('.', '_')}_{digest[:8]}"
        elif packages:
            importlib.import_module(name.rpartition(".")[0])
        if (known := sys.modules.get(name)) and vars(known).get("__digest__", digest) == digest and _is_of(known, path):
            return known
        return _run(name, path, source, digest)
    finally:
        sys.path.remove(root)
        sys.path += [folder for folder in dict.fromkeys((root, str(path.parent))) if folder not in sys.path]


def _is_free(name: str, path: Path) -> bool:
    """It is not if a library has that name, as it has for random.py or datasets.py."""
    top = name.partition(".")[0]
    if (known := sys.modules.get(top)) is not None:
        folder = Path(getattr(known, "__file__", None) or "/-/-").resolve().parent
        return "__digest__" in vars(known) or _is_of(known, path) or (top != name and path.is_relative_to(folder))
    others = importlib.machinery.PathFinder.find_spec(top, sys.path[1:])
    installed = bool(others and others.origin and "-packages" in others.origin)
    return "." not in path.stem and not installed and top not in sys.stdlib_module_names


def _is_of(module: types.ModuleType, path: Path) -> bool:
    return Path(getattr(module, "__file__", None) or "").resolve() == path


def _run(name: str, path: Path, source: bytes, digest: str) -> types.ModuleType:
    spec = importlib.util.spec_from_loader(name, importlib.machinery.SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    vars(module)["__digest__"] = digest
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))  # the very bytes that are checksummed
    except BaseException:
        del sys.modules[name]
        raise
    return module
