"""The manual is true: its examples run, and its commands and configs are valid.

test_notebooks.py runs the tutorials, and `make docs` checks the links.
"""

import doctest
import inspect
import pkgutil
import re
import shlex
import tomllib
from pathlib import Path

import pytest

from pullback.cli.main import main
from pullback.runs.config import load_config
from pullback.runs.config_sources import builtin_configs
from pullback.runs.sweep.plan import plan

ROOT = Path(__file__).parents[1]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text("utf-8")
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def blocks(page, language):
    """Each fenced block, padded so that a traceback gives the line in the page."""
    text = PAGES[page]
    for match in re.finditer(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        yield "\n" * text.count("\n", 0, match.start(1)) + match[1]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if any(blocks(page, "python")) and "tutorials" not in page]
)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    """The `python` blocks of a page share their names. A `py` block is shown and not run."""
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for source in blocks(page, "python"):
        exec(compile(source, ROOT / page, "exec"), names)


def api_functions():
    """The functions and methods that the API reference shows, by name."""
    for name, options in re.findall(r"^::: (\S+)\n((?:    .*\n)*)", PAGES["docs/api.md"], re.M):
        owner, members = pkgutil.resolve_name(name), re.search(r"\bmembers: \[([^]]*)", options)
        yield name, owner
        for member in re.findall(r"\w+", members[1]) if members else ():
            yield f"{name}.{member}", getattr(owner, member)


def test_the_reference_gives_each_parameter():
    for name, function in api_functions():
        text = inspect.getdoc(function)
        assert text, name
        if inspect.isfunction(function):
            given = re.findall(r"^    \**(\w+):", text, re.M)
            assert set(inspect.signature(function).parameters) <= {"self", *given}, name
            assert name.count(".") > 1 or ("Returns:" in text and ">>>" in text), name


def test_the_listings_of_the_walk_through_are_todays():
    session = "\n".join(blocks("docs/ir.md", "pycon"))
    test = doctest.DocTestParser().get_doctest(session, {}, "ir.md", None, 0)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test)
    assert attempted and not failed


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks(page, "toml"))])
def test_whole_configs_are_valid(page):
    for values in map(tomllib.loads, blocks(page, "toml")):
        if {"task", "extends"} & values.keys():
            load_config(values)


def commands():
    """The arguments of each `pullback` line of an `sh` block that needs no shell variable."""
    for page in PAGES:
        for source in blocks(page, "sh"):
            for line in re.findall(r"\bpullback (\w[^$\n]*)$", source.replace("\\\n", ""), re.M):
                words = shlex.split(line, comments=True)
                end = next((at for at, word in enumerate(words) if word[0] in "|>&"), None)
                yield pytest.param(words[:end], id=f"{page}: {' '.join(words)}")


@pytest.mark.parametrize("words", list(commands()))
def test_commands_parse_and_their_overrides_exist(words):
    given = main.get_command(None, words[0]).make_context(words[0], words[1:]).params
    if words[1:] and words[1] in builtin_configs():
        (plan if words[0] == "sweep" else load_config)(words[1], given.get("overrides"))
