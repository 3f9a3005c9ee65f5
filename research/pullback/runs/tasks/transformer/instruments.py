"""What `pullback bench` times for a decoder."""

import functools
from collections.abc import Callable

import jax
import numpy as np

from pullback.language import generation
from pullback.language.sampling import Sampling
from pullback.language.sources import language_model
from pullback.measure.throughput import Workload, Workloads
from pullback.measure.timer import repeated
from pullback.models.transformer.shape import Shape, init
from pullback.native.cores import usable_cores
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.transformer import setup
from pullback.runs.tasks.transformer.config import Config
from pullback.train.batches import Batch
from pullback.train.problem import Params
from pullback.train.step import Stepper


def transformer_workloads(config: Config, folder: RunFolder | None) -> Workloads:
    """The trainer's compiled steps on random tokens, and greedy generation after one token."""
    shape, weights = _model(config, folder)
    asked = config.bench.window or config.model.block_size
    window = min(asked, shape.block_size)
    mesh = setup.connect(config, shape, window)
    loss = setup.loss(shape, config.model.fast, setup.native_parts(mesh, config.train))
    stepper = Stepper(loss, weights(), config.train, mesh, muon_excluded=setup.MUON_EXCLUDED)
    rng, count = np.random.default_rng(config.seed), config.train.examples_per_step
    tokens = rng.integers(shape.vocab_size, size=(stepper.share.rows, window + 1), dtype=np.int32)
    contenders = stepper.contenders(Batch({"tokens": tokens}, count))
    by_name = {name: Workload(contender, count * window) for name, contender in contenders.items()}

    greedy = Sampling(tokens=config.bench.tokens, temperature=0)
    generate = functools.partial(
        generation.generate, jax.device_put(weights()), shape, [0], greedy, fast=config.model.fast
    )
    by_name["generate"] = Workload(repeated(lambda: list(generate())), greedy.tokens)
    facts = {
        **shape.model_dump(include={"n_layer", "n_head", "n_embd", "ffn_dim", "vocab_size"}),
        "parameters": shape.parameter_count,
        "batch": count,
        "window": window,
        "generated_tokens": greedy.tokens,
        "path": "fast" if config.model.fast else "reference",
        "optimizer": config.train.optimizer,
        "devices": mesh.size,
        "threads": usable_cores(),
    }
    notes = []
    if window < asked:
        notes.append(f"The window of {asked:,} is clamped to block_size, {window:,}.")
    return Workloads("Transformer throughput", "tokens", facts, by_name, tuple(notes))


def _model(config: Config, folder: RunFolder | None) -> tuple[Shape, Callable[[], Params]]:
    saved = language_model(folder) if folder else setup.saved_model(config.model)
    if saved:
        return saved.shape, saved.read_weights
    shape = config.model.shape()
    return shape, functools.partial(init, shape, config.seed)
