"""The package's shape: imports run one way, and the light entry points stay light."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import pullback

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "research/pullback"

# A part imports from itself and from lower layers. Modules beside the folders are layer 0.
LAYERS = {
    "display": 0,
    "native": 1,
    "data": 2,
    "ir": 3,
    "models": 4,
    "bayes": 5,
    "formulas": 6,
    "train": 7,
    "language": 8,
    "vision": 9,
    "measure": 10,
    "runs": 11,
    "cli": 12,
}
SIDEWAYS = {("cache.py", "display"), ("language", "runs"), ("vision", "runs")}
HEAVY = {"jax", "matplotlib", "numba", "numpy", "numpyro", "optax", "pandas", "pydantic"}


def imports(path):
    """Every module that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def edges():
    for path in PACKAGE.rglob("*.py"):
        if path not in (PACKAGE / "__init__.py", PACKAGE / "__main__.py"):
            yield from ((path.relative_to(PACKAGE), name.split(".")) for name in imports(path))


def may_import(part, other):
    below = LAYERS.get(other, 0) < LAYERS.get(part, 0)
    return below or part == other or other not in LAYERS or (part, other) in SIDEWAYS


def test_imports_run_one_way():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    assert not may_import("ir", "bayes") and not may_import("display.py", "runs")
    inner = [(path, name) for path, name in edges() if name[0] == "pullback" and name[1:]]
    assert not [(path, name) for path, name in inner if not may_import(path.parts[0], name[1])]


def test_the_ir_knows_nothing_of_numpyro():
    assert not [path for path, name in edges() if path.parts[0] == "ir" and name[0] == "numpyro"]


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = project["dependencies"] + project["optional-dependencies"]["arviz"]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in required}
    providers = packages_distributions()
    libraries = {name[0] for _, name in edges()} - sys.stdlib_module_names - {"pullback"}
    assert not {
        library
        for library in libraries
        if not declared & {p.lower().replace("-", "_") for p in providers.get(library, [library])}
    }


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "pullback", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in loaded and "gradcheck" in done.stdout
    assert not loaded & HEAVY


@pytest.mark.parametrize("name", pullback.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(pullback, name).__doc__
