import ast
import inspect
import re
import typing

import fnqlora as fq
from fnqlora.cli.flags import training
from fnqlora.ops import formats
from tests.helpers import ROOT

ORDER = ["cli", "serve", "train", "evaluate", "runs", "quantizer", "planner", "testing", "io", "data", "sharding"]
ORDER += ["core", "models", "ops", "compat", "devices", "user_code", "console", "settings", "checksums", "folders"]
ORDER += ["errors"]
OF_OTHER_PROGRAMS = "io/adapters/card.py", "io/export/llama_cpp.py"  # whose flags these name
ONLY_IN = {"orbax": "runs/orbax_worker.py", "torch.distributed.fsdp": "sharding/units.py"}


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


def sources(*excluded):
    """Each file's name and nodes, but for those whose names start with one of `excluded`."""
    for path in (ROOT / "fnqlora").rglob("*.py"):
        if not (name := path.relative_to(ROOT / "fnqlora").as_posix()).startswith(excluded):
            yield name, list(ast.walk(ast.parse(path.read_text())))


def test_other_libraries_private_names_are_only_in_compat():
    documented = {"_replace", "_fields", "_asdict", "_make", "_exit"}  # of named tuples, and of os
    for name, nodes in sources("compat.py"):
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
        used = {node.attr for node in attributes if ast.unparse(node.value) != "self"} - own - documented
        used |= {part for module in imports(ROOT / "fnqlora" / name) for part in module.split(".")}
        assert not [word for word in used if re.match("_[^_]", word)], name


def test_only_the_command_line_names_flags():
    """A config's docstrings are its flags' help, and a finished run says which command to type next."""
    for name, nodes in sources("cli/", "train/notices.py", *OF_OTHER_PROGRAMS):
        docstrings = {id(node.value) for node in nodes if isinstance(node, ast.Expr)}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and id(node) not in docstrings]
        assert not [text for text in texts if re.search(r"(?<![\w-])--(?!nproc)[a-z]", text)], name


def test_only_its_own_file_names_a_format_s_parts():
    parts = set(formats.PART_NAMES) - {"weight"} | {"NF4Tensor", "quantized_data", "quantized_scalers", "scaler_mean"}
    for name, nodes in sources("ops/formats/"):
        assert not parts & {getattr(node, "attr", None) or getattr(node, "id", None) for node in nodes}, name


def test_the_manual_s_table_has_exactly_the_public_names():
    table = (ROOT / "docs" / "python.md").read_text().partition("## Names")[2].partition("\n## ")[0]
    listed = set()
    for area, names in re.findall(r"^\| (.*) \| (.*`.*) \|$", table, re.MULTILINE):
        module = re.search(r"`fq\.(\w+)`", area)
        listed |= {f"{module[1]}.{name}" if module else name for name in re.findall(r"`(\w+)`", names)}
        listed |= {module[1]} if module else set()
    modules = {"": fq, "optim.": fq.optim, "tree.": fq.tree, "data.": fq.data, "testing.": fq.testing}
    assert listed == {prefix + name for prefix, m in modules.items() for name in m.__all__ if hasattr(m, name)}


def test_the_command_line_offers_every_format():
    assert set(typing.get_args(training.Quantize)) == set(formats.CHOICES)


def test_only_its_back_end_and_the_device_facts_name_cuda():
    """The flags' help says what to type."""
    for path in (ROOT / "fnqlora").rglob("*.py"):
        name = path.relative_to(ROOT / "fnqlora").as_posix()
        text = re.sub(r'(?s)""".*?"""', "", path.read_text()) if name.startswith("cli/flags/") else path.read_text()
        assert name.startswith(("ops/cuda/", "devices.py")) or not re.search("cuda", text, re.I), name


def test_no_function_changes_a_module_s_variables():
    """What a pure function returns may be cached."""
    changers = {"add", "append", "clear", "extend", "pop", "remove", "set", "setdefault", "update"}
    for name, nodes in sources():
        assigned = (node for node in nodes[0].body if isinstance(node, ast.Assign | ast.AnnAssign))
        targets = (target for node in assigned for target in getattr(node, "targets", None) or [node.target])
        variables = {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}
        inside = [node for function in nodes if isinstance(function, ast.FunctionDef) for node in ast.walk(function)]
        parts = [node for node in inside if isinstance(node, ast.Subscript | ast.Attribute)]
        changed = [node.value for node in parts if not isinstance(node.ctx, ast.Load)]
        changed += [node.value for node in inside if isinstance(node, ast.Attribute) and node.attr in changers]
        assert not variables & {getattr(node, "id", None) for node in changed}, name
        assert not any(isinstance(node, ast.Global) for node in nodes), name


def test_no_public_function_takes_or_gives_a_private_type():
    def classes(hint):
        parts = hint if isinstance(hint, list) else typing.get_args(hint)
        yield from [hint] if isinstance(hint, type) else (kind for part in parts for kind in classes(part))

    public = {getattr(m, name) for m in (fq, fq.optim, fq.tree, fq.data, fq.testing) for name in m.__all__}
    for function in filter(inspect.isfunction, public):
        used = {
            kind
            for hint in typing.get_type_hints(function, localns={"Batch": fq.Batch}).values()
            for kind in classes(hint)
        }
        assert {kind for kind in used if kind.__module__.startswith("fnqlora")} <= public, function.__name__
