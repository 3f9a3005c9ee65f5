"""A fitted model traced again on new arguments, with the draws that its latent sites then have."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.primitives import Messenger

from pullback.bayes.model.outputs import Outputs, Values, count_of
from pullback.bayes.model.replay import Statement, at_values, inputs_read
from pullback.bayes.model.traced_model import TracedModel
from pullback.bayes.model.tracing import handlers
from pullback.bayes.model.tracing.arguments import nan_arguments
from pullback.bayes.model.tracing.checks import check_new_data
from pullback.bayes.model.tracing.containers import Arguments
from pullback.bayes.model.tracing.model import failures_explained
from pullback.bayes.model.tracing.precision import private_copy
from pullback.bayes.model.tracing.sites import (
    describe,
    marking_data_if_possible,
    with_role,
)
from pullback.bayes.model.tracing.traced import Key, Traced
from pullback.bayes.model.unchanged import require_same
from pullback.bayes.predictive.joined import site_with_other_meaning
from pullback.bayes.predictive.reuse import Choices, Reuse
from pullback.bayes.predictive.rows import Rows, in_fitted_order
from pullback.bayes.predictive.simulate import Simulator
from pullback.bayes.predictive.terms import Terms, resized
from pullback.bayes.streams import stream
from pullback.errors import InputError, nearest


class NewData:
    """The function of `fitted` on new `arguments`, traced as `model`, at the pooled `latent` draws.

    `known` has the draws that apply to its latent sites. The other sites are to be `drawn`, and so
    are those of which only some elements are `kept`, such as the first steps of a scan.
    With `given_discrete`, other rows share a fitted discrete site, which is then not summed out.
    `missing` names a predictor that has a NaN, where the fitted one had none.
    Without `arguments` the model is the fitted trace, and the function is not run.
    """

    def __init__(
        self, fitted: TracedModel, latent: Values, arguments: Arguments | None, choices: Choices
    ) -> None:
        self._fitted, self._count, self._redraw = fitted, count_of(latent), choices.redraw
        self._pair = {name: draws[[0, -1]] for name, draws in latent.items()}
        self._terms = Terms(fitted.joint, fitted.names("latent", "observed", "factor"))
        self.model, self.arguments, self.missing, rows = fitted.joint, None, None, None
        if arguments:
            fitted.check_unchanged()
            self.precision = dataclasses.replace(fitted.precision)
            self.arguments = own = private_copy(in_fitted_order(fitted, arguments))
            self.model = self._trace(own)
            with warnings.catch_warnings(action="ignore"):
                require_same(lambda: self._trace(own, fitted.as_lowered), self.model)
            check_new_data(at_values(self.model, output_arguments), fitted.joint)
            rows = Rows(fitted, self._terms, own, self._trace)
            rows.check_axes(self.model)
            rows.check_settings(self._pair)
            if rows.newly_missing(()):
                observed = fitted.at("observed", fitted.names("observed"), self._pair)
                self.missing = rows.newly_missing([values[0] for values in observed.values()])
        sites, names = self.model.sites, with_role(self.model.sites, "latent")
        _check_choices(choices, latent.keys(), names)
        conditioned = [n for n in self.model.names("observed") if n in names]
        for name, data in self._conditioned(conditioned, self._pair, 2).items():
            self._check_conditioned(name, data[0])

        reuse = Reuse(fitted, self._terms, self._pair, self.model, rows, choices)
        if rows:
            self._check_meaning(rows, reuse.kept.keys() - set(choices.keep), choices)
        self.known = {n: resized(latent[n], (self._count, *sites[n].shape)) for n in reuse.kept}
        self.kept = {name: own for name, own in reuse.kept.items() if not own.all()}
        for name, data in self._conditioned(conditioned, self.known, self._count).items():
            self.known[name] = resized(data, (self._count, *sites[name].shape))
            self.kept[name] = resized(np.ones(data.shape[1:], bool), sites[name].shape)
        self.drawn = [name for name in names if name not in self.known or name in self.kept]
        self._ahead = reuse.ahead
        self.given_discrete = any(reuse.serves_new_rows(n) for n in fitted.summed if n in names)

    def is_given_data(self) -> bool:
        """Whether a site that goes beyond the data reads them, as a forecast does its past."""
        observed = with_role(self.model.sites, "observed")
        if not (self.arguments and self._ahead and observed):
            return False
        if self.model.marks != "all":  # what reads them cannot be seen
            return True
        reads = inputs_read(at_values(self.model, output_arguments, observed))
        return any(reads["arguments", name].intersection(observed) for name in self._ahead)

    def for_likelihood(self) -> tuple[TracedModel, dict[str, np.ndarray]]:
        """The model with its terms, and draws of its latent sites: for new rows, seeded ones."""
        for name in self.drawn:
            if name not in self._pair and name not in self._redraw:
                raise InputError(
                    f"With these arguments site {name!r} is not observed and has no draws, so "
                    "there is no likelihood. Pass its data or, if it is latent, name it in "
                    "redraw_sites."
                )
        model = self._fitted
        if self.arguments:
            args, kwargs = self.arguments
            model = TracedModel(model.function, args, kwargs, self.precision)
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

    def _check_meaning(self, rows: Rows, assumed: set[str], choices: Choices) -> None:
        """Refuses rows that the model would put into other units than the `assumed` sites have."""
        draws = {name: self._pair[name] for name in assumed}
        for joined, lengths in rows.joinings() if assumed else ():
            name = site_with_other_meaning(joined, lengths, draws, choices)
            if name and (sites := sorted(assumed & self._terms.parents.get(name, assumed))):
                raise InputError(
                    f"A row of site {name!r} depends on which other rows are given, as when a "
                    "model numbers its own labels or standardises a column, so the fitted draws "
                    "would mean something else for these rows. Compute such codes, means and "
                    "scales outside the model, and pass them as arguments. If they are meant to "
                    f"be computed anew, pass keep_sites={sites}."
                )

    def _conditioned(self, names: list[str], draws: Values, count: int) -> Values:
        """The data that these sites have for the first steps of their scan."""
        if not names:
            return {}
        whole = {n: v for n, v in draws.items() if n in self.model.sites}
        whole = {n: v for n, v in whole.items() if v.shape[1:] == self.model.sites[n].shape}
        outputs = Outputs(at_values(self.model), [("observed", name) for name in names])
        return {name: data for (_, name), data in outputs.at(whole, count).items()}

    def _check_conditioned(self, name: str, data: np.ndarray) -> None:
        """Refuses `data` for the first steps of a scan, if they would move a latent state."""
        fitted = self._fitted
        if name not in fitted.names("observed"):
            return
        own = fitted.at("observed", [name], self._pair)[name][0]
        if own.size == data.size and np.allclose(own.ravel(), data.ravel(), 1e-6, 0, True):
            return
        for state in fitted.names("latent"):
            site = fitted.sites[state]
            bears = site.in_scan and name in self._terms.after(state)
            if bears and self._terms.ties({state: np.indices(site.shape)[0]}):
                raise InputError(
                    f"Site {name!r} is conditioned on other data than the fitted ones, and the "
                    f"draws of the latent state {state!r} are given those. To forecast from these "
                    "data, fit the model to them."
                )

    def _trace(self, arguments: Arguments, function: Callable[..., Any] | None = None) -> Traced:
        """With zeros for the latent sites, which a replay replaces."""
        model, sites = self.precision.bind(function or self._fitted.function, *arguments), {}

        def outputs(marks: handlers.Marks, _: Any) -> dict[Key, Any]:
            forecast = _Forecast(model)
            messages = handlers.run_model(forecast, handlers.zeros, marks)
            sites.update(describe(messages))
            computed = with_role(sites, "deterministic")
            found: dict[Key, Any] = {("value", n): messages[n]["value"] for n in computed}
            # A replay finds no statement of these, from which to work out their terms.
            unmarked = with_role(sites, "factor", "factor" if marks == "all" else "observed")
            for name in unmarked:
                found["term", name] = messages[name]["fn"].log_prob(messages[name]["value"])
            return found | {("observed", n): v for n, v in forecast.data.items() if n in sites}

        with failures_explained():
            traced, marks = marking_data_if_possible(
                lambda marks: self.precision.trace(functools.partial(outputs, marks), {})
            )
        return dataclasses.replace(traced, sites=sites, marks=marks)


def _check_choices(choices: Choices, fitted: Collection[str], latent: Collection[str]) -> None:
    options = ("keep_sites", choices.keep, fitted), ("redraw_sites", choices.redraw, latent)
    for option, names, known in options:
        for name in set(names).difference(known):
            raise InputError(
                f"{option}: {name!r} is not a latent site. Those are {', '.join(map(repr, known))}."
                f"{nearest(str(name), known)}"
            )
    for name in set(choices.keep).intersection(choices.redraw):
        raise InputError(f"Site {name!r} is in both keep_sites and redraw_sites.")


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


def output_arguments(statement: Statement) -> None:
    """So that lowering meets every index on which a distribution depends."""
    numbers = (x for x in statement.arguments if not jnp.issubdtype(x.dtype, jax.dtypes.prng_key))
    statement.output("arguments", sum((jnp.sum(x).real for x in numbers), jnp.zeros(())))
