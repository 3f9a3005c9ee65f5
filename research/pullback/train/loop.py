"""The one training loop."""

import itertools
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import jax
from jax.sharding import Mesh

from pullback.data import tensor_file
from pullback.display.progress import notify, progress
from pullback.errors import InputError, RunFailed
from pullback.train import checkpoint, devices, processes
from pullback.train.allocator import keep_freed_memory
from pullback.train.batches import Batch, Request, evaluation_order, load_ahead, training_order
from pullback.train.curves import plot_loss
from pullback.train.layout import Fetched
from pullback.train.model import Model
from pullback.train.optimizer import sets_own_rate
from pullback.train.position import Position, Tally, score
from pullback.train.replay import explain
from pullback.train.schedule import learning_rate
from pullback.train.settings import TrainSettings
from pullback.train.signals import stop_requests
from pullback.train.step import Stepper, measure

if TYPE_CHECKING:
    import pandas as pd

_Tensors = dict[str, Fetched]

_REDRAW_SECONDS = 0.1
# Drawing the loss may take these seconds and this part of the run. Then evaluations are skipped.
_PLOT_SECONDS, _PLOT_SHARE = 2.0, 0.1


class Folder(Protocol):
    """Where a run is recorded. On a process that does not write, nothing is recorded."""

    @property
    def path(self) -> Path: ...

    def log(self, row: dict[str, Any], /) -> None: ...

    def update(self, **entries: Any) -> None: ...

    def rewind(self, key: str, last: int, /) -> None: ...

    def metrics(self) -> "pd.DataFrame": ...


def train(
    model: Model,
    settings: TrainSettings,
    mesh: Mesh,
    folder: Folder,
    *,
    seed: int = 0,
    resume: bool = False,
    opened: float | None = None,
) -> Position:
    """Train to the end and return the last position. The weights are in the last checkpoint.

    `opened` is the `time.perf_counter` at which the set-up began.

    Raises:
        KeyboardInterrupt: On Ctrl-C or SIGTERM, after saving.
        RunFailed: If a step is not finite. For a lost process, see `processes.watching`.
    """
    opened = opened or time.perf_counter()
    if settings.schedule == "plateau" and "validation" not in model.problem.splits:
        raise InputError('train.schedule "plateau" needs validation data')
    watching = processes.watching(lambda error: folder.update(status="failed", error=error))
    full = devices.out_of_memory(devices.memory_advice(settings))
    with stop_requests() as stop_requested, watching, full, keep_freed_memory():
        trainer = _Trainer(model, settings, mesh, folder, seed, resume, stop_requested)
        trainer.announce(time.perf_counter() - opened)
        return trainer.run()


class _Trainer:
    def __init__(
        self,
        model: Model,
        settings: TrainSettings,
        mesh: Mesh,
        folder: Folder,
        seed: int,
        resume: bool,
        stop_requested: threading.Event,
    ) -> None:
        self.problem = problem = model.problem
        self.settings, self.mesh, self.folder, self.seed = settings, mesh, folder, seed
        self.held_out = dict(problem.splits)
        self.data = self.held_out.pop("train")
        self.writes = processes.rank() == 0
        # The request is this process's own. `stopping` is agreed: all set it after the same step.
        self.stop_requested, self.stopping = stop_requested, False

        saved, self.best = None, -math.inf
        if resume and checkpoint.saved_steps(folder.path):
            saved = checkpoint.latest(folder.path)
        if resume and checkpoint.saved_steps(folder.path, best=True):
            self.best = score(checkpoint.latest(folder.path, best=True).position["metrics"])
        self.at = Position.from_json(saved.position) if saved else Position()
        self.saved_step = saved.step if saved else None
        facts = {
            "seed": seed,
            "data": (len(self.data), problem.digest),
            "model": (problem.metadata, problem.files),
            "checkpoint": saved and saved.checksums,
        }
        processes.agree(mesh, facts)

        per_epoch = -(-len(self.data) // settings.examples_per_step)
        self.total = settings.total_steps(per_epoch)
        self.eval_every = settings.eval_every or per_epoch
        self.save_every = settings.checkpoint_every or self.eval_every
        if self.at.step > self.total:
            raise InputError(
                f"{folder.path} is already at step {self.at.step}, past the {self.total} asked for"
            )
        if saved:
            model.load(saved.mapped_weights)
        start = time.perf_counter()
        self.stepper = Stepper(model, settings, mesh, seed)
        if saved:
            self.stepper.restore(saved.optimizer_state())
        self.stepper.compile(self.total - self.at.step, self.at.offset)
        self.compiling = time.perf_counter() - start
        self.at.compile_seconds += self.compiling
        if resume:
            folder.rewind("step", saved.step if saved else -1)
        self.began = time.perf_counter() - self.at.seconds
        self.redrawn = self.plotting = 0.0
        self.plotted: int | None = None
        self.speed = Tally()  # the examples and seconds of the steps since the last log
        self.lap = 0.0
        self.losses: list[float] = []  # of the first step here, and of the last

    def announce(self, seconds: float) -> None:
        if self.settings.shard:
            self._say(self.stepper.layout.describe(self.stepper.weights()))
        if self.settings.accumulate > 1 and not self.problem.separable:
            self._say(
                f"The loss sees {self.settings.batch_size:,} examples at a time. If it relates "
                "them, as a contrastive loss or batch norm does, train.accumulate is not the same "
                f"as a batch of {self.settings.examples_per_step:,}."
            )
        if steps := self.total - self.at.step:
            lr = learning_rate(self.settings, self.at.step, self.total, self.at.plateau)
            rate = f"from a learning rate of {lr:.3g}"
            if sets_own_rate(self.problem.optimizer):
                rate = "at the optimizer's own learning rate"
            elif self.at.step + 1 < self.settings.warmup_steps:
                rate += f", rising to {self.settings.lr:.3g}"
            self._say(
                f"Training {steps:,} step{'s' * (steps > 1)} {rate}. "
                f"Set-up took {seconds:.1f} s, {self.compiling:.1f} s of it compiling."
            )

    def run(self) -> Position:
        at, size = self.at, self.settings.examples_per_step
        order = training_order(len(self.data), size, self.seed, at.epoch, at.offset)
        requests = itertools.islice(order, self.total - at.step)
        batches = load_ahead(self.data, requests, self.stepper.share, self.problem.prefetch)
        ready = self.stepper.prefetched(batches)
        with closing(batches), progress("training", self.total, enabled=self.writes) as bar:
            while True:
                if self._due(self.eval_every) and at.evaluated != at.step and not self.stopping:
                    self._evaluate()
                if (self._due(self.save_every) or self.stopping) and self.saved_step != at.step:
                    self._save()
                if self.stopping or at.step == self.total:
                    break
                self._advance(ready, bar.update)
        self._plot()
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
        running: deque[tuple[jax.Array, int, float]] = deque()
        self.lap = time.perf_counter()
        for step in range(first, min(self.total, *ends)):
            lr = learning_rate(self.settings, step, self.total, self.at.plateau)
            running.append((*self._start_step(batches, lr), lr))
            if len(running) > self.stepper.steps_ahead:
                self._finish_step(*running.popleft(), show)
            if self.stopping:
                break
        for started in running:
            self._finish_step(*started, show)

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
        sums, stop, norm, halted = self.stepper.read(result)
        self.stopping |= stop
        if halted:
            order = training_order(
                len(self.data), self.settings.examples_per_step, self.seed, at.epoch, at.offset
            )
            what = "gradient's norm is inf" if math.isinf(norm) else "gradient is not finite"
            what = what if math.isfinite(sums["loss"]) else f"loss is {sums['loss']}"
            self._fail(f"the {what} at step {at.step + 1}", "train", [next(order)], training=True)
        self.losses = [*self.losses[:1], sums["loss"] / count]
        at.advance(sums, norm, count, len(self.data))
        now = time.perf_counter()
        self.speed.add({"seconds": now - self.lap}, count)
        self.lap = now
        if self._due(self.settings.log_every):
            self._log(lr)
        if now > self.redrawn + _REDRAW_SECONDS or at.step == self.total:
            self.redrawn = now
            show(at.step, self._live_text(Tally(count, sums).means()))

    def _log(self, lr: float) -> None:
        row = {**self._place(), **self.at.since_log.means()}
        if not sets_own_rate(self.problem.optimizer):
            row["lr"] = lr
        row["examples_per_second"] = rate = 1 / self.speed.means()["seconds"]
        if self.problem.tokens_per_example:
            row["tokens_per_second"] = rate * self.problem.tokens_per_example
        self.folder.log(row)
        self.speed = Tally()
        if self._scheduled(self.settings.log_every):
            self.at.since_log = Tally()

    def _evaluate(self) -> None:
        at = self.at
        metrics = at.since_evaluation.means("train_")
        for name, data in self.held_out.items():
            tally, self.stopping = measure(self.stepper, data, len(data), self.stop_requested)
            metrics |= tally.means(f"{name}_")
            if self.stopping:
                return  # a resume starts this evaluation again
            if not math.isfinite(loss := metrics.get(f"{name}_loss", 0.0)):
                order = evaluation_order(len(data), self.settings.batch_size)
                self._fail(f"the {name} loss is {loss} after step {at.step}", name, order)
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
                at.plateau = at.plateau.after(score(metrics), self.settings)
        if "validation" in self.held_out and score(metrics) > self.best:
            self.best = score(metrics)
            self._write(self.stepper.weights(), {}, keep=1, best=True)
        if self.plotting < _PLOT_SECONDS + _PLOT_SHARE * at.seconds:
            self._plot()

    def _plot(self) -> None:
        if self.writes and self.plotted != self.at.step:
            start, self.plotted = time.perf_counter(), self.at.step
            plot_loss(self.folder.metrics(), list(self.held_out), self.folder.path / "loss.png")
            spent = time.perf_counter() - start
            self.plotting, self.began = self.plotting + spent, self.began + spent

    def _save(self) -> None:
        at = self.at
        # A step's loss predates its update, so test these weights before they replace good ones.
        size = min(self.settings.batch_size, len(self.data))
        tally, stop = measure(self.stepper, self.data, size, self.stop_requested)
        self.stopping |= stop
        weights = self.stepper.weights()
        finite = all(weights[name].finite_here() for name in self.stepper.trained)
        everywhere = all(own for [own] in processes.gather(self.mesh, [finite]))
        if not (math.isfinite(tally.sums["loss"]) and everywhere):
            what = f"the weights or their loss are not finite after step {at.step}"
            self._fail(what, "train", evaluation_order(size, size))
        at.seconds = time.perf_counter() - self.began
        self._write(weights, self.stepper.optimizer_state(), self.settings.keep_checkpoints)
        if self.writes:
            for pattern in self.problem.derived:
                for outdated in self.folder.path.glob(pattern):
                    outdated.unlink()
        self.saved_step = at.step

    def _write(self, weights: _Tensors, optimizer: _Tensors, keep: int, best: bool = False) -> None:
        """Process 0 writes one tensor at a time, and the others send it their shards."""
        if not self.writes:
            for tensors in (weights, optimizer):
                for tensor in tensor_file.in_order(tensors).values():
                    tensor.join()
            return
        about = (self.at.to_json(), self.problem.metadata, self.problem.files)
        checkpoint.save(self.folder.path, weights, optimizer, *about, keep, best)

    def _fail(
        self, what: str, split: str, batches: Iterable[Request], training: bool = False
    ) -> NoReturn:
        why, diverged = explain(self.stepper, self.seed, split, batches, training, self.losses)
        kept = "No checkpoint had been written yet"
        if self.saved_step is not None:
            kept = f"The checkpoint of step {self.saved_step} is kept"
        if diverged:
            raise RunFailed(
                f"training diverged: {what}. {why} {kept}. Try a lower train.lr or train.clip"
            )
        raise RunFailed(f"training stopped: {what}. {why} {kept}.")

    def _epoch(self) -> int:
        """The epoch that the last step belonged to, counted from 1."""
        return self.at.epoch + (self.at.offset > 0)

    def _place(self) -> dict[str, int]:
        return {"step": self.at.step, "epoch": self._epoch()}

    def _live_text(self, batch: dict[str, float]) -> str:
        size = len(self.data)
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
