"""From a config to a classifier that fits its data, and to the devices that train it."""

import math
from collections.abc import Callable, Collection
from typing import Any

from jax.sharding import Mesh

from pullback.data.images.dataset import Images, Splits, read_splits
from pullback.data.images.framing import Framing
from pullback.data.images.path_table import is_table
from pullback.data.images.table_keys import TableKeys
from pullback.display.progress import notify
from pullback.errors import InputError
from pullback.models.cnn import architecture, network
from pullback.models.cnn.settings import CnnSettings
from pullback.runs.tasks.cnn.config import Config, DataConfig
from pullback.train import devices, optimizer
from pullback.train.problem import Loss, Params, Problem
from pullback.train.settings import TrainSettings
from pullback.vision.classifier import Classifier, spelled_out

# Above this, copying and summing the weights on each core costs more than splitting a batch saves.
_MOST_SPLIT_PARAMETERS = 2_000_000
_FEWEST_ROWS = 8  # on each CPU device: narrow layers put the images of a batch side by side


def choose_devices(train: TrainSettings, model: CnnSettings) -> Mesh:
    net = architecture.build(model, channels=1, classes=2)
    split = net.parameters <= _MOST_SPLIT_PARAMETERS
    return devices.connect(train, split, _FEWEST_ROWS, evenly=bool(_batch_norms(net)))


def _batch_norms(net: architecture.Architecture, frozen: Collection[str] = ()) -> list[Any]:
    """The stages that take statistics of a batch in training."""
    learning = (stage for stage in net.all_stages if f"{stage.name}.weight" not in frozen)
    return [stage for stage in learning if stage.layer.init_state(stage.input)]


def connect(config: Config) -> Mesh:
    """Choose the devices. This also refuses layers that do not fit, before any data is read."""
    net = architecture.build(config.model, channels=1, classes=2)
    net.frozen(config.train.finetune)
    mesh = choose_devices(config.train, config.model)
    # Weights, gradients and one optimiser tensor on each device, and the layers' outputs.
    batch, copies = config.train.batch_size, 3 * len(mesh.local_devices)
    devices.require_memory(
        mesh,
        4 * (copies * net.parameters + batch * net.activations),
        f"{net.parameters:,} parameters at batch {batch:,}",
        "Lower train.batch_size, model.width or model.input_size",
    )
    return mesh


def uses_fast_path(config: Config, mesh: Mesh) -> bool:
    """Whether to train with the CPU's kernels. Winograd's would magnify bfloat16's rounding."""
    return (
        config.model.fast
        and config.train.precision == "float32"
        and devices.backend(mesh).cpu_kernels
    )


def frozen_parameters(config: Config, net: architecture.Architecture) -> set[str]:
    patterns = (*net.frozen(config.train.finetune), *config.train.freeze)
    return {name for name in net.shapes if optimizer.matches(name, patterns)}


def loss(config: Config, classifier: Classifier, mesh: Mesh, fast: bool) -> Loss:
    axis, frozen = (
        devices.AXIS if mesh.size > 1 else None,
        frozen_parameters(config, classifier.net),
    )
    backend = devices.backend(mesh)
    # A CPU gains only in the products, which the trainer rounds by itself.
    narrow = config.train.precision == "bfloat16" and not backend.cpu_kernels
    dtype = config.train.precision if narrow else None
    return classifier.loss(fast, backend.threads, axis, frozen, config.train.label_smoothing, dtype)


def problem(
    config: Config, classifier: Classifier, mesh: Mesh, weights: Callable[[], Params], data: Any
) -> Problem:
    """The classifier's problem on `data`'s "image" and "label". Missing state starts afresh."""
    norms = _batch_norms(classifier.net, frozen_parameters(config, classifier.net))
    for stage in norms:
        if config.train.batch_size * math.prod(stage.input[:-1]) == 1:
            raise InputError(f"{stage.name} sees one value per channel. Raise train.batch_size")

    def init(key: Any) -> tuple[Params, Params]:
        tensors, fresh = weights(), network.init_state(classifier.net)
        state = {name: tensors.pop(name, value) for name, value in fresh.items()}
        return tensors, state

    return Problem(
        init,
        loss(config, classifier, mesh, uses_fast_path(config, mesh)),
        data,
        stateful=True,
        key_per_example=True,
        separable=not norms,
        per_device=True,
        plain_kernels=True,
        frozen=classifier.net.frozen(config.train.finetune),
        muon_excluded=(architecture.HEAD,),
        unit="images",
    )


def read_data(config: Config) -> Splits:
    data = config.data
    splits = read_splits(data.path, data.skip_bad, data.classes, data)
    if "train" not in splits.parts:
        raise InputError(f"{data.path} has no training split, only: {', '.join(splits.parts)}")
    if len(splits.classes) < 2:
        raise InputError(
            f"{data.path} has one class, {splits.classes[0]!r}: a classifier needs two or more"
        )
    if "validation" in splits.parts and data.validation not in (0, DataConfig().validation):
        notify(f"data.validation has no effect: {data.path} has a validation split.")
    return splits.with_validation(data.validation, config.seed)


def fit_to_data(config: Config, splits: Splits, before: Classifier | None = None) -> Classifier:
    """The classifier for this data. The config decides first, then saved weights, then the data."""
    data = config.data
    inherited = before.framing.model_dump() if before else {"channels": splits.channels}
    chosen = data.model_dump(include={"channels", "resize", "crop"}, exclude_none=True)
    model = config.model
    if before and before.framing.exact and model.input_size is None:  # published with its size
        model = model.model_copy(update={"input_size": before.framing.side})
    fixed = {
        "side": model.side(),
        "content": None if before and before.framing.exact else splits.content,
        "range_16_bit": splits.range_16_bit,
    }
    framing = Framing.model_validate(inherited | chosen | fixed)
    mean, std = (
        (before.mean, before.std) if before else Images(splits.parts["train"], framing).statistics()
    )
    if before and framing.channels != before.framing.channels:
        raise InputError(
            f"data.channels is {framing.channels}, but model.weights has {before.framing.channels}"
        )
    scales: dict[str, Any] = {"mean": data.mean or mean, "std": data.std or std}
    for key, values in scales.items():
        if len(values) not in (1, framing.channels):
            raise InputError(
                f"data.{key} has {len(values)} values for {framing.channels} channel(s)"
            )
    return Classifier(model=spelled_out(model), classes=splits.classes, framing=framing, **scales)


def idle_keys(data: DataConfig, images: Images) -> list[str]:
    """A sentence for each key that is set and can do nothing to these training images."""
    causes = {}
    if images.source.in_memory:
        keys = ("resize", "crop", "skip_bad") if images.framing.content else ("skip_bad",)
        given = [key for key in keys if getattr(data, key)]
        causes = dict.fromkeys(given, "it is for image files, and these are arrays or IDX images")
    elif data.crop not in (None, 1) and images.framing.resize != "crop":
        causes["crop"] = f'data.resize is "{images.framing.resize}"'
    if not (data.path and is_table(data.path)):
        given = [key for key in TableKeys.model_fields if getattr(data, key)]
        causes |= dict.fromkeys(given, "data.path is no table")
    if data.offset and data.crop_scale:
        causes["offset"] = "data.crop_scale already places each crop"
    elif data.offset and not images.has_room():
        causes["offset"] = "the pictures fill the input"
        if not images.framing.content:
            causes["offset"] += '. data.resize = "crop" with data.crop below 1 gives them room'
    return [f"data.{key} has no effect: {cause}." for key, cause in causes.items()]
