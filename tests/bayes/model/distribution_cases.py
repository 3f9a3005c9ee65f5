"""An instance of each NumPyro distribution in which every continuous argument is a parameter."""

import inspect

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.distributions import constraints as c

CLASSES = {
    name: kind
    for name in dist.__all__
    if inspect.isclass(kind := getattr(dist, name))
    and issubclass(kind, dist.Distribution)
    and kind not in (dist.Distribution, dist.Unit)
}

ROWS = 5
COUNTS = np.array([0, 1, 3, 2, 0])
FLAGS = np.array([0, 1, 1, 0, 1])
DRAWS = np.array([[1, 2, 1], [0, 4, 0], [2, 2, 0], [1, 1, 2], [3, 0, 1]])
RING = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)


class Parameters:
    """Each call is a new latent site with a flat prior."""

    def __init__(self):
        self.count = 0

    def __call__(self, support=c.real, *shape):
        self.count += 1
        return numpyro.sample(f"p{self.count}", dist.ImproperUniform(support, (), shape))

    def positive(self, *shape):
        return self(c.positive, *shape)

    def normal(self):
        return dist.Normal(self(), self.positive())

    def gamma(self):
        return dist.Gamma(self.positive(), self.positive())

    def tril(self, n=3):
        return self(c.lower_cholesky, n, n)

    def definite(self, n=3):
        return self(c.positive_definite, n, n)


def _mixing(p):
    return dist.Categorical(p(c.simplex, 3))


BY_HAND = {
    "CAR": lambda p: dist.CAR(p(c.real, 4), p(c.unit_interval), p.positive(), RING),
    "CirculantNormal": lambda p: dist.CirculantNormal(p(c.real, 4), None, p.positive(3)),
    "Delta": lambda p: dist.Delta(0.0, p()),
    "DiscreteUniform": lambda p: dist.DiscreteUniform(0, 5),
    "DoublyTruncatedPowerLaw": lambda p: dist.DoublyTruncatedPowerLaw(p(), 0.5, 2 + p.positive()),
    "EulerMaruyama": lambda p: _diffusion(p(), p.positive()),
    "ExpandedDistribution": lambda p: p.normal().expand([3]),
    "FoldedDistribution": lambda p: dist.FoldedDistribution(p.normal()),
    "GaussianCopula": lambda p: dist.GaussianCopula(p.normal(), None, p(c.corr_cholesky, 3, 3)),
    "GaussianCopulaBeta": lambda p: dist.GaussianCopulaBeta(  # XLA has no gradient by its shapes
        2.0, 3.0, correlation_cholesky=p(c.corr_cholesky, 3, 3)
    ),
    "GaussianRandomWalk": lambda p: dist.GaussianRandomWalk(p.positive(), 9),
    "GaussianStateSpace": lambda p: dist.GaussianStateSpace(
        6, p(c.real, 2, 2), scale_tril=p.tril(2)
    ),
    "HurdleLogits": lambda p: dist.HurdleLogits(dist.Poisson(p.positive()), p()),
    "HurdleProbs": lambda p: dist.HurdleProbs(dist.Poisson(p.positive()), p(c.unit_interval)),
    "ImproperUniform": lambda p: dist.ImproperUniform(c.greater_than(p()), (), ()),
    "Independent": lambda p: dist.Normal(p(c.real, 3)).to_event(1),
    "IntervalCensoredDistribution": lambda p: dist.IntervalCensoredDistribution(
        p.normal(), np.array([1, 0, 0, 0, 0]), np.array([0, 1, 0, 0, 0])
    ),
    "InverseWishart": lambda p: dist.InverseWishart(3 + p.positive(), p.definite()),
    "InverseWishartCholesky": lambda p: dist.InverseWishartCholesky(
        3 + p.positive(), scale_tril=p.tril()
    ),
    "LKJ": lambda p: dist.LKJ(3, p.positive()),
    "LKJCholesky": lambda p: dist.LKJCholesky(6, p.positive()),
    "LeftCensoredDistribution": lambda p: dist.LeftCensoredDistribution(p.normal(), FLAGS),
    "LeftTruncatedDistribution": lambda p: dist.LeftTruncatedDistribution(p.normal(), p()),
    "LeftTruncatedGamma": lambda p: dist.LeftTruncatedGamma(p.gamma(), 0.5),
    "LogUniform": lambda p: dist.LogUniform(p(c.unit_interval), 1 + p.positive()),
    "LowRankMultivariateNormal": lambda p: dist.LowRankMultivariateNormal(
        p(c.real, 5), p(c.real, 5, 2), p.positive(5)
    ),
    "MaskedDistribution": lambda p: p.normal().mask(FLAGS == 1),
    "MatrixNormal": lambda p: dist.MatrixNormal(p(c.real, 3, 2), p.tril(), p.tril(2)),
    "MixtureGeneral": lambda p: dist.MixtureGeneral(
        _mixing(p), [p.normal(), dist.Cauchy(p()), dist.Laplace(p())]
    ),
    "MixtureSameFamily": lambda p: dist.MixtureSameFamily(
        dist.Categorical(p(c.simplex, 6)), dist.Normal(p(c.real, 6), p.positive(6))
    ),
    "MultivariateNormal": lambda p: dist.MultivariateNormal(p(c.real, 6), p.definite(6)),
    "OrderedLogistic": lambda p: dist.OrderedLogistic(p(c.real, ROWS), p(c.ordered_vector, 3)),
    "RightCensoredDistribution": lambda p: dist.RightCensoredDistribution(
        dist.Weibull(p.positive(), p.positive()), FLAGS
    ),
    "RightTruncatedDistribution": lambda p: dist.RightTruncatedDistribution(p.normal(), p()),
    "RightTruncatedGamma": lambda p: dist.RightTruncatedGamma(p.gamma(), 2.0),
    "SineSkewed": lambda p: dist.SineSkewed(
        dist.VonMises(p(c.real, 1), 1.0).to_event(1), 0.5 * jnp.tanh(p(c.real, 1))
    ),
    "TransformedDistribution": lambda p: dist.TransformedDistribution(
        p.normal(), [dist.transforms.AffineTransform(1.0, 2.0), dist.transforms.SigmoidTransform()]
    ),
    "TwoSidedTruncatedDistribution": lambda p: dist.TwoSidedTruncatedDistribution(
        p.normal(), -p.positive(), p.positive()
    ),
    "TwoSidedTruncatedGamma": lambda p: dist.TwoSidedTruncatedGamma(p.gamma(), 0.5, 2.0),
    "Uniform": lambda p: dist.Uniform(-p.positive(), p.positive()),
    "Wishart": lambda p: dist.Wishart(3 + p.positive(), p.definite()),
    "WishartCholesky": lambda p: dist.WishartCholesky(3 + p.positive(), scale_tril=p.tril()),
    "ZeroInflatedLogits": lambda p: dist.ZeroInflatedLogits(dist.Poisson(p.positive()), p()),
    "ZeroInflatedProbs": lambda p: dist.ZeroInflatedProbs(
        dist.NegativeBinomial2(p.positive(), p.positive()), p(c.unit_interval)
    ),
    "ZeroSumNormal": lambda p: dist.ZeroSumNormal(p.positive(), (6,)),
}


def _diffusion(drift, noise):
    return dist.EulerMaruyama(np.linspace(0, 1, 6), lambda x, t: (drift * x, noise), dist.Normal())


def instance(name):
    """Without an entry above, each argument follows from its constraint."""
    p, kind = Parameters(), CLASSES[name]
    if name in BY_HAND:
        return BY_HAND[name](p)
    arguments = {}
    for argument in inspect.signature(kind).parameters:
        if (support := kind.arg_constraints.get(argument)) is not None:
            shape = (4 if "Categorical" in name else 3,) * support.event_dim
            arguments[argument] = 4 if support.is_discrete else p(support, *shape)
    return kind(**arguments)


def fixed_data(name, distribution):
    """Data for a distribution whose support is no image of unconstrained space, else None."""
    if name == "Delta":
        return np.zeros(ROWS)
    if name == "IntervalCensoredDistribution":
        return np.column_stack([COUNTS - 1.0, COUNTS + 0.5])
    if name == "ProjectedNormal":
        return DRAWS / np.linalg.norm(DRAWS, axis=1, keepdims=True)
    if not distribution.support.is_discrete:
        return None
    return DRAWS if distribution.event_dim else FLAGS if "Bernoulli" in name else COUNTS
