"""What is particular to compiled programs. `reference.assert_matches` holds them to XLA."""

import gc
import math
import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from llvmlite import ir
from numpyro import sample

import pullback as pb
from pullback.ir.backends import calling, choice, dispatch
from pullback.ir.backends.compiled import team
from pullback.ir.backends.compiled.executable import Compiled, machine_code
from pullback.ir.backends.interpreter import Interpreter
from pullback.ir.kernels.values import DOUBLE, WORD, Pointer, Variable, define, repeat

from ...reference import as_model, assert_agrees, assert_close, free, points


def regression(rows, groups=30, seed=0):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(rows, 6)), rng.integers(2, size=rows)
    logits = x @ free("b", 6) + free("effects", groups)[np.arange(rows) ** 2 % groups]
    sample("y", dist.Bernoulli(logits=logits * jnp.exp(free("scale"))), obs=y)


def test_the_back_end_follows_from_the_job_and_the_passes(monkeypatch):
    density = pb.lower(regression, 100)
    assert type(density.native()) is Compiled
    assert type(density.native(gradients=100)) is Interpreter
    assert type(density.with_passes(compile=False).native()) is Interpreter
    monkeypatch.setattr(choice, "MOST_INSTRUCTIONS", 5)
    assert type(pb.lower(regression, 100).native()) is Interpreter


@pytest.mark.parametrize("size", [1, 2, 3, 7, 8, 9, 17, 255, 257, 600])
def test_input_and_output_of_any_size(size):
    density = pb.lower(as_model(lambda x: jnp.log(x + 3) * x[::-1], (size,)))
    native, x = density.native(), points(density)[0]
    assert_close(native.run(x)[1], density.value_and_grad(x)[1])
    for bad in (np.nan, np.inf, -4.0):
        value, gradient = native.run(np.append(x[:-1], bad))
        assert value == -np.inf and not gradient.any()


@pytest.mark.parametrize(("rows", "groups"), [(40_001, 30), (40_001, 3000), (5000, 30)])
def test_the_result_does_not_depend_on_the_threads(rows, groups):
    density = pb.lower(regression, rows, groups)
    xs, alone = points(density, 4, radius=1), density.native()
    assert alone.compiled.has_shards
    assert_agrees(density, xs[:1])
    for threads in (2, 5):
        total, gradients = density.native(threads=threads).run_rows(xs, 40)
        expected = alone.run_rows(xs, 40)
        assert total == expected[0] and (gradients == expected[1]).all()


@pytest.mark.parametrize("run", [7, 10])
def test_a_sorted_gather_leaves_the_next_shard_alone(run):
    """The cumulative sum needs the whole gathered vector, so the shards write side by side."""
    group, weights = np.arange(6000) // run, np.sin(np.arange(6000))
    density = pb.lower(
        as_model(lambda u: jnp.sin(jnp.cumsum(u[group] * weights)) * u[group], (group[-1] + 1,))
    )
    assert density.native().compiled.has_shards and "repeat_runs" in str(density.program)
    assert_agrees(density, points(density, 1))


def test_calls_from_python_compile_the_program_once_they_would_have_paid_for_it(monkeypatch):
    density, x = pb.lower(lambda: sample("x", dist.Gumbel().expand([3]))), np.arange(3.0)
    monkeypatch.setattr(choice.Backends, "break_even", 150)
    before = [density.value_and_grad(x) for _ in range(149)][-1]
    assert density.backends._compiled is None
    monkeypatch.setattr(density, "interpreted", None)
    with ThreadPoolExecutor(1) as pool:
        after = [density.value_and_grad(x), pool.submit(density.value_and_grad, x).result()]
    for value, gradient in after:
        np.testing.assert_allclose([value, *gradient], [before[0], *before[1]], atol=1e-14)


def test_helpers_end_with_their_executable():
    def helpers():
        return [thread for thread in threading.enumerate() if thread.name == "pullback-shard"]

    earlier, native = helpers(), pb.lower(regression, 9000).native(threads=3)
    started = set(helpers()).difference(earlier)
    assert len(started) == 2
    del native
    deadline = time.monotonic() + 60
    while any(thread.is_alive() for thread in started) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    assert not started.intersection(helpers())


def test_a_seed_gives_the_same_draws_on_any_number_of_threads(monkeypatch):
    monkeypatch.setattr(choice, "_START", 0)
    monkeypatch.setattr(choice, "_PER_LINE", 0)
    density = pb.lower(regression, 5000)
    with pytest.warns(pb.SamplingWarning):
        one, two = (
            pb.sample(density, 1, 20, 10, progress=False, max_depth=3, threads=n) for n in (1, 2)
        )
    np.testing.assert_array_equal(one.draws["b"], two.draws["b"])


def test_new_data_of_the_same_shape_reuse_the_code():
    first, second = (pb.lower(regression, 300, seed=seed) for seed in (1, 2))
    assert first.native().address == second.native().address
    assert_agrees(second)
    assert first.native().run(x := points(first)[0])[0] != second.native().run(x)[0]


def test_code_is_freed_once_it_is_neither_used_nor_cached():
    code = weakref.ref(pb.lower(regression, 301).native().compiled.code)
    gc.collect()
    assert code() is not None
    machine_code.cache_clear()
    gc.collect()
    assert code() is None


@pytest.mark.slow
def test_the_interpreter_calls_nothing_but_mathematics():
    """So it allocates nothing, and its object file loads into any process."""
    names = {each.name for each in dispatch.write_interpreter().functions if each.is_declaration}
    others = {name for name in names if not name.startswith("llvm.")}
    assert others and not {name for name in others if not hasattr(math, name)}


def test_a_run_lets_other_threads_go_on():
    """The loop ends only when Python, on another thread, changes a number that it reads."""
    module, flag = ir.Module(), np.zeros(2, np.int64)
    context, *_ = define(module, "wait", DOUBLE, 3)
    words = Pointer(context, WORD)
    team._publish(words + 1, 1)
    spins = Variable(context.constant(0))
    with repeat(lambda: team._read(words + 0).equals(0) & (spins.get() < 10**10), context):
        spins.add(1)
    context.builder.ret(words[0].to_double().raw)
    code = machine_code(str(module))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(calling.bound(code.address("wait"), flag.ctypes.data, flag, flag))
        while not flag[1]:
            time.sleep(0.001)
        flag[0] = 7
        assert waiting.result() == 7


@pytest.mark.slow
def test_a_generic_processor_gives_the_same_numbers(tmp_path):
    script = """
import pickle, sys, numpy as np, pullback as pb
results = []
for rows in (919, 20_000):
    density = pb.lower(pb.radon(rows=rows))
    for each in (density, density.with_passes(sufficient_statistics=False, merge_rows=False)):
        results.append(np.append(*each.native(threads=2).run(np.sin(np.arange(each.size)))))
sys.stdout.buffer.write(pickle.dumps(results))
"""
    generic, host = (
        pickle.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | cpu))
        for cpu in ({"NUMBA_CPU_NAME": "generic", "PULLBACK_CACHE": str(tmp_path)}, {})
    )
    assert_close(np.concatenate(generic), np.concatenate(host))
    assert len(generic) == 4
