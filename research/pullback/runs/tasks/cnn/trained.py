"""A trained classifier: what `pb.run` and `pb.load` give for the `cnn` task."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pullback.data.images.dataset import Images, Labelled, Splits, read_splits
from pullback.display.blocks import Block, Fields, Heading, Table
from pullback.display.progress import progress
from pullback.errors import InputError
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.network.trained import TrainedNetwork, chosen_split
from pullback.train.batches import Share, evaluation_order, load_ahead
from pullback.train.datasets import Arrays, Dataset
from pullback.train.devices import default_backend
from pullback.vision.classifier import Classifier, stored_tensors
from pullback.vision.evaluation import Evaluation
from pullback.vision.prediction import Prediction, open_inputs

_PREFETCH = 2
_MOST_EPOCHS_SHOWN = 20

PathLike = str | os.PathLike


class TrainedClassifier(TrainedNetwork):
    """A trained image classifier. A run of the `cnn` task has these members too."""

    _title = "Image classifier"

    def __init__(self, folder: RunFolder) -> None:
        super().__init__(folder)
        self._classifier = Classifier.stored_in(self._saved)

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self._classifier.classes

    def logits(self, pixels: Any) -> np.ndarray:
        """Apply the network to images that already have its input size.

        Args:
            pixels: An array (n, side, side, channels), valued from 0 to 255.

        Returns:
            The logits, (n, classes).
        """
        pixels, shape = np.asarray(pixels), self._classifier.net.input
        if pixels.shape[1:] != shape or not len(pixels) or pixels.dtype.kind not in "uif":
            raise InputError(
                f"pixels must be numbers of shape (n, {', '.join(map(str, shape))}), "
                f"not {pixels.dtype} of shape {pixels.shape}"
            )
        return self._logits(Arrays({"image": pixels}, "pixels"))

    def predict(self, inputs: Any, top: int = 5, invert: bool = False) -> Prediction:
        """Classify images.

        Args:
            inputs: Image files, folders of them, or an array of images.
            top: How many of the likeliest classes to print.
            invert: Swap dark and light, for ink on paper when training had light on black.

        Returns:
            The `files`, the `classes`, and `probabilities` with a row for each image.
        """
        if top < 1:
            raise InputError(f"top must be 1 or more, not {top}")
        data = open_inputs(inputs, self._classifier.framing, invert)
        return Prediction(data, self._logits(data), self._classifier, top)

    def evaluate(self, data: Any = None, split: str | None = None) -> Evaluation:
        """Score the network on labelled images.

        Args:
            data: A path, or `(images, labels)` as arrays. By default the run's own images.
            split: The split to score. By default "test", or failing that "validation" or "train".

        Returns:
            The `accuracy`, other scores, the confusion matrix and the mistakes.
        """
        splits, notes = self._splits(data)
        name = chosen_split(split, splits.parts)
        part: Labelled = splits.relabelled(self.classes).parts[name]
        if name == "train" and data is None:
            notes.append("These are the images that the network was trained on.")
        elif list(splits.parts) == ["train"] and data is not None:
            name = "all"
        images = Images(part, self._classifier.framing)
        return Evaluation(name, images, self._logits(images), self.classes, notes)

    def blocks(self) -> list[Block]:
        at, net, frame = self._saved.position, self._classifier.net, self.to_frame()
        columns = ["epoch", "train_loss", "train_accuracy", "validation_accuracy", "test_accuracy"]
        shown = frame.filter([*columns, "seconds"]).tail(_MOST_EPOCHS_SHOWN)
        shown = shown.rename(columns=lambda name: name.replace("_", " "))
        formats = {name: ".2%" for name in shown.columns if name.endswith("accuracy")}
        facts = {
            "Input": " x ".join(map(str, net.input)),
            "Classes": net.classes,
            "Parameters": net.parameters,
            "Steps": at["step"],
            **{f"Time in {phase}": f"{seconds:.2f} s" for phase, seconds in at["phases"].items()},
            "Total time": f"{at['seconds']:.1f} s",
        }
        table = Table(shown, formats={**formats, "train loss": ".4f", "seconds": ".1f"})
        return [Heading(self._title), *([table] if len(shown) else []), Fields(facts)]

    def _facts(self) -> dict[str, Any]:
        parameters, epochs = self._classifier.net.parameters, self._saved.position["epoch"]
        return {"parameters": parameters, "classes": self.classes, "epochs": epochs}

    @cached_property
    def _forward(self) -> Callable[[np.ndarray], jax.Array]:
        params = jax.device_put(stored_tensors(self._saved))
        backend = default_backend()
        fast = self._config.model.fast and backend.cpu_kernels
        forward = backend.jit_inference(
            partial(self._classifier.logits, training=None, fast=fast, threads=backend.threads)
        )
        return lambda pixels: forward(params, pixels)

    def _logits(self, data: Dataset) -> np.ndarray:
        size, parts = min(len(data), self._config.train.batch_size), []
        order = evaluation_order(len(data), size)
        with (
            closing(load_ahead(data, order, Share(size), _PREFETCH)) as batches,
            progress("classifying", len(data)) as bar,
        ):
            for index, batch in enumerate(batches):
                parts.append(np.array(self._forward(batch.arrays["image"]))[: batch.count])
                bar.update(index * size + batch.count)
        return np.concatenate(parts)

    def _splits(self, path: Any) -> tuple[Splits, list[str]]:
        data = self._config.data
        if path is None:
            if data.path is not None and not data.path.exists():
                raise InputError(f"the run's data, {data.path}, is gone: name images with --data")
            splits = setup.read_data(self._config)
            if data.path is None and splits.classes != self.classes:
                raise InputError("this run only imported a network: name images with --data")
            changed = splits.digest != self._folder.manifest().get("data_hash")
            return splits, ["The data has changed since training."] if changed else []
        source = Path(path).expanduser() if isinstance(path, PathLike) else path
        splits = read_splits(source, data.skip_bad, table=data)
        if splits.content and data.classes:
            splits = read_splits(source, names=data.classes)
        if splits.digest == self._folder.manifest().get("data_hash"):  # the same data, moved
            splits = splits.with_validation(data.validation, self._config.seed)
        return splits, []
