import functools

import jax
import numpy as np
import pytest

from pullback.models.transformer import decoding, fast, model, reference
from pullback.models.transformer.attention import causal_attention
from pullback.models.transformer.native import project, rotary_attention
from pullback.models.transformer.shape import Shape, init

SMALL = {"vocab_size": 19, "n_layer": 1, "n_head": 2, "n_embd": 12, "ffn_dim": 10, "init_std": 0.4}
PATHS = {
    "reference": reference.token_losses,
    "xla": fast.token_losses,
    "native": functools.partial(fast.token_losses, native=fast.Native(True, True)),
}


def value_and_gradient(path, shape):
    def loss(params, tokens):
        return PATHS[path](params, tokens[:, :-1], tokens[:, 1:], shape).mean()

    return jax.jit(jax.value_and_grad(loss))


@pytest.mark.parametrize(
    ("keys", "length"),
    [
        ({"n_embd": 32, "n_kv_head": 1, "ffn_dim": 48, "vocab_size": 32}, 16),  # native projections
        ({"n_head": 6, "n_kv_head": 2, "tie_embeddings": False, "rope_base": 50}, 21),
        ({"qk_norm": True, "mlp": "gelu", "n_kv_head": 1}, 5),
    ],
)
@pytest.mark.one_in(3)
def test_the_fast_paths_equal_the_reference(keys, length):
    shape, rng = Shape(**SMALL | keys), np.random.default_rng(0)
    params = {k: v * rng.uniform(0.5, 1.5, v.shape).astype("f") for k, v in init(shape, 0).items()}
    tokens = rng.integers(19, size=(3, length + 1))
    value, gradient = value_and_gradient("reference", shape)(params, tokens)
    for path in ("xla", "native"):
        got, got_gradient = value_and_gradient(path, shape)(params, tokens)
        assert float(got) == pytest.approx(float(value), rel=1e-6)
        for name, expected in gradient.items():
            np.testing.assert_allclose(
                got_gradient[name], expected, atol=2e-5 * abs(expected).max()
            )


@pytest.mark.slow
def test_an_edit_to_the_block_reaches_every_path(monkeypatch):
    def edited(ops, w, x, shape):
        x += ops.embed(np.sin(np.arange(96.0).reshape(8, 12)), ops.positions)
        return ops.apply(lambda a, b: a[..., ::-1] * b.max(-1, keepdims=True), x, x)

    shape, (tokens, targets) = Shape(**SMALL, qk_norm=True), np.arange(24).reshape(2, 2, 6) % 19

    def losses(path):
        return jax.jit(lambda params: path(params, tokens, targets, shape))(init(shape, 0))

    before = losses(reference.token_losses)
    monkeypatch.setattr(model, "feed_forward", edited)
    after = losses(reference.token_losses)
    assert abs(after - before).min() > 1e-3
    for path in (PATHS["native"], decoding.token_losses):
        np.testing.assert_allclose(losses(path), after, atol=1e-4)


@pytest.mark.slow
def test_dropout_keeps_the_mean_and_is_the_same_on_each_path_and_split():
    shape, keys = Shape(**SMALL), jax.random.split(jax.random.key(0), 4)

    @functools.partial(jax.jit, static_argnums=0)
    def dropped(kind, keys):
        ops = kind(shape, tokens := np.zeros((len(keys), 50), int), keys)
        x = ops.embed(np.ones((1, 12), "f"), tokens)
        return [ops.dropout(x, 0.25) for _ in range(2)]

    first, second = map(np.asarray, dropped(reference.Reference, keys))
    assert set(np.unique(first)) == {0, np.float32(4 / 3)} and (first != second).any()
    assert first.mean() == pytest.approx(1, abs=0.04)
    np.testing.assert_array_equal(dropped(fast.Fast, keys[2:])[1].T, second[2:].reshape(-1, 12))


@pytest.mark.peer("transformers")
@pytest.mark.parametrize("mlp", ["gelu", "relu2"])
def test_the_variants_equal_pytorch(mlp):
    import torch
    from torch.nn import functional
    from transformers import Qwen3Config, Qwen3ForCausalLM

    shape, rng = Shape(**SMALL, qk_norm=True, mlp=mlp), np.random.default_rng(0)
    params = {k: v * rng.uniform(0.5, 1.5, v.shape).astype("f") for k, v in init(shape, 0).items()}
    w = {name.removeprefix("layers.0."): torch.tensor(value) for name, value in params.items()}
    sizes = {"vocab_size": 19, "hidden_size": 12, "head_dim": 6, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    qwen = Qwen3ForCausalLM(Qwen3Config(**sizes, **heads, rms_norm_eps=1e-5))
    layer = qwen.model.layers[0]
    own = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "out"}
    own |= {"q_norm": "query_norm", "k_norm": "key_norm"}
    layer.self_attn.load_state_dict(
        {f"{k}.weight": w[f"attention.{v}"].t() for k, v in own.items()}
    )
    layer.input_layernorm.weight.data = w["attention.norm"]
    layer.post_attention_layernorm.weight.data, qwen.model.norm.weight.data = (
        w["ffn.norm"],
        w["norm"],
    )
    qwen.model.embed_tokens.weight.data = qwen.lm_head.weight.data = w["embedding"]
    act = {
        "gelu": lambda x: functional.gelu(x, approximate="tanh"),
        "relu2": lambda x: x.relu() ** 2,
    }
    layer.mlp.forward = lambda x: act[mlp](x @ w["ffn.up"]) @ w["ffn.down"]
    tokens = rng.integers(19, size=(2, 7))
    expected = qwen(torch.tensor(tokens)).logits.detach()
    np.testing.assert_allclose(fast.logits(params, tokens, shape), expected, atol=1e-4)


@pytest.mark.parametrize("path", PATHS)
def test_a_token_affects_only_later_losses_of_its_own_sequence(path):
    shape = Shape(**SMALL)
    losses = jax.jit(functools.partial(PATHS[path], init(shape, 0), shape=shape))
    tokens, targets = np.random.default_rng(0).integers(18, size=(2, 2, 20))
    changed = tokens.copy()
    changed[1, 17] += 1
    differs = np.asarray(losses(tokens, targets) != losses(changed, targets))
    assert np.argwhere(differs).tolist() == [[1, 17], [1, 18], [1, 19]]


@pytest.mark.parametrize("path", ["xla", "native"])
def test_memory_is_linear_in_a_long_context(path):
    def scratch_bytes(length):
        shape = Shape(**SMALL, block_size=length)
        lowered = value_and_gradient(path, shape).lower(
            init(shape, 0), np.ones((1, length + 1), "i")
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch_bytes(8192) < 8192**2  # an eighth of one layer's scores


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("inputs", "outputs", "tokens"),
    [(16, [16], 16), (48, [32, 80, 16], 64), (400, [416, 144], 784)],
)
def test_the_projection_kernel_equals_numpy(inputs, outputs, tokens, dtype):
    """The last case has several blocks along every side."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(inputs, tokens))
    matrices = [rng.normal(size=(inputs, size)) for size in outputs]
    adjoints = tuple(rng.normal(size=(size, tokens)) for size in outputs)
    with jax.enable_x64():
        ys, pull = jax.vjp(project, *(a.astype(dtype) for a in (x, *matrices)))
        got = [*ys, *pull(tuple(dy.astype(dtype) for dy in adjoints))]
    d_x = sum(w @ dy for w, dy in zip(matrices, adjoints, strict=True))
    expected = [*(w.T @ x for w in matrices), d_x, *(x @ dy.T for dy in adjoints)]
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=20 * np.finfo(dtype).eps * abs(theirs).max())


@pytest.mark.parametrize("shape", [(16, 24), (32, 16)])
def test_the_projection_kernel_refuses_what_it_would_misread(shape):
    with pytest.raises(ValueError, match="matching sides"):
        project(np.ones((16, 16), "f"), np.ones(shape, "f"))


def plain_attention(query, key, value, cos, sin, d_mixed):
    """The result and the three adjoints in NumPy's float64, with heads first and positions last."""

    def turned(x, sign=1):
        first, second = np.split(x.astype(float), 2, axis=1)
        c, s = cos.T[:, None], sign * sin.T[:, None]
        return np.concatenate([first * c - second * s, second * c + first * s], axis=1)

    def shared(x):
        return x.reshape(len(key), -1, *x.shape[1:]).sum(1)

    scale, group = query.shape[1] ** -0.5, len(query) // len(key)
    q, k, v = turned(query) * scale, turned(key).repeat(group, 0), value.repeat(group, 0)
    scores = np.where(np.tri(len(cos), dtype=bool), np.einsum("nhbt,nhbs->nbts", q, k), -np.inf)
    p = np.exp(scores - scores.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    d_p = np.einsum("nhbt,nhbs->nbts", d_mixed.astype(float), v)
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True))
    return (
        np.einsum("nbts,nhbs->nhbt", p, v),
        turned(np.einsum("nbts,nhbs->nhbt", d_scores, k), -1) * scale,
        turned(shared(np.einsum("nbts,nhbt->nhbs", d_scores, q)), -1),
        shared(np.einsum("nbts,nhbt->nhbs", p, d_mixed)),
    )


def with_adjoints(function, *inputs, adjoint):
    def both(*inputs):
        result, pull_back = jax.vjp(function, *inputs)
        return result, *pull_back(adjoint)

    return jax.jit(both)(*inputs)


@pytest.mark.parametrize("seed", range(10))
def test_the_kernel_on_random_shapes_and_sharp_scores(seed):
    rng = np.random.default_rng(seed)
    shared, group, batch = rng.integers(1, 4, 3)
    size, length = (
        2 * rng.integers(1, 25),
        [1, 16, 17, 64][seed] if seed < 4 else rng.integers(2, 99),
    )
    query, d_mixed = rng.standard_normal((2, shared * group, size, batch, length), np.float32)
    key, value = rng.standard_normal((2, shared, size, batch, length), np.float32)
    query *= 60 if seed % 3 == 2 else 1  # scores far enough apart for exp to underflow
    angles = rng.uniform(0, 7, (length, size // 2))
    tables = {"cos": np.cos(angles), "sin": np.sin(angles)}
    kernel = functools.partial(rotary_attention, **tables)
    got = with_adjoints(kernel, query, key, value, adjoint=d_mixed)
    expected = plain_attention(query, key, value, d_mixed=d_mixed, **tables)
    for mine, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=3e-5 * max(abs(theirs).max(), 1))


def test_the_kernel_passes_on_a_nan_and_keeps_it_to_its_own_head_and_sequence():
    query, key, value = np.ones((3, 2, 6, 2, 20), np.float32)
    key[0, 3, 0, 5] = np.nan
    mixed = rotary_attention(query, key, value, np.ones((20, 3)), np.zeros((20, 3)))
    expected = np.zeros(query.shape, bool)
    expected[0, :, 0, 5:] = True
    np.testing.assert_array_equal(np.isnan(mixed), expected)


def test_attention_in_ragged_tiles_equals_attention_in_one():
    rng = np.random.default_rng(0)
    query, d_mixed = rng.standard_normal((2, 3, 4, 2, 23), np.float32)
    key, value = rng.standard_normal((2, 3, 4, 23), np.float32)
    tiled, whole = (
        with_adjoints(
            functools.partial(causal_attention, tile=n), query, key, value, adjoint=d_mixed
        )
        for n in (5, 23)
    )
    for mine, theirs in zip(tiled, whole, strict=True):
        np.testing.assert_allclose(mine, theirs, atol=2e-5)
