import subprocess
import sys

import jax
import numpy as np
import pytest

from pullback.train import devices

ONE_DEVICE_PAUSES = """
import os, time, jax, numpy as np
from jax.sharding import PartitionSpec
from pullback.train import devices, settings

flags = os.environ.get("XLA_FLAGS")
mesh = devices.connect(settings.TrainSettings(device="cpu", devices=2))
assert mesh.size == 2 and os.environ.get("XLA_FLAGS") == flags

def pause(x):
    time.sleep(45 * float(x[0]))
    return x

def body(x):
    return jax.lax.psum(jax.pure_callback(pause, x, x), "batch")

specs = {"in_specs": PartitionSpec("batch"), "out_specs": PartitionSpec(), "check_vma": False}
assert jax.jit(jax.shard_map(body, mesh=mesh, **specs))(np.arange(2.0)) == 1
"""


@pytest.mark.parametrize(
    ("cores", "batch", "expected"), [(2, 12, 2), (8, 12, 6), (5, 12, 4), (8, 3, 1), (64, 512, 16)]
)
def test_a_batch_is_split_over_no_more_cores_than_help(monkeypatch, cores, batch, expected):
    monkeypatch.setattr(devices, "usable_cores", lambda: cores)
    assert devices._cpu_devices(batch, 2) == expected


def test_a_gpu_gets_no_cpu_kernel_or_option_and_infers_in_full_precision(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    backend, x = devices.default_backend(), np.ones((2, 2), np.float32)
    assert not (backend.cpu_kernels or backend.native_attention or backend.native_matmul)
    assert not backend.compiler_options
    assert "HIGHEST" in backend.jit_inference(lambda x: x @ x).lower(x).as_text()


@pytest.mark.exhaustive
def test_a_suspended_run_is_not_taken_for_a_stuck_one():
    done = subprocess.run([sys.executable, "-c", ONE_DEVICE_PAUSES], capture_output=True, text=True)
    assert done.returncode == 0 and "stuck" not in done.stderr, done.stderr
