"""A model traced on its data: its sites and terms at flat vectors, without XLA where the IR can."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from pullback.bayes.model.discrete.marginal import Marginal
from pullback.bayes.model.outputs import Outputs
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.model import trace_in_suitable_precision, trace_model
from pullback.bayes.model.tracing.precision import Precision, callers_precision, private_copy
from pullback.bayes.model.tracing.traced import Key
from pullback.errors import InputError, nearest

Part = Literal["whole", "prior", "no_jacobian"]  # of the log density

_GIVEN = "given:"  # sets an input that is a constrained value apart from the site's own


class TracedModel:
    """`function(*args, **kwargs)`, traced once on copies of the data, which took `seconds`.

    Every density of the model shares one. `traced` splits and joins the flat vector. In it the
    discrete latent sites, which `summed` names, are summed out. `joint` takes them as inputs and
    has every site's outputs; without such sites it is `traced`.

    `given` holds the arguments in the caller's types, and `bound` is the model on `args` and
    `kwargs`, which have the types of its `precision`. A variant of a model passes that on.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        precision: Precision | None = None,
    ) -> None:
        start = time.perf_counter()
        self.function, self.given = function, private_copy((args, kwargs))
        bind = functools.cache(lambda precision: precision.bind(function, *self.given))
        if precision:
            self.joint = trace_model(bind(precision), precision)
        else:
            caller = callers_precision(self.given)
            self.joint, precision = trace_in_suitable_precision(bind, caller)
        self.precision, self.bound = precision, bind(precision)
        self.args, self.kwargs = self.bound.args, self.bound.kwargs
        self.summed = tuple(self.joint.finite)
        self.marginal = Marginal(self.joint) if self.summed else None
        self.traced = self.marginal.traced if self.marginal else self.joint
        self._forward: dict[tuple[Key, ...], Outputs] = {}
        self._inverse: dict[tuple[str, ...], Outputs] = {}
        self.seconds = time.perf_counter() - start

    def density_keys(self, part: Part) -> list[Key]:
        """The outputs that a density needs. Latent values tell constraining from the rest."""
        prior_only = part == "prior"
        return [
            (kind, name)
            for kind, name in self.traced.positions
            if name in self.traced.shapes or (kind != "value" and prior_only == (kind == "prior"))
            if (kind, part) != ("jacobian", "no_jacobian")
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
        names = known if sites is None else list(sites)
        _check_names(names, known, "a latent or deterministic site")
        return {name: v for (_, name), v in self.evaluate(_values_of(names), xs).items()}

    def unconstrain(self, values: Mapping[str, Any], x: np.ndarray) -> np.ndarray:
        _check_names(list(values), list(self.traced.shapes), "a latent site")
        given = {name: self._as_value(name, value) for name, value in values.items()}
        found = self._inverted({name: value[None] for name, value in given.items()}, x[None])
        free = {name: rows[0] for name, rows in found.items()}
        x = self.traced.join(self.traced.split(x) | free)
        back = self.constrain(x[None], list(given))
        for name, value in given.items():
            if not np.isfinite(free[name]).all() or not np.allclose(
                back[name][0], value, 1e-5, 1e-6
            ):
                raise InputError(f"the value given for site {name!r} is not inside its support")
        return x

    def marginal_terms(self, site: str, draws: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """A site's pointwise log likelihood with the discrete sites summed out, if it has one.

        `draws` has the latent sites' constrained values as rows; a discrete one matters only if it
        bounds a continuous one. None if the site depends on no discrete one, or if a term of it
        is itself a sum over many of their elements.
        """
        if not self.marginal or site not in self.marginal.pointwise:
            return None
        latent = {name: draws[name] for name in self.joint.shapes if name in draws}
        xs = np.zeros((len(next(iter(draws.values()))), self.traced.size))
        for name, rows in self._inverted(latent, xs).items():
            self.traced.split(xs)[name][...] = rows
        key: Key = ("term", site)
        return Outputs(self.marginal.terms(site), [key])(xs)[key]

    def _inverted(self, given: Mapping[str, np.ndarray], xs: np.ndarray) -> dict[str, np.ndarray]:
        """The continuous sites among `given`, unconstrained. The others are as in `xs`."""
        if (names := tuple(given)) not in self._inverse:
            shapes = {_GIVEN + name: rows.shape[1:] for name, rows in given.items()}
            function = functools.partial(_inverse, self.bound, names)
            inverse = self.precision.trace(function, {**self.traced.shapes, **shapes})
            self._inverse[names] = Outputs(inverse, list(inverse.positions))
        flat = [rows.reshape(len(xs), rows[0].size) for rows in given.values()]
        return {name: v for (_, name), v in self._inverse[names](np.hstack([xs, *flat])).items()}

    def _as_value(self, name: str, value: Any) -> np.ndarray:
        shape = self.joint.aval(("value", name)).shape
        try:
            return np.broadcast_to(np.asarray(value, np.float64), shape)
        except (TypeError, ValueError):
            count = f"{math.prod(shape)} numbers in shape {shape}" if shape else "one number"
            raise InputError(f"site {name!r} takes {count}, not {value!r:.80}") from None


def _values_of(names: Sequence[str]) -> list[Key]:
    return [("value", name) for name in names]


def _check_names(names: Sequence[str], known: Sequence[str], kind: str) -> None:
    for name in set(names).difference(known):
        raise InputError(f"{name!r} is not {kind} of the model.{nearest(name, known)}")


def _inverse(
    model: Callable[[], Any], names: Sequence[str], inputs: dict[str, Any]
) -> dict[Key, Any]:
    """The model is run because a site's support can depend on the sites before it."""

    def value_of(site: handlers.Site) -> Any:
        name = site["name"]
        if handlers.is_discrete(site):
            given = inputs[_GIVEN + name] if name in names else handlers.placeholder(site)
            return given.astype(int)
        return inputs[_GIVEN + name] if name in names else handlers.constrained(inputs, site)[0]

    sites = handlers.run_model(model, value_of)
    free = [sites[name] for name in names if not handlers.is_discrete(sites[name])]
    return {("value", s["name"]): handlers.bijection(s).inv(s["value"]) for s in free}
