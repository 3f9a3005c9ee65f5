"""The package's shape: imports run one way, and the light entry points stay light."""

import ast
import functools
import graphlib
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

# A part imports only from itself and from the parts before it.
PARTS = (
    *("errors", "settings", "atomic", "agreement", "display", "cache"),
    *("native", "jaxprs", "data", "migrations", "ir", "bayes", "regression", "models"),
    *("train", "language", "vision", "measure", "runs", "cli", "infer"),
    "__main__",
)
HEAVY = {"jax", "matplotlib", "numba", "numpy", "numpyro", "optax", "pandas", "pydantic"}


@functools.cache
def imports(package):
    """What each file imports, inside functions and under TYPE_CHECKING too, as tuples of names."""
    found = {}
    for path in package.rglob("*.py"):
        found[path.relative_to(package).with_suffix("").parts] = names = []
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                names += (tuple(alias.name.split(".")) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names += ((*node.module.split("."), alias.name) for alias in node.names)
    return found


def edges(package):
    """Pairs of a file and one that it imports. The top `__init__` only names the public surface."""
    files = imports(package)
    for file, names in files.items():
        for library, *name in names:
            if library == package.name and file != ("__init__",):
                meant = (
                    tuple(name),
                    tuple(name[:-1]),
                    (*name, "__init__"),
                    (*name[:-1], "__init__"),
                )
                target = next(filter(files.__contains__, meant), None)
                assert target, f"{'.'.join(file)} imports {'.'.join(name)}, which does not exist"
                if name not in ([], ["__version__"]):  # the bare package loads nothing
                    yield file, target


def out_of_order(package, parts):
    place = {part: index for index, part in enumerate([*parts, "__init__"])}
    return [(".".join(a), ".".join(b)) for a, b in edges(package) if place[b[0]] > place[a[0]]]


def cycle(package):
    """A cycle among the files and sub-packages of one folder, at any depth, or None."""
    graph = graphlib.TopologicalSorter()
    for file, target in edges(package):
        if file != target:
            depth = next(i for i in range(len(file)) if file[i] != target[i]) + 1
            graph.add(".".join(file[:depth]), ".".join(target[:depth]))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return None


def test_imports_run_one_way():
    assert {file[0] for file in imports(PACKAGE)} == {*PARTS, "__init__"}
    assert not out_of_order(PACKAGE, PARTS)


def test_there_is_no_cycle_between_files_or_sub_packages():
    assert not cycle(PACKAGE)


def planted(tmp_path, sources):
    for name, source in sources.items():
        (path := tmp_path / "toy" / f"{name}.py").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    return tmp_path / "toy"


@pytest.mark.parametrize(
    ("sources", "expected"),
    [
        ({"a": "import toy.b", "b": "def f():\n    from toy.a import x"}, {"a", "b"}),
        (
            {"p/a": "from toy.p import b", "p/b": "if TYPE_CHECKING:\n    from toy.p.a import A"},
            {"p.a", "p.b"},
        ),
        ({"p/__init__": "import toy.p.a", "p/a": "from toy.p import x"}, {"p.__init__", "p.a"}),
        (  # no file is in a cycle, but two sub-packages are
            {"p/q/a": "import toy.p.r.a", "p/q/b": "", "p/r/a": "", "p/r/b": "import toy.p.q.b"},
            {"p.q", "p.r"},
        ),
        ({"p/a": "import toy.p.q.a", "p/b": "", "p/q/a": "import toy.p.b"}, None),
    ],
)
def test_a_planted_cycle_is_found(tmp_path, sources, expected):
    assert cycle(planted(tmp_path, sources)) == expected


def test_a_planted_import_from_a_later_part_is_found(tmp_path):
    package = planted(tmp_path, {"__init__": "", "a": "from toy.p.b import x", "p/b": ""})
    assert out_of_order(package, ["a", "p"]) == [("a", "p.b")]
    assert not out_of_order(package, ["p", "a"])


def test_the_ir_knows_nothing_of_numpyro():
    own = [names for file, names in imports(PACKAGE).items() if file[0] == "ir"]
    assert own and "numpyro" not in {name[0] for names in own for name in names}


def test_the_ir_runs_without_numba():
    script = """
import sys
from pullback.ir.backends.choice import Backends
from pullback.ir.build import Builder
from pullback.ir.codegen.program import build_program
from pullback.ir.passes import Passes

f = Builder(Passes())
backends = Backends(build_program(f.sum(x := f.param(0, 2)), f("neg", x), 2, f.passes))
for runs in 1, 1e12:
    value, output = backends.executable(runs).run([1, 2])
    assert (value, *output) == (3, -1, -2)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    own = [names for file, names in imports(PACKAGE).items() if file[0] == "ir"]
    assert "numba" not in {name[0] for names in own for name in names}


def test_every_imported_library_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    required = project["dependencies"] + extras["arviz"] + extras["tensorboard"]
    declared = {re.match(r"[\w-]+", line)[0].lower().replace("-", "_") for line in required}
    providers = packages_distributions()
    libraries = {name[0] for names in imports(PACKAGE).values() for name in names}
    libraries -= sys.stdlib_module_names | {"pullback"}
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


def test_a_networks_config_is_read_without_jax():
    sources = "lenet5", "transformer", {"task": "train"}
    code = (
        "import sys, pullback.runs.run, pullback.runs.config as config\n"
        f"print([config.load_config(source).task for source in {sources}], 'jax' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "['cnn', 'transformer', 'train'] False"


@pytest.mark.parametrize("name", pullback.__all__)
def test_every_public_name_loads_and_is_documented(name):
    assert getattr(pullback, name).__doc__
