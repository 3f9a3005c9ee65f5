import ctypes
import errno
import importlib
import os
import re
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import numpy as np
import pytest

from pullback.bayes import sampler_code
from pullback.bayes.mcmc.nuts import loop
from pullback.cache import cache_dir
from pullback.data.images import arrays
from pullback.data.text.corpus import read_corpus
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.data.text.tokens import TokenFile
from pullback.ir.backends import dispatch
from pullback.native import jit
from pullback.native.machine_code import CachedCode, object_file
from pullback.native.xla_cache import cached_xla_programs

from .test_imports import PACKAGE, edges

DAMAGE = {
    "emptied": lambda raw: b"",
    "halved": lambda raw: raw[: len(raw) // 2],
    "zeroed": lambda raw: bytes(len(raw)),
    "one bit": lambda raw: raw[: (at := len(raw) // 2)] + bytes([raw[at] ^ 1]) + raw[at + 1 :],
}
KERNEL = """from kernels.inner.constants import (
    STEP,
)


def step(x):
    return x + STEP
"""


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def full_disk(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", refuse)


@pytest.fixture
def compile_step(cache, monkeypatch, tmp_path):
    """Loads a kernel as a new process would. Gives its value at 1, and whether it was cached."""
    (tmp_path / "kernels/inner").mkdir(parents=True)
    files = {"__init__": "", "inner/constants": "STEP = 1", "unrelated": "", "inner/step": KERNEL}
    for name, text in files.items():
        (tmp_path / f"kernels/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "kernels"]:
            del sys.modules[name]
        jit._digest.cache_clear()

    def compile_step():
        forget()
        step, on_miss = importlib.import_module("kernels.inner.step").step, mock.Mock()
        return jit.cached_cfunc(step, "int64(int64)", on_miss).ctypes(1), not on_miss.called

    yield compile_step
    forget()


@pytest.fixture
def load_step(cache, tmp_path):
    """The same for an object file."""
    (source := tmp_path / "step.ll").write_text("define i64 @step() {ret i64 2}")

    def load_step():
        build = mock.Mock(side_effect=lambda: object_file(source.read_text()))
        code = CachedCode("step", [source], build)
        return ctypes.CFUNCTYPE(ctypes.c_int64)(code.address("step"))(), not build.called

    return load_step


@pytest.fixture(params=["compile_step", "load_step"])
def either_step(request):
    return request.getfixturevalue(request.param)


def test_a_kernels_key_covers_its_folder_and_nothing_else(compile_step, tmp_path):
    assert compile_step() == (2, False)
    (tmp_path / "kernels/unrelated.py").write_text("edited = True")
    os.utime(tmp_path / "kernels/inner/step.py", (1, 1))
    assert compile_step() == (2, True)
    (tmp_path / "kernels/inner/constants.py").write_text("STEP = 5")
    assert compile_step() == (6, False)


def test_an_object_files_key_covers_its_sources_and_the_processor(load_step, tmp_path, monkeypatch):
    assert [load_step(), load_step()] == [(2, False), (2, True)]
    (tmp_path / "step.ll").write_text("define i64 @step() {ret i64 6}")
    assert load_step() == (6, False)
    monkeypatch.setattr("pullback.native.machine_code.processor", lambda: ("generic", ""))
    assert load_step() == (6, False)


def test_compiled_code_imports_only_what_its_key_covers():
    def path(parts):
        return PACKAGE.joinpath(*parts).with_suffix(".py")

    imports = [(path(a), path(b)) for a, b in edges(PACKAGE)]
    never_compiled = {path(["cache"]), path(["display", "progress"])}
    drivers = {path(["bayes", "mcmc", "nuts", name]) for name in ("chain", "metric")}
    for covered in (
        {*dispatch.SOURCES, path(["native", "machine_code"])},
        {*sampler_code.SOURCES},
        {*PACKAGE.glob("models/kernels/*.py"), *jit.SHARED_SOURCES},
    ):
        imported = {b for a, b in imports if a in covered and a not in drivers}
        assert imported and not imported - covered - never_compiled


def test_the_sampler_refuses_arguments_that_it_was_not_compiled_for():
    *args, rows = loop.example()
    assert sampler_code.advance(*args, rows) == 0
    for other in (rows.astype(np.float32), np.zeros((4, 4))[:, ::2], rows.ravel()):
        with pytest.raises(TypeError, match="was not compiled for"):
            sampler_code.advance(*args, other)


@pytest.mark.slow
def test_a_fit_on_a_filled_cache_imports_no_compiler_of_python():
    sampler_code.advance.code.load()
    fit = "import sys, pullback as pb; pb.sample(pb.radon(), 1, 20, 20)"
    subprocess.run([sys.executable, "-c", f"{fit}; assert 'numba' not in sys.modules"], check=True)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_kernel_is_rebuilt(either_step, cache, damage):
    either_step()
    [file] = cache.glob("kernels/*")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [either_step(), either_step()] == [(2, False), (2, True)]


def test_a_kernel_runs_although_the_cache_cannot_take_it(either_step, cache, full_disk, capsys):
    assert either_step() == (2, False)
    assert str(cache) in capsys.readouterr().err


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_xla_program_is_compiled_again(cache, damage):
    def run():
        with cached_xla_programs():
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
            return jax.jit(lambda x: 3 * x + 1)(np.float32(2))

    run()
    [file] = cache.glob("xla/*")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    with pytest.warns(UserWarning, match="compilation cache"):
        assert run() == 7


def tokens_of(text, folder):
    (folder / "text.txt").write_bytes(text)
    tokens = TokenFile(read_corpus(folder / "text.txt"), byte_tokenizer())
    return bytes(tokens.read(np.arange(len(tokens))).tolist())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_token_file_is_rebuilt(cache, tmp_path, damage):
    text = b"to be or not to be"
    tokens_of(text, tmp_path)
    [file] = cache.glob("tokens/*")
    file.write_bytes(DAMAGE[damage](whole := file.read_bytes()))
    assert tokens_of(text, tmp_path) == text and file.read_bytes() == whole


def test_tokens_do_without_a_full_cache(cache, tmp_path, full_disk):
    assert tokens_of(b"to be", tmp_path) == b"to be"
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_the_variable_chooses_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "mine"))
    assert cache_dir("a", "b") == tmp_path / "mine/a/b" and (tmp_path / "mine/a/b").is_dir()


@pytest.mark.filterwarnings("error")
def test_everything_does_without_a_cache(either_step, cache, tmp_path, monkeypatch, capsys):
    cache.touch()  # so that no folder can be made, even by root
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert either_step() == (2, False)
    assert tokens_of(b"to be", tmp_path) == b"to be"
    images = np.arange(8, dtype=np.uint8).reshape(2, 2, 2, 1)
    np.testing.assert_array_equal(arrays.read(arrays.stored((images, [0, 1])))["train"][0], images)
    with cached_xla_programs():
        assert jax.jit(lambda x: x + 1)(np.float32(2)) == 3
    assert capsys.readouterr().err.count(f"Going on without the cache {cache}") == 4


def test_a_user_without_a_home_gets_no_folder_named_tilde(monkeypatch, tmp_path):
    for variable in "PULLBACK_CACHE", "XDG_CACHE_HOME":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    monkeypatch.chdir(tmp_path)
    assert not cache_dir("kernels").is_dir() and not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_a_second_training_run_finds_every_program_that_the_first_stored(tmp_path):
    variables = {"PULLBACK_CACHE": str(tmp_path), "JAX_LOG_COMPILES": "1"}

    def hits(*overrides):
        command = [sys.executable, "-m", "pullback", "run", "lenet5", "train.steps=2", *overrides]
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables, capture_output=True, check=True
        )
        return set(re.findall(r"cache hit for .* with key '(.*)'", done.stderr.decode()))

    assert not hits()
    stored = {path.name.removesuffix("-cache") for path in tmp_path.glob("xla/*-cache")}
    assert stored and hits("train.lr=0.002") == stored
    for path in tmp_path.glob("xla/*-cache"):
        path.write_bytes(DAMAGE["halved"](path.read_bytes()))
    assert not hits()
