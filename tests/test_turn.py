"""No test is left out of every turn."""

import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from . import turn

CASES = """
import pytest

@pytest.mark.parametrize("case", range(3))
@pytest.mark.one_in(2)
def test_quick(case): ...

@pytest.mark.slow
@pytest.mark.parametrize("case", range(3))
@pytest.mark.one_in(2)
def test_slow(case): ...

@pytest.mark.exhaustive
def test_exhaustive(): ...

@pytest.mark.peer("R")
def test_r(): ...
"""


@pytest.mark.parametrize(("count", "one_in"), [(1, 4), (2, 3), (7, 2), (40, 16)])
def test_every_case_meets_every_other_choice(count, one_in):
    met = {
        (case, each.on_newest_jax, each.extra)
        for each in map(turn.Turn, range(8 * one_in))
        for case in each.share(range(count), one_in)
    }
    assert met == {*itertools.product(range(count), turn.SUITES, turn.EXTRAS)}


@pytest.mark.slow
def test_the_turn_follows_the_source_and_chooses_the_tests(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_cases.py").write_text(CASES)
    for name in "pyproject.toml", "tests/conftest.py", "tests/turn.py":
        shutil.copy(Path(__file__).parents[1] / name, tmp_path / name)

    def run(*command, number=""):
        variables = os.environ | {"PULLBACK_TURN": str(number)}
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    def chosen(number):
        marks = "not slow and not peer and not exhaustive or in_turn or slow and not exhaustive"
        text = run(sys.executable, "-m", "pytest", "--collect-only", "-m", marks, number=number)
        assert f"PULLBACK_TURN={number}" in text
        return [name for name in re.findall(r"Function test_(.*)>", text) if "quick" not in name]

    assert chosen(0) == ["slow[0]", "slow[2]", "r"]
    assert chosen(14) == ["slow[1]", "exhaustive"]

    assert run(sys.executable, "tests/turn.py") == "0 slow R\n"  # outside a repository
    run("git", "init")
    (tmp_path / "research").mkdir()
    (tmp_path / "research/module.py").touch()
    run("git", "add", "tests/turn.py", "research")
    run("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-m", "First")
    number = int(run("git", "write-tree", "--prefix=research")[:4], 16)
    assert run(sys.executable, "tests/turn.py").split()[0] == str(number)


def test_every_files_slow_tests_have_one_of_two_turns():
    files = [f"test_{number}.py" for number in range(40)]
    one, other = ({f for f in files if turn.Turn(n).has_slow_tests_of(f)} for n in (5, 1029))
    assert one ^ other == set(files) and min(len(one), len(other)) > 10
