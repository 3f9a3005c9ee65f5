"""The gradient check of networks, shown to fail by a small fault in each kernel in turn."""

import contextlib
import functools
import importlib
import json
import pkgutil

import jax
import numpy as np
import pytest

import pullback as pb
from pullback import models
from pullback.measure.gradcheck import check
from pullback.measure.gradcheck.coverage import probe_objective
from pullback.models.kernels.tracing import Kernel, first_alike
from pullback.models.transformer import decoding, fast
from pullback.native import ffi
from pullback.runs.config import load_config
from pullback.runs.task import task_named
from pullback.train import devices

SIZES = {"n_layer": 1, "n_embd": 16, "n_head": 1, "ffn_dim": 16, "block_size": 32}
TINY = {f"model.{key}": value for key, value in SIZES.items()} | {"sample.tokens": 0}
AVX2, AVX512 = {"avx2": True}, {"avx2": True, "avx512f": True}
RESNET = [
    {"kind": "conv", "channels": 64, "activation": "tanh"},
    {"kind": "max_pool"},
    {"kind": "residual", "channels": 64, "stride": 2, "activation": "relu"},
]

# A config, its overrides, and the cores of a machine with AVX2.
NETWORKS = {
    "native": ("transformer", TINY, 1),
    "without kernels": ("transformer", TINY | {"train.devices": 1}, 64),
    "tiled": ("transformer", TINY | {"model.block_size": 512, "train.devices": 1}, 64),
    "gpu": ("transformer", TINY, 1),
    "cnn": ("cnn", None, 1),
    "wide": ("lenet5", {"model.preset": "dense", "model.width": 8}, 1),
    "resnet": ("lenet5", {"model.layers": RESNET, "model.input_size": 8, "train.batch_size": 2}, 1),
}
FAULTS = {
    "native": [
        *("attention.forward", "attention.backward", "projection.forward", "projection.backward"),
        *("native.attention", "native.project", "fast.rms_norm", "fast.swiglu"),
        "fast.cross_entropy",
    ],
    "cnn": [
        *("scattered.mix", "scattered.pair", "direct.convolve", "winograd.convolve"),
        *("pooling.average_pool", "pooling.max_pool", "activations.rectify"),
    ],
    "without kernels": ["fast.project", "attention.one_tile"],
    "tiled": ["attention.many_tiles"],
    "wide": ["dense.product"],
    "gpu": ["gpu.cross_entropy"],
    "resnet": [
        *("tiles.convolve", "tiles.filter_gradient", "wide.by_tiles", "wide.by_patches"),
        *("patches.convolve", "patches.input_gradient", "patches.filter_gradient"),
        *("channels.moments", "channels.adjoint_sums", "channels.pool", "channels.unpool"),
        *("wide_channels.moments", "wide_channels.normalise", "wide_channels.max_pool"),
        "channels.rectify",
    ],
}


def pretend(patch, features, cores):
    patch.setattr(devices.llvm, "get_host_cpu_features", lambda: features)
    patch.setattr(devices, "usable_cores", lambda: cores)


def model_objects():
    """What the modules of `pullback.models` define, and the entries of their tables."""
    for found in pkgutil.walk_packages(models.__path__, "pullback.models."):
        for value in vars(importlib.import_module(found.name)).values():
            for each in value.values() if isinstance(value, dict) else [value]:
                if callable(each) and getattr(each, "__module__", None) == found.name:
                    yield f"{found.name.split('.')[-1]}.{each.__name__.lstrip('_')}", each


@contextlib.contextmanager
def switchable_faults(faulty):
    """Put the last result of each kernel and rule off by 0.01% while its name is in `faulty`.

    The set is read as a program runs, so one compilation serves every fault.
    """

    def spoiled(function, name):
        def scale():
            return np.float32(1 + 1e-4 * (name in faulty))

        def call(*args):
            (*others, last), structure = jax.tree.flatten(function(*args))
            factor = jax.pure_callback(scale, jax.ShapeDtypeStruct((), np.float32))
            return jax.tree.unflatten(structure, [*others, last * factor])

        return call

    def ffi_call(target, *args, real=jax.ffi.ffi_call, **options):
        return spoiled(real(target, *args, **options), ".".join(target.split(".")[-3:-1]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        for name, each in model_objects():
            if isinstance(each, jax.custom_vjp):
                patch.setattr(each, "bwd", spoiled(each.bwd, name))
            elif isinstance(each, jax.custom_jvp):
                patch.setattr(each, "jvp", spoiled(each.jvp, name))
        yield patch


@pytest.mark.parametrize("network", FAULTS)
@pytest.mark.slow
@pytest.mark.one_in(6)
def test_a_fault_in_any_kernel_or_custom_gradient_fails_the_check(network):
    (source, overrides, cores), faulty, compiled = NETWORKS[network], set(), {}

    def once(function, *args, real=check.of_function):
        if function not in compiled:
            compiled[function] = real(function, *args)
        return compiled[function]

    with switchable_faults(faulty) as patch:
        pretend(patch, AVX2, cores)
        if network == "gpu":
            patch.setattr(devices, "backend", lambda mesh: devices._backend("gpu", 1, False))
        patch.setattr(check, "of_function", once)
        config = overrides and load_config(source, overrides)
        targets = task_named(config.task if config else source).gradcheck_targets(config)
        run = functools.partial(check.check_targets, targets, check.Options(probes=1))
        sound = run()
        assert sound.passed
        # Locating a wrong entry is most of the cost of a failing check, and is tested elsewhere.
        patch.setattr(check, "probe_objective", lambda *args: sound.probes[args[-1]])
        patch.setattr(check, "_diagnose", lambda *args: None)
        for name in FAULTS[network]:
            faulty.add(name)
            # Both paths of a CNN share their activations, so only finite differences can tell.
            if name.startswith("activations"):
                patch.setattr(check, "probe_objective", probe_objective)
            found = run()
            assert found.verdict == "failed", name
            assert name in str(sound), name
            faulty.clear()


def test_every_kernel_and_custom_gradient_has_a_planted_fault():
    def is_handler(each):
        code = getattr(each, "__code__", None)
        return code and "only_asks_version" in code.co_names

    rules = (jax.custom_vjp, jax.custom_jvp)
    found = {name for name, each in model_objects() if isinstance(each, rules) or is_handler(each)}
    assert found == {name for names in FAULTS.values() for name in names}


@pytest.mark.parametrize(
    ("features", "cores", "overrides", "expected"),
    [
        (AVX2, 1, {}, {"attention", "projection"}),
        (AVX2, 1, {"model.block_size": 7, "train.batch_size": 16}, {"attention", "projection"}),
        (AVX2, 1, {"model.block_size": 7, "train.batch_size": 3}, {"attention"}),
        (AVX2, 1, {"train.freeze": ["norm"]}, {"attention"}),
        (AVX2, 1, {"model.fast": False}, set()),
        (AVX512, 1, {"train.device": "gpu"}, {"attention"}),
        (AVX2, 8, {}, set()),
    ],
)
def test_the_kernels_follow_the_config_and_the_machine(
    monkeypatch, features, cores, overrides, expected
):
    if jax.default_backend() != "cpu":
        pytest.skip("the native kernels are for CPUs")
    pretend(monkeypatch, features, cores)
    config = load_config("transformer", TINY | {"train.devices": 1} | overrides)
    [(paths, params)] = task_named("transformer").gradcheck_targets(config).values()
    trained = paths.functions["fast" if config.model.fast else "reference"]
    for text in str(jax.make_jaxpr(trained)(params)), str(paths.coverage):
        assert {k for k in ("attention", "projection") if f"{k}.forward" in text} == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "overrides"),
    [("transformer", TINY | {"data.validation_tokens": 64}), ("lenet5", {"train.devices": 1})],
)
@pytest.mark.one_in(2)
def test_the_check_of_a_run_calls_the_kernels_that_trained_it(
    source, overrides, monkeypatch, tmp_path, cli
):
    called = set()

    def target(handler, dtype, real=ffi.target):
        called.add((f"{handler.__module__.split('.')[-1]}.{handler.__name__}", dtype.name))
        return real(handler, dtype)

    pretend(monkeypatch, AVX2, 1)
    monkeypatch.setattr(ffi, "target", target)
    run = pb.run(source, overrides | {"train.steps": 1}, out=tmp_path / "run")
    trained = {name for name, _ in called}
    report = json.loads(cli("gradcheck", run.path, "--probes", 1, "--json").stdout)
    assert trained and trained == {name for name, dtype in called if dtype == "float64"}
    assert report["passed"] and not report["notes"]
    assert set(report["coverage"]["native_kernels"].split(", ")) == trained


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "differing"), [(fast.Fast, {"fast"}), (decoding._Cached, {"decoding"})]
)
@pytest.mark.one_in(2)
def test_an_edit_to_one_path_fails_the_check(path, differing, monkeypatch, cli):
    monkeypatch.setattr(path, "swiglu", lambda self, gate, up: gate * up)
    arguments = (f"{key}={value}" for key, value in TINY.items())
    done = cli("gradcheck", "transformer", *arguments, "--probes", 1, "--json")
    report = json.loads(done.stdout)
    assert done.exit_code == 1 and not report["counts"]["wrong"]
    paths = {row["target"].split()[0] for row in report["comparisons"] if not row["agrees"]}
    assert paths == differing


@pytest.mark.slow
def test_an_edit_that_shows_only_at_late_positions_fails_the_check(monkeypatch):
    def windowed(length, dtype, real=jax.numpy.tri):
        return real(length, dtype=dtype) & ~real(length, k=-40, dtype=dtype)

    config = load_config("transformer", TINY | {"model.block_size": 48, "train.devices": 1})
    [(paths, params)] = task_named("transformer").gradcheck_targets(config).values()
    monkeypatch.setattr(jax.numpy, "tri", windowed)
    found = pb.gradcheck(paths.also, params)
    assert [name for name, _ in found.disagreements] == [
        "fast on 48 tokens",
        "decoding on 48 tokens",
    ]


def test_a_batch_shrinks_only_as_far_as_its_kernels_stay():
    def kernels_at(rows):
        return [Kernel("native kernels", "wide" if rows % 8 == 0 else "narrow", "")]

    assert first_alike(kernels_at, [2, 4, 8, 16], 64) == (8, kernels_at(64))
    assert first_alike(kernels_at, [2, 4], 64)[0] == 64
