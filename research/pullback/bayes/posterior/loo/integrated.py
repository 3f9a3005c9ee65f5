"""A row's likelihood with its own latent variables integrated out (Li et al., arXiv 1404.2918).

A row pins a variable that no other row reads, such as a study's effect in a meta-analysis. Without
the row that variable has its prior, which the draws do not cover, and Pareto k need not show it.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from pullback.bayes.model.discrete.variables import NONE, colour
from pullback.bayes.model.outputs import chunks, count_of
from pullback.bayes.model.tracing.traced import SUMMED
from pullback.bayes.posterior.draws import Draws, evenly
from pullback.bayes.posterior.loo.observations import Observations
from pullback.bayes.posterior.loo.ownership import owners, prior_of, read
from pullback.bayes.posterior.loo.quadrature import MOST_DIMENSIONS, Which, log_integral
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.build import Builder
from pullback.ir.codegen.program import Program, build_program
from pullback.ir.graph import Node
from pullback.ir.lowering.values import Tensor
from pullback.ir.passes import Passes
from pullback.ir.transforms.rewrites.prune import prune
from pullback.native.pool import in_threads

T = TypeVar("T")

_ARRAYS = 64  # of a block's size, which quadrature holds at once
_GUESS_DRAWS = 500


class OwnLatents:
    """`rows` have continuous latent variables of their own, and `over_rows` integrates them out."""

    def __init__(self, observations: Observations) -> None:
        self._observations, model = observations, observations.fitted.model
        self._parts = [part for own in observations.parts.values() for part in own]
        # The likelihood has been lowered already, so a model without such rows pays little.
        outputs = model.outputs("term", self._parts)
        nodes = {name: node for (_, name), node in outputs.nodes.items()}
        self.rows, self._groups = np.empty(0, int), list[tuple[np.ndarray, np.ndarray]]()
        if len(nodes) < len(self._parts):
            return
        latent = [model.sites[name] for name in model.names("latent")]
        continuous = np.concatenate(
            [np.full(site.shape, not site.discrete).ravel() for site in latent]
        )
        found = owners(self._numbered(nodes), len(continuous))
        self.rows = np.unique(found[continuous & (found != NONE)])
        if len(self.rows) and not model.summed:
            self._plan()

    @property
    def integrable(self) -> np.ndarray:
        """The rows for which `over_rows` tries."""
        return np.concatenate([self.rows[:0], *(own for own, _ in self._groups)])

    def over_rows(
        self,
        rows: np.ndarray,
        draws: Draws,
        work: Callable[[np.ndarray], T],
        held_out: bool = False,
    ) -> Iterator[tuple[np.ndarray, T]]:
        """`some, work(terms)` for blocks of the `rows`, less those where integration fails.

        `terms` is (rows, draws). The `draws` are of a fit with these rows, unless `held_out`.
        """
        wanted = [
            (own[kept], inputs[:, kept])
            for own, inputs in self._groups
            if (kept := np.isin(own, rows)).any()
        ]
        if not wanted:
            return
        xs = self._observations.fitted.model.points(draws)

        def job(some: np.ndarray, terms: Callable[[], np.ndarray]) -> tuple[np.ndarray, T] | None:
            good = np.isfinite(found := terms()).all(axis=1)
            return (some[good], work(found[good])) if good.any() else None

        def jobs() -> Iterator[Callable[[], tuple[np.ndarray, T] | None]]:
            for own, inputs in wanted:
                for span in chunks(len(own), _ARRAYS * len(inputs) * count_of(draws)):
                    terms = self._block(own[span], inputs[:, span], xs, held_out)
                    yield functools.partial(job, own[span], terms)

        yield from filter(None, in_threads(jobs()))

    def _numbered(self, nodes: Mapping[str, Node]) -> list[tuple[Node, np.ndarray]]:
        """Each part of the likelihood, with the row of each of its elements."""
        observations, found = self._observations, []
        for number, (name, parts) in enumerate(observations.parts.items()):
            rows = np.full(nodes[name].size, NONE)
            rows[observations.elements[name]] = np.flatnonzero(observations.site_of == number)
            found += [(nodes[part], rows) for part in parts]
        return found

    def _plan(self) -> None:
        """Group rows that have equally many own inputs and share no prior term.

        Any other term of the density counts as prior. So a state of a random walk is integrated
        given its neighbours, which are in another group.
        """
        fitted, count = self._observations.fitted, len(self._observations)
        traced, f = fitted.model.traced, Builder(Passes())
        lowered = traced.lower(f, [key for key in traced.positions if key[0] in SUMMED])
        nodes = {key: v.node for key, v in lowered.outputs.items() if isinstance(v, Tensor)}
        if len(nodes) < len(lowered.outputs):
            return
        likelihood = self._numbered({part: nodes.pop(("term", part)) for part in self._parts})
        owner = owners(likelihood, traced.size)
        if (owner == NONE).all():
            return
        prior = prior_of(f, f.sum(f.concat(list(nodes.values()))), owner, likelihood)
        self._f, self._params, self._prior = f, lowered.params, (prior.terms, prior.rows)
        parts, rows = zip(*likelihood, strict=True)
        self._likelihood = f.concat(parts), np.concatenate(rows)
        xs = fitted.model.points(evenly(fitted.latent, _GUESS_DRAWS))
        low, self._centre, high = np.quantile(xs, [0.16, 0.5, 0.84], axis=0)
        self._scale = (high - low) / 2

        inputs = np.argsort(prior.owner, kind="stable")
        starts = prior.owner[inputs].searchsorted(np.arange(count + 1))
        sizes, colours = np.diff(starts), colour(prior.scopes, np.ones(count, int))[0]
        free = np.setdiff1d(prior.rows[sizes[prior.rows] <= MOST_DIMENSIONS], prior.tied)
        for size, each in np.unique(np.column_stack([sizes[free], colours[free]]), axis=0):
            alike = free[(sizes[free] == size) & (colours[free] == each)]
            self._groups.append((alike, inputs[starts[alike] + np.arange(size)[:, None]]))

    def _block(
        self, rows: np.ndarray, inputs: np.ndarray, xs: np.ndarray, held_out: bool
    ) -> Callable[[], np.ndarray]:
        """What computes the terms of some rows, whose own `inputs` are (dimensions, rows)."""
        f, sums = self._f, []
        for node, of_rows in (self._prior, self._likelihood):
            at = np.flatnonzero(np.isin(of_rows, rows))
            sums.append(f.scatter(f.gather(node, at), rows.searchsorted(of_rows[at]), len(rows)))
        prior, joint = prune(f, [sums[0], f("add", *sums)])
        shared = np.setdiff1d(np.flatnonzero(read([(joint, None)], len(self._centre))), inputs)
        used = np.r_[inputs.ravel(), shared]
        programs = self._program(prior, used), self._program(joint, used)

        def own_of(points: np.ndarray) -> np.ndarray:
            return np.moveaxis(points[:, : inputs.size].reshape(len(points), *inputs.shape), 1, 0)

        def terms() -> np.ndarray:
            points = np.ascontiguousarray(xs[:, used])
            drawn, centre = own_of(points).copy(), self._centre[inputs][:, None]
            start = np.broadcast_to(centre, drawn.shape)

            def integral(program: Program, through: np.ndarray | None) -> np.ndarray:
                interpreter = Interpreter(program)

                def density(which: Which, values: np.ndarray) -> np.ndarray:
                    # The interpreter skips a point that is not finite, for all of its rows.
                    some, finite = points[which], np.isfinite(values)
                    own_of(some)[...] = np.where(finite, values, centre)
                    found = interpreter.run_rows(some)[1]
                    return np.where(finite.all(axis=0) & (found < np.inf), found, -np.inf)

                return log_integral(density, start, self._scale[inputs][:, None], through)

            below = integral(programs[0], drawn if held_out else None)
            above = integral(programs[1], None if held_out else drawn)
            with np.errstate(invalid="ignore"):
                return np.where(np.isfinite(points).all(axis=1), (above - below).T, np.nan)

        return terms

    def _program(self, root: Node, used: np.ndarray) -> Program:
        """It takes only the `used` inputs, so a run costs no more in a model of many rows."""
        f, size = self._f, len(self._centre)
        index = len(used) + np.arange(size)
        index[used] = np.arange(len(used))
        whole, new, start = f.concat([f.param(0, len(used)), f.const(self._centre)]), {}, 0
        for param in self._params:
            new[param] = f.gather(whole, index[start : (start := start + param.size)])
        (root,) = prune(f, f.substitute([root], new))
        return build_program(f.const(0.0), root, len(used), f.passes)
