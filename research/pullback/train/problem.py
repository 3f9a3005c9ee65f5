"""`pb.Problem`: what the trainer is given, by the built-in models and by a user alike."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

from pullback.errors import InputError
from pullback.train.datasets import Dataset, as_dataset

Params = dict[str, Any]
"""Tensors by name, as NumPy or JAX arrays. A kernel has its output axis last."""

Loss = Callable[..., Any]


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """A network of your own, for `pb.run`, `pb.gradcheck`, `pb.profile` and `pb.sweep`.

    Attributes:
        init: `init(key)` gives the parameters, as any pytree. Only floating-point and complex
            leaves are trained.
        loss: `loss(params, batch, key)` gives a loss for each example, or a dict of such arrays
            with "loss" among them. It sees a whole batch as it was loaded, on any number of
            devices. `key` is None in evaluation.
        train: A pytree of arrays with a row for each example, or a map-style dataset.
        validation: Data of the same kind, which choose the best checkpoint.
        test: Data of the same kind, whose scores are only reported.
        optimizer: An Optax transformation, or a function from the learning rate to one. By default
            the config's.
        stateful: There is state that is not trained. `init` then gives `(params, state)`, and
            `loss(params, state, batch, key)` gives `(losses, state)`.
        key_per_example: `key` has a row for each example, the same however a batch is split.
        separable: No example bears on another's loss or on the state, and each array of a batch
            has a row for each. Batches are then padded to one shape and cut among the devices.
        per_device: The loss takes one device's share of a batch, and exchanges the rest over the
            axis "batch". By default, true of a loss that calls `all_gather`.
        plain_kernels: Each parameter of several axes is one kernel with its output axis last, so
            weight decay and Muon need not trace the loss to find the matrices.
        frozen: Name patterns of tensors to leave as they are, beside those in `train.freeze`. A
            name is a path in the pytree, such as `Dense_0.kernel`.
        muon_excluded: Name patterns of matrices that Muon leaves to AdamW, such as embeddings.
        prefetch: Batches to load ahead of the step in background threads.
        digest: Text that changes when the data does. By default a hash of the arrays.
        unit: What the progress line calls the examples.
        tokens_per_example: If given, throughput is also logged in tokens.
        metadata: JSON values to store in each checkpoint.
        files: Small files to store in each checkpoint, by name.
        derived: Name patterns of files in the run's folder that depend on the weights, such as
            samples. A new checkpoint deletes them, as they are then out of date.

    Examples:
        >>> def squared_error(slope, batch, key):
        ...     return (slope * batch["x"] - batch["y"]) ** 2
        >>> line = pb.Problem(lambda key: jnp.zeros(1), squared_error, {"x": x, "y": y})
        >>> pb.run(line, {"train.steps": 20, "train.lr": 0.1}).params
    """

    init: Callable[[Any], Any]
    loss: Loss
    train: Any
    validation: Any = None
    optimizer: Any = None
    _: KW_ONLY
    test: Any = None
    stateful: bool = False
    key_per_example: bool = False
    separable: bool = False
    per_device: bool | None = None
    plain_kernels: bool = False
    frozen: tuple[str, ...] = ()
    muon_excluded: tuple[str, ...] = ()
    prefetch: int = 0
    digest: str = ""
    unit: str = "examples"
    tokens_per_example: int = 0
    metadata: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    derived: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, form in {"init": "key", "loss": "params, batch, key"}.items():
            if not callable(getattr(self, name)):
                raise InputError(f"a Problem's {name} must be a function: {name}({form})")
        given = self.optimizer
        if not (given is None or callable(given) or hasattr(given, "update")):
            raise InputError(
                f"a Problem's optimizer must be an Optax transformation, such as optax.adam(1e-3), "
                f"or a function of the learning rate, such as optax.adam, not {given!r}"
            )
        for name in ("frozen", "muon_excluded", "derived"):
            if isinstance(pattern := getattr(self, name), str):
                object.__setattr__(self, name, (pattern,))
        if "train" not in self.splits:
            raise InputError("there is nothing to train on")

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(data):,} {name}" for name, data in self.splits.items())
        return f"Problem({sizes} {self.unit})"

    @cached_property
    def splits(self) -> dict[str, Dataset]:
        """Those of "train", "validation" and "test" that have examples."""
        given = {"train": self.train, "validation": self.validation, "test": self.test}
        found = {name: as_dataset(data, name) for name, data in given.items() if data is not None}
        return {name: data for name, data in found.items() if len(data)}
