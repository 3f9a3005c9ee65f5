"""The breakdown: what it holds and when it fails. No test here judges a speed."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import suite

import pullback as pb
from pullback.ir.operations.functions import OPERATIONS

from ..reference import free, unknown_sine

MODEL = """
import numpyro, numpyro.distributions as dist

def counts(clinic, n_clinic, visits):
    rate = numpyro.sample("<rate>", dist.Gamma(2.0).expand([n_clinic]))
    numpyro.sample("visits", dist.Poisson(rate[clinic]), obs=visits)
"""


def model():
    mean = numpyro.sample("mean", dist.Normal())
    numpyro.sample("y", dist.Uniform(mean - 2, mean + 2), obs=jnp.linspace(-1, 1, 30))


@pytest.mark.slow
def test_a_profile_from_a_file_and_a_table(cli, tmp_path):
    (tmp_path / "m.py").write_text(MODEL)
    (tmp_path / "t.csv").write_text("clinic;visits\na;1\nb;0\na;4\nc;\n")
    words = [f"{tmp_path}/m.py:counts", "--data", tmp_path / "t.csv", "profile.seconds=0.01"]
    result = cli(
        "profile", *words, "passes.fuse=false", "--listing", "--json", "--out", tmp_path / "r"
    )
    assert result.exit_code == 0
    found = json.loads(result.stdout)
    assert (found["observations"], found["parameters"], found["passes_off"]) == (3, 2, ["fuse"])
    assert found["passed"] and found["gradient_difference"] < 1e-12
    assert sum(stage["us"] for stage in found["stages"]) == pytest.approx(found["interpreter_us"])
    for table in ("lines", "sites", "kinds"):
        assert sum(row["instructions"] for row in found[table]) == found["instructions"]
        parts = [row["us"] for row in [*found[table], found["stages"][-1]]]
        assert min(parts) >= 0 and sum(parts) == pytest.approx(found["interpreter_us"])
    lines = {row["line"]: row["code"] for row in found["lines"]}
    assert lines["m.py:5"].startswith("rate = ") and "dist.Poisson" in lines["m.py:6"]
    assert found["compiled_speedup"] == pytest.approx(found["xla_us"] / found["compiled_us"])
    assert found["listing"] + "\n" == (tmp_path / "r/listing.txt").read_text()
    assert (tmp_path / "r/breakdown.png").read_bytes().startswith(b"\x89PNG")

    stored = pb.load(tmp_path / "r")
    assert "The engines agree" in repr(stored) and "1 of 4 rows" in repr(stored)
    assert "&lt;rate&gt;" in stored._repr_html_()
    assert stored.to_frame()["percent"].sum() == pytest.approx(100)


def test_a_wrong_gradient_fails_the_profile(monkeypatch):
    density = pb.lower(model)
    right = density.interpreted
    monkeypatch.setattr(density, "interpreted", lambda x: (right(x)[0], right(x)[1] + 1e-7))
    result = pb.profile(density, seconds=0.01)
    assert not result.passed and "DISAGREE" in repr(result)
    assert result.to_dict()["points"] == 16


def test_a_wrong_compiled_program_fails_the_profile_and_the_check(monkeypatch):
    density = pb.lower(model)  # which loads the interpreter, so that it stays right
    wrong = dataclasses.replace(OPERATIONS["square"], code=lambda a: a * a * 1.001)
    monkeypatch.setitem(OPERATIONS, "square", wrong)
    assert not pb.profile(density, seconds=0.01).passed
    assert not pb.gradcheck(density).passed
    assert pb.gradcheck(density.with_passes(compile=False)).passed


def test_the_profile_says_which_rewrites_applied_and_what_stood_in_the_way():
    x, y = np.random.default_rng(0).normal(size=(2, 5000))

    def two_likelihoods():
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("normal", dist.Normal(slope * x), obs=y)
        numpyro.sample("heavy", dist.Cauchy(slope * x), obs=y)

    density = pb.lower(two_likelihoods).with_passes(compile=False)
    result = pb.profile(density, seconds=0.01)
    found = {(row["site"], row["applied"]): row["text"] for row in result.to_dict()["rewrites"]}
    assert "5,000 rows became 2 squares" in found["normal", True]
    assert "continuous data" in found["heavy", False] and "not merged" in repr(result)
    assert result.to_dict()["compiled_us"] is None and "compiled program" not in repr(result)


def test_a_point_outside_the_guards_is_refused():
    with pytest.raises(pb.InputError, match=r"point 1 .* site 'y'"):
        pb.profile(pb.lower(model), points=[[0.0], [5.0]])


def test_a_jax_fallback_has_its_row():
    with pytest.warns(UserWarning):
        density = pb.lower(lambda: numpyro.sample("a", dist.Normal(unknown_sine(free("k")))))
    result = pb.profile(density, seconds=0.01)
    assert result.passed and "a (unknown_sine)" in repr(result)
    assert result.to_frame().set_index("stage").loc["residual", "how"] == "measured"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["passes.fuze=false"], "fuse"),
        (["no.py:f"], "no.py"),
    ],
)
def test_bad_input(cli, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = cli("profile", *words)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.exhaustive
def test_solvers_inside_a_scan_are_timed_with_it():
    model, data = suite.load("patients")
    density = pb.lower(model, **data)
    point = density.unconstrain({"rates": [1.0, 0.6, 2.0], "sd": 0.3}, np.zeros(density.size))
    kinds = pb.profile(density, points=[point, point + 0.1], seconds=0.01).to_dict()["kinds"]
    assert max(kinds, key=lambda row: row["us"])["kind"] == "while loop"
