"""Training a decoder: corpus, tokenizer and first weights, handed to the trainer."""

import dataclasses
import functools

from pullback.data.text.corpus import Corpus, read_corpus
from pullback.data.text.tokenizer import byte_tokenizer, train_bpe
from pullback.data.text.tokens import TokenFile, split_windows
from pullback.display.progress import notify
from pullback.display.result import Result, Summary
from pullback.errors import InputError
from pullback.language.model import LanguageModel
from pullback.language.sources import from_checkpoint
from pullback.models.transformer.shape import init
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.network import train_network
from pullback.runs.tasks.transformer import setup
from pullback.runs.tasks.transformer.config import Config
from pullback.runs.tasks.transformer.trained import TrainedTransformer
from pullback.train import checkpoint
from pullback.train.datasets import Dataset
from pullback.train.model import Model


def train_transformer(config: Config, folder: RunFolder, resume: bool) -> Result:
    if resume and checkpoint.saved_steps(folder.path):
        model: LanguageModel | None = from_checkpoint(checkpoint.latest(folder.path))
    else:
        model = setup.saved_model(config.model)
    shape, window = model.shape if model else config.model.shape(), config.model.block_size
    if window > shape.block_size:
        raise InputError(
            f"model.block_size is {window:,}, but model.weights has a context of "
            f"{shape.block_size:,}"
        )
    if model is None:
        _check_vocabulary(config)
    mesh = setup.connect(config, shape, window)

    corpus = read_corpus(
        config.data.path, resume and folder.manifest().get("json_lines_as_text", False)
    )
    folder.record_data(digest=corpus.digest)
    model = dataclasses.replace(model or _new_model(config, corpus), fast=config.model.fast)
    if corpus.kind == "conversations":
        model = model.with_chat_template()
    training, validation, read, notes = _windows(model, corpus, config)
    if folder.writable:
        for note in (*corpus.notes, *notes):
            notify(note)
        notify(
            f"{corpus.name}: {read}. {shape.parameter_count:,} parameters on {mesh.size} device(s)."
        )
    problem = dataclasses.replace(
        setup.problem(config, shape, mesh, model.read_weights, training, window),
        validation=validation,
        metadata=model.metadata(),
        files=model.files(),
        digest=corpus.digest,
        derived=("sample.txt",),
    )
    end = train_network(
        Model(problem, config.seed), config.train, mesh, folder, config.seed, resume
    )
    if not folder.writable:
        return Summary("Finished; process 0 wrote the run", {"steps": end.step, **end.metrics})
    result = TrainedTransformer(folder)
    result.write_sample(config.sample, chat=corpus.kind == "conversations")
    return result


def _windows(
    model: LanguageModel, corpus: Corpus, config: Config
) -> tuple[Dataset, Dataset | None, str, list[str]]:
    """For training and for validation, with what was read and any advice."""
    data = model.tokenized(corpus)
    sizes = config.model.block_size, config.data.validation, config.data.validation_tokens
    if isinstance(data, TokenFile):
        documents = f"{corpus.count:,} documents, " if corpus.count else ""
        return *split_windows(data, corpus.name, *sizes), f"{documents}{len(data):,} tokens", []
    training, validation = data.split(*sizes)
    read = (
        f"{len(data):,} conversations of up to {data.longest:,} tokens. The loss is on the "
        f"assistant's turns, {training.targets:,} of {training.tokens:,} training tokens"
    )
    return training, validation, read, training.notes()


def _check_vocabulary(config: Config) -> None:
    least = 257 if config.data.tokenizer == "bpe" else 256
    if config.model.vocab_size < least:
        raise InputError(
            f'model.vocab_size is {config.model.vocab_size}, but data.tokenizer "'
            f'{config.data.tokenizer}" needs at least {least}: every byte has a token'
        )


def _new_model(config: Config, corpus: Corpus) -> LanguageModel:
    shape = config.model.shape()
    bpe = config.data.tokenizer == "bpe"
    tokenizer = train_bpe(corpus, shape.vocab_size) if bpe else byte_tokenizer()
    return LanguageModel(shape, tokenizer, functools.partial(init, shape, config.seed))
