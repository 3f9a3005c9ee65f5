"""Fits to R's own data sets, beside the estimates of mgcv 1.8-41, nlme 3.1 and R 4.2's stats."""

import io
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import pullback as pb
from pullback.data.tables.table import read_table
from pullback.regression.formulas.design import Design
from pullback.regression.parse import parse

pytestmark = [
    pytest.mark.peer("R"),
    pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R"),
]


def from_r(frame):
    program = f"library(splines); write.csv({frame}, row.names = FALSE)"
    run = subprocess.run(["Rscript", "-e", program], capture_output=True, text=True, check=True)
    return pd.read_csv(io.StringIO(run.stdout))


# predict(gam(formula, method = "REML"), se.fit = TRUE) on some rows, with the same knots.
@pytest.mark.parametrize(
    ("formula", "frame", "rows", "means", "errors"),
    [
        (
            "log(Ozone) ~ s(Temp, Wind)",
            "na.omit(airquality)",
            [0, 29, 59, 89],
            [3.111, 3.267, 3.792, 3.254],
            [0.22, 0.37, 0.14, 0.14],
        ),
        (
            "log(Ozone) ~ t2(Temp, Wind)",
            "na.omit(airquality)",
            [0, 29, 59, 89],
            [2.943, 3.623, 3.805, 3.077],
            [0.21, 0.4, 0.11, 0.11],
        ),
        (
            "temp ~ s(month, bs='cc', knots=c(0.5, 12.5))",
            "data.frame(temp = c(nottem), month = 1:12)",
            [0, 3, 6, 11],
            [39.32, 46.47, 61.59, 39.68],
            [0.42, 0.42, 0.43, 0.42],
        ),
    ],
)
def test_smooths_agree_with_mgcv(formula, frame, rows, means, errors):
    table = from_r(frame)
    found = pb.fit(formula, table, progress=False).predict(table.iloc[rows])
    assert np.abs((found["mean"] - means) / errors).max() < 0.8
    np.testing.assert_allclose(found["sd"], errors, rtol=0.3)


@pytest.mark.parametrize(
    ("formula", "frame", "expected"),
    [
        (  # arima(level, c(2, 0, 0), xreg = year)
            "level ~ year + ar(year, p=2)",
            "data.frame(level = c(LakeHuron), year = 1875:1972)",
            {"year": (-0.0216, 0.0081), "ar[1]": (1.0048, 0.0976), "ar[2]": (-0.2913, 0.1004)},
        ),
        (  # lm(cbind(Sepal.Length, Sepal.Width) ~ Species), and its residuals' correlation
            "mvbind(Sepal.Length, Sepal.Width) ~ Species",
            "iris",
            {
                "Sepal.Length_Species[T.virginica]": (1.582, 0.103),
                "Sepal.Width_Species[T.virginica]": (-0.454, 0.068),
                "rescor(Sepal.Length,Sepal.Width)": (0.530, 0.059),
            },
        ),
        (  # nls(rate ~ Vm * conc / (K + conc))
            "rate ~ Vm * conc / (K + conc); Vm + K ~ 1; nl = TRUE",
            "subset(Puromycin, state == 'treated')",
            {"Vm_Intercept": (212.68, 6.947), "K_Intercept": (0.06412, 0.00828)},
        ),
        (  # nlme(circumference ~ SSlogis(age, A, mid, scal), Orange, A + mid + scal ~ 1, A ~ 1)
            "circumference ~ A * inv_logit((age - mid) / scal); A ~ (1 | Tree); mid + scal ~ 1;"
            "nl = TRUE",
            "Orange",
            {"mid_Intercept": (722.56, 35.15), "scal_Intercept": (344.17, 27.15)},
        ),
    ],
)
def test_estimates_agree_with_maximum_likelihood(formula, frame, expected):
    fit = pb.fit(formula, from_r(frame), progress=False)
    found, (means, errors) = fit.summary().loc[list(expected)], np.transpose([*expected.values()])
    assert not fit.warnings and np.abs((found["mean"] - means) / errors).max() < 0.7
    np.testing.assert_allclose(found["sd"], errors, rtol=0.4)


def test_everyday_functions_give_the_columns_of_r():
    terms = (
        "ns(hp, 4) + ns(wt, knots = c(2, 3), Boundary.knots = c(1.8, 5)) + cut(mpg, 3) + "
        "cut(hp, c(52, 110, Inf), include.lowest = TRUE) + cut(gear, c(3, 4, 9), right = FALSE) + "
        "relevel(factor(cyl), ref = '6') + ifelse(wt > 3, log(wt, 2), sin(pi * wt)) + "
        "ifelse(qsec > 18, 'slow', 'fast') + I((hp - mean(hp)) / sd(hp) + max(wt) - median(wt))"
    )
    table, expected = read_table(from_r("mtcars")), from_r(f"model.matrix(~ {terms}, mtcars)")
    mean = parse(f"am ~ {terms}", table).mean
    names, matrix = Design(table, mean.columns(), {}).matrix(mean.fixed)
    np.testing.assert_allclose(matrix, expected, atol=1e-12)
    for name, theirs in zip(names, expected, strict=True):
        assert "[T." not in name or theirs.endswith(name.partition("[T.")[2][:-1])
