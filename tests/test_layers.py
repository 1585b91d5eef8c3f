"""`ir` imports no other folder; `dsl`, `codegen` and `runtime` import `ir` and not each other; `tkc` joins them."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imported(text, package):
    """Every name that the module imports, in a function or for type checking too."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def strays(text, package):
    allowed = [["tkc", "ir"], package.split(".")[:2]]
    ours = (name for name in imported(text, package) if name.split(".")[0] in ("tkc", "benchmarks", "tests"))
    return [name for name in ours if name.split(".")[:2] not in allowed]


@pytest.mark.parametrize("folder", ["ir", "dsl", "codegen", "runtime"])
def test_a_folder_imports_only_itself_and_the_ir(folder):
    paths = [path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.py")]
    found = {str(path): strays((ROOT / path).read_text(), ".".join(["tkc", *path.parent.parts])) for path in paths}
    assert found and {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("folder", "later"),
    [
        ("", "analysis directives lowering auto"),
        ("analysis", "directives lowering auto"),
        ("directives", "lowering auto"),
        ("lowering", "auto"),
        ("auto", "lowering"),
    ],
)
def test_a_part_of_the_ir_imports_none_that_builds_on_it(folder, later):
    """Only the driver joins them."""
    paths = [path for path in (ROOT / "ir" / folder).glob("*.py") if path.name != "driver.py"]
    names = {name for path in paths for name in imported(path.read_text(), f"tkc.ir.{folder}".rstrip("."))}
    assert names and not {name for name in names if name.startswith(tuple(f"tkc.ir.{part}." for part in later.split()))}


@pytest.mark.parametrize("line", ["import tkc", "from .. import dsl", "def f():\n from tkc.codegen import emit"])
def test_a_stray_import_is_noticed(line):
    assert strays(line, "tkc.runtime")
