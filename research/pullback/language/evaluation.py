"""Scoring a trained decoder on every token of a text."""

import math

import numpy as np

from pullback.data.text.corpus import Corpus
from pullback.data.text.tokens import TokenFile, validation_start
from pullback.display.progress import progress
from pullback.display.result import Summary
from pullback.errors import InputError
from pullback.language.model import LanguageModel


def evaluate(
    model: LanguageModel, corpus: Corpus, part: str, validation: float, batch: tuple[int, int]
) -> Summary:
    """Loss and perplexity on the `part` "train", "validation" or "all". `batch` is a shape."""
    tokens = TokenFile(corpus, model.tokenizer)
    cut = validation_start(len(tokens), validation)
    spans = {"train": (0, cut), "validation": (cut, len(tokens)), "all": (0, len(tokens))}
    start, end = spans[part]
    if (count := end - start - 1) < 1:
        raise InputError(f"{corpus.name} ({part}) has fewer than two tokens to score")
    nats = _total_loss(model, tokens, start, end, *batch)
    figures = {"text": corpus.name, "part": part, "tokens": count, "loss": nats / count}
    with np.errstate(over="ignore"):
        figures["perplexity"] = float(np.exp(nats / count))
    if part == "all":
        figures["bits_per_byte"] = nats / count * len(tokens) / corpus.size / math.log(2)
    return Summary("Evaluation", figures)


def _total_loss(
    model: LanguageModel, tokens: TokenFile, start: int, end: int, rows: int, window: int
) -> float:
    """Over consecutive windows. The last batch is padded, so that one shape is compiled."""
    offsets = np.arange(rows)[:, None] * window + np.arange(window + 1)
    firsts, total = range(start, end - 1, rows * window), 0.0
    with progress("evaluating", len(firsts)) as bar:
        for done, first in enumerate(firsts, 1):
            positions = first + offsets
            ids = tokens.read(np.minimum(positions, end - 1))
            losses = model.token_losses(ids[:, :-1], ids[:, 1:])
            total += float(losses[positions[:, 1:] < end].sum(dtype=np.float64))
            bar.update(done)
    return total
