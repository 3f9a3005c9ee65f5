"""Fits that earlier releases saved open whole, give the same numbers, and know their table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import pullback as pb

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMAT_1, STORED = FIXTURES / "fits_format_1", FIXTURES / "fits_format_2"
FORMAT_3 = FIXTURES / "fits_format_3"
EXPECTED = json.loads((STORED / "expected.json").read_text())
TABLE = pd.read_csv(STORED / "table.csv")
slow = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore::pullback.SamplingWarning")


@pytest.mark.parametrize(
    "name",
    [
        *("nested", "trials_large"),
        *(pytest.param(name, marks=slow) for name in ("slopes", "slopes_large")),
        *(pytest.param(name, marks=slow) for name in ("trials", "horseshoe")),
        *(pytest.param(name, marks=slow) for name in ("ordinal", "ordinal_large")),
    ],
)
def test_a_fit_predicts_and_scores_as_it_did_even_when_saved_again(name, tmp_path):
    expected = EXPECTED[name.removesuffix("_large")]
    pb.load(STORED / name).save(tmp_path)
    assert json.loads((tmp_path / "fit.json").read_text())["format"] == 4
    fit = pb.load(tmp_path, table=TABLE)
    np.testing.assert_allclose(fit.predict(TABLE[:4])["mean"], expected["predictions"], rtol=1e-10)
    np.testing.assert_allclose(fit.log_likelihood().mean(0), expected["log_likelihood"], rtol=1e-8)
    assert fit.loo(refits=0, moment_match=False).elpd == pytest.approx(expected["elpd"], rel=1e-8)


@pytest.mark.parametrize(
    "name", ["process", *(pytest.param(name, marks=slow) for name in ("groups", "joint"))]
)
def test_a_fit_of_format_3_keeps_the_meaning_of_its_terms(name, tmp_path):
    """Commit 233c1aa wrote these. Its gp() and gr(cor=FALSE) differed, and it took (year || g)."""
    table = pd.read_csv(FORMAT_3 / "table.csv")
    expected = json.loads((FORMAT_3 / "expected.json").read_text())[name]
    pb.load(FORMAT_3 / name).save(tmp_path)
    fit = pb.load(tmp_path, table=table)
    np.testing.assert_allclose(fit.predict(table[:4])["mean"], expected["predictions"], rtol=1e-8)
    assert fit.loo(refits=0, moment_match=False).elpd == pytest.approx(expected["elpd"], rel=1e-8)
    point = np.linspace(-0.5, 0.5, fit.density.size)
    assert fit.density.value_and_grad(point)[0] == pytest.approx(expected["log_density"], rel=1e-8)


@slow
@pytest.mark.parametrize("name", ["nested", "trials"])
def test_a_fit_is_checked_as_it_was(name):
    checks = pb.load(STORED / name, table=TABLE).check().to_dict()["checks"]
    assert checks["density"]["status"] == "ok"
    pull = checks["prior sensitivity"]["table"]["pull"]
    np.testing.assert_allclose(pull, EXPECTED[name]["pull"], rtol=1e-6, atol=1e-12)


@pytest.mark.filterwarnings("ignore:This fit left out")
@pytest.mark.parametrize(
    "name",
    ["priors", "trials", *(pytest.param(n, marks=slow) for n in ("counts", "terms", "bases"))],
)
def test_a_fit_of_format_1_scores_its_own_draws_by_its_own_reading(name, tmp_path):
    pb.load(FORMAT_1 / name).save(tmp_path)
    fit = pb.load(tmp_path, table=FORMAT_1 / "table.csv")
    terms = fit.log_likelihood(FORMAT_1 / "table.csv")  # from the reported draws alone
    np.testing.assert_allclose(fit.log_likelihood(), terms, rtol=1e-8)
    if len(terms) >= 100:
        in_sample = np.log(np.exp(terms).mean(axis=0))
        np.testing.assert_allclose(fit.loo(refits=0).in_sample, in_sample, rtol=1e-8)


@slow
@pytest.mark.parametrize("release", ["format_1", "format_2"])
def test_a_gaussian_fit_is_checked(release):
    fit = pb.load(FIXTURES / release / "fit_alone", table=FIXTURES / release / "data/table.csv")
    assert fit.check().to_dict()["checks"]["density"]["status"] == "ok"


@pytest.mark.parametrize(
    ("folder", "change"),
    [
        (STORED / "nested", {"count": lambda t: t["count"] + (t.index == 7)}),
        (STORED / "trials_large", {"x": lambda t: t.x + 1}),
        (STORED / "nested", {"g": lambda t: t.g + 1}),
        (FORMAT_1 / "trials", {"x": lambda t: t.x + 0.1 * (t.index == 7)}),
        pytest.param(FORMAT_1 / "priors", {"y": lambda t: t.y + (t.index == 7)}, marks=slow),
    ],
)
def test_another_table_is_refused(folder, change):
    with pytest.raises(pb.InputError, match="other data"):
        pb.load(folder, table=pd.read_csv(folder.parent / "table.csv").assign(**change))


@slow
def test_a_large_fit_with_a_horseshoe_samples_again():
    terms = pb.load(STORED / "horseshoe_large", table=TABLE).log_likelihood()
    totals, expected = terms.sum(axis=1), sum(EXPECTED["horseshoe"]["log_likelihood"])
    assert abs(totals.mean() - expected) < totals.std()


def test_a_fit_reads_float32_columns_as_it_did():
    narrow = TABLE.assign(g=np.float32(TABLE.g / 10), x=np.float32(TABLE.x))
    predicted = pb.load(STORED / "float32", table=narrow).predict(narrow)["mean"]
    np.testing.assert_allclose(predicted, EXPECTED["float32"]["predictions"], rtol=1e-10)
