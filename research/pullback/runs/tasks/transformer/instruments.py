"""What `pullback bench` and `pullback profile` measure for a decoder."""

import functools
from collections.abc import Callable

import numpy as np

from pullback.language import generation
from pullback.language.model import on_device
from pullback.language.sampling import Sampling
from pullback.language.sources import language_model
from pullback.measure.network.trial import Trial
from pullback.measure.throughput import Workload
from pullback.measure.timer import repeated
from pullback.models.transformer.reference import Reference
from pullback.models.transformer.shape import Shape, init
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.transformer import setup
from pullback.runs.tasks.transformer.config import Config
from pullback.train.model import Model
from pullback.train.problem import Params
from pullback.train.step import Stepper


def transformer_trial(config: Config, folder: RunFolder | None) -> Trial:
    """The trainer's compiled steps on random tokens, and greedy generation after one token."""
    shape, weights = _model(config, folder)
    asked = config.bench.window or config.model.block_size
    window = min(asked, shape.block_size)
    mesh = setup.connect(config, shape, window)
    size = (config.train.examples_per_step, window + 1)
    tokens = np.random.default_rng(config.seed).integers(shape.vocab_size, size=size, dtype="int32")
    problem = setup.problem(config, shape, mesh, weights, {"tokens": tokens}, window)
    stepper = Stepper(Model(problem, config.seed), config.train, mesh)

    greedy = Sampling(tokens=config.bench.tokens, temperature=0)
    params = functools.cache(lambda: on_device(weights(), config.train.precision))

    def generate() -> None:
        list(generation.generate(params(), shape, [[0]], greedy, fast=config.model.fast))

    facts = {
        **shape.model_dump(include={"n_layer", "n_head", "n_embd", "ffn_dim", "vocab_size"}),
        "window": window,
        "generated_tokens": greedy.tokens,
        "path": "fast" if config.model.fast else "reference",
        "optimizer": config.train.optimizer,
    }
    notes = []
    if window < asked:
        notes.append(f"The window of {asked:,} is clamped to block_size, {window:,}.")
    more = {"generate": Workload(repeated(generate), greedy.tokens)}
    plain = setup.loss(shape, Reference)
    return Trial("Transformer", stepper, facts, plain, more, tuple(notes))


def _model(config: Config, folder: RunFolder | None) -> tuple[Shape, Callable[[], Params]]:
    saved = language_model(folder) if folder else setup.saved_model(config.model)
    if saved:
        return saved.shape, saved.read_weights
    shape = config.model.shape()
    return shape, functools.partial(init, shape, config.seed)
