"""The profile of a JAX function, and of a network's training step."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pullback as pb
from pullback.measure.network import profile
from pullback.measure.network.flops import flops_by_scope
from pullback.measure.network.origins import origins, scope_of
from pullback.measure.network.trace import Span, share_time

X = np.ones((256, 128), "f")


def two_layers(params):
    with jax.named_scope("light"):
        h = jnp.tanh(X @ params["first"])
    with jax.named_scope("heavy"):
        h = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), h, params["rest"])[0]
    return (h**2).mean()


@pytest.fixture(autouse=True)
def known_peak(monkeypatch):
    monkeypatch.setattr(profile, "peak_rate", lambda *_: 1e11)


def test_time_and_arithmetic_go_to_the_scope_and_line_that_cause_them(tmp_path):
    params = {"first": np.ones((128, 128), "f"), "rest": np.ones((24, 128, 128), "f")}
    found = pb.profile(two_layers, params, seconds=0.1)
    frame, product = found.to_frame().set_index("scope"), 2 * 256 * 128 * 128
    assert frame["flops"][["light", "heavy"]].tolist() == [2 * product, 24 * 3 * product]
    assert frame["ms"].idxmax() == "heavy"
    assert (frame.loc[["light", "heavy"], ["forward_ms", "backward_ms"]] > 0).all(axis=None)
    assert found.lines()["line"][0].endswith(f":{inspect.getsourcelines(two_layers)[1] + 4}")
    assert found.to_dict()["peak_memory_bytes"] > 2 * params["rest"].nbytes + 23 * X.nbytes
    assert "<img" in found._repr_html_() and "lax.scan" in str(found)

    stored = pb.load(found.save(tmp_path / "before"))
    for row in stored.figures["scopes"]:
        row["forward_ms"] -= 5 * (row["scope"] == "light")
    change = found.compare(stored).to_frame()
    assert change["scope"][0] == "light" and change["change_ms"].sum() == pytest.approx(5)


def nnx_network():
    from flax import nnx

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.encoder = nnx.Linear(128, 128, rngs=rngs)
            self.blocks = nnx.List([nnx.Sequential(nnx.Linear(128, 128, rngs=rngs), nnx.relu)])

        def encode(self, x):
            return self.blocks[0](self.encoder(x))

    graph, params = nnx.split(Network(nnx.Rngs(0)))
    return jax.jit(lambda params: nnx.merge(graph, params).encode(X).std()), params


def equinox_network():
    import equinox as eqx

    key = jax.random.key(0)
    layers = {"body": eqx.nn.MLP(128, 8, 128, 1, key=key), "head": eqx.nn.Linear(8, 2, key=key)}
    return lambda model: jax.vmap(lambda x: model["head"](model["body"](x)))(X).std(), layers


def transformed_equinox_blocks():
    import equinox as eqx

    def loss(blocks):
        x = X[0]
        for k, block in enumerate(blocks):
            x = (eqx.filter_jit if k < 2 else eqx.filter_checkpoint)(block)(x)
        return x.std()

    return loss, [eqx.nn.MLP(128, 128, 1, 0, key=jax.random.key(k)) for k in range(4)]


def rematerialized_nnx_blocks():
    from flax import nnx

    apply = nnx.remat(lambda block, x: block(x))
    graph, params = nnx.split([nnx.Linear(128, 128, rngs=nnx.Rngs(k)) for k in range(2)])

    def loss(params):
        first, second = nnx.merge(graph, params)
        return apply(second, apply(first, X)).std()

    return loss, params


def distillation():
    import equinox as eqx

    teacher, student = (eqx.nn.MLP(128, 8, n, 1, key=jax.random.key(n)) for n in (64, 16))

    def loss(model):
        return (jax.vmap(model)(X) - jax.vmap(teacher)(X * model.layers[0].bias[0])).std()

    return loss, student


@pytest.mark.parametrize(
    ("network", "layers"),
    [
        (nnx_network, {"encoder", "blocks.0/layers.0"}),
        (equinox_network, {"body/layers.0", "body/layers.1", "head"}),
        (transformed_equinox_blocks, {f"{k}/layers.0" for k in range(4)}),
        (rematerialized_nnx_blocks, {"first", "second"}),
        (distillation, {f"{net}/layers.{k}" for net in ("model", "teacher") for k in (0, 1)}),
    ],
)
@pytest.mark.slow
def test_each_layer_of_a_module_has_a_row_without_a_scope_of_its_own(network, layers):
    loss, params = network()
    loss(params)  # a trace without scopes is now in JAX's cache
    found = pb.profile(loss, params, seconds=0.05)
    frame = found.to_frame()
    assert set(frame["scope"][frame["flops"] > 0]) == layers
    assert found.lines()["ms"].sum() >= 0.9 * frame["ms"][frame["flops"] > 0].sum()


def test_no_rate_is_above_the_peak_and_unused_products_do_not_count(monkeypatch):
    def loss(w):
        with jax.named_scope("unused"):
            X @ w
        with jax.named_scope("used"):
            return jnp.tanh(X @ w).sum()

    monkeypatch.setattr(profile, "peak_rate", lambda *_: 1.0)
    found = pb.profile(loss, np.ones((128, 128), "f"), seconds=0.02)
    figures = found.to_dict()
    assert figures["flops"] == 2 * 2 * 256 * 128 * 128
    assert figures["flops_per_second"] <= figures["peak_flops_per_second"]
    assert not (found.to_frame()["flops_per_second"] > figures["peak_flops_per_second"]).any()


@pytest.mark.slow
def test_the_command_profiles_the_transformers_own_step(cli, tmp_path):
    keys = [f"model.{key}" for key in ("n_layer=1", "n_embd=16", "ffn_dim=16", "block_size=16")]
    found = json.loads(
        cli("profile", "transformer", *keys, "--out", tmp_path / "p", "--json").stdout
    )
    scopes = {row["scope"]: row for row in found["scopes"]}
    assert {"embedding", "layers.0/attention", "output", "loss", "optimizer"} < scopes.keys()
    assert scopes["layers.0/ffn"]["flops"] == 3 * 3 * 2 * 12 * 16**3
    attending = next(row for row in found["lines"] if "ops.attend" in row["code"])
    assert attending["line"].startswith("model.py") and attending["backward_ms"] > 0
    assert cli("profile", "transformer", "--out", tmp_path / "p").exit_code == 2


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 1), (2, 3)])
def test_each_gradient_of_a_convolution_costs_what_it_does(stride, groups):
    def total(x, w):
        return jax.lax.conv_general_dilated(
            x, w, (stride, stride), "VALID", feature_group_count=groups
        ).sum()

    x, w = np.ones((5, 6, 9, 9), "f"), np.ones((12, 6 // groups, 3, 3), "f")
    jaxpr = jax.make_jaxpr(jax.value_and_grad(total, (0, 1)))(x, w).jaxpr
    assert sum(flops_by_scope(jaxpr).values()) == 3 * 2 * 5 * (6 // stride + 1) ** 2 * w.size


def test_overlapping_and_asynchronous_operations_count_each_instant_once():
    spans = [Span("a", 0, 4, 4), Span("b", 2, 6, 30), Span("c", 10, 11, 20), Span("d", 40, 41, 41)]
    assert share_time(spans) == {"a": 3, "b": 3 + 4 + 10, "c": 10, "d": 1}


@pytest.mark.parametrize(
    ("stack", "scope"),
    [
        ("jit(f)/shard_map/transpose(jvp(a))/while/body/closed_call/b/jit(relu)", "a/b"),
        ("jit(f)/jvp(vmap(MLP/Dense_0))/ij,jk->ik", "MLP/Dense_0"),
        ("jit(f)/transpose(jvp(a))/b/jvp(a)/b/checkpoint/c", "a/b/c"),
    ],
)
def test_a_scope_is_only_what_the_user_named(stack, scope):
    assert scope_of(stack) == scope


def test_combined_collectives_count_as_the_first():
    name = "jit(f)/(shard_map/all-reduce/psum:optimizer/reduce_sum)"
    module = f'ENTRY %main () {{\n  %sum = f32[] all-reduce(%x), metadata={{op_name="{name}"}}'
    assert origins(module)["sum"] == ("all-reduce", "other", None)


def test_bad_input_is_refused():
    with pytest.raises(pb.InputError, match=r"one real number, not \(2,\)"):
        pb.profile(jnp.sin, np.ones(2))
    with pytest.raises(pb.InputError, match="no floating-point"):
        pb.profile(jnp.sum, np.arange(2))
