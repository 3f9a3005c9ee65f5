"""A classifier made ready to train on its images, or to be timed on noise."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from pullback.data.images.dataset import Images, Splits
from pullback.errors import InputError
from pullback.measure.network.trial import Trial
from pullback.models.cnn import network
from pullback.native.resources import usable_cores
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config
from pullback.runs.tasks.cnn.trained import TrainedClassifier
from pullback.runs.tasks.network.training import Training
from pullback.train.checkpoint import Checkpoint
from pullback.train.model import Model
from pullback.train.problem import Params
from pullback.train.step import Stepper
from pullback.vision.classifier import Classifier, stored_tensors
from pullback.vision.weights import open_start

_MOST_DECODERS = 8


def prepare(config: Config, folder: RunFolder, saved: Checkpoint | None) -> Training:
    """The classifier on its images, which are decoded in threads unless that costs too little."""
    mesh = setup.connect(config)
    splits = setup.read_data(config)
    folder.record_data(digest=splits.digest)
    if folder.writable and config.train.label_smoothing:
        folder.update(penalty=f"label smoothing {config.train.label_smoothing}")
    classifier, init = _resumed(saved) if saved else _new(config, splits)

    parts = dict(splits.parts)
    data = Images(parts.pop("train"), classifier.framing, config.data.augmentation())
    counted = sorted(splits.parts.items(), key=lambda item: -len(item[1]))
    counts = ", ".join(f"{len(part):,} {name}" for name, part in counted)
    source = config.data.path or "the bundled MNIST sample"
    read = f"{counts} images in {len(splits.classes)} classes, from {source}"
    settings, notes = config.train, setup.idle_keys(config.data, data)
    if classifier.classes != splits.classes:  # imported as it is: the data says nothing of it
        if settings.total_steps(1):
            raise InputError(
                f"{folder.path} only imported a network. To train it, start a new run with "
                f"model.weights={folder.path} and data.path"
            )
        parts, settings = {}, settings.model_copy(update={"schedule": "constant"})
        read, notes = f"Importing a network of {len(classifier.classes):,} classes", []
    quick = data.source.in_memory and classifier.framing.side <= 64 and not config.data.crop_scale
    held_out = {name: Images(part, classifier.framing) for name, part in parts.items()}
    problem = replace(
        setup.problem(config, classifier, mesh, init, data),
        validation=held_out.get("validation"),
        test=held_out.get("test"),
        prefetch=0 if quick else max(2, min(usable_cores(), _MOST_DECODERS)),
        metadata=classifier.metadata(),
        derived=("confusion-*.png", "mistakes-*.png"),
        digest=splits.digest,
    )
    model = Model(problem, config.seed)
    plain = setup.loss(config, classifier, mesh, fast=False)
    return Training(model, mesh, settings, read, notes, partial(TrainedClassifier, folder), plain)


def trial(config: Config, saved: Checkpoint | None) -> Trial:
    """Steps on a batch of noise. A run needs no data; a config's gives classes and channels."""
    mesh = setup.connect(config)
    classifier, init = _resumed(saved) if saved else _new(config, setup.read_data(config))
    net, fast = classifier.net, setup.uses_fast_path(config, mesh)
    rng, rows = np.random.default_rng(config.seed), config.train.examples_per_step
    arrays: dict[str, np.ndarray] = {
        "image": rng.integers(256, size=(rows, *net.input), dtype=np.uint8),
        "label": rng.integers(net.classes, size=rows, dtype=np.int32),
    }
    problem = setup.problem(config, classifier, mesh, init, arrays)
    facts = {
        "input": " x ".join(map(str, net.input)),
        "classes": net.classes,
        "multiply_adds": net.multiply_adds,
        "path": "fast" if fast else "reference",
    }
    stepper = Stepper(Model(problem, config.seed), config.train, mesh)
    return Trial("Image classifier", stepper, facts, setup.loss(config, classifier, mesh, False))


def _resumed(saved: Checkpoint) -> tuple[Classifier, Callable[[], Params]]:
    """A checkpoint's classifier and what reads its tensors. `model.weights` may be gone by now."""
    return Classifier.stored_in(saved), partial(stored_tensors, saved)


def _new(config: Config, splits: Splits) -> tuple[Classifier, Callable[[], Params]]:
    """The classifier of a new run, and what makes its first parameters."""
    if config.model.weights is None:
        classifier = setup.fit_to_data(config, splits)
        return classifier, lambda: network.init(classifier.net, config.seed)
    start = open_start(config.model.weights, config.model)
    if config.data.path is None and 0 in (config.train.epochs, config.train.steps):
        classifier = start.classifier
    else:
        classifier = setup.fit_to_data(config, splits, start.classifier)
    return classifier, lambda: start.take(classifier, config.seed)
