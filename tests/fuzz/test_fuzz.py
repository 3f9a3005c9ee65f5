"""Random models agree with XLA, and the fuzzer finds faults that are planted for it."""

import dataclasses
import itertools
import sys
import textwrap
from unittest import mock

import numpy as np
import pytest

from pullback.ir.backends.compiled import shards
from pullback.ir.calls import Encoded
from pullback.ir.codegen import blocks
from pullback.ir.kernels.encoding import WIDTH
from pullback.ir.operations import views
from pullback.ir.operations.identities import RULES

from . import campaign, compare, grammar, models, sizes


@pytest.mark.parametrize("seed", range(36))
def test_a_random_model_agrees_with_xla(seed):
    outcome = compare.check(seed)
    assert not outcome.faults and not outcome.skipped


@pytest.mark.slow
def test_centring_takes_no_precision_from_the_gradient_of_a_loop():
    source = """
        data = {}

        def model():
            scale = sample("scale", dist.Normal())
            v = sample("v", dist.Normal(0, jnp.exp(scale)).expand([12]))
            moves = jax.nn.log_softmax(jnp.diag(1 + v**2) * scale)

            def step(alpha, a):
                alpha = special.logsumexp(alpha[:, None] + moves, 0) + a
                return jax.nn.log_softmax(alpha), special.logsumexp(alpha)

            rows = scale * np.cos(np.arange(600.0).reshape(50, 12))
            numpyro.factor("f", lax.scan(step, jnp.zeros(12), rows)[1] ** 2)
    """
    text = models.source(0).partition("rng =")[0] + textwrap.dedent(source)
    with mock.patch.dict(compare.SHARES, reparameterised=1):
        outcome = compare.check(0, text)
    assert "compared: centred" in outcome.met and not outcome.faults


@pytest.mark.slow
def test_a_campaign_meets_every_engine_and_rewrite(tmp_path):
    outcomes = list(campaign.run(range(36, 336), tmp_path / "log"))
    assert not [each for each in outcomes if each.faults]
    assert sum(each.skipped for each in outcomes) < 10
    met = {name for each in outcomes for name in each.met}
    engines = "interpreter", "compiled", "threads", "integrated out", "centred"
    assert met >= {f"compared: {name}" for name in engines}
    assert met >= {"rewrite: merge_rows", "rewrite: sufficient_statistics", "rewrite: sort_rows"}


def test_sizes_lie_on_both_sides_of_the_codes_thresholds():
    rng = np.random.default_rng(0)
    drawn = {sizes.size(rng, 1, 9000) for _ in range(5000)}
    for edge in (WIDTH, blocks.BLOCK, blocks.MIN_ROWS, 2 * shards._LEAST_ROWS):
        assert drawn >= {edge - 1, edge, edge + 1}


def test_a_wrong_gradient_of_a_right_value_is_found(monkeypatch):
    text = grammar.IMPORTS + textwrap.dedent("""
        data = {}
        def model():
            numpyro.factor("y", jnp.sin(sample("x", dist.Normal().expand([100]))))
    """)
    assert not compare.check(0, text).faults

    def steeper(f, x):
        return f(
            "cos", f("sub", f("add", x, f("mul", 1e-7, f("sub", x, f("detach", x)))), np.pi / 2)
        )

    monkeypatch.setitem(RULES, "sin", [steeper])
    assert compare.check(0, text).faults[0].startswith("interpreter: slope")


@pytest.mark.slow
def test_a_gather_that_spills_into_the_next_shard_is_found(monkeypatch):
    """A block's last run is written in whole vectors, which only shards make matter."""
    plan_gather = views.plan_gather

    def spilling(source, index):
        call = plan_gather(source, index)
        if call.kernel != "repeat_runs":
            return call
        whole, table = call.operands

        def encode(rows):
            runs = table.encode(rows)
            runs[-1] += -runs[-1] % WIDTH * (len(rows) == blocks.BLOCK)
            return runs

        return dataclasses.replace(call, operands=[whole, Encoded(table.source, encode)])

    monkeypatch.setattr(views, "plan_gather", spilling)
    # Only these can have the fault, and the others would take most of the time.
    seeds = (seed for seed in range(3000) if has_long_sorted_groups(seed))
    faults = next(filter(None, (compare.check(seed).faults for seed in seeds)), [])
    assert faults and all(fault.startswith("compiled") for fault in faults)


def has_long_sorted_groups(seed):
    _, data = models.load(models.source(seed))
    groups = [values for name, values in data.items() if name.startswith("g")]
    return any(len(g) >= 4096 and 1 / 50 < np.mean(np.diff(g) != 0) < 1 / 6 for g in groups)


STAND_IN = """
import os, time
from tests.fuzz.compare import Outcome
from tests.fuzz.worker import serve

def check(seed):
    if seed == 1:
        os.abort()
    if seed == 3:
        time.sleep(60)
    return Outcome(seed, met=["compared: interpreter"])

serve(check, patience=1)
"""


@pytest.mark.slow
def test_a_campaign_outlives_a_crash_and_a_hang_and_can_be_continued(tmp_path):
    log, worker = tmp_path / "log", (sys.executable, "-c", STAND_IN)
    first = campaign.run(range(5), log, worker)
    assert [each.seed for each in itertools.islice(first, 2)] == [0, 1]
    first.close()
    assert [each.seed for each in campaign.run(range(5), log, worker)] == [1, 2, 3, 4]
    summary = campaign.summary(campaign.logged(range(5), log).values())
    assert "compared: interpreter 3" in summary and "2 failed: seeds [1, 3]" in summary


def test_a_worker_that_cannot_start_is_no_fault_of_a_program(tmp_path):
    with pytest.raises(RuntimeError, match="did not start"):
        next(campaign.run(range(5), tmp_path / "log", (sys.executable, "-c", "pass")))
