"""A fitted model traced again on new arguments, with the draws that its latent sites then have."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from pullback.bayes.model.outputs import Outputs, Values, count_of
from pullback.bayes.model.replay import Statement, at_values
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.arguments import nan_arguments
from pullback.bayes.model.tracing.checks import check_new_data
from pullback.bayes.model.tracing.containers import Arguments
from pullback.bayes.model.tracing.marks import has_discrete_support
from pullback.bayes.model.tracing.model import failures_explained
from pullback.bayes.model.tracing.precision import private_copy
from pullback.bayes.model.tracing.sites import (
    describe,
    marking_data_if_possible,
    with_role,
)
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.model.unchanged import require_same
from pullback.bayes.predictive.local import Locality, fits, warn_of_new_series
from pullback.bayes.predictive.rows import Rows
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.predictive.unseen import Elements, Unseen
from pullback.bayes.streams import stream
from pullback.errors import InputError


class NewData:
    """The function of `fitted` on new `arguments`, traced as `model`, at the pooled `latent` draws.

    `known` has the draws that apply to its latent sites. The other sites are to be `drawn`, and so
    are those of which only some elements are `kept`, such as the first steps of a scan.
    With `given_discrete`, other rows share a fitted discrete site, which is then not summed out.
    `missing` names an argument that has a NaN, where the fitted one had none.
    """

    def __init__(self, fitted: TracedModel, latent: Values, arguments: Arguments) -> None:
        self._fitted, self._count = fitted, count_of(latent)
        self._pair = {name: draws[[0, -1]] for name, draws in latent.items()}
        fitted.check_unchanged()
        self.precision = dataclasses.replace(fitted.precision)
        self.arguments = private_copy(arguments)
        self.model = self._trace(self.arguments)
        with warnings.catch_warnings(action="ignore"):
            require_same(lambda: self._trace(self.arguments, fitted.as_lowered), self.model)
        view = at_values(self.model, output_arguments)
        check_new_data(view, fitted.joint)
        rows = Rows(fitted, self.model, self.arguments, self._trace)
        self.missing = rows.newly_missing()
        locality = Locality(fitted, self._pair, self.model, rows)
        sites, names = self.model.sites, with_role(self.model.sites, "latent")
        if keys := [key for key in view.positions if key[0] == "observed"]:
            conditioned = Outputs(view, keys)
            pair = {n: v for n, v in self._pair.items() if n in sites and fits(v, sites[n])}
            for (_, name), data in conditioned.at(pair, 2).items():
                locality.check_conditioned(name, data[0])
        kept = {name: locality.kept(name, latent[name]) for name in names if name in latent}
        self.known = {name: draws for name, draws in kept.items() if draws is not None}
        self.kept = self._seen_elements(locality, bool(rows.changed))
        if keys:
            whole = {n: draws for n, draws in self.known.items() if fits(draws, sites[n])}
            found = conditioned.at(whole, self._count)
            self.known |= {name: data for (_, name), data in found.items()}
        for name in [n for n, draws in self.known.items() if not fits(draws, sites[n])]:
            first, shape = self.known[name], sites[name].shape
            later = [(0, 0), (0, shape[0] - first.shape[1]), *[(0, 0)] * len(shape[1:])]
            self.known[name] = np.pad(first, later)
            self.kept[name] = np.pad(np.ones(first.shape[1:], bool), later[1:])
        self.drawn = [name for name in names if name not in self.known or name in self.kept]
        shared = (n for n in fitted.summed if n in self.known and not sites[n].in_scan)
        self.given_discrete = any(map(locality.serves_new_rows, shared))

    def for_likelihood(self) -> tuple[TracedModel, dict[str, np.ndarray]]:
        """The model with its terms, and draws of its latent sites: for new rows, seeded ones."""
        for name in self.drawn:
            if name not in self._pair:
                raise InputError(
                    f"With these arguments site {name!r} is not observed and has no draws, so "
                    "there is no likelihood. Pass its data."
                )
        args, kwargs = self.arguments
        model = TracedModel(self._fitted.function, args, kwargs, self.precision)
        check_new_data(model.joint, self._fitted.joint)
        summed = set() if self.given_discrete else set(model.summed)
        for name in model.names("observed", "factor") if summed else ():
            has_discrete = ("term", name) not in model.marginal_of_values.traced.positions
            if has_discrete and not model.is_summed_in(name) and set(self.drawn) & summed:
                raise InputError(
                    f"A term of site {name!r} adds up over many discrete values, which have no "
                    "draws with these arguments. Observe it in a plate, without `to_event`."
                )
        if set(self.drawn) <= summed:
            return model, {n: v for n, v in self.known.items() if n not in self.drawn}
        simulate = Simulator(self.model, self.drawn, kept=self.kept)
        return model, self.known | simulate(self.known, self._count, stream("new latent sites", 0))

    def _seen_elements(self, locality: Locality, has_other_arrays: bool) -> Elements:
        """Of the sites that have kept their size, those whose other elements are drawn again."""
        fitted, sites = self._fitted.sites, self.model.sites
        names = [n for n in self.known if fitted[n].shape == sites[n].shape]
        unseen = Unseen(self._fitted, self._pair, self.model)
        altered = unseen.altered(names)
        for name in names:
            if name in locality.after([n for n in self._pair if n not in self.known]):
                unseen.add(name, np.ones(sites[name].shape, bool))
            is_stale = name in altered and not unseen.add(name, altered[name]) and has_other_arrays
            if sites[name].in_scan and (is_stale or locality.has_other_data(name)):
                warn_of_new_series(name)
                del self.known[name]
            elif is_stale:
                warnings.warn(
                    f"Site {name!r} keeps its fitted draws, so it does not follow the arguments "
                    "that give it another distribution. For new units, use a site of their own.",
                    stacklevel=5,
                )
        unseen.add_masked([n for n in names if fitted[n].discrete])
        return {n: ~own for n, own in unseen.found.items() if n in names and n in self.known}

    def _trace(self, arguments: Arguments, function: Callable[..., Any] | None = None) -> Traced:
        """With zeros for the latent sites, which a replay replaces."""
        model, sites = self.precision.bind(function or self._fitted.function, *arguments), {}

        def outputs(marks: handlers.Marks, _: Any) -> dict[Key, Any]:
            forecast = _Forecast(model)
            messages = handlers.run_model(forecast, zeros, marks)
            sites.update(describe(messages))
            computed = with_role(sites, "deterministic")
            found: dict[Key, Any] = {("value", n): messages[n]["value"] for n in computed}
            return found | {("observed", n): v for n, v in forecast.data.items() if n in sites}

        with failures_explained():
            traced, marks = marking_data_if_possible(
                lambda marks: self.precision.trace(functools.partial(outputs, marks), {})
            )
        return dataclasses.replace(traced, sites=sites, marks=marks)


def mark_missing(terms: Values, model: TracedModel, latent: Values) -> None:
    """Sets to NaN the observed terms that are infinite where their distribution has a NaN."""
    if not (names := [n for n in model.names("observed") if np.isinf(terms[n]).any()]):
        return

    def look(statement: Statement) -> None:
        if statement.site in names:
            nan = nan_arguments(statement.distribution, statement.arguments, statement.shape)
            event = tuple(range(-statement.distribution.event_dim, 0))
            statement.output("missing", nan.any(event).astype(float))

    outputs = Outputs(at_values(model.joint, look), [("missing", name) for name in names])
    for (_, name), missing in outputs.at(latent, len(terms[names[0]])).items():
        own = terms[name]
        own[np.isinf(own) & (missing.reshape(own.shape) != 0)] = np.nan


class _Forecast(Messenger):
    """Makes a site latent if it is conditioned on fewer steps than its scan has, and keeps those.

    NumPyro draws the remaining steps itself, where a replay could not see it.
    """

    def __init__(self, model: Callable[[], Any]) -> None:
        super().__init__(model)
        self.data: dict[str, Any] = {}

    def process_message(self, message: handlers.Site) -> None:
        if message["type"] != "control_flow" or message["fn"] is not scan_wrapper:
            return
        _, _, xs, length, reverse = message["args"]
        length = len(jax.tree.leaves(xs)[0]) if length is None else length
        stack = message["kwargs"]["substitute_stack"]
        for position, (kind, data) in enumerate(stack):
            if kind == "condition" and isinstance(data, dict) and not reverse:
                stack[position] = kind, functools.partial(self._if_whole, data, length)

    def _if_whole(self, data: dict[str, Any], length: int, site: handlers.Site) -> Any:
        value = data.get(site["name"])
        if value is None or jnp.ndim(value) != len(site["fn"].shape()) + 1 or len(value) >= length:
            return value
        self.data[site["name"]] = value
        return None


def zeros(site: handlers.Site) -> Any:
    """A latent site's value in a trace that is only replayed."""
    shape = site["fn"].shape(site["kwargs"].get("sample_shape", ()))
    return jnp.zeros(shape, int if has_discrete_support(site["fn"]) else float)


def output_arguments(statement: Statement) -> None:
    """So that lowering meets every index on which a distribution depends."""
    numbers = (x for x in statement.arguments if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    statement.output("arguments", sum((jnp.sum(x).real for x in numbers), jnp.zeros(())))
