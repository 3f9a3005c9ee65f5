"""Design matrices of generated formulas, against R's `model.matrix`. It needs `Rscript`."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

from pullback import InputError
from pullback.data.tables.table import read_table
from pullback.regression.formulas.design import Design
from pullback.regression.parse import parse

pytestmark = [
    pytest.mark.peer("R"),
    pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R"),
]

ROWS = 240

# For each formula, a file of doubles: the offset and then the design, column by column.
R_PROGRAM = """
library(splines)
table <- read.csv("table.csv")
formulas <- readLines("formulas.txt")
for (k in seq_along(formulas)) try({
    frame <- model.frame(as.formula(formulas[k]), table, na.action = na.fail)
    offset <- model.offset(frame)
    if (is.null(offset)) offset <- numeric(nrow(table))
    writeBin(c(offset, model.matrix(terms(frame), frame)), paste0(k, ".bin"))
}, silent = TRUE)
"""

COLUMNS = ["x", "w", "f", "g", "flag", "on"]
VARIABLES = [
    *COLUMNS * 4,
    *("as.factor(k)", "factor(k, c(3, 1, 2))", "factor(f, levels = c('c', 'a', 'b'))"),
    *("C(factor(f), sum)", "C(factor(k), contr.helmert)", "C(factor(f), contr.poly)"),
    *("poly(x, 2)", "poly(w, 2, raw = T)", "bs(x, df = 4)", "bs(w, knots = c(-0.5, 0.5))"),
    *("scale(x)", "log(abs(w))", "I(x^2)", "I(x > 0)", "(w < 0.3)", "I(!flag)", "I(on)"),
    *("I(f == 'a')", "I(f %in% c('a', 'c'))", "I(1 * flag)", "factor(x > 0)"),
]
OPERATORS = ["+", "-", "*", "/", "%%", "%/%", "&", "|", "<", "<=", ">", ">=", "==", "!="]


def terms(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(VARIABLES)
    left, right = terms(rng, depth - 1), terms(rng, depth - 1)
    operator = rng.choice(["+", "+", "+", "-", ":", ":", "*", "/", "%in%"])
    text = f"{left} {operator} {right}"
    if rng.random() < 0.15:
        text += rng.choice([" - 1", " + 0", " + 1", " - 0", " + -1"])
    return rng.choice([text, f"({text})", f"({text})^2"], p=[0.55, 0.37, 0.08])


def formula_of_terms(rng):
    start = rng.choice(["", "0 + ", "-1 + ", ". - k + ", "offset(w) + "], p=[0.7, *[0.075] * 4])
    return f"y ~ {start}{terms(rng, rng.integers(1, 4))}"


def arithmetic(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        atom = rng.choice(["x", "w", "k", "flag", "on", "2", "3L", ".75", "TRUE", "abs(w)"])
        power = rng.choice(["", "^2", "**3", "^2^2", "*k^-1"], p=[0.8, *[0.05] * 4])
        return rng.choice(["", "-", "!"], p=[0.8, 0.12, 0.08]) + atom + power
    text = arithmetic(rng, depth - 1) + continuation(rng, depth - 1)
    return f"({text})" if rng.random() < 0.3 else text


def continuation(rng, depth):
    """No divisor is zero, where R's integers and doubles part ways."""
    operator = rng.choice(OPERATORS)
    if operator in ("/", "%%", "%/%"):
        return f" {operator} {rng.choice(['k', '-k', '2', '.75', 'w^2', '-w'])}"
    return f" {operator} {arithmetic(rng, depth)}"


def formula_of_arithmetic(rng):
    return f"y ~ 0 + I(x{continuation(rng, rng.integers(1, 3))})"


def write_table(path):
    rng = np.random.default_rng(0)
    columns = {name: rng.normal(size=ROWS) for name in "yxw"}
    columns |= {"f": rng.choice([*"abc"], ROWS), "g": rng.choice([*"pq"], ROWS)}
    columns |= {name: rng.choice(["TRUE", "FALSE"], ROWS) for name in ("flag", "on")}
    pd.DataFrame(columns | {"k": rng.integers(1, 4, ROWS)}).to_csv(path, index=False)


def ours(formula, table):
    mean = parse(formula, table).mean
    design = Design(table, mean.columns(), {})
    return design.total(mean.offsets), design.matrix(mean.fixed)[1]


def unit_columns(matrix):
    return matrix / np.maximum(np.linalg.norm(matrix, axis=0), 1e-300)


def rank(matrix):
    return np.linalg.matrix_rank(unit_columns(matrix), 1e-9) if matrix.size else 0


def agree(mine, theirs):
    """The same span, and where none of R's columns is redundant, the same columns."""
    if not rank(mine) == rank(theirs) == rank(np.hstack([mine, theirs])):
        return False
    if rank(theirs) < theirs.shape[1]:
        return True
    return all(np.isclose(mine, column[:, None]).all(axis=0).any() for column in theirs.T)


@pytest.mark.parametrize("generate", [formula_of_terms, formula_of_arithmetic])
def test_generated_formulas_give_the_design_that_r_gives(generate, tmp_path):
    rng = np.random.default_rng(1)
    formulas = [generate(rng) for _ in range(1000)]
    write_table(tmp_path / "table.csv")
    (tmp_path / "formulas.txt").write_text("\n".join(formulas) + "\n")
    (tmp_path / "designs.R").write_text(R_PROGRAM)
    subprocess.run(["Rscript", "designs.R"], cwd=tmp_path, check=True, capture_output=True)

    table, compared, wrong = read_table(tmp_path / "table.csv"), 0, []
    for number, formula in enumerate(formulas, 1):
        path = tmp_path / f"{number}.bin"
        theirs = np.fromfile(path).reshape(-1, ROWS).T if path.exists() else np.array(np.nan)
        in_r = np.isfinite(theirs).all()
        try:
            offset, mine = ours(formula, table)
        except InputError as error:
            if in_r and "R would drop both" not in str(error):
                wrong.append((formula, str(error)))
            continue
        compared += 1
        if not (in_r and np.allclose(offset, theirs[:, 0]) and agree(mine, theirs[:, 1:])):
            wrong.append((formula, mine.shape, theirs.shape))
    assert not wrong, "\n".join(map(str, wrong[:30]))
    assert compared > 750
