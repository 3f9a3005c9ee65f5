"""Models that are hard on a vector engine: loops, tiny sizes, algebra, solvers, discrete sites."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.experimental.ode import odeint
from numpyro import factor, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import OrderedTransform
from suite_everyday import codes, normals


def holt_winters():
    """Additive exponential smoothing of ten years of months."""
    months = np.arange(120)
    series = np.cos(months * np.pi / 6) + months / 50 + normals(0, 120) / 5
    alpha, beta, gamma = sample("smoothing", dist.Beta(2, 2).expand([3]))

    def step(carry, y):
        level, slope, cycle = carry
        error = y - (level + slope + cycle[0])
        cycle = jnp.concatenate([cycle[1:], cycle[:1] + gamma * error])
        return (level + slope + alpha * error, slope + alpha * beta * error, cycle), y - error

    forecast = jax.lax.scan(step, (0.0, 0.0, sample("cycle", dist.Normal().expand([12]))), series)[
        1
    ]
    sample("y", dist.Normal(forecast, sample("sd", dist.HalfNormal())), obs=series)


def kalman():
    """A local linear trend, filtered over 300 steps."""
    process = jnp.diag(sample("process", dist.HalfNormal().expand([2])) ** 2)
    noise, F = sample("noise", dist.HalfNormal()) ** 2, np.triu(np.ones((2, 2)))
    series = normals(0, 300).cumsum()

    def step(carry, y):
        m, P = F @ carry[0], F @ carry[1] @ F.T + process
        S = P[0, 0] + noise
        K = P[:, 0] / S
        return (m + K * (y - m[0]), P - S * jnp.outer(K, K)), (m[0], S)

    mean, variance = jax.lax.scan(step, (jnp.zeros(2), jnp.eye(2)), series)[1]
    sample("y", dist.Normal(mean, jnp.sqrt(variance)), obs=series)


def forward_algorithm():
    """Four hidden states, nine symbols and 400 steps, in logarithms."""
    with plate("state", 4):
        transition = jnp.log(sample("transition", dist.Dirichlet(np.ones(4))))
        emission = jnp.log(sample("emission", dist.Dirichlet(np.ones(9))))

    def step(forward, symbol):
        return jax.nn.logsumexp(forward + transition.T, axis=1) + emission[:, symbol], None

    factor("y", jax.nn.logsumexp(jax.lax.scan(step, jnp.zeros(4), codes(0, 9, 400))[0]))


def python_loop():
    """An autoregression with a site for each of 148 steps."""
    series = normals(0, 150).cumsum()
    constant, first, second = sample("coefficients", dist.Normal().expand([3]))
    sd = sample("sd", dist.HalfNormal())
    for t, (older, last, now) in enumerate(np.lib.stride_tricks.sliding_window_view(series, 3)):
        sample(f"y{t}", dist.Normal(constant + first * last + second * older, sd), obs=now)


def ordinal():
    ordered = dist.TransformedDistribution(dist.Normal().expand([2]), OrderedTransform())
    predictor = normals(0, 50) * sample("slope", dist.Normal())
    sample("y", dist.OrderedLogistic(predictor, sample("cutpoints", ordered)), obs=codes(1, 3, 50))


def hospitals():
    population = dist.Normal(sample("mean", dist.Normal()), sample("sd", dist.HalfNormal()))
    with plate("hospital", 16):
        deaths = dist.Binomial(40, logits=sample("log_odds", population))
        sample("y", deaths, obs=5 + codes(0, 15, 16))


def wide_logistic():
    with plate("predictor", 60):
        weights = sample("scale", dist.HalfCauchy(0.3)) * sample("z", dist.Normal())
    sample(
        "y", dist.Bernoulli(logits=jnp.dot(normals(0, 1000, 60), weights)), obs=codes(1, 2, 1000)
    )


def neural_network():
    def layer(name, x, *width):
        return x @ sample(name, dist.Normal(0, 0.3).expand([x.shape[1], *width]))

    hidden = jax.nn.relu(layer("second", jax.nn.relu(layer("first", normals(0, 400, 12), 48)), 16))
    mean = layer("last", hidden)
    sample("y", dist.Normal(mean, sample("sd", dist.HalfNormal())), obs=normals(1, 400))


def gaussian_process():
    x = np.linspace(0, 10, 400)
    variance, length, noise = (sample(name, dist.LogNormal()) for name in ("var", "len", "noise"))
    kernel = variance * jnp.exp(-0.5 * (np.subtract.outer(x, x) / length) ** 2)
    joint = dist.MultivariateNormal(jnp.zeros(400), kernel + noise * jnp.eye(400))
    sample("y", joint, obs=np.sin(x) + 0.3 * normals(0, 400))


def predator_prey():
    """The Lotka-Volterra equations, by `odeint`."""
    rates = sample("rates", dist.LogNormal(np.log([0.55, 0.028, 0.8, 0.024]), 0.2))
    start = sample("start", dist.LogNormal(np.log([30.0, 5.0]), 0.3))

    def growth(sizes, _, rates):
        prey, hunters = sizes
        return sizes * jnp.stack([rates[0] - rates[1] * hunters, rates[3] * prey - rates[2]])

    years = np.arange(21.0)
    sizes = odeint(growth, start, years, rates, rtol=1e-6, atol=1e-5, mxstep=1000)
    seen = np.array([3.3, 2.7]) + np.cos(0.62 * years[:, None] - np.array([1.3, 2.7]))
    sample("y", dist.Normal(jnp.log(sizes), sample("sd", dist.HalfNormal())), obs=seen)


def spectral():
    """A periodic Gaussian process under counts, by FFT."""
    power = jnp.exp(-sample("decay", dist.LogNormal()) * np.fft.rfftfreq(128) * 10)
    field = jnp.fft.irfft(power * jnp.fft.rfft(sample("white", dist.Normal().expand([128]))))
    sample("y", dist.Poisson(jnp.exp(field)), obs=codes(0, 4, 128))


def spatial_lag():
    """A simultaneous autoregression on a grid of 36 areas, by `solve` and `slogdet`."""
    cells = np.argwhere(np.ones((6, 6)))
    adjacent = np.abs(cells[:, None] - cells).sum(axis=-1) == 1
    A = np.eye(36) - sample("rho", dist.Uniform(-1, 1)) * (adjacent / adjacent.sum(1)[:, None])
    mean = jnp.linalg.solve(A, normals(0, 36, 2) @ sample("b", dist.Normal().expand([2])))
    factor("y", jnp.linalg.slogdet(A)[1] - 0.5 * jnp.sum((A @ (normals(1, 36) - mean)) ** 2))


def circular():
    direction = normals(0, 3000, 2) @ sample("b", dist.Normal().expand([2]))
    angles = np.random.default_rng(1).vonmises(0, 2, 3000)
    sample("y", dist.VonMises(direction, sample("kappa", dist.Gamma(2, 1))), obs=angles)


def fixed_point():
    """A market's clearing price, by Newton's method inside `custom_root`."""
    elasticity, slope = sample("curves", dist.LogNormal(0, 0.3).expand([2]))
    demand = np.exp(normals(0, 80) / 2)

    def excess(log_price):
        return demand * jnp.exp(-elasticity * log_price) - slope * jnp.exp(log_price)

    def newton(f, start):
        def step(x):
            return x - jnp.divide(*jax.jvp(f, (x,), (jnp.ones(80),)))

        return jax.lax.while_loop(lambda x: jnp.abs(f(x)).max() > 1e-12, step, start)

    price = jax.lax.custom_root(excess, jnp.zeros(80), newton, lambda g, y: y / g(jnp.ones(80)))
    sample("y", dist.Normal(price, 0.2), obs=np.log(demand) / 2 + normals(1, 80) / 5)


def censored():
    durations = np.random.default_rng(0).gamma(2, 1, 240)
    lifetime = dist.Gamma(sample("shape", dist.LogNormal()), sample("rate", dist.LogNormal()))
    sample("ended", lifetime, obs=durations[:200])
    factor("running", jnp.log(1 - lifetime.cdf(durations[200:])))


def occupancy():
    """A latent yes or no at each of 200 sites."""
    occupied, detected = sample("occupied", dist.Uniform()), sample("detected", dist.Uniform())
    with plate("site", 200):
        chance = jnp.where(sample("z", dist.Bernoulli(occupied)), detected, 1e-6)
        sample("y", dist.Binomial(4, chance), obs=codes(0, 4, 200) * codes(1, 2, 200))


def switching():
    """A latent state at each of 200 steps."""
    with plate("regime", 2):
        transition = sample("transition", dist.Dirichlet(np.ones(2)))
        sd = sample("sd", dist.LogNormal(np.array([-1.0, 1.0]), 0.5))

    def step(state, y):
        state = sample("state", dist.Categorical(transition[state]))
        sample("y", dist.Normal(0, sd[state]), obs=y)
        return state, None

    scan(step, 0, jnp.asarray(normals(0, 200) * np.where(np.arange(200) // 50 % 2, 2, 0.4)))


MODELS = [
    holt_winters,
    kalman,
    forward_algorithm,
    python_loop,
    ordinal,
    hospitals,
    wide_logistic,
    neural_network,
    gaussian_process,
    predator_prey,
    spectral,
    spatial_lag,
    circular,
    fixed_point,
    censored,
    occupancy,
    switching,
]
