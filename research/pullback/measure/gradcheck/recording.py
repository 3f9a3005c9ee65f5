"""Records what each derivative rule receives while the real gradient is computed."""

import enum
import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.extend.core import Primitive, jaxprs_in_params

from pullback.jaxprs import source
from pullback.jaxprs.interpreter import (
    CALLS,
    CONTROL,
    RULES,
    Path,
    Retracer,
    bind,
    body_of,
    is_real,
    nested,
    opened,
)
from pullback.measure.gradcheck.program import Program, is_key
from pullback.native.host import cpu_device

# Of a rule in a loop, evenly spaced calls are kept up to these limits.
_MOST_CALLS, _MOST_BYTES = 2**16, 2**27


class Suspect(enum.Enum):
    """Whose derivative an equation has, in the order in which they are suspected."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    LAST = enum.auto()  # JAX's own, and a library's that leaves something out on purpose


class Call(NamedTuple):
    """The operands, which of them are differentiated, and the real results' cotangents."""

    args: list[np.ndarray]
    varies: np.ndarray
    seeds: list[np.ndarray] | None


@dataclass
class Site:
    """One place in the program where a rule is used."""

    path: Path
    calls: list[Call] = field(default_factory=list)
    seen: int = 0
    stride: int = 1

    def record(self, *parts: Any) -> None:
        if self.seen % self.stride == 0:
            self.calls.append(call := Call(*jax.tree.map(np.array, parts)))
            size = sum(x.nbytes for x in jax.tree.leaves(call))
            if len(self.calls) > min(_MOST_CALLS, max(_MOST_BYTES // size, 2)):
                self.calls, self.stride = self.calls[::2], 2 * self.stride
        self.seen += 1


class Recording(Retracer):
    """The gradient of a scalar program, which notes the calls of the `suspects` as it runs.

    With `forward`, it is the program itself, whose rules are opened and get no cotangents.
    """

    def __init__(self, program: Program, *suspects: Suspect, forward: bool = False) -> None:
        self._suspects = suspects if cpu_device() else ()  # JAX runs a callback on a CPU
        self.forward = forward
        self.sites: list[Site] = []
        function = functools.partial(self.run, program.closed)
        gradient = jax.grad(lambda args: function(*args)[0])
        traced = function if forward else lambda *args: gradient(args)
        self._compiled = program.traced(traced, program.closed.in_avals).compiled()
        self._last: Sequence[Any] = ()

    def __call__(self, *arrays: Any) -> list[np.ndarray]:
        for site in self.sites:
            site.calls, site.seen, site.stride = [], 0, 1
        self._last = arrays
        return self._compiled(*arrays)

    def calls_at(self, *arrays: Any) -> list[list[Call]]:
        """Those of each site. The program is not run again if it has just run on these arrays."""
        if [*map(id, arrays)] != [*map(id, self._last)]:
            self(*arrays)
        return [site.calls for site in self.sites]

    def changes(self, eqn: Any) -> bool:
        return suspect(eqn) in self._suspects

    def equation(self, eqn: Any, args: list[Any]) -> list[Any]:
        if self.changes(eqn):
            self.sites.append(site := Site(self.path))
            if not self.forward:
                return _tapped(site.record, args, bind(source.with_own_lines(eqn), args))
            jax.debug.callback(site.record, _as_numbers(args), np.ones(len(args), bool), None)
        elif self.forward and eqn.primitive.name in RULES:
            return self.run(body_of(eqn), *args)
        return super().equation(eqn, args)


def definitions(eqn: Any) -> list[Any]:
    """JAX's record of where the derivative rule is defined, and then its function."""
    if eqn.primitive.name not in RULES:
        return []
    rule = eqn.params.get("bwd") or eqn.params["jvp_jaxpr_fun"]
    return [rule.debug_info, opened(body_of(eqn)).debug_info]


def suspect(eqn: Any) -> Suspect | None:
    """None for JAX's plain operations and its control flow."""
    name, avals = eqn.primitive.name, [var.aval for var in eqn.invars]
    arrays = all(isinstance(aval, jax.core.ShapedArray) for aval in avals)
    if name in CALLS + CONTROL or not arrays or not any(map(is_real, avals)):
        return None
    if name in RULES:
        files = [each.func_filename or source.JAX for each in definitions(eqn)]
        # A wrapper, such as Equinox's or `jax.custom_gradient`, computes nothing of its own.
        if (body := opened(body_of(eqn)).eqns) and all(source.users_line((x,)) for x in body):
            return Suspect.USER
    elif eqn.primitive not in _primitives_of_jax(len(sys.modules)):
        files = [source.innermost_line((eqn,)).file or source.JAX]
    else:
        holds_code = any(jaxprs_in_params(eqn.params)) and not name.startswith(
            ("scatter", "reduce")
        )
        return Suspect.LAST if holds_code or name == "call_hi_primitive" else None
    if any(map(source.is_users, files)):
        return Suspect.USER
    stops = any(each.primitive.name == "stop_gradient" for each in nested([eqn]))
    return Suspect.LAST if stops or files[0].startswith(source.JAX) else Suspect.LIBRARY


@functools.lru_cache(1)
def _primitives_of_jax(imported: int) -> set[Primitive]:
    """`imported` is the number of modules, since a new one may define more."""
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("jax.")]
    return {x for each in modules for x in vars(each).values() if isinstance(x, Primitive)}


def _tapped(record: Callable[..., None], args: list[Any], results: list[Any]) -> list[Any]:
    """The same results, whose cotangents go to `record` with the operands."""

    def forward(args: Any, real: Any) -> Any:
        varies = np.array([each.perturbed for each in args])
        args, real = custom_vjp_primal_tree_values((args, real))
        return real, (_as_numbers(args), varies)

    def backward(kept: Any, seeds: Any) -> Any:
        whole = [jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in seeds]
        jax.debug.callback(record, *kept, whole)
        return None, seeds

    tap = jax.custom_vjp(lambda args, real: real)
    tap.defvjp(forward, backward, symbolic_zeros=True)
    real = iter(tap(args, [*filter(is_real, results)]))
    return [next(real) if is_real(each) else each for each in results]


def _as_numbers(args: Sequence[Any]) -> list[Any]:
    return [jax.random.key_data(x) if is_key(x) else x for x in map(jnp.asarray, args)]
