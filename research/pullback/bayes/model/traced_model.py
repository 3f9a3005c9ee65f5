"""A model traced once on its data: its sites and terms at any points, without XLA if the IR can."""

import dataclasses
import functools
import math
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpyro.distributions import biject_to

from pullback.bayes.model.discrete.marginal import Marginal
from pullback.bayes.model.outputs import Outputs, Values, chunks, count_of
from pullback.bayes.model.replay import Inputs, Statement, at_values, inputs_read, replay
from pullback.bayes.model.tracing.checks import check_codes
from pullback.bayes.model.tracing.conversions import with_meaning_kept
from pullback.bayes.model.tracing.model import trace_in_suitable_precision, trace_model
from pullback.bayes.model.tracing.precision import Precision, callers_precision, private_copy
from pullback.bayes.model.tracing.sites import Role, with_role
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.model.unchanged import require_same, snapshot
from pullback.errors import InputError, nearest

Part = Literal["whole", "prior", "no_jacobian"]  # of the log density

POINTS = "the points:"  # asks `constrain` for the unconstrained points beside the sites
_KEPT_OUTPUTS = 4
_GIVEN = "given:"  # sets an input that is a constrained value apart from the site's own


class TracedModel:
    """`function(*args, **kwargs)`, traced once on copies of the data, which took `seconds`.

    Every density of the model shares one, and so does whatever concerns these data later: the
    function is not run again for it. `traced` splits and joins the flat vector. In it the discrete
    latent sites, which `summed` names, are summed out. `joint` takes them as inputs and has every
    site's outputs; without such sites it is `traced`. A variant for a refit is given its `joint`.

    `given` holds the arguments in the caller's types, and `bound` is the model on `args` and
    `kwargs`, which have the types of its `precision`. `as_lowered` is a snapshot of the function.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        precision: Precision | None = None,
        joint: Traced | None = None,
    ) -> None:
        start = time.perf_counter()
        self.function, self.given = function, private_copy((args, kwargs))
        self.as_lowered = function if precision else snapshot(function)
        bind = functools.cache(lambda precision: precision.bind(function, *self.given))
        if precision:
            self.joint = joint or trace_model(bind(precision), precision)
        else:
            caller = with_meaning_kept(callers_precision(self.given), function, self.given)
            self.joint, precision = trace_in_suitable_precision(bind, caller)
        self.precision, self.bound = precision, bind(precision)
        self.args, self.kwargs = self.bound.args, self.bound.kwargs
        self.sites, self.summed = self.joint.sites, tuple(self.joint.finite)
        self.marginal = Marginal(self.joint) if self.summed else None
        self.traced = self.marginal.traced if self.marginal else self.joint
        check_codes(self.traced, self.given)
        self._forward: dict[tuple[Key, ...], Outputs] = {}
        self._inverse: dict[tuple[str, ...], Outputs] = {}
        self.seconds = time.perf_counter() - start

    def names(self, *roles: Role) -> list[str]:
        return with_role(self.sites, *roles)

    def density_keys(self, part: Part) -> list[Key]:
        """The outputs that a density needs. Latent values tell constraining from the rest."""
        prior_only = part == "prior"
        return [
            (kind, name)
            for kind, name in self.traced.positions
            if name in self.traced.shapes or (kind != "value" and prior_only == (kind == "prior"))
            if (kind, part) != ("jacobian", "no_jacobian") and kind != "mask"
        ]

    def evaluate(self, keys: Sequence[Key], xs: np.ndarray) -> dict[Key, np.ndarray]:
        """Chosen values and elementwise terms at each row of `xs`.

        Those that depend on discrete sites are taken at one draw of these given the row, which is
        the same whenever the rows are.
        """
        traced = self.traced
        if self.marginal and not traced.positions.keys() >= set(keys):
            traced, xs = self.joint, self.marginal.complete(xs)
        if (chosen := tuple(keys)) not in self._forward:
            self._forward[chosen] = Outputs(traced, chosen)
        return self._forward[chosen](xs)

    def constrain(self, xs: np.ndarray, sites: Sequence[str] | None) -> dict[str, np.ndarray]:
        known = self.joint.names("value")
        names = known if sites is None else [sites] if isinstance(sites, str) else list(sites)
        if POINTS in names:
            names.remove(POINTS)
            return self.constrain(xs, names) | {POINTS: xs}
        _check_names(names, known, "a latent or deterministic site")
        keys: list[Key] = [("value", name) for name in names]
        return {name: v for (_, name), v in self.evaluate(keys, xs).items()}

    def most_probable(self, x: np.ndarray) -> dict[str, np.ndarray]:
        """Each site's value at one point, with the most probable discrete values given it."""
        xs = self.marginal.most_probable(x[None]) if self.marginal else x[None]
        outputs = Outputs(self.joint, [("value", name) for name in self.joint.names("value")])
        return {name: rows[0, ...] for (_, name), rows in outputs(xs).items()}

    def unconstrain(self, values: Mapping[str, Any], x: np.ndarray) -> np.ndarray:
        _check_names(list(values), list(self.traced.shapes), "a latent site")
        given = {name: self._as_value(name, value) for name, value in values.items()}
        x = self.points({name: value[None] for name, value in given.items()}, x[None])[0]
        free, back = self.traced.split(x), self.constrain(x[None], list(given))
        for name, value in given.items():
            if not np.isfinite(free[name]).all() or not np.allclose(
                back[name][0], value, 1e-5, 1e-6
            ):
                raise InputError(f"the value given for site {name!r} is not inside its support")
        return x

    def points(self, draws: Values, xs: np.ndarray | None = None) -> np.ndarray:
        """The flat vectors at which latent sites have these `draws`. The others are as in `xs`."""
        xs = np.zeros((count_of(draws), self.traced.size)) if xs is None else xs.copy()
        if (names := tuple(n for n in draws if n in self.joint.shapes)) not in self._inverse:
            self._inverse[names] = _inverse(self.joint, names)
        pieces = self.traced.split(xs)
        inputs = pieces | {(n if n in self.summed else _GIVEN + n): draws[n] for n in names}
        for (_, name), free in self._inverse[names].at(inputs, len(xs)).items():
            # A backward scan stacks its steps in reverse, but reads its input forwards.
            free = free[:, ::-1] if self.sites[name].in_reverse else free
            pieces[name][...] = free.reshape(pieces[name].shape)
        return xs

    def at(
        self, kind: str, names: Sequence[str], draws: Values, elements: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """An output of each named site at `draws` of all the latent sites, by default whole."""
        outputs = self.outputs(kind, names)
        outputs = outputs if elements is None else outputs.only(elements)
        return {name: values for (_, name), values in outputs.at(draws, count_of(draws)).items()}

    def outputs(self, kind: str, names: Sequence[str]) -> Outputs:
        """What `at` runs. The last few are kept, so that blocks of rows share one lowering."""
        return self._outputs(tuple((kind, name) for name in names))

    def totals(self, names: Sequence[str], draws: Values) -> dict[str, np.ndarray]:
        """Each named site's log density, summed over its elements, for each of the `draws`."""
        outputs = self.outputs("term", names)
        totals = {name: np.empty(count_of(draws)) for name in names}
        for rows in chunks(count_of(draws), outputs.cells):
            part = {name: values[rows] for name, values in draws.items()}
            for (_, name), terms in outputs.at(part, count_of(part)).items():
                totals[name][rows] = terms.sum(axis=tuple(range(1, terms.ndim)))
        return totals

    @functools.cached_property
    def marginal_of_values(self) -> Marginal:
        """`marginal` as a function of the continuous sites' constrained values."""
        assert self.marginal
        return self.marginal.of_values()

    def is_summed_in(self, name: str) -> bool:
        """Whether discrete sites are summed out of each of this site's terms, one by one.

        They are not if it depends on none, or if a term is itself a sum over many of their values.
        """
        return bool(self.marginal and name in self.marginal_of_values.pointwise)

    def log_likelihood(
        self, names: Sequence[str], draws: Values, elements: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Each named site's terms at `draws`, or those at some flat positions among them.

        With discrete sites summed out, a term is an observation's given all the others.
        """
        summed = [name for name in names if self.is_summed_in(name)]
        others = [name for name in names if name not in summed]
        terms = self.at("term", others, draws, elements) if others else {}
        if summed:
            marginal = self.marginal_of_values
            xs = marginal.points(draws, count_of(draws))
            terms |= {name: marginal.terms(name, xs, elements) for name in summed}
        return {name: terms[name] for name in names}

    def observations(self, name: str, draws: Values) -> np.ndarray:
        """The flat positions of those of a site's terms that the model does not mask.

        A mask that is computed from parameters may let any row in, so it leaves none out.
        """
        if ("mask", name) in self.joint.positions and self.joint.is_constant(("mask", name)):
            first = {site: values[:1] for site, values in draws.items()}
            return np.flatnonzero(self.at("mask", [name], first)[name])
        return np.arange(math.prod(self.sites[name].batch_shape))

    @functools.cached_property
    def roots(self) -> list[str]:
        """The latent sites whose distribution depends on no other."""
        reads = inputs_read(self._at_values)
        return [name for name in self.names("latent") if reads["term", name] <= {name}]

    def may_be_prior(self, factor: str) -> bool:
        """Whether a factor has a term for each element of a latent site that it reads."""
        shape, reads = self.sites[factor].batch_shape, inputs_read(self._at_values)["term", factor]
        return any(self.sites[name].shape[: len(shape)] == shape for name in reads)

    def terms_and_data(self, draws: Values) -> list[np.ndarray]:
        """Those of every site at some draws, in the order of their names."""
        keys = (key for key in self._at_values.positions if key[0] in ("term", "observed"))
        outputs = Outputs(self._at_values, sorted(keys, key=str))
        return list(outputs.at(draws, count_of(draws)).values())

    def check_unchanged(self) -> None:
        """Refuses if the function, run again on its arguments, is another model."""
        precision = dataclasses.replace(self.precision)  # so that JAX has cached nothing for it
        model = precision.bind(self.function, *self.given)
        with warnings.catch_warnings(action="ignore"):
            require_same(lambda: trace_model(model, precision), self.joint)

    @functools.cached_property
    def _at_values(self) -> Traced:
        return at_values(self.joint)

    @functools.cached_property
    def _outputs(self) -> Callable[[tuple[Key, ...]], Outputs]:
        return functools.lru_cache(_KEPT_OUTPUTS)(functools.partial(Outputs, self._at_values))

    def _as_value(self, name: str, value: Any) -> np.ndarray:
        shape = self.joint.aval(("value", name)).shape
        try:
            return np.broadcast_to(np.asarray(value, np.float64), shape)
        except (TypeError, ValueError):
            count = f"{math.prod(shape)} numbers in shape {shape}" if shape else "one number"
            raise InputError(f"site {name!r} takes {count}, not {value!r:.80}") from None


def _check_names(names: Sequence[str], known: Sequence[str], kind: str) -> None:
    for name in set(names).difference(known):
        raise InputError(f"{name!r} is not {kind} of the model.{nearest(name, known)}")


def _inverse(joint: Traced, names: Sequence[str]) -> Outputs:
    """The continuous sites among `names`, unconstrained. A support can depend on earlier sites."""
    continuous = [name for name in names if name not in joint.finite]

    def visit(statement: Statement, inputs: Inputs) -> None:
        if statement.site in continuous:
            statement.value = statement.part(inputs[_GIVEN + statement.site])
            statement.output("free", biject_to(statement.distribution.support).inv(statement.value))

    shapes = {_GIVEN + name: joint.sites[name].shape for name in continuous}
    traced = replay(joint, {**joint.shapes, **shapes}, visit)
    return Outputs(traced, [("free", name) for name in continuous])
