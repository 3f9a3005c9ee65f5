"""The switches of the optimisation passes."""

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class Passes:
    """Which passes run. The result is the same, within rounding, with any of them off."""

    fold: bool = True  # compute at lowering time what depends on the data alone
    identities: bool = True  # algebraic identities, and sums pushed through linear operations
    cse: bool = True  # build each distinct expression once
    dead_code: bool = True  # drop what the result does not need
    fuse: bool = True  # superinstructions
    merge_rows: bool = True  # compute identical rows once, and per group what is so
    sufficient_statistics: bool = True  # Gaussian terms per cell or as a quadratic form
    sort_rows: bool = True  # order rows by group, so that gathers and scatters become runs
    dense_covariance: bool = True  # differentiate a Gaussian by its covariance, not its factor
    vectorise: bool = True  # many short terms of one form as one vector
    in_place: bool = True  # an iteration touches only those elements of a long carry that it uses
    scaled_products: bool = True  # a log-sum-exp recursion without exp and log in the loop
    squared_carries: bool = True  # a recursion on a scale runs on its square
    blocks: bool = True  # run long chains in cache-sized blocks
    reuse_slots: bool = True  # share arena cells between values that are not live together
    compile: bool = True  # machine code for the program, where a job is long enough to gain by it


# Only what a long program needs to fit in memory and time. None of it changes the arithmetic.
_STRUCTURAL = ("fold", "cse", "dead_code", "in_place", "reuse_slots")
PLAIN = Passes(**{field.name: field.name in _STRUCTURAL for field in fields(Passes)})
