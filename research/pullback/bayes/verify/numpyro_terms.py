"""The terms of NumPyro's own potential energy for an untouched model, compiled by XLA."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpyro import handlers
from numpyro.infer.util import potential_energy

from pullback.agreement import Tensors
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing.handlers import Fixed
from pullback.bayes.model.tracing.precision import Precision
from pullback.bayes.model.tracing.traced import Key
from pullback.errors import InputError, first_line
from pullback.jaxprs.interpreter import (
    RULES,
    Retracer,
    bind,
    body_of,
    is_real,
    loop_operands,
    nested,
)
from pullback.native.precision import in_precision

_MOST_ITERATIONS = 100_000
_QUICK_COMPILE: Any = {"xla_backend_optimization_level": 0}


class NumPyroTerms:
    """Call it with each continuous site's unconstrained value, as arrays of `dtype`.

    The `discrete` sites are held at the values given. `epsilon` is that of the coarsest type in
    the program. If the model does not run in this `precision`, InputError says why. With
    `data_first`, what depends on the data alone is computed step by step, as outside `jit`.
    """

    def __init__(
        self,
        source: TracedModel,
        precision: Precision,
        discrete: Mapping[str, np.ndarray],
        data_first: bool = False,
    ) -> None:
        self.dtype = np.float64 if precision.traces_x64 else np.float32
        model, shapes = precision.bind(source.function, *source.given), source.traced.shapes
        # NumPyro reads the values of a backward scan in the order of its steps.
        held = {n: z[::-1] if source.joint.finite[n].in_reverse else z for n, z in discrete.items()}
        try:
            with jax.default_matmul_precision("highest"):
                traced = precision.as_it_is(functools.partial(_terms, model, held), shapes)
            closed = traced.jaxpr
            if data_first:
                with in_precision(precision.traces_x64):
                    closed = _DataFirst().retraced(closed)
            jaxpr, self._data = closed.jaxpr, closed.consts
            point: list[Any] = [np.zeros(shape, self.dtype) for shape in shapes.values()]
            # As arguments the data are not folded, which XLA does slowly.
            run = functools.partial(_BoundedLoops().run_on, jaxpr)
            self._run = compiled(run, precision.traces_x64, self._data, *point)
        except Exception as error:  # the model's own code runs, under other handlers
            cause = first_line(error)
            raise InputError(f"NumPyro fails with {type(error).__name__}: {cause}.") from None
        self._keys = list(traced.positions)
        types = {v.aval.dtype for e in nested(jaxpr.eqns) for v in e.outvars if is_real(v.aval)}
        self.epsilon = max(float(jnp.finfo(each).eps) for each in (self.dtype, *types))

    def __call__(self, point: Tensors) -> dict[Key, np.ndarray]:
        return dict(zip(self._keys, self._run(self._data, *point.values()), strict=True))


def compiled(function: Callable[..., Any], x64: bool, *example: Any) -> Callable[..., Any]:
    """`function` for arguments like these, compiled quickly and giving NumPy arrays."""
    with in_precision(x64):
        program = jax.jit(function).lower(*example).compile(_QUICK_COMPILE)

    def run(*args: Any) -> Any:
        with in_precision(x64):
            return jax.device_get(program(*args))

    return run


def _terms(
    model: Callable[[], Any], discrete: Mapping[str, np.ndarray], params: dict[str, Any]
) -> dict[Key, Any]:
    held = handlers.condition(model, {name: jnp.asarray(z) for name, z in discrete.items()})
    with handlers.trace() as sites:
        potential_energy(Fixed(held), (), {}, params)
    terms = {}
    for name, site in sites.items():
        if site["type"] == "sample":
            scale = 1 if site["scale"] is None else site["scale"]
            terms[_key(name, params)] = scale * site["fn"].log_prob(site["value"])
    return terms


def _key(name: str, latent: Collection[str]) -> Key:
    """NumPyro adds a latent site's log Jacobian, and a circular one's prior, as a factor."""
    if str(name).endswith("_log_det"):
        owners = [site for site in latent if name.endswith(f"_{site}_log_det")]
        if owners:
            return "jacobian", max(owners, key=lambda site: len(str(site)))
    if (angle := str(name).removesuffix("_factor") + "_unwrapped") in latent:
        return "prior", angle
    return "term", name


class _DataFirst(Retracer):
    def constant(self, value: Any, aval: Any) -> Any:
        return np.asarray(value, aval.dtype) if isinstance(aval.dtype, np.dtype) else value

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if any(isinstance(arg, jax.core.Tracer) for arg in args):
            return bind(eqn, args)
        with jax.core.eval_context():
            return bind(eqn, args)


class _BoundedLoops(Retracer):
    """A loop that does not end gives NaN. One may wait for a tolerance that float32 cannot meet."""

    def run_on(self, jaxpr: Any, data: list[Any], *point: Any) -> list[Any]:
        return self.run(ClosedJaxpr(jaxpr, data), *point)

    def changes(self, eqn: Any) -> bool:
        return eqn.primitive.name in ("while", "call_hi_primitive")

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name == "while":
            return self._loop(eqn, args)
        if name == "call_hi_primitive":  # its body does not exist until it is expanded
            expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
            return self.run(jax.make_jaxpr(expand)(*args), *args)
        if name in RULES:
            return self.run(body_of(eqn), *args)
        if name == "custom_linear_solve":
            return self.rebound(eqn, args)
        return super().equation(eqn, args)

    def _loop(self, eqn: Any, args: list[Any]) -> list[Any]:
        tested, (fixed, start, _) = args[: eqn.params["cond_nconsts"]], loop_operands(eqn, args)

        def goes_on(state: tuple[Any, list[Any]]) -> Any:
            (going,) = self.run(eqn.params["cond_jaxpr"], *tested, *state[1])
            return going & (state[0] < _MOST_ITERATIONS)

        def step(state: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
            (going,) = self.run(eqn.params["cond_jaxpr"], *tested, *state[1])
            new = self.run(body_of(eqn), *fixed, *state[1])
            if going.ndim:  # under `vmap`, each element stops by itself
                new = [jnp.where(going.T, a.T, b.T).T for a, b in zip(new, state[1], strict=True)]
            return state[0] + 1, new

        count, ends = jax.lax.while_loop(lambda s: jnp.any(goes_on(s)), step, (0, start))
        return [jnp.where(count < _MOST_ITERATIONS, x, jnp.nan) if is_real(x) else x for x in ends]
