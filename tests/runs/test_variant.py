"""A transformer whose model is the user's own file, and the report of an ablation."""

import inspect
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pullback as pb
from pullback.language import sources
from pullback.language.variant import (
    check_losses,
    penalty,
    suits_cache,
    suits_fast_layout,
    variant_shape,
)
from pullback.models.cnn import architecture, network
from pullback.models.cnn.settings import CnnSettings
from pullback.models.transformer import fast, gpu, model
from pullback.models.transformer.reference import Reference
from pullback.models.transformer.shape import Shape, init
from pullback.runs.config import load_config
from pullback.runs.report.costs import FLOPS, SECONDS, metrics_with_costs
from pullback.runs.tasks.transformer import setup

SETTINGS = """
class Shape(Shape):
    penalty: float = 0.0
    mlp: str = "gelu"
    dropout: float = 0.01
    spare: list[int] = []

    def own_tensors(self):
        return {"layers.*.attention.gate": (self.n_embd, self.n_embd)}

open("executed", "w").close()
"""
GATE = """gate = jax.nn.sigmoid(ops.linear(x, w["gate"]))
    ops.record("open", lambda gate: gate.mean(), gate, weight=shape.penalty)
    return ops.linear(gate * ops.attend(q, k, v), w["out"])"""
SHIFTED = "ops.apply(lambda h: h.at[:, 1:].add(h[:, :-1]), h)"  # a cache holds no earlier h
LATE = "ops.apply(lambda h: h * (1 + (jax.numpy.arange(h.shape[1]) > 90))[:, None], h)"
PLACED = "ops.apply(lambda h: h * (1 + (ops.positions > 90))[..., None], h)"  # true in a cache too
CENTRED = "h - h.mean(-1, keepdims=True)"  # on the fast path that axis is the tokens'
SIZES = {"n_layer": 2, "n_head": 1, "n_embd": 8, "ffn_dim": 8, "block_size": 8}
KEYS = {f"model.{key}": value for key, value in SIZES.items()}
KEYS |= {"data.path": "text.txt", "sample.tokens": 0, "train.devices": 1, "train.batch_size": 4}
KEYS |= {"train.lr": 0.03, "train.warmup_steps": 0, "train.eval_every": 10}


@pytest.fixture(autouse=True)
def variant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("some made-up text. " * 100)
    usual = 'return ops.linear(ops.attend(q, k, v), w["out"])'
    Path("variant.py").write_text(inspect.getsource(model).replace(usual, GATE) + SETTINGS)
    return KEYS | {"model.source": "variant.py"}


def test_a_variant_has_its_own_keys_defaults_and_tensors(variant):
    config = load_config("transformer", variant | {"model.penalty": 2})
    assert not Path("executed").exists()
    shape = config.model.shape()
    ours, usual = init(shape, 3), init(Shape(**SIZES), 3)
    assert (shape.penalty, shape.dropout) == (2, 0.01) and "layers.1.attention.gate" in ours
    assert usual.keys() - ours.keys() == {"layers.0.ffn.gate", "layers.1.ffn.gate"}
    for name in ours.keys() & usual.keys():
        np.testing.assert_array_equal(ours[name], usual[name])
    with pytest.raises(pb.InputError, match="Did you mean 'penalty'"):
        load_config("transformer", variant | {"model.penalti": 2}).model.shape()
    with pytest.raises(pb.InputError, match=r"unknown key 'model\.penalty'"):
        load_config("transformer", {"model.penalty": 2})


@pytest.mark.parametrize("make", [Reference, fast.Fast, gpu.Gpu])
def test_recorded_metrics_leave_out_padding(make):
    def token_losses(ops, table, tokens, targets, shape):
        x = ops.embed(table, tokens)
        ops.record("square", lambda x: x @ x, x, weight=2.0)
        ops.record("balance", lambda x, mean: x @ mean, x, ops.sequence_mean(x))
        return np.zeros(targets.shape)

    rng = np.random.default_rng(0)
    table, tokens = rng.normal(size=(9, 8)).astype("f"), rng.integers(9, size=(2, 9))
    weights = np.float32([[0, 0, 1, 0, 0, 0, 0, 0], [0, 1, 0, 0, 1, 1, 0, 0]])
    shape = SimpleNamespace(variant=SimpleNamespace(token_losses=token_losses))
    loss = setup.loss(shape, lambda _, *given: make(Shape(**SIZES), *given))
    keys = jax.random.split(jax.random.key(0))
    found = jax.jit(loss)(table, {"tokens": tokens, "weights": weights}, keys)
    real = table[tokens[0, :3]], table[tokens[1, :6]]
    np.testing.assert_allclose(found["loss"], [2 * (x**2).sum(1).mean() for x in real], 1e-5)
    np.testing.assert_allclose(found["balance"], [(x.mean(0) ** 2).sum() for x in real], 1e-5)


@pytest.mark.slow
def test_a_penalty_is_told_from_dropout(variant):
    shapes = [
        load_config("transformer", variant | {"model.penalty": p}).model.shape() for p in (0, 1)
    ]
    assert [bool(penalty(shape)) for shape in shapes] == [False, True]


def test_classifiers_with_one_seed_share_their_common_layers():
    convs = [{"kind": "conv", "channels": 2}] * 2
    first, second = (
        network.init(architecture.build(CnnSettings(layers=layers), 1, 2), 3)
        for layers in (convs, [{"kind": "dropout"}, *convs])
    )
    np.testing.assert_equal(first, second)


@pytest.mark.slow
def test_a_run_keeps_its_variant_and_executes_it_only_to_compute(variant, monkeypatch, capsys):
    keys = variant | {"model.penalty": 5, "train.remat": True, "train.steps": 20}
    results = pb.run("transformer", keys, out="run").results
    assert results["validation_open"] < 0.1  # it starts at a half
    assert pb.load("run").folder.manifest()["penalty"]
    for given, weight in (({}, 5), ({"model.penalty": 1}, 1)):
        tuned = load_config("transformer", variant | {"model.weights": "run"} | given)
        assert setup.saved_model(tuned.model, 0).shape.penalty == weight
    Path("variant.py").write_text("raise SystemExit('the edited file ran')")
    Path("executed").unlink()
    variant_shape.cache_clear()

    run = pb.load("run")
    page = pb.report("run").read_text()
    assert "validation open" in str(run) and "GFLOP per step" in page
    assert run.config.model.penalty == 5 and not Path("executed").exists()
    metrics = metrics_with_costs(run.folder)
    products = 2 * (5 * 8 * 8 + 2 * 8 * 8 + 2 * 8 * 8) + 8 * 256  # multiply-adds of each token
    tokens = 20 * run.folder.manifest()["step"]["examples"] * 8
    assert metrics[FLOPS].iloc[-1] == pytest.approx(6 * products * tokens)
    assert 0 < metrics[SECONDS].iloc[-1] <= results["seconds"]

    assert run.evaluate().values["loss"] == pytest.approx(results["validation_loss"], rel=1e-5)
    assert run.model.fast and run.model.shape.dropout == 0.01
    made = list(run.model.generate_ids("some", tokens=3, temperature=0))
    assert made == run.model.logits([*b"some", *made], fast=False)[3:-1].argmax(1).tolist()
    with pytest.raises(pb.InputError, match=r"model\.source"):
        run.export("exported")
    assert "model's code" not in capsys.readouterr().err

    monkeypatch.setattr(sources, "family_hash", lambda family: "edited")
    resumed = pb.run("run", {"train.steps": 30}, resume=True).results
    assert resumed["validation_loss"] < results["validation_loss"]
    said = " ".join(capsys.readouterr().err.split())
    assert "the copy that it keeps" in said and "the model's code has changed" in said


def edited(variant, edit):
    """The keys of a model whose sublayers take this expression of their input."""
    source = inspect.getsource(model).replace("sublayer(ops, w, h,", f"sublayer(ops, w, {edit},")
    Path("variant.py").write_text(source)
    return variant | {"model.n_layer": 1, "train.steps": 40}


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "suits"), [(SHIFTED, suits_cache), (CENTRED, suits_fast_layout)])
def test_a_variant_that_a_fast_path_would_change_is_noticed(variant, edit, suits):
    assert not suits(load_config("transformer", edited(variant, edit)).model.shape())


@pytest.mark.slow
@pytest.mark.parametrize(("edit", "suits"), [(LATE, False), (PLACED, True)])
def test_the_cache_is_tried_late_in_the_context(variant, edit, suits):
    keys = edited(variant, edit) | {
        "model.block_size": 100,
        "model.n_head": 2,
        "model.n_kv_head": 1,
    }
    assert suits_cache(load_config("transformer", keys).model.shape()) == suits


@pytest.mark.slow
@pytest.mark.parametrize("line", ["head(ops, params, ops.wanted", "ops.cross_entropy(scores"])
def test_a_variant_must_score_the_model_that_generates(variant, line):
    source = inspect.getsource(model)
    Path("variant.py").write_text(source.replace(f"return {line}", f"return 2 * {line}"))
    with pytest.raises(pb.InputError, match="not the cross-entropy of logits"):
        pb.run("transformer", variant | {"model.fast": False, "model.n_layer": 1})


@pytest.mark.slow
def test_a_variant_may_look_back_but_not_ahead(variant):
    check_losses(load_config("transformer", edited(variant, SHIFTED)).model.shape())
    ahead = "ops.apply(lambda h: h.at[:, :-1].add(h[:, 1:]), h)"
    with pytest.raises(pb.InputError, match="not causal"):
        check_losses(load_config("transformer", edited(variant, ahead)).model.shape())


@pytest.mark.exhaustive
@pytest.mark.parametrize("edit", [SHIFTED, CENTRED])
def test_such_a_variant_trains_and_generates_as_the_reference_does(variant, edit):
    run = pb.run("transformer", edited(variant, edit))
    made = list(run.model.generate_ids("s", tokens=6, temperature=0))
    assert made == run.model.logits([*b"s", *made], fast=False)[:-1].argmax(1).tolist()
    assert not run.model.fast
    assert run.evaluate().values["loss"] == pytest.approx(run.results["validation_loss"], rel=0.03)


def test_a_report_shows_saved_profiles_and_their_difference():
    saved = Path(__file__).parents[1] / "fixtures/format_2/network_profile"
    pb.load(saved).save("after")
    page = pb.report(saved, "after").read_text()
    assert "By layer" in page and "after against network_profile" in page


@pytest.mark.slow
def test_a_sweep_gives_no_difference_of_training_losses_with_other_penalties(variant):
    cases = {"plain": {"model.penalty": 0}, "penalized": {"model.penalty": 5}}
    keys = {"train.steps": 1, "train.lr": 0, "model.fast": False, "sweep.cases": cases}
    sweep = pb.sweep("transformer", variant | keys, out="sweep")
    table = sweep.summary("train_loss", "validation_loss")
    change = table.groupby("result")["difference"].last()
    assert np.isnan(change["train_loss"]) and change["validation_loss"] == pytest.approx(0)
    assert "includes penalties" in " ".join(str(sweep).split())
