"""A density beside NumPyro's own, which owes nothing to Pullback's tracing, lowering or kernels.

The user's function runs on the arguments as they were given, in the precision of the caller's JAX.
Terms are compared row by row, so that one wrong row among a million shows in float32 too.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pullback.agreement import Comparison, Evaluation, Tensors, compare, tolerance
from pullback.bayes.model.density import Density
from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.traced import Key
from pullback.bayes.verify.as_written import AsWritten
from pullback.bayes.verify.numpyro_terms import NumPyroTerms, compiled
from pullback.errors import InputError
from pullback.ir.backends.choice import Backends
from pullback.ir.backends.executable import Executable
from pullback.native.resources import usable_cores

POINTS = 8
_SLACK = 10.0  # times the usual tolerance, for what the data lose in sums before a term sees them
_MARGIN = 20.0  # times the largest error that rounding at random has shown
_ZERO_DENSITY = -1e30  # stands for -inf, which `compare` would leave out
_SUM = 1e-4, 1e-9  # the absolute and relative error allowed in a program's sum of the terms
# Rough seconds for the comparison: in any case, and for each second that the model took to trace.
_LEAST_SECONDS, _PER_TRACE, _AFFORDABLE = 0.3, 6.0, 0.1


@dataclasses.dataclass(frozen=True)
class TermComparison(Comparison):
    """The term that differs most among those of the site `tensor` or, if None, the sum of all."""

    precision: str  # in which NumPyro ran

    @property
    def label(self) -> str:
        if self.tensor is None:
            return "the sum of all terms"
        index = f" at {list(self.index)}" if self.index else ""
        return f"the term of site {self.tensor!r}{index}"


def numpyro_warnings(density: Density, points: np.ndarray, seconds: float) -> list[str]:
    """What the comparison has against a run, if the run's `seconds` are ten times what it takes."""
    if _LEAST_SECONDS + _PER_TRACE * density.source.seconds > _AFFORDABLE * seconds:
        return []
    try:
        return objections(compare_with_numpyro(density, points, density.native(gradients=1)))
    except InputError:
        return []  # `check()` says why there is nothing to compare with


def objections(comparisons: Sequence[TermComparison]) -> list[str]:
    """One warning that names the sites that differ, or none."""
    wrong = [each for each in comparisons if not each.agrees]
    if not wrong:
        return []
    found = "; ".join(
        f"{each.label} is {each.found:.8g}, and NumPyro's is {each.expected:.8g}"
        for each in wrong[:3]
    )
    advice = "Do not use these results. Use NumPyro's own sampler, and please report this."
    if wrong[0].precision == "float32":
        advice = (
            "These draws may not suit your float32 script. Call numpyro.enable_x64() and fit "
            "again. If this remains, use NumPyro's own sampler, and please report it."
        )
    return [f"Pullback's log density is not NumPyro's: {found}. {advice}"]


def compare_with_numpyro(
    density: Density, points: np.ndarray, program: Executable | None = None
) -> list[TermComparison]:
    """For each site, worst first, the term that differs most from NumPyro's at some `points`.

    A latent site counts as one term, with its log Jacobian. If a `program` of the density is given
    and does not give the terms' sum, that is listed too. InputError says why NumPyro has no answer.
    """
    if not density.is_numpyros_potential:
        raise InputError("NumPyro's potential energy is another function for this model.")
    points = points[np.linspace(0, len(points) - 1, min(POINTS, len(points))).astype(int)]
    found = _compared(density, _Terms(density.source, points[0], False), points, program)
    if all(each.agrees for each in found):
        return found
    # At a tie, such as `floor(2.1 / 0.1)`, JAX itself can decide otherwise outside `jit`.
    return _compared(density, _Terms(density.source, points[0], True), points, program)


def _compared(
    density: Density, terms: "_Terms", points: np.ndarray, program: Executable | None
) -> list[TermComparison]:
    worst: dict[str | None, Comparison] = {}
    for x in points.astype(terms.dtype).astype(np.float64):
        found = terms.compared(x)
        if program and all(each.agrees for each in found):
            found += _sum_faults(density, program, terms.log_density, x)
        for each in found:
            worst[each.tensor] = max(each, worst.get(each.tensor, each), key=_excess)
        if not all(each.agrees for each in found):
            # NumPyro has run the function as it is now, which may not be the one that was lowered.
            density.source.check_unchanged()
            break
    ranked = sorted(worst.values(), key=_excess, reverse=True)
    return [TermComparison(**vars(each), precision=terms.dtype.__name__) for each in ranked]


def _excess(comparison: Comparison) -> float:
    return -1.0 if comparison.difference is None else comparison.difference / comparison.allowed


class _Terms:
    """Each site's terms, by NumPyro and by Pullback, at unconstrained points.

    Discrete sites are held at a draw z given `x`, since p(x) = p(x, z) / p(z | x) (Chib 1995).
    """

    def __init__(self, source: TracedModel, x: np.ndarray, data_first: bool) -> None:
        self._source, self._held, draw = source, np.zeros(0), dict[str, np.ndarray]()
        self._log_conditional: Callable[[np.ndarray], Any] = lambda x: 0.0
        if source.marginal:
            self._held = source.marginal.complete(x[None])[0, len(x) :]
            draw, log_conditional = source.marginal.drawn(x)
            self._log_conditional = compiled(log_conditional, True, x)
        self._keys = [key for key in source.joint.positions if key[0] in ("term", "jacobian")]
        self._outputs = Outputs(source.joint, self._keys)
        self._numpyros = _numpyro_terms(source, draw, x, data_first)
        self.dtype, self._epsilon = self._numpyros.dtype, self._numpyros.epsilon

    def log_density(self, x: np.ndarray) -> float:
        return float(sum(map(np.sum, self._ours(x).values())) - self._log_conditional(x))

    def compared(self, x: np.ndarray) -> list[Comparison]:
        point, ours = self._source.traced.split(x.astype(self.dtype)), self._ours(x)
        theirs = self._theirs(point)[1]
        ours = {site: np.zeros(()) for site in theirs} | ours
        expected = {site: theirs.get(site, np.zeros(())) for site in ours}
        for site in [site for site in ours if ours[site].shape != expected[site].shape]:
            return [Comparison(site, (), ours[site].sum(), expected[site].sum(), np.inf, 1.0)]

        def judged(expected: Tensors) -> list[Comparison]:
            least = _SLACK * tolerance(self._epsilon)
            found = compare((0.0, ours), (0.0, expected), self._theirs, point, self._epsilon)
            return [dataclasses.replace(c, allowed=max(c.allowed, least)) for c in found[1:]]

        if all(each.agrees for each in judged(expected)):
            return judged(expected)
        return judged(self._without_rounding(x, ours, expected))

    def _without_rounding(self, x: np.ndarray, ours: Tensors, theirs: Tensors) -> Tensors:
        """NumPyro's terms, with NaN for those that lose as many digits as they differ by."""
        theirs = dict(theirs)
        for trial in self._as_written.term_trials(np.concatenate([x, self._held])):
            for site, terms in self._by_site(trial).items():
                with np.errstate(invalid="ignore"):
                    error = np.abs(terms.reshape(ours[site].shape) - ours[site])
                    differs = np.abs(theirs[site] - ours[site]) > _MARGIN * error
                theirs[site] = np.where(differs | ~np.isfinite(ours[site]), theirs[site], np.nan)
        return theirs

    @functools.cached_property
    def _as_written(self) -> AsWritten:
        dtype = np.float64 if self._epsilon == np.finfo(np.float64).eps else np.float32
        return AsWritten(self._source.joint, self._keys, dtype)

    def _ours(self, x: np.ndarray) -> Tensors:
        rows = self._outputs(np.concatenate([x, self._held])[None])
        return self._by_site({key: row[0] for key, row in rows.items()})

    def _theirs(self, point: Tensors) -> Evaluation:
        terms = self._by_site(self._numpyros(point))
        return 0.0, {site: np.where(t == -np.inf, _ZERO_DENSITY, t) for site, t in terms.items()}

    def _by_site(self, terms: Mapping[Key, Any]) -> Tensors:
        found: Tensors = {}
        for (_, site), term in terms.items():
            term = np.asarray(term, np.float64)
            is_latent = site in self._source.joint.shapes
            found[site] = np.asarray(found.get(site, 0.0) + (term.sum() if is_latent else term))
        return found


def _numpyro_terms(
    source: TracedModel, discrete: Mapping[str, np.ndarray], x: np.ndarray, data_first: bool
) -> NumPyroTerms:
    """In the caller's precision or, where the model gives no number in that, in float64."""
    precision = source.precision
    if not precision.as_caller and not precision.is_float64:
        with contextlib.suppress(InputError):
            own = NumPyroTerms(source, precision.callers, discrete, data_first)
            terms = own(source.traced.split(x.astype(own.dtype))).values()
            if not any(term.size and np.isnan(term).all() for term in terms):
                return own
    return NumPyroTerms(source, precision, discrete, data_first)


def _sum_faults(
    density: Density, program: Executable, log_density: Callable[[np.ndarray], float], x: np.ndarray
) -> list[Comparison]:
    """Nothing if `program` gives the terms' sum. Else the sites whose own programs do not."""
    if not (fault := _sum_fault(None, program, log_density, x)):
        return []
    traced, faults = density.source.traced, []
    for site in traced.names("term"):
        key: Key = ("term", site)
        own = Backends(density.program_of(site)).executable(threads=usable_cores())
        terms = Outputs(traced, [key])
        faults += _sum_fault(site, own, lambda x, t=terms, k=key: t(x[None])[k].sum(), x)  # type: ignore[misc]
    return faults or fault


def _sum_fault(
    site: str | None, program: Executable, total: Callable[[np.ndarray], float], x: np.ndarray
) -> list[Comparison]:
    found, expected = program.run(x)[0], total(x)
    if abs(found - expected) <= _SUM[0] + _SUM[1] * abs(expected):
        return []
    (comparison,) = compare(
        (found, {}),
        (expected, {}),
        lambda point: (total(point["x"]), {}),
        {"x": x},
        float(np.finfo(np.float64).eps),
    )
    return [] if comparison.agrees else [dataclasses.replace(comparison, tensor=site)]
