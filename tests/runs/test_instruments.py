"""`pullback gradcheck` on the built-in models, and on a user's own with a planted error."""

import json
import re

import pytest

WRONG_MODEL = """
import jax, numpyro, numpyro.distributions as dist

cube = jax.custom_vjp(lambda w: w**3)
cube.defvjp(lambda w: (w**3, w), lambda w, g: ((3 * w**2 * g).at[2].multiply(1.01),))

def model():
    w = numpyro.sample("w", dist.Normal().expand([6]))
    numpyro.factor("cubes", cube(w).sum())
"""


def test_radon_is_checked_on_the_interpreter_and_on_xla(cli):
    outcome = cli("gradcheck", "radon", "--json")
    document = json.loads(outcome.stdout)
    assert (outcome.exit_code, document["verdict"]) == (0, "passed")
    assert {(probe["target"], probe["tensor"]) for probe in document["probes"]} == {
        (engine, site)
        for engine in ("interpreter", "compiled", "XLA")
        for site in ("beta", "sigma", "tau", "L", "z")
    }


def test_a_wrong_gradient_exits_with_1_and_is_located(cli, tmp_path):
    (tmp_path / "wrong.py").write_text(WRONG_MODEL)
    outcome = cli("gradcheck", tmp_path / "wrong.py:model", "--verbose")
    assert outcome.exit_code == 1 and "every probe" in outcome.stdout
    assert re.search(r"Worst +w \[2\].*\nVerdict +FAILED", outcome.stdout)
    assert "wrong.py:5" in outcome.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gradcheck", "radom"], "Did you mean 'radon'"),
        (["gradcheck", "radon", "--probes", "0"], "probes = 0"),
        (["gradcheck", "cnn", "seed=1"], "takes no overrides"),
        (["gradchek"], "Did you mean 'gradcheck'"),
        (["run", "mine.py:model"], "model.source=mine.py:model"),
        (["bench", "nowhere/run"], "no config file"),
    ],
)
def test_bad_input_exits_with_2(cli, arguments, message):
    outcome = cli(*arguments)
    assert outcome.exit_code == 2 and message in outcome.stderr
