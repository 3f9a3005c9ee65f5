"""The processes of a sweep, each on cores and GPUs of its own."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

from pullback.data.files import write_text
from pullback.display.progress import notify
from pullback.native.resources import usable_cores
from pullback.runs.sweep.result import CHECK_FAILED, failure_file, status_of

_GRACE_SECONDS, _POLL_SECONDS = 3, 0.02


class Slot(NamedTuple):
    """Where one job runs. Without `cores` it has the machine, and the terminal, to itself."""

    cores: tuple[int, ...] = ()
    environment: dict[str, str] = {}


def slots(jobs: int) -> list[Slot]:
    """Equal shares, so that the runs' times compare. With fewer GPUs than jobs, some share one."""
    if jobs > usable_cores():
        jobs = usable_cores()
        notify(f"Running {jobs} at once: there are no more cores.")
    if jobs == 1:
        return [Slot()]
    pinned = hasattr(os, "sched_getaffinity")
    cores, gpus = sorted(os.sched_getaffinity(0) if pinned else range(usable_cores())), _gpus()
    found = []
    for job in range(jobs):
        environment = {}
        if gpus:
            own = gpus[job::jobs][: len(gpus) // jobs] or [gpus[job % len(gpus)]]
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        if 0 < len(gpus) < jobs:
            environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        each = len(cores) // jobs
        found.append(Slot(tuple(cores[job * each : (job + 1) * each]), environment))
    return found


def _gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in chosen.split(",") if name]
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=60).split()
    return []


class Job:
    """`pullback run` on the TOML file `config`, into `folder`."""

    def __init__(self, config: Path, folder: Path, slot: Slot) -> None:
        self.slot, self._folder, self._output = slot, folder, config.with_suffix(".json")
        arguments = ["run", str(config), "--out", str(folder.absolute()), "--resume", "--json"]
        log = folder.with_name(f"{folder.name}.log")
        with (
            open(self._output, "wb") as out,
            open(log, "ab") if slot.cores else nullcontext() as err,
        ):
            self.process = subprocess.Popen(
                [sys.executable, "-m", "pullback", *arguments],
                stdout=out,
                stderr=err,
                env=os.environ | slot.environment,
            )
        if slot.cores and hasattr(os, "sched_setaffinity"):
            with suppress(ProcessLookupError):  # long before Python has started any thread
                os.sched_setaffinity(self.process.pid, slot.cores)

    def record_end(self) -> None:
        status = self.process.returncode
        if status == 130:
            raise KeyboardInterrupt
        if status == 0:
            return
        try:
            message = json.loads(self._output.read_bytes()).get("error") or CHECK_FAILED
        except ValueError:
            ending = f"signal {-status}" if status < 0 else f"status {status}"
            message = status_of(self._folder)[1] or f"the process ended with {ending}"
        write_text(failure_file(self._folder), message + "\n")


def first_to_end(jobs: list[Job]) -> Slot:
    """Wait for one of `jobs`, take it out of them, and give its slot."""
    while not (ended := [job for job in jobs if job.process.poll() is not None]):
        time.sleep(_POLL_SECONDS)
    jobs.remove(ended[0])
    ended[0].record_end()
    return ended[0].slot


def stop(jobs: Collection[Job]) -> None:
    """A terminal or a scheduler signals the runs as well; `kill` and a notebook may not."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for job in jobs:
        try:
            job.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            job.process.terminate()
    for job in jobs:
        job.process.wait()
