"""A network fitted to its data: the name and shape of every layer and tensor."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from pullback.errors import InputError
from pullback.models.cnn.layer import Init, Shape, Stage
from pullback.models.cnn.layers import Dense
from pullback.models.cnn.settings import CnnSettings

Depth = Literal["all", "dense", "after_first_dense"]

HEAD = "head"


@dataclass(frozen=True)
class Architecture:
    """The static part of a network. It is hashable, so it can be a static argument of `jit`."""

    stages: tuple[Stage, ...]
    init: Init = "he"

    @property
    def input(self) -> Shape:
        return self.stages[0].input

    @property
    def classes(self) -> int:
        return self.stages[-1].output[0]

    @property
    def all_stages(self) -> list[Stage]:
        """Every stage, those inside blocks included."""
        return [inner for stage in self.stages for inner in stage.walk()]

    @property
    def shapes(self) -> dict[str, Shape]:
        """Every parameter's shape by name, in the order of the layers."""
        return {
            f"{stage.name}.{name}": shape
            for stage in self.all_stages
            for name, shape in stage.shapes.items()
        }

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def activations(self) -> int:
        """The numbers that the layers put out for one example."""
        return sum(math.prod(stage.output) for stage in self.all_stages)

    @property
    def multiply_adds(self) -> int:
        """The cost of one example's forward pass, counted as direct convolution."""
        return sum(s.layer.multiply_adds(s.input, s.output) for s in self.all_stages)

    def frozen(self, depth: Depth) -> tuple[str, ...]:
        """The layers that fine-tuning at `depth` leaves alone."""
        if depth == "all":
            return ()
        stages = [stage for stage in self.all_stages if stage.shapes]
        dense = [at for at, stage in enumerate(stages) if stage.layer.part == "classifier"]
        if depth == "after_first_dense" and len(dense) < 2:
            raise InputError(f'train.finetune is "{depth}", but the head is the only dense layer')
        return tuple(stage.name for stage in stages[: dense[0 if depth == "dense" else 1]])


def build(settings: CnnSettings, channels: int, classes: int) -> Architecture:
    """Follow an image through the layers and add the head.

    Raises:
        InputError: If a layer does not fit what reaches it.
    """
    shape: Shape = (settings.side(), settings.side(), channels)
    counts: Counter[str] = Counter()
    stages = []
    for layer in settings.resolved_layers():
        counts[layer.kind] += 1
        stages.append(Stage.of(f"{layer.kind}{counts[layer.kind]}", layer, shape))
        shape = stages[-1].output
    head = Stage(HEAD, Dense(units=classes, activation="none"), shape, (classes,))
    return Architecture((*stages, head), settings.init)
