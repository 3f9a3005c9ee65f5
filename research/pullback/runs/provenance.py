"""What a run records of its origin: the code's commit and hash, versions and hardware."""

import hashlib
import inspect
import modulefinder
import platform
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import pullback
from pullback.native.resources import usable_cores
from pullback.runs.task import RunConfig

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("jax", "jaxlib", "numpy", "numba", "numpyro", "optax", "pandas")


def code_of(config: RunConfig) -> dict[str, Any]:
    """The sources' hash, and the commit of the user's model or else of a checkout of Pullback."""
    file = source_file(config) or _defining_file(config._problem)
    return {"commit": _commit(file or _PACKAGE / "__init__.py"), "hash": sources_hash(file)}


def source_file(config: RunConfig) -> Path | None:
    source = getattr(getattr(config, "model", None), "source", None)
    return source and source.with_name(source.name.partition(":")[0] or "_")


def sources_hash(file: Path | None) -> str:
    """The SHA-256 of Pullback's sources, of `file`, and of what that imports from its folder."""
    total = hashlib.sha256()
    for path in [*sorted(_PACKAGE.rglob("*.py")), *(with_imports(file) if file else ())]:
        with suppress(OSError):  # the task says what is wrong with a missing file
            total.update(hashlib.sha256(path.read_bytes()).digest())
    return total.hexdigest()


def with_imports(file: Path) -> Iterable[Path]:
    """`file`, and the files that it imports from its folder."""
    finder = modulefinder.ModuleFinder([str(file.parent)])
    with suppress(OSError, SyntaxError, ValueError, AttributeError):  # the last, of a namespace
        finder.run_script(str(file))
    found = (getattr(module, "__file__", None) for module in finder.modules.values())
    return sorted({file, *(Path(name) for name in found if name)})


def _defining_file(problem: Any) -> Path | None:
    with suppress(TypeError):
        file = Path(inspect.getfile(getattr(problem, "loss", problem)))
        return file if file.is_file() else None
    return None


def _commit(file: Path) -> str | None:
    """The git commit that tracks `file`, if any, with "-dirty" if the work tree differs from it."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(file.parent), *arguments]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=10)

    with suppress(OSError, subprocess.SubprocessError):
        if git("ls-files", "--", file.name):
            changed = git("status", "--porcelain", "--untracked-files=no")
            return git("rev-parse", "HEAD").strip() + ("-dirty" if changed else "")
    return None


def versions() -> dict[str, str]:
    found = {"pullback": pullback.__version__, "python": platform.python_version()}
    for package in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def hardware() -> dict[str, Any]:
    """The processor and system, found without starting a JAX backend."""
    processor = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            processor = match[1]
    cores = usable_cores()
    return {
        "processor": processor,
        "cores": cores,
        "system": f"{platform.system()} {platform.machine()}",
    }
