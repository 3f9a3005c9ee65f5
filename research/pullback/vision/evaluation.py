"""How well a classifier does on labelled images: figures and pictures."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm
from scipy.special import log_softmax

from pullback.data.images.dataset import Images
from pullback.display.blocks import Block, Fields, Heading, Note, Picture, Table
from pullback.display.figures import Plot, figure, literal
from pullback.display.result import Result
from pullback.errors import InputError

_WORST, _PER_ROW = 24, 6
_MOST_NAMED, _MOST_COUNTED = 50, 20  # classes on a confusion matrix
_LONGEST_LABEL = 18


class Evaluation(Result):
    """Scores on one split.

    Attributes:
        cross_entropy: The mean of minus the natural log of the true class's probability.
        mean_squared_error: Of the probabilities against one-hot labels, over images and classes.
        confusion: Counts, with a row per true class and a column per predicted class.
        mistakes: Every wrong image, starting with the least probability on its true class.
    """

    def __init__(
        self,
        split: str,
        images: Images,
        logits: np.ndarray,
        classes: Sequence[str],
        notes: Sequence[str] = (),
    ) -> None:
        self.split, self.classes = split, tuple(classes)
        self._images, self._notes = images, list(notes)
        self._files: dict[str, Path] = {}
        labels, predicted, count = images.source.labels, logits.argmax(axis=1), len(classes)
        log_p = log_softmax(logits.astype(np.float64), axis=1)
        losses = -log_p[np.arange(len(labels)), labels]

        self.accuracy = float(np.mean(predicted == labels))
        self.cross_entropy = float(losses.mean())
        squares = np.exp(2 * log_p).sum(axis=1) - 2 * np.exp(-losses) + 1
        self.mean_squared_error = max(0.0, float(squares.mean()) / count)
        self.confusion = np.bincount(labels * count + predicted, minlength=count**2).reshape(
            count, count
        )
        wrong = np.flatnonzero(predicted != labels)
        self._wrong = wrong = wrong[np.argsort(-losses[wrong], kind="stable")]
        self.mistakes = pd.DataFrame(
            {
                "image": [images.source.name(index) for index in wrong.tolist()],
                "class": [classes[index] for index in labels[wrong]],
                "predicted": [classes[index] for index in predicted[wrong]],
                "probability": np.exp(log_p[wrong, predicted[wrong]]),
            }
        )

    def to_frame(self) -> pd.DataFrame:
        """A row per class. A figure with nothing to divide by is NaN."""
        right, actual, called = (
            self.confusion.diagonal(),
            self.confusion.sum(axis=1),
            self.confusion.sum(axis=0),
        )
        with np.errstate(invalid="ignore"):
            return pd.DataFrame(
                {
                    "class": self.classes,
                    "images": actual,
                    "precision": right / called,
                    "recall": right / actual,
                    "f1": 2 * right / (actual + called),
                }
            )

    def to_dict(self) -> dict[str, Any]:
        return {
            "split": self.split,
            "images": len(self._images),
            "accuracy": self.accuracy,
            "cross_entropy": self.cross_entropy,
            "mean_squared_error": self.mean_squared_error,
            "per_class": self.to_frame(),
            "confusion": self.confusion,
            "worst_mistakes": self.mistakes.head(_WORST),
            "pictures": self._files,
            "warnings": self._notes,
        }

    def blocks(self) -> list[Block]:
        facts = {
            "Images": len(self._images),
            "Accuracy": f"{self.accuracy:.2%}",
            "Cross-entropy": self.cross_entropy,
            "Mean squared error": self.mean_squared_error,
        }
        files = {name.capitalize(): path for name, path in self._files.items()}
        return [
            Heading(f"Evaluation: {self.split} images"),
            *map(Note, self._notes),
            Fields(facts),
            Table(self.to_frame(), formats=dict.fromkeys(("precision", "recall", "f1"), ".2%")),
            *([Fields(files)] if files else []),
        ]

    def illustrated(self) -> list[Block]:
        plots = {"Confusion matrix": self.plot_confusion(), "Worst mistakes": self.plot_mistakes()}
        return [*self.blocks(), *(Picture(plot.png(), name) for name, plot in plots.items())]

    def save_pictures(self, folder: str | os.PathLike[str]) -> None:
        """Write confusion-SPLIT.png and mistakes-SPLIT.png."""
        plots = {"confusion": self.plot_confusion(), "mistakes": self.plot_mistakes()}
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            for name, plot in plots.items():
                self._files[name] = Path(folder) / f"{name}-{self.split}.png"
                self._files[name].write_bytes(plot.png())
        except OSError as error:
            raise InputError(
                f"cannot write pictures to {folder}: {error.strerror}. Choose another with --out."
            ) from None

    def plot_confusion(self) -> Plot:
        count = len(self.classes)
        side = min(11.0, 3.5 + 0.3 * count)
        plot = figure(side + 0.8, side)
        axes = plot.subplots()
        shares = self.confusion / self.confusion.sum(axis=1, keepdims=True).clip(min=1)
        # The square root keeps rare confusions visible beside a full diagonal.
        cells = axes.imshow(shares, cmap="Blues", norm=PowerNorm(0.5, 0, 1))
        plot.colorbar(cells, label="share of the true class", shrink=0.7)
        title = f"{self.split.capitalize()} images: {self.accuracy:.2%} right"
        axes.set(xlabel="predicted class", ylabel="true class", title=title)
        if count <= _MOST_NAMED:
            names = [_label(name) for name in self.classes]
            axes.set_xticks(range(count), names, rotation=90 * (max(map(len, names)) > 3))
            axes.set_yticks(range(count), names)
        for row, column in np.argwhere(self.confusion) if count <= _MOST_COUNTED else ():
            colour = "white" if shares[row, column] > 0.35 else "black"
            text = str(self.confusion[row, column])
            axes.text(column, row, text, ha="center", va="center", color=colour, size=8)
        return plot

    def plot_mistakes(self) -> Plot:
        """The worst mistakes, as the network saw them."""
        worst = self._wrong[:_WORST]
        rows = -(-len(worst) // _PER_ROW)
        plot = figure(1.6 * _PER_ROW, 0.5 + 1.9 * rows)
        plot.suptitle(
            f"The worst {len(worst)} of {len(self._wrong):,} mistakes" if rows else "No mistakes"
        )
        pictures = self._images.load(worst, None)["image"] if rows else ()
        for place, pixels in enumerate(pictures):
            axes, mistake = plot.add_subplot(rows, _PER_ROW, place + 1), self.mistakes.iloc[place]
            axes.imshow(pixels, cmap="gray", vmin=0, vmax=255)
            called = f"called {_label(mistake['predicted'])}, {mistake['probability']:.0%}"
            axes.set_title(f"is {_label(mistake['class'])}\n{called}", size=8)
            axes.set_axis_off()
        return plot


def _label(name: str) -> str:
    return literal(name if len(name) <= _LONGEST_LABEL else name[: _LONGEST_LABEL - 1] + "…")
