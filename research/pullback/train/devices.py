"""The one place that chooses devices, and the precision and kernels that suit them."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from llvmlite import binding as llvm

from pullback.display.progress import notify
from pullback.errors import InputError, RunFailed
from pullback.native.host import cpu_device, require_cpu
from pullback.native.resources import usable_cores
from pullback.train import processes
from pullback.train.settings import TrainSettings

AXIS = "batch"
_MOST_CPU_DEVICES = 16  # each holds a copy of the weights and repeats the update
_PATIENCE = 30 * 24 * 3600  # seconds
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|Out of memory")
_NEWEST_JAX_WITH_FLAGS = (0, 12)
# The attention kernel runs on one core of a device, about three times as fast as XLA's does there.
_MOST_CORES_FOR_ATTENTION = 4
_MOST_KERNEL_THREADS = 16  # each is started afresh for each call


@dataclass(frozen=True)
class Backend:
    """What a network's programs should be made of on some devices. Tasks ask this, never JAX.

    Attributes:
        cpu_kernels: Whether to use what is written for a CPU, such as the CNNs' fast path.
        native_attention: Whether Pullback's attention kernel beats XLA here.
        native_matmul: Likewise its matrix product.
        compiler_options: For XLA. They apply per program, not to the process.
        inference_precision: Of matrix products. A GPU's default rounds factors to 10 bits, which
            moves logits in their third digit.
        steps_ahead: Steps to queue behind the one that the host waits for. More than one would
            deadlock the all-reduces of XLA's CPU runtime.
        threads: For a native kernel that starts its own.
    """

    cpu_kernels: bool
    native_attention: bool
    native_matmul: bool
    compiler_options: dict[str, Any]
    inference_precision: str | None
    steps_ahead: int = 4
    threads: int = 1

    def jit_inference(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """`jax.jit` for evaluation, prediction and generation."""
        precise = jax.default_matmul_precision(self.inference_precision)(function)
        return jax.jit(precise, compiler_options=self.compiler_options, **options)


def backend(mesh: Mesh, lean: bool = False) -> Backend:
    """The backend to train on `mesh`. All processes must call this: they compile one program.

    With `lean`, memory matters more than speed.
    """
    features = llvm.get_host_cpu_features()
    avx2_only = features.get("avx2", False) and not features.get("avx512f", False)
    cores, avx2 = zip(*processes.gather(mesh, [usable_cores(), avx2_only]), strict=True)
    found = _backend(mesh.devices.flat[0].platform, max(cores) / len(mesh.local_devices), all(avx2))
    if lean and found.cpu_kernels:
        # XLA would otherwise merge what is computed again with the first time, compute it early,
        # or hold every gradient whole for one all-reduce.
        options, passes = found.compiler_options, "xla_disable_hlo_passes"
        skipped = [options.get(passes), "cse_barrier_expander", "cpu-all-reduce-combiner"]
        options[passes] = ",".join(filter(None, skipped))
        options["xla_cpu_enable_concurrency_optimized_scheduler"] = False
    return found


def default_backend() -> Backend:
    """The backend for work outside training: JAX's default device, with every core."""
    return _backend(jax.default_backend(), usable_cores(), avx2_only=False)


def _backend(platform: str, cores_per_device: float, avx2_only: bool) -> Backend:
    if platform != "cpu":
        return Backend(False, False, False, compiler_options={}, inference_precision="highest")
    options: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
    # A loop split over threads would wait for a busy core. The split also depends on the number of
    # cores, so it would give processes different programs.
    if cores_per_device <= 1 or jax.process_count() > 1:
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return Backend(
        cpu_kernels=True,
        native_attention=cores_per_device <= _MOST_CORES_FOR_ATTENTION,
        native_matmul=avx2_only and cores_per_device <= 1,  # it is sized for AVX2's registers
        compiler_options=options,
        inference_precision=None,
        steps_ahead=1,
        threads=max(1, min(int(cores_per_device), _MOST_KERNEL_THREADS)),
    )


def connect(
    settings: TrainSettings,
    split_cpu: bool = True,
    fewest_rows: int = 2,
    spare: bool = True,
    evenly: bool = False,
) -> Mesh:
    """Join the other processes, if any, and choose the devices of all of them.

    XLA keeps cores busier with a share of the batch each than by splitting every small operation,
    so with `split_cpu` each core becomes a device, as far as each gets `fewest_rows`. JAX allows
    that only until its first array is made: call this first. `train.devices` overrides the number
    that each process uses. With `spare`, JAX gets a device for each core even so, for later runs.
    With `evenly`, the cores that are used divide the batch, which cannot be padded.
    """
    on_cpu = settings.devices or (
        _cpu_devices(settings.batch_size, fewest_rows) if split_cpu else 1
    )
    while evenly and not settings.devices and settings.batch_size % on_cpu:
        on_cpu -= 1
    if spare or on_cpu > 1:
        _ask_for_cpu_devices(max(on_cpu, min(usable_cores(), _MOST_CPU_DEVICES)))
    with _patient_collectives():
        processes.join()
        found = _find(settings.device)
    groups = [[d for d in found if d.process_index == p] for p in range(jax.process_count())]
    available = min(map(len, groups))
    cpu = found[0].platform == "cpu"
    if cpu and len(groups) > 1:
        processes.compile_alike()
    wanted = on_cpu if cpu else settings.devices or available
    if settings.devices and wanted > available:
        if not cpu:
            raise InputError(f"train.devices is {wanted}, but JAX finds only {available}")
        notify(
            f"Using {available} CPU device(s), not {wanted}: JAX had already started. "
            f"Set JAX_NUM_CPU_DEVICES={wanted} before it does."
        )
    mesh = Mesh(np.array([d for group in groups for d in group[: min(wanted, available)]]), (AXIS,))
    # The first exchange opens the connections and waits only 30 s, so it precedes any slow work.
    processes.agree(mesh, {"[train] settings": settings})
    return mesh


def rows_per_device(mesh: Mesh, settings: TrainSettings) -> int:
    """Each device's share of a batch, padding included."""
    return -(-settings.batch_size // mesh.size)


def runnable_here(settings: TrainSettings) -> TrainSettings:
    """`settings` with any device in place of a GPU, so that a run can be checked anywhere.

    JAX prefers a GPU where there is one, and a GPU's kernels do not depend on the number in use.
    """
    if settings.device != "gpu":
        return settings
    return settings.model_copy(update={"device": "auto", "devices": None})


def placed(settings: TrainSettings) -> contextlib.AbstractContextManager[Any]:
    """Send work that has no mesh to the kind of device that would train."""
    if settings.device != "cpu":
        return contextlib.nullcontext()
    require_cpu('train.device = "cpu"')
    return jax.default_device(cpu_device())


def require_memory(mesh: Mesh, needed: float, what: str, advice: str) -> None:
    """Refuse at once what surely cannot fit in this machine's memory. A GPU's is left to XLA."""
    if mesh.devices.flat[0].platform != "cpu" or not hasattr(os, "sysconf"):
        return
    if needed > (memory := os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")):
        raise InputError(
            f"{what} need over {needed / 1e9:,.0f} GB, and this machine has "
            f"{memory / 1e9:.0f} GB. {advice}"
        )


@contextlib.contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    """Give `advice` in place of XLA's pages on a device that is full."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if isinstance(error, RunFailed) or not _EXHAUSTED.search(str(error)):
            raise
        asked = re.search(r"allocat\w+ (?:request for )?([\d.]+ ?(?:[KMGT]i?B|bytes))", str(error))
        size = f" when asked for {asked[1]}" if asked else ""
        raise RunFailed(f"the device ran out of memory{size}. {advice}") from None


def memory_advice(settings: TrainSettings) -> str:
    """A sentence naming the settings, not yet in use, that make training take less memory."""
    savers = {"precision": '"bfloat16"', "remat": "true", "shard": "true on several devices"}
    unused = [key for key, value in settings if key in savers and value in (False, "float32")]
    advice = f"Lower train.batch_size from {settings.batch_size:,} and raise train.accumulate"
    return ", or set ".join([advice, *(f"train.{key} = {savers[key]}" for key in unused)])


def _find(kind: str) -> list[Any]:
    if kind == "cpu":
        require_cpu('train.device = "cpu"')
    try:
        return jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        if kind == "auto":
            raise
        raise InputError(
            f'train.device is "{kind}", but JAX finds no {kind.upper()} here. '
            'Install a JAX build for it, or set train.device = "auto"'
        ) from error


@contextlib.contextmanager
def _patient_collectives() -> Iterator[None]:
    """XLA aborts when a CPU device waits 40 s for another, as after Ctrl-Z or a closed lid.

    Only XLA_FLAGS can change that, and is read once, as JAX starts. The user's own flags win.
    """
    before = os.environ.get("XLA_FLAGS")
    # XLA also aborts on a flag that it does not know, so a newer one is left as it is.
    if jax.__version_info__[:2] <= _NEWEST_JAX_WITH_FLAGS and (before or "-").lstrip()[:1] == "-":
        names = ("warn_stuck_timeout", "terminate_timeout")
        flags = [f"--xla_cpu_collective_call_{name}_seconds={_PATIENCE}" for name in names]
        os.environ["XLA_FLAGS"] = " ".join([*flags, before or ""])
    try:
        yield
    finally:
        os.environ.pop("XLA_FLAGS", None)
        if before is not None:
            os.environ["XLA_FLAGS"] = before


def _cpu_devices(batch_size: int, fewest_rows: int) -> int:
    """The fewest devices that give each the smallest share the cores allow."""
    place = processes.launch()
    rows = -(-batch_size // (place.processes if place else 1))
    most = max(1, min(usable_cores(), _MOST_CPU_DEVICES, rows // fewest_rows))
    return -(-rows // -(-rows // most))


def _ask_for_cpu_devices(count: int) -> None:
    chosen_by_caller = jax.config.values["jax_num_cpu_devices"] > 0 or (
        "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    )
    if not chosen_by_caller:
        with contextlib.suppress(RuntimeError):  # raised once JAX has started
            jax.config.update("jax_num_cpu_devices", count)
