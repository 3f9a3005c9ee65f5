"""A transformer run as a result: its figures, a sample of its text, and the model itself."""

import os
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from pullback.data.text.corpus import read_corpus
from pullback.display.blocks import Block, Code, Heading
from pullback.display.result import Summary
from pullback.errors import InputError
from pullback.language.evaluation import evaluate
from pullback.language.model import LanguageModel
from pullback.language.sources import from_checkpoint
from pullback.runs.tasks.network.trained import TrainedNetwork
from pullback.runs.tasks.transformer.config import SampleConfig

SAMPLE = "sample.txt"


class TrainedTransformer(TrainedNetwork):
    """A checkpoint of the run. `model` is its `LanguageModel`."""

    _title = "Transformer"

    @cached_property
    def model(self) -> LanguageModel:
        return from_checkpoint(self._saved)

    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> Any:
        """See `LanguageModel.generate`."""
        return self.model.generate(prompt, **options)

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """See `LanguageModel.stream`."""
        return self.model.stream(prompt, **options)

    def chat(self, messages: Any, **options: Any) -> str:
        """See `LanguageModel.chat`."""
        return self.model.chat(messages, **options)

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """See `LanguageModel.export`."""
        return self.model.export(folder)

    def evaluate(
        self, data: str | os.PathLike[str] | None = None, split: str | None = None
    ) -> Summary:
        """Score a text in the windows of training.

        Args:
            data: A file or a folder, all of which is scored. By default the run's own text.
            split: The part to score: "train" or, by default for the run's own text, "validation".

        Returns:
            The loss in nats for a token, and the perplexity.
        """
        config = self._config
        if split not in (None, "validation", "train"):
            raise InputError(f"a text has no {split} split, only validation and train")
        path = config.data.path if data is None else Path(data).expanduser()
        if data is None and path and not path.exists():
            raise InputError(f"{path}, the run's text, is gone. Name a text with --data")
        manifest = self._folder.manifest()
        corpus = read_corpus(path, data is None and manifest.get("json_lines_as_text", False))
        if data is None and corpus.digest != manifest["data_hash"]:
            raise InputError(f"{corpus.name} has changed since the run. Name a text with --data")
        part = split or ("validation" if data is None else "all")
        batch = config.train.batch_size, config.model.window(self.model.shape)
        return evaluate(self.model, corpus, part, config.data.validation, batch)

    def write_sample(self, sample: SampleConfig, chat: bool) -> None:
        """Save a continuation of the prompt in the run's folder, or with `chat` a reply to it."""
        if sample.tokens:
            options = sample.model_dump()
            if chat:
                text = "\n" * bool(sample.prompt) + self.chat(options.pop("prompt"), **options)
            else:
                text = self.generate(**options)
            (self._folder / SAMPLE).write_bytes((sample.prompt + text).encode())

    def to_dict(self) -> dict[str, Any]:
        return {**self._figures(), "sample": self._sample()}

    def to_frame(self) -> pd.DataFrame:
        return self._folder.metrics()

    def blocks(self) -> list[Block]:
        blocks = super().blocks()
        if sample := self._sample():
            blocks += [Heading("Sample"), Code(sample)]
        return blocks

    def _facts(self) -> dict[str, Any]:
        stored = self._saved.metadata.get("parameters")  # opening a variant would execute it
        return {"parameters": stored or self.model.shape.parameter_count}

    def _sample(self) -> str | None:
        path = self._folder / SAMPLE
        of_this_checkpoint = path.exists() and not self._folder.best
        return path.read_bytes().decode(errors="replace") if of_this_checkpoint else None
