"""The one training loop."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import NoReturn

import jax
import numpy as np
from jax.sharding import Mesh

from pullback.display.progress import notify, progress
from pullback.errors import InputError, RunFailed
from pullback.train import checkpoint, processes
from pullback.train.batches import Batch, evaluation_order, load_ahead, training_order
from pullback.train.curves import plot_loss
from pullback.train.position import Position, Tally
from pullback.train.problem import Dataset, Folder, Problem
from pullback.train.schedule import learning_rate
from pullback.train.settings import TrainSettings
from pullback.train.signals import stop_requests
from pullback.train.step import Stepper

_REDRAW_SECONDS = 0.1


def train(
    problem: Problem,
    settings: TrainSettings,
    mesh: Mesh,
    folder: Folder,
    *,
    seed: int = 0,
    resume: bool = False,
) -> Position:
    """Train to the end and return the last position. The weights are in the last checkpoint.

    Raises:
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving.
        RunFailed: If the loss stops being finite. For a lost process, see `processes.watching`.
    """
    if not len(problem.data):
        raise InputError("there is nothing to train on")
    if settings.schedule == "plateau" and not len(problem.held_out.get("validation", ())):
        raise InputError('train.schedule "plateau" needs validation data')
    watching = processes.watching(lambda error: folder.update(status="failed", error=error))
    with stop_requests() as stop_requested, watching:
        return _Trainer(problem, settings, mesh, folder, seed, resume, stop_requested).run()


class _Trainer:
    def __init__(
        self,
        problem: Problem,
        settings: TrainSettings,
        mesh: Mesh,
        folder: Folder,
        seed: int,
        resume: bool,
        stop_requested: threading.Event,
    ) -> None:
        self.problem, self.settings, self.folder, self.seed = problem, settings, folder, seed
        self.writes = processes.rank() == 0
        # The request is this process's own. `stopping` is agreed: all set it after the same step.
        self.stop_requested, self.stopping = stop_requested, False

        saved = None
        if resume and checkpoint.saved_steps(folder.path):
            saved = checkpoint.latest(folder.path)
        self.at = Position.from_json(saved.position) if saved else Position()
        self.saved_step = saved.step if saved else None
        self.mesh = mesh
        facts = {
            "seed": seed,
            "data": (len(problem.data), problem.digest),
            "model": (problem.metadata, problem.files),
            "checkpoint": saved and saved.checksums,
        }
        processes.agree(mesh, facts)

        per_epoch = -(-len(problem.data) // settings.examples_per_step)
        self.total = settings.total_steps(per_epoch)
        self.eval_every = settings.eval_every or per_epoch
        self.save_every = settings.checkpoint_every or self.eval_every
        if self.at.step > self.total:
            raise InputError(
                f"{folder.path} is already at step {self.at.step}, past the {self.total} asked for"
            )
        self.stepper = Stepper(
            problem.loss,
            saved.weights() if saved else problem.init(),
            settings,
            mesh,
            seed=seed,
            frozen=problem.frozen,
            muon_excluded=problem.muon_excluded,
        )
        if saved:
            self.stepper.restore(saved.optimizer_state())
        if resume:
            folder.rewind("step", saved.step if saved else -1)
        self.began = time.perf_counter() - self.at.seconds
        self.redrawn = 0.0

    def run(self) -> Position:
        at, problem = self.at, self.problem
        size = self.settings.examples_per_step
        order = training_order(len(problem.data), size, self.seed, at.epoch, at.offset)
        requests = itertools.islice(order, self.total - at.step)
        with (
            closing(load_ahead(problem.data, requests, self.stepper.share, problem.prefetch)) as it,
            progress("training", self.total, enabled=self.writes) as bar,
        ):
            while True:
                if self._due(self.eval_every) and at.evaluated != at.step and not self.stopping:
                    self._evaluate()
                if (self._due(self.save_every) or self.stopping) and self.saved_step != at.step:
                    self._save()
                if self.stopping or at.step == self.total:
                    break
                self._advance(it, bar.update)
        if self.writes:
            plot_loss(self.folder.metrics(), list(problem.held_out), self.folder.path / "loss.png")
        processes.agree(self.mesh, {})  # no process leaves while the last checkpoint is written
        if self.stopping or self.stop_requested.is_set():  # a signal may come after the last step
            self._say(f"Stopped and saved at step {at.step}.")
            raise KeyboardInterrupt
        return at

    def _due(self, every: int) -> bool:
        return self.at.step == self.total or self._scheduled(every)

    def _scheduled(self, every: int) -> bool:
        """Only scheduled events reset sums, so a run that ends early and resumes logs the same."""
        return self.at.step > 0 and self.at.step % every == 0

    def _advance(self, batches: Iterator[Batch], show: Callable[[int, str], None]) -> None:
        """Step to the next evaluation or checkpoint, preparing each step while the last runs."""
        first = self.at.step
        ends = [(first // every + 1) * every for every in (self.eval_every, self.save_every)]
        running = None
        for step in range(first, min(self.total, *ends)):
            lr = learning_rate(self.settings, step, self.total, self.at.plateau)
            started = (*self._start_step(batches, lr), lr)
            if running:
                self._finish_step(*running, show)
            running = started
            if self.stopping:
                break
        assert running is not None
        self._finish_step(*running, show)

    def _start_step(self, batches: Iterator[Batch], lr: float) -> tuple[jax.Array, int]:
        start = time.perf_counter()
        batch = next(batches)
        if not self.settings.time_phases:
            return self.stepper.step(batch, lr, self.stop_requested.is_set()), batch.count
        load = time.perf_counter() - start
        result, phases = self.stepper.timed_step(batch, lr, self.stop_requested.is_set())
        for name, seconds in {"load": load, **phases}.items():
            self.at.phases[name] = self.at.phases.get(name, 0.0) + seconds
        return result, batch.count

    def _finish_step(
        self, result: jax.Array, count: int, lr: float, show: Callable[[int, str], None]
    ) -> None:
        at = self.at
        sums = self._read(result)
        if not math.isfinite(sums["loss"]):
            self._diverged(f"the loss is {sums['loss']} at step {at.step + 1}")
        at.advance(sums, count, len(self.problem.data))
        if self._due(self.settings.log_every):
            self.folder.log({**self._place(), **at.since_log.means(), "lr": lr})
            if self._scheduled(self.settings.log_every):
                at.since_log = Tally()
        if (now := time.perf_counter()) > self.redrawn + _REDRAW_SECONDS or at.step == self.total:
            self.redrawn = now
            show(at.step, self._live_text(Tally(count, sums).means()))

    def _read(self, result: jax.Array) -> dict[str, float]:
        sums, stop = self.stepper.read(result)
        self.stopping |= stop
        return sums

    def _evaluate(self) -> None:
        at = self.at
        metrics = at.since_evaluation.means("train_")
        for name, data in self.problem.held_out.items():
            metrics |= self._measure(data, len(data)).means(f"{name}_")
            if self.stopping:
                return  # a resume starts this evaluation again
            if not math.isfinite(loss := metrics.get(f"{name}_loss", 0.0)):
                self._diverged(f"the {name} loss is {loss} after step {at.step}")
        at.evaluated, at.metrics, at.seconds = at.step, metrics, time.perf_counter() - self.began
        seconds = at.seconds - at.seconds_evaluated
        phases = {f"{name}_seconds": value for name, value in at.phases.items()}
        self.folder.log({**self._place(), **metrics, "seconds": seconds, **phases})
        figures = [f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items()]
        where = f"step {at.step}" if self.settings.eval_every else f"epoch {self._epoch()}"
        self._say(f"{where}: " + ", ".join([*figures, f"{seconds:.1f} s"]))
        if self._scheduled(self.eval_every):
            at.since_evaluation, at.seconds_evaluated = Tally(), at.seconds
            if self.settings.schedule == "plateau":
                score = metrics.get("validation_accuracy", -metrics["validation_loss"])
                at.plateau = at.plateau.after(score, self.settings)

    def _measure(self, data: Dataset, size: int) -> Tally:
        """The metrics of the first `size` examples, or of fewer if the run is stopping."""
        tally, share = Tally(), self.stepper.evaluation_share
        order = evaluation_order(size, self.settings.batch_size)
        with closing(load_ahead(data, order, share, self.problem.prefetch)) as batches:
            for batch in batches:
                tally.add(
                    self._read(self.stepper.evaluate(batch, self.stop_requested.is_set())),
                    batch.count,
                )
                if self.stopping:
                    break
        return tally

    def _save(self) -> None:
        at, problem = self.at, self.problem
        # A step's loss predates its update, so test these weights before they replace good ones.
        loss = self._measure(problem.data, 1).sums["loss"]
        weights = self.stepper.params()
        if not (math.isfinite(loss) and all(np.isfinite(w).all() for w in weights.values())):
            self._diverged(f"the weights or their loss are not finite after step {at.step}")
        at.seconds = time.perf_counter() - self.began
        if self.writes:
            checkpoint.save(
                self.folder.path,
                weights,
                self.stepper.optimizer_state(),
                at.to_json(),
                problem.metadata,
                problem.files,
                self.settings.keep_checkpoints,
            )
            for pattern in problem.derived:
                for outdated in self.folder.path.glob(pattern):
                    outdated.unlink()
        self.saved_step = at.step

    def _diverged(self, cause: str) -> NoReturn:
        kept = "No checkpoint had been written yet"
        if self.saved_step is not None:
            kept = f"The checkpoint of step {self.saved_step} is kept"
        raise RunFailed(f"training diverged: {cause}. {kept}. Try a lower train.lr or train.clip")

    def _epoch(self) -> int:
        """The epoch that the last step belonged to, counted from 1."""
        return self.at.epoch + (self.at.offset > 0)

    def _place(self) -> dict[str, int]:
        return {"step": self.at.step, "epoch": self._epoch()}

    def _live_text(self, batch: dict[str, float]) -> str:
        size = len(self.problem.data)
        parts = [
            f"epoch {self._epoch()}",
            f"{self.at.offset or size:,}/{size:,} {self.problem.unit}",
        ]
        for name, running in reversed(self.at.since_evaluation.means().items()):  # accuracy first
            parts.append(f"{name} {running:.3f} (batch {batch[name]:.3f})")
        return ", ".join(parts)

    def _say(self, text: str) -> None:
        if self.writes:
            notify(text)
