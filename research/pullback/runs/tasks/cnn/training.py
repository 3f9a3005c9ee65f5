"""Hands a classifier and its images to the trainer."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pullback.data.images.dataset import Images, Splits
from pullback.display.progress import notify
from pullback.display.result import Result, Summary
from pullback.errors import InputError
from pullback.models.cnn import network
from pullback.native.cores import usable_cores
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config
from pullback.runs.tasks.cnn.trained import TrainedClassifier
from pullback.runs.tasks.network import train_network
from pullback.train import checkpoint
from pullback.train.model import Model
from pullback.train.problem import Params
from pullback.vision.classifier import Classifier, stored_tensors
from pullback.vision.weights import open_start

_MOST_DECODERS = 8


def train_classifier(config: Config, folder: RunFolder, resume: bool) -> Result:
    mesh = setup.connect(config)
    splits = setup.read_data(config)
    folder.record_data(digest=splits.digest)
    if resume and checkpoint.saved_steps(folder.path):
        # The trainer takes the weights from the checkpoint, so `model.weights` may be gone by now.
        saved = checkpoint.latest(folder.path)
        classifier = Classifier.stored_in(saved)
        init: Callable[[], Params] = partial(stored_tensors, saved)
    else:
        classifier, init = starting_point(config, splits)

    parts = dict(splits.parts)
    data = Images(parts.pop("train"), classifier.framing, config.data.augmentation())
    settings = config.train
    if classifier.classes != splits.classes:  # imported as it is: the data says nothing of it
        if settings.total_steps(1):
            raise InputError(
                f"{folder.path} only imported a network. To train it, start a new run with "
                f"model.weights={folder.path} and data.path"
            )
        parts, settings = {}, settings.model_copy(update={"schedule": "constant"})
    elif folder.writable:
        counted = sorted(splits.parts.items(), key=lambda item: -len(item[1]))
        counts = ", ".join(f"{len(part):,} {name}" for name, part in counted)
        source = config.data.path or "the bundled MNIST sample"
        notify(f"{counts} images in {len(splits.classes)} classes, from {source}.")
        for note in setup.idle_keys(config.data, data):
            notify(note)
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
    at = train_network(Model(problem, config.seed), settings, mesh, folder, config.seed, resume)
    if not folder.writable:
        return Summary("Image classifier", {"steps": at.step, **at.metrics})
    return TrainedClassifier(folder)


def starting_point(config: Config, splits: Splits) -> tuple[Classifier, Callable[[], Params]]:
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
