import errno
import importlib
import os
import re
import subprocess
import sys
import tempfile

import numpy as np
import pytest

from pullback.cache import cache_dir
from pullback.data.text.corpus import read_corpus
from pullback.data.text.tokenizer import byte_tokenizer
from pullback.data.text.tokens import TokenFile
from pullback.native import jit
from pullback.native.xla_cache import XlaPrograms

DAMAGE = {
    "emptied": lambda raw: b"",
    "halved": lambda raw: raw[: len(raw) // 2],
    "zeroed": lambda raw: bytes(len(raw)),
    "one bit": lambda raw: raw[: (at := len(raw) // 2)] + bytes([raw[at] ^ 1]) + raw[at + 1 :],
}
KERNEL = """from kernels.constants import (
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
    files = {"__init__": "", "constants": "STEP = 1", "unrelated": "", "inner/step": KERNEL}
    for name, text in files.items():
        (tmp_path / f"kernels/{name}.py").write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.partition(".")[0] == "kernels"]:
            del sys.modules[name]
        jit._fingerprint.cache_clear()

    def compile_step():
        forget()
        step = jit.cached_jit()(importlib.import_module("kernels.inner.step").step)
        return step(1), bool(step.stats.cache_hits)

    yield compile_step
    forget()


def test_a_kernels_key_covers_what_it_imports_and_nothing_else(compile_step, tmp_path):
    assert compile_step() == (2, False)
    (tmp_path / "kernels/unrelated.py").write_text("edited = True")
    (tmp_path / "kernels/inner/neighbour.py").write_text("")
    os.utime(tmp_path / "kernels/inner/step.py", (1, 1))
    assert compile_step() == (2, True)
    (tmp_path / "kernels/constants.py").write_text("STEP = 5")
    assert compile_step() == (6, False)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_kernel_is_rebuilt(compile_step, cache, suffix, damage):
    compile_step()
    [file] = cache.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    value, cached = compile_step()
    assert value == 2 and (suffix == "nbi" or not cached)
    assert compile_step() == (2, True)


def test_a_kernel_runs_although_the_cache_cannot_take_it(compile_step, cache, full_disk, capsys):
    assert compile_step() == (2, False)
    assert str(cache) in capsys.readouterr().err


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_xla_program_is_missing_and_then_replaced(tmp_path, damage):
    programs = XlaPrograms(tmp_path)
    programs.put("key", b"machine code")
    [file] = tmp_path.iterdir()
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert programs.get("key") is None
    programs.put("key", b"machine code")
    assert programs.get("key") == b"machine code"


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


def test_tokens_and_programs_do_without_a_full_cache(cache, tmp_path, full_disk):
    assert tokens_of(b"to be", tmp_path) == b"to be"
    XlaPrograms(cache).put("key", b"machine code")
    assert not [path for path in cache.rglob("*") if path.is_file()]


def test_the_variable_chooses_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "mine"))
    assert cache_dir("a", "b") == tmp_path / "mine/a/b" and (tmp_path / "mine/a/b").is_dir()


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_the_fallback_is_a_folder_that_others_cannot_write(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "file"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    private = cache_dir()
    assert private == tmp_path / f"pullback-cache-{os.getuid()}"
    private.chmod(0o777)
    assert cache_dir() != private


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
    assert any(XlaPrograms(tmp_path / "xla").get(key) for key in stored)
