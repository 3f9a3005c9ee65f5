"""Opening a language model from a run folder, a Llama-format folder or a Hugging Face name."""

import functools
import os
from dataclasses import replace

import numpy as np

from pullback.data import hub
from pullback.data.files import read_json
from pullback.data.text.chat import (
    TEMPLATE_FILE,
    TOKENIZER_FILES,
    TOOLS_TEMPLATE_FILE,
    with_tools_template,
)
from pullback.data.text.tokenizer import Tokenizer
from pullback.errors import InputError
from pullback.language import llama_format
from pullback.language.model import SPECIAL_IDS, TOKENIZER, LanguageModel
from pullback.language.variant import VARIANT_FILE, variant_shape
from pullback.migrations.runs import transformer_metadata
from pullback.models.code import family_hash, warn_if_changed
from pullback.models.transformer.shape import Shape
from pullback.settings import validated
from pullback.train import checkpoint

_GENERATION = "generation_config.json"
_COMPANIONS = (*TOKENIZER_FILES, TEMPLATE_FILE, _GENERATION)


def language_model(
    source: str | os.PathLike[str], *, best: bool = False, precision: str = "float32"
) -> LanguageModel:
    """Open a trained or published transformer, to generate, chat, score or export.

    Args:
        source: A run's folder, a Llama or Qwen model's folder, or its name on Hugging Face.
        best: Of a run, open the checkpoint with the least validation loss, and not the last.
        precision: "float32", or "bfloat16", in which the matrices take half the memory.

    Returns:
        The model, whose weights are read when they are first needed.

    Examples:
        >>> trained = pb.run("transformer", {"train.steps": 5, "model.n_layer": 1})
        >>> print(pb.language_model(trained.path).generate("The ", tokens=20))
    """
    wanted = [llama_format.CONFIG, TOKENIZER, TOOLS_TEMPLATE_FILE, *_COMPANIONS]
    folder = hub.locate(os.fspath(source), wanted)
    if not (folder / llama_format.CONFIG).exists():
        return replace(from_checkpoint(checkpoint.latest(folder, best)), precision=precision)
    if best:
        raise InputError(f"{source} is no run, so it has no best checkpoint")

    config = read_json(folder / llama_format.CONFIG)
    shape = llama_format.read_shape(config, folder / llama_format.CONFIG)
    if not (folder / TOKENIZER).exists():
        raise InputError(f"{folder} has no {TOKENIZER}; transformers' save_pretrained writes one")
    if (folder / _GENERATION).exists():
        config |= read_json(folder / _GENERATION)

    # Fetched apart, so that an unsupported model is refused before its weights come.
    stored = functools.cache(lambda: hub.locate(os.fspath(source), ["model*.safetensors*"]))
    if shape.tie_embeddings:
        shape = llama_format.as_stored(stored(), shape)
    if config.get("attention_bias"):
        llama_format.require_no_output_bias(stored(), shape)
    files = {name: (folder / name).read_bytes() for name in _COMPANIONS if (folder / name).exists()}
    if (tools := folder / TOOLS_TEMPLATE_FILE).exists():
        files = with_tools_template(files, tools.read_text("utf-8"))
    return LanguageModel(
        shape,
        Tokenizer((folder / TOKENIZER).read_text("utf-8", "replace"), str(folder / TOKENIZER)),
        lambda: llama_format.read_weights(stored(), shape),
        {key: config[key] for key in SPECIAL_IDS if config.get(key) is not None},
        files,
        precision=precision,
    )


def from_checkpoint(saved: checkpoint.Checkpoint) -> LanguageModel:
    """The checkpoint's model. This executes the copy of `model.source` that it may hold."""
    if "transformer" not in saved.metadata:
        raise InputError(f"{saved.path} is not a transformer's checkpoint")
    metadata = transformer_metadata(saved.metadata, saved.path)
    kind = Shape
    if VARIANT_FILE in saved.checksums:
        kind = variant_shape(saved.file(VARIANT_FILE), saved.path / VARIANT_FILE)
    if unknown := metadata["transformer"].keys() - kind.model_fields.keys():
        raise InputError(
            f"{saved.path} was trained by a model with the key model.{min(unknown)}, which this "
            "one lacks. Open it with the code that trained it"
        )

    def weights() -> dict[str, np.ndarray]:
        warn_if_changed(metadata.get("code"), family_hash("transformer"), saved.path)
        return saved.mapped_weights()

    return LanguageModel(
        validated(kind, metadata["transformer"], str(saved.path)),
        Tokenizer(saved.file(TOKENIZER).decode()),
        weights,
        metadata["special_ids"],
        {name: saved.file(name) for name in _COMPANIONS if name in saved.checksums},
        fast=metadata["fast"],
    )
