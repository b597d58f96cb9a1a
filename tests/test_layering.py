import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
LOWEST_FIRST = [
    "errors", "kernels", "ops", "quantizers", "layers", "schemes", "models", "deploy", "data", "objectives",
    "training", "evaluation", "recipes", "cli",
]  # fmt: skip


def imported_modules(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module or ""


def test_imports_point_one_way():
    upward = []
    for level, package in enumerate(LOWEST_FIRST):
        for path in (ROOT / "fastbin" / package).rglob("*.py"):
            for parts in (name.split(".") for name in imported_modules(path)):
                if parts[0] in ("bench", "tests") or (
                    parts[0] == "fastbin" and set(parts[1:2]) & {*LOWEST_FIRST[level + 1 :]}
                ):
                    upward.append(f"{path.relative_to(ROOT)} imports {'.'.join(parts)}")
    assert upward == []


def test_peers_import_nothing_from_fastbin():
    modules = [name for path in (ROOT / "bench" / "peers").glob("*.py") for name in imported_modules(path)]
    assert modules
    assert [name for name in modules if name.startswith("fastbin")] == []
