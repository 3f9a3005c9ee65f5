"""What `pb.gradcheck` and `pb.find_nan` cost on ten million parameters, over the gradient itself.

    python experiments/debugger_cost.py

Each figure is the CPU time of one call with JAX's caches empty. The gradient's is that of tracing,
compiling and running `jax.jit(jax.value_and_grad(loss))` once. Every layer has a `custom_vjp`.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import pullback as pb

rng = np.random.default_rng(0)


def matrix(rows, columns):
    return jnp.asarray(rng.standard_normal((rows, columns), np.float32) / rows**0.5)


def activation(factor):
    silu = jax.custom_vjp(lambda x: x * jax.nn.sigmoid(x))

    def backward(x, g):
        s = jax.nn.sigmoid(x)
        return (factor * g * s * (1 + x * (1 - s)),)

    silu.defvjp(lambda x: (silu(x), x), backward)
    return silu


def perceptron():
    """Ten layers of width 1,000, on 128 rows."""
    x = matrix(128, 1000) * 11

    def loss(layers, act):
        h = x
        for w, b in layers:
            h = h + act(h @ w + b) / 3
        return jnp.mean(h**2)

    return loss, [(matrix(1000, 1000), jnp.zeros(1000)) for _ in range(10)]


def transformer():
    """Six layers of width 384, on 4 sequences of 64 tokens."""
    tokens, shapes = rng.integers(256, size=(4, 65)), [(1, 3), (1, 1), (1, 4), (4, 1)]

    def loss(params, act):
        h = params["embedding"][tokens[:, :-1]]
        for qkv, out, up, down in params["layers"]:
            heads = jnp.split((jax.nn.standardize(h) @ qkv).reshape(4, 64, 18, 64), 3, axis=2)
            h += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(h.shape) @ out
            h += act(jax.nn.standardize(h) @ up) @ down
        logp = jax.nn.log_softmax(jax.nn.standardize(h) @ params["embedding"].T)
        return -jnp.take_along_axis(logp, tokens[:, 1:, None], -1).mean()

    layers = [[matrix(384 * a, 384 * b) for a, b in shapes] for _ in range(6)]
    return loss, {"embedding": matrix(256, 384), "layers": layers}


def calls(loss, params):
    """By name: a call, which returns whether it gave the right answer."""

    def having(act):
        return lambda params: loss(params, act)

    right, wrong = having(activation(1.0)), having(activation(1.001))
    broken = having(lambda x: activation(1.0)(x) + jnp.where(x > 0, jnp.sqrt(x), 0))
    return {
        "gradient": lambda: np.isfinite(jax.jit(jax.value_and_grad(right))(params)[0]),
        "gradcheck, right": lambda: pb.gradcheck(right, params).passed,
        "gradcheck, 0.1% off": lambda: len(pb.gradcheck(wrong, params).culprits) == 1,
        "find_nan, finite": lambda: not pb.find_nan(right, params).found,
        "find_nan, NaN": lambda: pb.find_nan(broken, params).operation == "sqrt",
    }


def main():
    networks = {each.__name__: each for each in (perceptron, transformer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=networks, default=list(networks))
    pb.gradcheck(jnp.sin, 1.0), pb.find_nan(jnp.sin, 1.0)  # imports are not counted
    seconds = {}
    for network in parser.parse_args().networks:
        for name, call in calls(*networks[network]()).items():
            jax.clear_caches()
            start = time.process_time()
            assert call(), name
            seconds.setdefault(network, {})[name] = time.process_time() - start
    table = pd.DataFrame(seconds)
    both = {"seconds": table, "ratio": table / table.loc["gradient"]}
    print(pd.concat(both, axis=1).round(2).to_string())


if __name__ == "__main__":
    main()
