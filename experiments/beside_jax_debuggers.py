"""What Pullback and JAX's own tools say of the catalogue of faults and of correct functions.

    python experiments/beside_jax_debuggers.py

Each tool gets the function as it is, in float32. It locates a fault if it gives the marked line,
which for JAX's tools is the innermost line of the catalogue in a traceback.
"""

import traceback
import warnings

import jax
import pandas as pd
from correct_gradients import CORRECT
from gradient_faults import NANS, WRONG_GRADIENTS, marked_line
from jax.experimental import checkify
from jax.test_util import check_grads

import pullback as pb

# A tool returns None if it finds nothing, and else the lines that it names.


def gradcheck(loss, params):
    try:
        check = pb.gradcheck(loss, params)
    except pb.InputError:  # the value is not finite
        return []
    return None if check.passed else [each.line for each in check.culprits]


def find_nan(loss, params):
    report = pb.find_nan(loss, params)
    return [report.line] if report.found else None


def by_check_grads(loss, params):
    try:
        check_grads(jax.jit(loss), (params,), order=1, modes=["rev"])
    except AssertionError:
        return []


def by_debug_nans(loss, params):
    try:
        with jax.debug_nans(True):
            jax.block_until_ready(jax.value_and_grad(loss)(params))
    except FloatingPointError as error:
        chain = (each.__traceback__ for each in (error, error.__cause__) if each)
        return [line for each in chain for line in innermost(each)]


def by_checkify(loss, params):
    checked = checkify.checkify(jax.value_and_grad(loss), checkify.float_checks)
    error = jax.jit(checked)(params)[0].get_exception()
    return error and innermost(error.traceback_info.as_python_traceback())


def innermost(frames):
    own = (each for each in traceback.extract_tb(frames) if "gradient_faults" in each.filename)
    return [each.lineno for each in own][-1:]


TOOLS = {
    "pb.gradcheck": gradcheck,
    "pb.find_nan": find_nan,
    "check_grads": by_check_grads,
    "jax_debug_nans": by_debug_nans,
    "checkify": by_checkify,
}


def outcome(tool, case, arguments):
    try:
        lines = tool(*arguments)
    except Exception:
        return "cannot run"
    if lines is None:
        return "silent"
    if case in CORRECT.values():
        return "false alarm"
    return "located" if marked_line(case) in lines else "noticed"


def main():
    warnings.simplefilter("ignore")
    rows = {}
    for kind, cases in {"wrong gradient": WRONG_GRADIENTS, "NaN": NANS, "correct": CORRECT}.items():
        for name, case in cases.items():
            arguments = case()
            rows[kind, name] = {key: outcome(tool, case, arguments) for key, tool in TOOLS.items()}
    table = pd.DataFrame(rows).T
    counts = table.groupby(level=0).apply(lambda part: part.apply(pd.Series.value_counts))
    totals = counts.fillna(0).astype(int).to_string()
    print(f"JAX {jax.__version__}", table.to_string(), totals, sep="\n\n")


if __name__ == "__main__":
    main()
