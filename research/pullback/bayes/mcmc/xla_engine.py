"""NumPyro's own NUTS behind the same `Posterior`, for comparison and for accelerators."""

import time
from collections.abc import Sequence

import jax
import numpy as np
from numpyro.infer import MCMC, NUTS

from pullback.bayes.mcmc.diagnose import diagnose, probes
from pullback.bayes.mcmc.record import Nuts
from pullback.bayes.model.density import Density
from pullback.bayes.posterior.result import Posterior
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.sampler_settings import SamplerSettings
from pullback.bayes.verify.by_numpyro import numpyro_warnings
from pullback.errors import InputError
from pullback.native.precision import in_precision

_FIELDS = ("potential_energy", "energy", "accept_prob", "adapt_state.step_size", "num_steps")


def run_xla(
    density: Density,
    settings: SamplerSettings,
    starts: Sequence[np.ndarray],
    rng: np.random.Generator,
    sites: Sequence[str],
    progress: bool,
) -> Posterior:
    """Run the chains from the given starts, on a device each if there are enough."""
    began = time.perf_counter()
    log_density = density.by_jax(starts[0])
    used = geometry_of(density, False, starts).coordinates
    starts = [start[used.positions] for start in starts]
    with in_precision():
        kernel = NUTS(
            potential_fn=lambda x: (
                -log_density(jax.numpy.zeros(density.size).at[used.positions].set(x))
            ),
            target_accept_prob=settings.target_accept,
            max_tree_depth=settings.max_depth,
            dense_mass=settings.metric == "dense",
        )
        method = _chain_method(settings.chains)
        mcmc = MCMC(
            kernel,
            num_warmup=settings.warmup,
            num_samples=settings.draws * settings.thin,
            num_chains=settings.chains,
            chain_method=method,
            # A compiled loop with no bar cannot be interrupted, but is much faster.
            progress_bar=progress and method != "parallel",
        )
        mcmc.run(
            jax.random.key(int(rng.integers(2**31))),
            extra_fields=_FIELDS,
            init_params=jax.numpy.asarray(np.stack(starts) if len(starts) > 1 else starts[0]),
        )
        samples = jax.device_get(mcmc.get_samples(group_by_chain=True))
        fields = jax.device_get(mcmc.get_extra_fields(group_by_chain=True))
        if not np.isfinite(mcmc.last_state.z_grad).all():
            raise InputError(
                "XLA's gradient of this model is not finite at a start where the interpreter's is, "
                'so a chain could not move. Use engine="native".'
            )

    steps = fields["num_steps"].astype(np.int32)
    stats = {
        "log_density": -fields["potential_energy"],
        "energy": fields["energy"],
        "accept": fields["accept_prob"],
        "step_size": fields["adapt_state.step_size"],
        "steps": steps,
        "depth": np.floor(np.log2(steps + 1)).astype(np.int16),
        "diverging": fields["diverging"],
        "saturated": steps >= 2**settings.max_depth - 1,
    }
    kept = samples[:, settings.thin - 1 :: settings.thin]
    points = used.restore(np.concatenate(kept), rng)[0]
    values = density.constrain(points, sites)
    diverging = stats["diverging"][:, settings.thin - 1 :: settings.thin]
    by_chain = list(map(probes, np.split(points, len(kept)), diverging))
    record = Nuts(
        stats=stats,
        settings=settings,
        gradients=None,  # NumPyro does not count those of warm-up
        model_diagnostics=diagnose(density, used, by_chain),
        notes=list(used.notes),
        warnings=numpyro_warnings(density, points, time.perf_counter() - began),
        seconds={"xla": time.perf_counter() - began},
    )
    draws = {name: v.reshape(kept.shape[:2] + v.shape[1:]) for name, v in values.items()}
    return Posterior.of(density, draws, record)


def _chain_method(chains: int) -> str:
    if 1 < chains <= jax.local_device_count():
        return "parallel"
    return "sequential" if jax.default_backend() == "cpu" else "vectorized"
