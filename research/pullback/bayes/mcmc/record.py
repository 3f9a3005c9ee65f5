"""The record of a run of NUTS: the statistics of its transitions, and its warnings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import pullback
from pullback.bayes.mcmc.diagnose import ModelDiagnostics
from pullback.bayes.mcmc.tails import on_tails
from pullback.bayes.posterior import advice, diagnostics
from pullback.bayes.posterior.draws import Draws, Labels
from pullback.bayes.posterior.method import CALIBRATION_DRAWS, Method, Purpose, Refit
from pullback.bayes.sampler_settings import MAX_DENSE_SIZE, MAX_DEPTH, SamplerSettings

STATS = (
    *("log_density", "energy", "accept", "step_size"),
    *("steps", "depth", "diverging", "saturated"),
)
MIN_E_BFMI = 0.3
MAX_SATURATED = 0.01
STUCK = 0.25  # of the target acceptance


@dataclass(kw_only=True, eq=False)
class Nuts(Method):
    """`stats` has the `STATS` of every transition after warm-up, whether it was kept or thinned.

    `gradients` counts warm-up too. In `seconds`, warm-up and sampling are means over the chains.
    After a resume they and the total include the chains' earlier time, as a refit would need it.
    """

    name = "sample"

    settings: SamplerSettings
    gradients: int | None = None
    model_diagnostics: ModelDiagnostics = field(default_factory=ModelDiagnostics)

    @property
    def divergences(self) -> int:
        return int(self.stats["diverging"].sum())

    @property
    def e_bfmi(self) -> np.ndarray:
        """For each chain, how well momentum draws explore the energy; under 0.3 is poor."""
        return diagnostics.e_bfmi(self.stats["energy"])

    def per_draw(self, name: str) -> np.ndarray:
        """A statistic for the kept draws. A flag is set if any transition since the last set it."""
        grouped = self.stats[name].reshape(len(self.stats[name]), -1, self.settings.thin)
        return np.asarray(grouped.any(axis=2)) if grouped.dtype == bool else grouped[:, :, -1]

    def refit(self, request: Refit) -> Any:
        options = self.settings.model_dump(exclude={"ess", "max_draws"})
        options |= _shortened(self.settings, request.purpose)
        init = request.init(options["chains"])
        # By its public name, since the engines that `sample` calls import this module.
        return pullback.sample(
            request.density, seed=request.seed, init=init, progress=False, **options
        )

    def description(self) -> str:
        chains, draws = self.shape
        return (
            f"R-hat, effective sample sizes, tree depth and E-BFMI of {chains} × {draws:,} draws, "
            f"with {self.divergences:,} divergences."
        )

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "engine": self.settings.engine,
            "warmup": self.settings.warmup,
            "gradients": self.gradients,
            "mean_steps": float(self.stats["steps"].mean()),
            "max_depth": int(self.stats["depth"].max()),
            "divergences": self.divergences,
            "min_e_bfmi": float(self.e_bfmi.min()),
        }

    def fields(self) -> dict[str, str]:
        facts = self.facts()
        facts["mean_steps"] *= self.settings.thin
        fields = {
            "Draws": "{chains} × {draws:,} after {warmup:,} of warm-up, {engine} engine",
            "Gradients per draw": "{mean_steps:.1f} (deepest tree {max_depth})",
            "Divergences": "{divergences:,}",
            "Least E-BFMI": "{min_e_bfmi:.2f}",
            **({"Seconds": "{seconds:.3g}"} if facts["seconds"] else {}),
        }
        return {label: text.format(**facts) for label, text in fields.items()}

    def review(self, draws: Draws, labels: Labels, quick: bool) -> list[str]:
        """A cause that is found takes the place of the advice that would only treat symptoms."""
        examined = advice.REVIEWED_QUICKLY if quick else advice.REVIEWED
        symptoms, cause = advice.on_mixing(draws, labels, self, examined)
        if (flat := self.model_diagnostics.flat) and (symptoms or self._is_saturated):
            cause = (
                f"The density is flat in {', '.join(map(str, flat[:5]))}: at the draws, neither a "
                "prior nor the data depend on some entries, so the chains wander and the posterior "
                "is improper. Give them a proper prior, or take them out of the model."
            )
        cause = self._on_stuck_chains() or cause
        found = list(self.warnings)
        if self.interrupted:
            found.append(
                f"Sampling was interrupted: {self.shape[0]} of {self.settings.chains} chains have "
                f"{self.shape[1]:,} of {self.settings.draws:,} draws each."
            )
        if self.divergences:
            found.append(self._on_divergences(draws, labels))
        if cause:
            return [*found, cause]
        return [*found, *self._on_trajectories(), *symptoms, *on_tails(draws, labels, self)]

    def _on_stuck_chains(self) -> str | None:
        accept = self.stats["accept"].mean(axis=1)
        stuck = np.flatnonzero(accept < STUCK * self.settings.target_accept)
        if not len(stuck) or not self.settings.warmup or self.stats["accept"].shape[1] < 20:
            return None
        others = f", as are {len(stuck) - 1} more" if len(stuck) > 1 else ""
        return (
            f"Chain {stuck[0]} is stuck{others}: it accepts {accept[stuck[0]]:.1%} of its steps, "
            "so it is where the density is far sharper than warm-up found. Its draws are not the "
            "posterior's. Try a higher target_accept or another seed, or a prior that keeps the "
            "parameters away from where plot_trace() shows it."
        )

    @property
    def _is_saturated(self) -> bool:
        return bool(self.stats["saturated"].mean() > MAX_SATURATED)

    def _on_trajectories(self) -> Iterator[str]:
        settings, saturated = self.settings, self.stats["saturated"]
        if self._is_saturated:
            deeper = min(settings.max_depth + 2, MAX_DEPTH)
            remedies = [f"max_depth={deeper}"] if deeper > settings.max_depth else []
            remedies.append("a longer warm-up")
            if settings.metric != "dense" and 1 < self.model_diagnostics.size <= MAX_DENSE_SIZE:
                remedies.append('metric="dense" for correlated parameters')
            yield (
                f"{int(saturated.sum()):,} of {saturated.size:,} trajectories were cut short at "
                f"the depth limit, which wastes time. Try {_either(remedies)}."
            )
        if (self.e_bfmi < MIN_E_BFMI).any():
            yield (
                f"E-BFMI is {np.nanmin(self.e_bfmi):.2f}, under {MIN_E_BFMI}: the chains move "
                "slowly between the centre and the tails. Try "
                f"{_either([*self._for_funnels(), 'priors with lighter tails'])}."
            )

    def _on_divergences(self, draws: Draws, labels: Labels) -> str:
        count = f"{self.divergences:,} of {self.stats['steps'].size:,} transitions diverged"
        if boundary := self.model_diagnostics.boundary:
            return (
                f"{count}, by stepping to where the density is zero. {boundary} Smaller steps do "
                "not help: give the parameters a support that keeps them inside that bound."
            )
        scalars, numbers = advice.suspects(draws, labels, self)
        found = advice.gatherings(scalars, numbers, self.diverging)[:2]
        names = scalars.labels(each.number for each in found)
        places = [
            f"{name} is {'under' if each.low else 'over'} {each.value:.3g} "
            f"({max(each.share, 0.01):.0%} of the draws)"
            for name, each in zip(names, found, strict=True)
        ]
        where = f" Half are where {', and half where '.join(places)}; plot_pairs() shows them."
        higher = [f"target_accept={t}" for t in (0.95, 0.99) if t > self.settings.target_accept]
        prior = f"a prior that keeps {names[0]} away from there" if found else "tighter priors"
        return (
            f"{count}, so the sampler may have missed part of the posterior."
            f"{where if found else ''} Try {_either([*self._for_funnels(), *higher[:1], prior])}."
        )

    def _for_funnels(self) -> list[str]:
        """Only where some site has an unknown scale, and the sampler was kept from adapting."""
        sites = ", ".join(map(str, self.model_diagnostics.effects[:3]))
        needed = [] if self.settings.reparameterize else ["reparameterize=True"]
        if self.settings.engine != "native":
            needed.append('engine="native"')
        if not needed or not sites:
            return []
        return [f"{' with '.join(needed)}, which adapts {sites} to the unknown scale"]


def _shortened(own: SamplerSettings, purpose: Purpose) -> dict[str, Any]:
    """The settings that a refit changes."""
    brief = min(own.warmup, 500)
    return {
        "fold": {},
        "row": {"chains": min(own.chains, 2), "warmup": max(own.warmup // 2, brief)},
        "prior": {"chains": 2, "warmup": 300, "draws": 300, "thin": 1, "max_depth": 7},
        "calibration": {
            "chains": 1,
            "warmup": brief,
            "draws": CALIBRATION_DRAWS,
            "thin": 5,
            "threads": 1,
        },
    }[purpose]


def _either(remedies: Sequence[str]) -> str:
    return ", ".join(remedies[:-1]) + ", or " + remedies[-1] if remedies[1:] else remedies[0]
