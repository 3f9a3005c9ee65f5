"""What `pullback bench` times for an image classifier: the trainer's own compiled steps."""

import numpy as np

from pullback.measure.throughput import Workload, Workloads
from pullback.models.cnn.architecture import HEAD
from pullback.native.cores import usable_cores
from pullback.runs.folder import RunFolder
from pullback.runs.tasks.cnn import setup
from pullback.runs.tasks.cnn.config import Config
from pullback.runs.tasks.cnn.training import starting_point
from pullback.train import checkpoint
from pullback.train.batches import Batch
from pullback.train.step import Stepper
from pullback.vision.classifier import Classifier


def classifier_workloads(config: Config, folder: RunFolder | None) -> Workloads:
    """Steps on a batch of noise. A run needs no data; a config's gives classes and channels."""
    mesh = setup.connect(config)
    if folder is not None:
        saved = checkpoint.latest(folder.path)
        classifier, init = Classifier.stored_in(saved), saved.weights
    else:
        classifier, init = starting_point(config, setup.read_data(config))  # type: ignore[assignment]
    net, fast = classifier.net, setup.uses_fast_path(config, mesh)
    frozen = net.frozen(config.train.finetune)
    stepper = Stepper(
        classifier.loss(fast), init(), config.train, mesh, frozen=frozen, muon_excluded=(HEAD,)
    )
    rng, rows = np.random.default_rng(config.seed), stepper.share.rows
    arrays: dict[str, np.ndarray] = {
        "image": rng.integers(256, size=(rows, *net.input), dtype=np.uint8),
        "label": rng.integers(net.classes, size=rows, dtype=np.int32),
    }
    count = config.train.examples_per_step
    facts = {
        "input": " x ".join(map(str, net.input)),
        "classes": net.classes,
        "parameters": net.parameters,
        "multiply_adds": net.multiply_adds,
        "batch": count,
        "path": "fast" if fast else "reference",
        "devices": mesh.size,
        "threads": usable_cores(),
    }
    contenders = stepper.contenders(Batch(arrays, count))
    by_name = {name: Workload(contender, count) for name, contender in contenders.items()}
    return Workloads("Image classifier throughput", "images", facts, by_name)
