"""Scoring a decoder on every token of a text, or on every reply of some conversations."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from pullback.data.text.conversations import ChatWindows, ConversationFile
from pullback.data.text.corpus import Corpus
from pullback.data.text.tokens import TokenFile
from pullback.display.progress import notify, progress
from pullback.display.result import Summary
from pullback.errors import InputError
from pullback.models.transformer.shape import Shape

_LONGEST_USUAL_WINDOW = 1024

_Batches = Iterator[tuple[np.ndarray, np.ndarray]]
"""Ids, and which of the targets count. The last batch is padded, so that one shape is compiled."""


class Scorer(Protocol):
    """What is needed of a `LanguageModel`."""

    @property
    def shape(self) -> Shape: ...
    def tokenized(self, corpus: Corpus) -> TokenFile | ConversationFile: ...
    def token_losses(self, tokens_BT: np.ndarray, targets_BT: np.ndarray) -> np.ndarray: ...


def evaluate_all(model: Scorer, corpus: Corpus, window: int | None) -> Summary:
    """The loss on a whole corpus. `window` defaults to the model's context, up to 1,024 tokens."""
    context = model.shape.block_size
    if window is not None and not 1 <= window <= context:
        raise InputError(f"the window must be from 1 to the model's context, {context:,}")
    window = window or min(context, _LONGEST_USUAL_WINDOW)
    return evaluate(model, corpus, "all", 0, (max(1, _LONGEST_USUAL_WINDOW // window), window))


def evaluate(
    model: Scorer, corpus: Corpus, part: str, validation: float, batch: tuple[int, int]
) -> Summary:
    """Loss and perplexity on the `part` "train", "validation" or "all". `batch` is a shape."""
    for note in corpus.notes:
        notify(note)
    data, (rows, window) = model.tokenized(corpus), batch
    chat = isinstance(data, ConversationFile)
    cut = data.validation_start(validation)
    start, end = {"train": (0, cut), "validation": (cut, len(data)), "all": (0, len(data))}[part]
    figures: dict[str, Any] = {"text": corpus.name, "part": part, "window": window}
    if isinstance(data, ConversationFile):
        windows = data.windows(start, end, min(window, data.longest - 1))
        count, total, rows = windows.targets, len(windows), min(rows, len(windows))
        figures |= {"conversations": end - start, "longer_than_window": windows.cut}
        batches = _replies(windows, rows)
    else:
        count = end - start - 1
        total = -(-count // window)
        rows = min(rows, total)
        batches = _consecutive(data, start, end, rows, min(window, count))
    if count < 1:
        lacks = "no conversation" if chat else "fewer than two tokens"
        raise InputError(f"{corpus.name} ({part}) has {lacks} to score")

    nats = 0.0
    with progress("evaluating", -(-total // rows)) as bar:
        for done, (ids, counted) in enumerate(batches, 1):
            losses = model.token_losses(ids[:, :-1], ids[:, 1:])
            nats += float(losses[counted].sum(dtype=np.float64))
            bar.update(done)
    figures |= {"tokens": count, "loss": nats / count}
    with np.errstate(over="ignore"):
        figures["perplexity"] = float(np.exp(nats / count))
    if part == "all" and not chat:
        figures["bits_per_byte"] = nats / count * len(data) / corpus.size / math.log(2)
    return Summary("Evaluation", figures)


def _consecutive(tokens: TokenFile, start: int, end: int, rows: int, window: int) -> _Batches:
    offsets = np.arange(rows)[:, None] * window + np.arange(window + 1)
    for first in range(start, end - 1, rows * window):
        positions = first + offsets
        yield tokens.read(np.minimum(positions, end - 1)), positions[:, 1:] < end


def _replies(windows: ChatWindows, rows: int) -> _Batches:
    for first in range(0, len(windows), rows):
        indices = first + np.arange(rows)
        batch = windows.load(np.minimum(indices, len(windows) - 1), None)
        yield batch["tokens"], (batch["weights"] > 0) & (indices < len(windows))[:, None]
