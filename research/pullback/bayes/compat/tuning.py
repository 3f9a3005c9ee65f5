"""Step sizes and inverse mass matrices, in NumPyro's blocks and the model's own coordinates.

The native sampler may have tuned other coordinates, or a richer metric than the blocks can hold.
Its step size would then not suit any matrix that can be reported, so both are tuned afresh.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pullback.bayes.compat.kernel import LoweredKernel
from pullback.bayes.mcmc.job import Tuned
from pullback.bayes.mcmc.nuts.chain import Adapts, Chain
from pullback.bayes.mcmc.nuts.metric import SMALL, Metric
from pullback.bayes.reparam.choice import geometry_of
from pullback.bayes.reparam.coordinates import Coordinates, Untransformed
from pullback.bayes.sampler_settings import MAX_DENSE_SIZE, MetricKind
from pullback.errors import InputError, nearest

Sites = tuple[str, ...] | None  # of a block; a potential function has one block, without names
_DRAWS = 30, 1000  # the fewest and most from which a chain's variances are estimated
_STEP_WARMUP, _STEP_DEPTH = 100, 5  # short trajectories are accepted about as often as long ones


class Tuning(NamedTuple):
    """One chain's. A diagonal block is a vector."""

    step_size: float
    inverse_mass: dict[Sites, np.ndarray]


class Blocks:
    """The `positions` of each block in the model's flat vector, and which of them are `dense`."""

    def __init__(self, target: LoweredKernel, dense_mass: Any, inverse_mass: Any) -> None:
        self._target, size = target, target.density.size
        self.positions: dict[Sites, np.ndarray] = {None: np.arange(size)}
        self.dense: list[Sites] = [None] if dense_mass else []
        if not target.has_sites and not isinstance(dense_mass, list):
            return
        z = target.z(np.arange(size))
        whole = tuple(sorted(z))
        self.dense = list(dense_mass) if isinstance(dense_mass, list) else [whole] * dense_mass
        named = list(dict.fromkeys([*self.dense, *self._by_block(inverse_mass, whole)]))
        names = [name for block in named for name in block or ()]
        for name in names:
            if name not in z or names.count(name) > 1:
                fault = "is in two blocks." if name in z else "is no continuous latent site."
                raise InputError(
                    f"dense_mass or inverse_mass_matrix: {name!r} {fault}"
                    + nearest(str(name), z.keys() - {name})
                )
        rest = tuple(name for name in whole if name not in names)
        self.positions = {
            block: np.concatenate(
                [np.arange(0), *map(np.ravel, jax.tree.leaves([z[name] for name in block]))]
            )
            for block in filter(None, [*named, rest])
        }

    @property
    def metric_kind(self) -> MetricKind:
        """A native metric that can hold the blocks, or in a large model what matters of them."""
        size = self._target.density.size
        covered = sum(len(self.positions.get(block, ())) for block in self.dense)
        if not covered:
            return "auto"
        return "dense" if size <= min(max(SMALL, 2 * covered), MAX_DENSE_SIZE) else "low_rank"

    def given(self, step_size: Any, inverse_mass: Any) -> Tuning:
        """As NumPyro reads them: the identity by default, and a diagonal in place of a matrix."""
        if np.size(step_size) != 1 or not 0 < np.asarray(step_size) < np.inf:
            raise InputError(f"step_size must be one positive number, not {step_size!r:.60}.")
        given, found = self._by_block(inverse_mass, next(iter(self.positions), None)), {}
        for block, at in self.positions.items():
            matrix = np.asarray(given.get(block, np.ones(len(at))), float)
            if matrix.shape not in ((len(at),), (len(at), len(at))):
                raise InputError(
                    f"inverse_mass_matrix{f'[{block}]' if block else ''} has shape {matrix.shape}, "
                    f"for {len(at):,} parameters. Of several chains' matrices, pass one."
                )
            found[block] = (
                matrix if (matrix.ndim == 2) == (block in self.dense) else np.diag(matrix)
            )
        return Tuning(np.asarray(step_size, float).item(), found)

    def tuned(self, tuning: Tuning, point: np.ndarray, adapts: Adapts, is_warm: bool) -> Tuned:
        """A native chain at `point`, in the model's own coordinates."""
        density = self._target.density
        plain: Coordinates = Untransformed(density, [])
        if density.size:
            plain = geometry_of(density, False, [point]).coordinates
        metric = self._metric(tuning.inverse_mass, plain.positions)
        position = point[plain.positions]
        return Tuned(plain, position, metric, tuning.step_size, point, adapts, is_warm)

    def learned(self, tuned: Tuned, warmup: int, target_accept: float, seed: int) -> Tuning:
        """The tuning that stands for a native chain's."""
        if isinstance(tuned.coordinates, Untransformed) and (held := self._held(tuned.metric)):
            return Tuning(tuned.step_size, held)
        rng = np.random.default_rng(seed)
        count = int(np.clip(warmup // 3, *_DRAWS))
        chain = Chain(tuned.coordinates.native(gradients=16 * count), tuned.position, rng)
        chain.take_over(tuned.metric, tuned.step_size)
        points = tuned.coordinates.restore(chain.draw(count)[0], rng)[0]
        matrices = {
            block: _covariance(points[:, at], block in self.dense)
            for block, at in self.positions.items()
        }
        own = self.tuned(Tuning(0.1, matrices), tuned.point, Adapts(metric=False), False)
        program = own.coordinates.native(gradients=16 * _STEP_WARMUP)
        chain = Chain(
            program, own.position, rng, target_accept=target_accept, max_depth=_STEP_DEPTH
        )
        chain.take_over(own.metric, own.step_size, own.adapts)
        chain.warm_up(_STEP_WARMUP, "diagonal")
        return Tuning(chain.step_size, matrices)

    @staticmethod
    def _by_block(inverse_mass: Any, whole: Sites) -> Mapping[Sites, Any]:
        if inverse_mass is None:
            return {}
        return inverse_mass if isinstance(inverse_mass, dict) else {whole: inverse_mass}

    def _metric(self, matrices: Mapping[Sites, np.ndarray], sampled: np.ndarray) -> Metric:
        """For the `sampled` positions, which lack those that `obs_mask` leaves unused."""
        size = self._target.density.size
        scale, rows, variances = np.ones(size), [np.zeros((0, size))], [np.zeros(0)]
        for block, matrix in matrices.items():
            used = np.isin(self.positions[block], sampled)
            at, matrix = self.positions[block][used], matrix[np.ix_(*[used] * matrix.ndim)]
            diagonal = matrix if matrix.ndim == 1 else np.diag(matrix)
            _require_positive(diagonal, matrix)
            scale[at] = np.sqrt(diagonal)
            if matrix.ndim == 2:
                values, vectors = np.linalg.eigh(matrix / np.outer(scale[at], scale[at]))
                _require_positive(values, matrix)
                kept = np.abs(values - 1) > 1e-12
                rows.append(np.zeros((kept.sum(), size)))
                rows[-1][:, at] = vectors.T[kept]
                variances.append(values[kept])
        return Metric(scale[sampled], np.vstack(rows)[:, sampled], np.concatenate(variances))

    def _held(self, metric: Metric) -> dict[Sites, np.ndarray] | None:
        """The blocks of a native metric, unless it has entries outside them."""
        scale, basis, variances = metric
        outside = np.any(basis != 0, axis=1)
        found = {block: scale[at] ** 2 for block, at in self.positions.items()}
        for block in self.dense:
            at = self.positions[block]
            outside &= np.any(np.delete(basis, at, axis=1) != 0, axis=1)
            correlation = np.eye(len(at)) + basis[:, at].T * (variances - 1) @ basis[:, at]
            found[block] = np.outer(scale[at], scale[at]) * correlation
        return None if outside.any() else found


def stacked(tunings: Sequence[Tuning]) -> tuple[np.ndarray, Any]:
    """All chains' step sizes and `inverse_mass_matrix`, along a leading axis."""
    blocks = tunings[0].inverse_mass
    matrices = {block: np.array([each.inverse_mass[block] for each in tunings]) for block in blocks}
    return np.array([each.step_size for each in tunings]), matrices.get(None, matrices)


def _require_positive(numbers: np.ndarray, matrix: np.ndarray) -> None:
    if not (np.all(numbers > 0) and np.isfinite(matrix).all()):
        raise InputError("inverse_mass_matrix must be finite and positive definite.")


def _covariance(points: np.ndarray, dense: bool) -> np.ndarray:
    """Drawn towards its diagonal as far as the draws are few for its size."""
    count, size = points.shape
    variances = np.where(np.ptp(points, axis=0) > 0, points.var(axis=0), 1.0)
    if not dense:
        return variances
    centred, weight = points - points.mean(axis=0), np.clip((size / count) ** 2, 1e-5, 1)
    return np.asarray((1 - weight) * (centred.T @ centred) / count + weight * np.diag(variances))
