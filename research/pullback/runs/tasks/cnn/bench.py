"""What `pullback bench` and `pullback profile` measure for an image classifier."""

from functools import partial

import numpy as np

from pullback.measure.network.trial import Trial
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config
from pullback.runs.tasks.cnn.training import starting_point
from pullback.train import checkpoint
from pullback.train.model import Model
from pullback.train.step import Stepper
from pullback.vision.classifier import Classifier, stored_tensors


def classifier_trial(config: Config, folder: RunFolder | None) -> Trial:
    """Steps on a batch of noise. A run needs no data; a config's gives classes and channels."""
    mesh = setup.connect(config)
    if folder is not None:
        saved = checkpoint.latest(folder.path)
        classifier, init = Classifier.stored_in(saved), partial(stored_tensors, saved)
    else:
        classifier, init = starting_point(config, setup.read_data(config))  # type: ignore[assignment]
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
