"""With `JAX_PLATFORMS=cuda`, everything works or is refused with the remedy."""

import subprocess
import sys

import pytest

# A stand-in for a GPU: JAX's only backend, under another name than "cpu".
START = """
import jax, jax.extend.backend, numpy as np, pytest
from jaxlib import xla_client

jax.extend.backend.register_backend_factory("accelerator", xla_client.make_cpu_client)
jax.config.update("jax_platforms", "accelerator")
pytest.raises(RuntimeError, jax.devices, "cpu")

import pullback as pb

def refused():
    return pytest.raises(pb.InputError, match="JAX_PLATFORMS=cuda,cpu")
"""

SCRIPTS = {
    "density": """
import jax.numpy as jnp, numpyro, numpyro.distributions as dist

def nuclear_norm():
    a = numpyro.sample("a", dist.ImproperUniform(dist.constraints.real, (), (2, 2)))
    numpyro.factor("norm", -jnp.linalg.svd(a, compute_uv=False).sum())

density = pb.lower(nuclear_norm)
value, gradient = density.value_and_grad(np.array([3.0, 0, 0, -2]))
assert density.residual
np.testing.assert_allclose([value, *gradient], [-5, -1, 0, 0, 1], atol=1e-12)

plain = pb.lower(lambda: numpyro.sample("a", dist.Normal()))
assert "JAX_PLATFORMS=cuda,cpu" in " ".join(pb.profile(plain, seconds=0.01).to_dict()["notes"])
assert pb.gradcheck(plain).passed
with refused():
    plain.as_jax()
""",
    "formula": """
import pandas as pd

rng = np.random.default_rng(0)
data = pd.DataFrame({"x": (x := rng.normal(size=60)), "y": rng.poisson(np.exp(1 + x / 2))})
fit = pb.fit("y ~ x", data, family="poisson", chains=2, warmup=200, draws=200, progress=False)
str(fit.predict(data)), str(fit.loo()), str(fit.check())
""",
    "network": """
import jax.numpy as jnp
from pullback.train import devices
from pullback.train.settings import TrainSettings

with refused():
    pb.run("lenet5", {"train.device": "cpu"})
with refused(), devices.placed(TrainSettings(device="cpu")):
    pass

problem = pb.Problem(
    init=lambda key: {"w": jnp.zeros(2)},
    loss=lambda params, batch, key: ((batch["x"] - params["w"]) ** 2).sum(1),
    train={"x": np.ones((16, 2), np.float32)},
)
pb.run(problem, {"train.steps": 2, "train.shard": True, "train.batch_size": 4})
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("script", SCRIPTS)
def test_it_works_or_is_refused_with_the_remedy(script, tmp_path):
    subprocess.run([sys.executable, "-c", START + SCRIPTS[script]], cwd=tmp_path, check=True)
