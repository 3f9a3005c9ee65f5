"""A decoder made ready to train on a corpus, or to be timed on random tokens."""

import dataclasses
import functools
import hashlib
from typing import Any

import numpy as np

from pullback.data.text.corpus import Corpus, read_corpus
from pullback.data.text.tokenizer import byte_tokenizer, train_bpe
from pullback.data.text.tokens import TokenFile, split_windows
from pullback.errors import InputError
from pullback.language import generation
from pullback.language.model import LanguageModel, on_device
from pullback.language.sampling import Sampling
from pullback.language.sources import from_checkpoint
from pullback.language.variant import check_losses, penalty, suits_cache, suits_fast_layout
from pullback.measure.network.trial import Trial
from pullback.measure.throughput import Workload
from pullback.measure.timer import repeated
from pullback.models.transformer.reference import Reference
from pullback.models.transformer.shape import Shape, init
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.network.training import Training
from pullback.runs.tasks.transformer import setup
from pullback.runs.tasks.transformer.config import Config
from pullback.runs.tasks.transformer.trained import SAMPLE, TrainedTransformer
from pullback.train.checkpoint import Checkpoint
from pullback.train.datasets import Dataset
from pullback.train.model import Model
from pullback.train.step import Stepper

_MEASURED_TOKENS = 2**18


def prepare(config: Config, folder: RunFolder, saved: Checkpoint | None) -> Training:
    """The decoder on windows of its corpus. A new one first gets its tokenizer."""
    model = from_checkpoint(saved) if saved else setup.saved_model(config.model, config.seed)
    shape = model.shape if model else config.model.shape()
    window = config.model.window(shape)
    if model is None:
        _check_vocabulary(config, shape)
    mesh = setup.connect(config, shape, window)

    as_text = saved is not None and folder.manifest().get("json_lines_as_text", False)
    corpus = read_corpus(config.data.path, as_text)
    folder.record_data(digest=corpus.digest)
    model = dataclasses.replace(
        model or _new_model(config, shape, corpus), fast=_fast(config, shape)
    )
    if saved is None:
        check_losses(shape)
    if chat := corpus.kind == "conversations":
        model = model.with_chat_template()
    training, validation, read, notes = _windows(model, corpus, config, window)
    if folder.writable:
        folder.update(tokenizer=_tokenizer_facts(model, validation, window), penalty=penalty(shape))
    problem = dataclasses.replace(
        setup.problem(config, shape, mesh, model.read_weights, training, window),
        validation=validation,
        metadata=model.metadata(),
        files=model.files(),
        digest=corpus.digest,
        derived=(SAMPLE,),
    )

    def result() -> TrainedTransformer:
        trained = TrainedTransformer(folder)
        trained.write_sample(config.sample, chat)
        return trained

    data, notes = f"{corpus.name}: {read}", [*corpus.notes, *notes]
    source = config.model.source
    if saved and source and source.is_file() and source.read_bytes() != shape.variant_source:
        notes.append(f"{source} has changed. The run goes on with the copy that it keeps.")
    plain = setup.loss(shape, Reference)
    return Training(Model(problem, config.seed), mesh, config.train, data, notes, result, plain)


def trial(config: Config, saved: Checkpoint | None) -> Trial:
    """The trainer's compiled steps on random tokens, and greedy generation after one token."""
    model = from_checkpoint(saved) if saved else setup.saved_model(config.model, config.seed)
    shape = model.shape if model else config.model.shape()
    weights = model.read_weights if model else functools.partial(init, shape, config.seed)
    asked = config.bench.window or config.model.window(shape)
    window = min(asked, shape.block_size)
    mesh = setup.connect(config, shape, window)
    size = (config.train.examples_per_step, window + 1)
    tokens = np.random.default_rng(config.seed).integers(shape.vocab_size, size=size, dtype="int32")
    problem = setup.problem(config, shape, mesh, weights, {"tokens": tokens}, window)
    stepper = Stepper(Model(problem, config.seed), config.train, mesh)

    greedy = Sampling(tokens=config.bench.tokens, temperature=0)
    params = functools.cache(lambda: on_device(weights(), config.train.precision))

    def generate() -> None:
        list(generation.generate(params(), shape, [[0]], greedy, fast=_fast(config, shape)))

    facts = {
        **shape.model_dump(include={"n_layer", "n_head", "n_embd", "ffn_dim", "vocab_size"}),
        "window": window,
        "generated_tokens": greedy.tokens,
        "path": "fast" if config.model.fast and suits_fast_layout(shape) else "reference",
        "optimizer": config.train.optimizer,
    }
    notes = []
    if window < asked:
        notes.append(f"The window of {asked:,} is clamped to block_size, {window:,}.")
    more = {"generate": Workload(repeated(generate), greedy.tokens)}
    plain = setup.loss(shape, Reference)
    return Trial("Transformer", stepper, facts, plain, more, tuple(notes))


def _fast(config: Config, shape: Shape) -> bool:
    """Whether the trained model is to be scored on the fast path, and to generate with a cache."""
    return config.model.fast and suits_fast_layout(shape) and suits_cache(shape)


def _windows(
    model: LanguageModel, corpus: Corpus, config: Config, window: int
) -> tuple[Dataset, Dataset | None, str, list[str]]:
    """The training and validation windows, a phrase on what was read, and any notes."""
    data = model.tokenized(corpus)
    sizes = window, config.data.validation, config.data.validation_tokens
    if isinstance(data, TokenFile):
        documents = f"{corpus.count:,} documents, " if corpus.count else ""
        return *split_windows(data, corpus.name, *sizes), f"{documents}{len(data):,} tokens", []
    training, validation = data.split(*sizes)
    read = (
        f"{len(data):,} conversations of up to {data.longest:,} tokens. The loss is on the "
        f"assistant's turns, {training.targets:,} of {training.tokens:,} training tokens"
    )
    return training, validation, read, training.notes()


def _tokenizer_facts(
    model: LanguageModel, validation: Dataset | None, window: int
) -> dict[str, Any]:
    """What tells tokenizers apart, and turns a validation loss into one for each byte."""
    facts: dict[str, Any] = {
        "hash": hashlib.sha256(model.tokenizer.definition.encode()).hexdigest()
    }
    if validation:
        count = min(len(validation), max(1, _MEASURED_TOKENS // window))
        batch = validation.load(np.arange(count) * len(validation) // count, None)
        ids = batch["tokens"][:, 1:][batch["weights"] > 0]
        # A byte of a character that a window cuts is decoded as U+FFFD, which has three.
        text = model.tokenizer.decode(ids.tolist()).replace("\ufffd", "?")
        facts["bytes_per_token"] = len(text.encode()) / len(ids) if ids.size else None
    return facts


def _check_vocabulary(config: Config, shape: Shape) -> None:
    least = 257 if config.data.tokenizer == "bpe" else 256
    if shape.vocab_size < least:
        raise InputError(
            f'model.vocab_size is {shape.vocab_size}, but data.tokenizer "'
            f'{config.data.tokenizer}" needs at least {least}: every byte has a token'
        )


def _new_model(config: Config, shape: Shape, corpus: Corpus) -> LanguageModel:
    bpe = config.data.tokenizer == "bpe"
    tokenizer = train_bpe(corpus, shape.vocab_size) if bpe else byte_tokenizer()
    return LanguageModel(shape, tokenizer, functools.partial(init, shape, config.seed))
