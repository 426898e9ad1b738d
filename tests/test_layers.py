import ast

import fnqlora as fq
from tests.helpers import ROOT

ORDER = ["cli", "run", "testing", "io", "data", "sharding", "core", "models", "ops", "compat", "console", "errors"]
ONLY_IN = {"orbax": "io/orbax_worker.py", "torch.distributed.fsdp": "sharding/units.py"}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    for path in (ROOT / "fnqlora").rglob("*.py"):
        name = path.relative_to(ROOT / "fnqlora").as_posix()
        layer = name.split("/")[0].removesuffix(".py")
        for module in imports(path) if layer in ORDER else ():
            if module.startswith("fnqlora."):
                assert ORDER.index(module.split(".")[1]) >= ORDER.index(layer), f"{name} imports {module}"
            assert all(name == home for library, home in ONLY_IN.items() if module.startswith(library))


def test_every_public_name_resolves_and_is_in_the_manual():
    manual = (ROOT / "docs" / "python.md").read_text()
    for module in fq, fq.optim, fq.tree, fq.data, fq.testing:
        for name in module.__all__:
            assert getattr(module, name) is not None and name in manual, name
