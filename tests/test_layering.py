import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LOWEST_FIRST = [
    "errors", "caches", "kernels", "ops", "quantizers", "layers", "fusion", "schemes", "plugins", "models",
    "calibration", "data", "objectives", "training", "figures", "tasks", "deploy", "loading", "recipes", "cli",
]  # fmt: skip


def imported_names(source, package):
    """Every dotted name that the source imports, by statement or by a call with a literal name."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            name = node.args[0].values[0] if isinstance(node.args[0], ast.JoinedStr) else node.args[0]
            if isinstance(name, ast.Constant):
                yield resolve_name(name.value, package)


def upward_imports(source, package, part):
    """What `part` may not import. That includes the package's own face, which imports everything."""
    allowed = [[name] for name in LOWEST_FIRST[: LOWEST_FIRST.index(part) + 1]]
    names = (name.split(".") for name in imported_names(source, package))
    return [
        ".".join(parts)
        for parts in names
        if parts[0] in ("bench", "tests", "kernels", "recipes")
        or (parts[0] == "fastbin" and parts[1:2] not in allowed and part not in ("recipes", "cli"))
        or (parts[:2] == ["fastbin", "cli"] and part == "recipes")
    ]


def test_imports_point_one_way():
    upward = {}
    for entry in (ROOT / "fastbin").iterdir():
        for path in entry.rglob("*.py") if entry.is_dir() else [entry]:
            if path.suffix == ".py" and entry.stem != "__init__":
                relative = path.relative_to(ROOT)
                upward[str(relative)] = upward_imports(path.read_text(), ".".join(relative.parent.parts), entry.stem)
    assert {path: names for path, names in upward.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import fastbin",
        "import fastbin.models as m",
        "from fastbin import models",
        "from fastbin import quantize",
        "from fastbin.models.factory import create_model",
        "from .. import models",
        "from ..models import factory",
        "def late():\n    from fastbin.cli import plot",
        "importlib.import_module('fastbin.models')",
        "import_module(f'fastbin.models.{name}')",
        "import_module('..models', __package__)",
        "__import__('bench.rows')",
    ],
)
def test_every_form_of_upward_import_is_seen(source):
    assert upward_imports(source, "fastbin.ops", "ops")


def test_peers_import_nothing_from_fastbin():
    paths = (ROOT / "bench" / "peers").glob("*.py")
    names = [name for path in paths for name in imported_names(path.read_text(), "bench.peers")]
    assert names
    assert [name for name in names if name.startswith("fastbin")] == []
