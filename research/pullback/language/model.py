"""A decoder with its weights and tokenizer: what a user generates from and exports."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import jax
import numpy as np

from pullback.atomic import replacing
from pullback.data.text.chat import CHATML, TEMPLATE_FILE, ChatTemplate, Conversation, Message
from pullback.data.text.conversations import ConversationFile
from pullback.data.text.corpus import Corpus, read_corpus
from pullback.data.text.records import checked_messages
from pullback.data.text.tokenizer import Tokenizer
from pullback.data.text.tokens import TokenFile
from pullback.display.result import Summary
from pullback.errors import InputError, cannot_write
from pullback.language import evaluation, generation, llama_format
from pullback.language.sampling import Sampling, until
from pullback.language.variant import VARIANT_FILE
from pullback.models.code import family_hash
from pullback.models.transformer import fast, reference
from pullback.models.transformer.shape import Shape
from pullback.settings import validated
from pullback.train.devices import default_backend, out_of_memory
from pullback.train.problem import Params

TOKENIZER = "tokenizer.json"
SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")

_PLAIN_TOKENIZER_CONFIG = {
    "tokenizer_class": "PreTrainedTokenizerFast",
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}
_PATHS: dict[bool, Any] = {True: fast, False: reference}


@dataclass(frozen=True, repr=False)
class LanguageModel:
    """A model that `pb.language_model` opens. Its weights are read when first needed.

    Attributes:
        special_ids: A published model's start, end and padding tokens, as its config names them.
        companions: Its other small files, such as the chat template, which an export carries on.
        fast: False if it uses plain JAX operations, and generates without a key-value cache.
        precision: The type of the matrices in `params`, "float32" or "bfloat16".
    """

    shape: Shape
    tokenizer: Tokenizer
    read_weights: Callable[[], Params]
    special_ids: Mapping[str, Any] = field(default_factory=dict)
    companions: Mapping[str, bytes] = field(default_factory=dict)
    fast: bool = True
    precision: str = "float32"

    def __post_init__(self) -> None:
        if self.precision not in ("float32", "bfloat16"):
            raise InputError(f'precision must be "float32" or "bfloat16", not {self.precision!r}')
        if self.tokenizer.size > self.shape.vocab_size:
            raise InputError(
                f"the tokenizer has {self.tokenizer.size:,} tokens, but the model's vocab_size "
                f"is {self.shape.vocab_size:,}"
            )

    def __repr__(self) -> str:
        return f"LanguageModel({self.shape.parameter_count:,} parameters: {self.shape})"

    @cached_property
    def params(self) -> Params:
        """The weights by name, as JAX arrays."""
        return on_device(self.read_weights(), self.precision)

    def generate(self, prompt: str | Sequence[Any] = "", **options: Any) -> Any:
        """Continue a text. A published model stops early at its end token.

        Args:
            prompt: A text, or a list of texts to generate from as one batch.
            **options: `tokens` (at most 200 by default), `temperature` (0.8; 0 is greedy),
                `top_k`, `top_p`, `seed` (0), and `stop`, which is one string or several.

        Returns:
            The text that follows the prompt, or a list of such texts.
        """
        if isinstance(prompt, str) or not all(isinstance(each, Sized) for each in prompt):
            return "".join(self.stream(prompt, **options))
        return ["".join(pieces) for pieces in self._streams(prompt, options)]

    def stream(self, prompt: str | Sequence[int] = "", **options: Any) -> Iterator[str]:
        """Continue a text piece by piece.

        Args:
            prompt: A text, or its token ids.
            **options: As for `generate`.

        Returns:
            The text that follows, in pieces of whole characters as they become known.
        """
        return self._streams([prompt], options)[0]

    def generate_ids(self, prompt: str | Sequence[int], **options: Any) -> Iterator[int]:
        """Continue a text token by token.

        Args:
            prompt: A text, or its token ids.
            **options: As for `generate`, without `stop`.

        Returns:
            The ids that follow, as they become known.
        """
        sampling = validated(Sampling, options, "generate")
        if sampling.stop:
            raise InputError("a stop string may end inside a token: use generate or stream")
        return self._continuations([self._prompt_ids(prompt)], sampling)[0]

    def _streams(self, prompts: Sequence[Any], options: Mapping[str, Any]) -> list[Iterator[str]]:
        sampling = validated(Sampling, options, "generate")
        ids = [self._prompt_ids(prompt) for prompt in prompts]
        texts = map(self.tokenizer.stream, self._continuations(ids, sampling), ids)
        return [until(pieces, sampling.stop) for pieces in texts]

    def _continuations(self, prompts: list[list[int]], sampling: Sampling) -> list[Iterator[int]]:
        """An iterator of new tokens for each prompt. The batch runs only while one is read."""
        ends = np.ravel(self.special_ids.get("eos_token_id", [])).tolist()
        steps = generation.generate(
            self.params, self.shape, prompts, sampling, self.tokenizer.size, self.fast
        )
        return [
            itertools.takewhile(lambda token: token not in ends, map(itemgetter(row), own))
            for row, own in enumerate(itertools.tee(steps, len(prompts)))
        ]

    def chat(self, messages: str | Sequence[Message], **options: Any) -> str:
        """Ask for the assistant's next turn, through the model's chat template.

        Args:
            messages: A user's text, or a list of dicts with a "role" and a "content".
            **options: As for `generate`.

        Returns:
            The reply.
        """
        return "".join(self.stream_chat(messages, **options))

    def chat_prompt(self, messages: str | Sequence[Message]) -> list[int]:
        """The ids that ask for that reply. `generate` takes a list of such."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        prompt = self._template().render(Conversation(checked_messages(turns, "chat")), prompt=True)
        return self.tokenizer.encode(prompt, special=False)  # the template writes its own

    def stream_chat(self, messages: str | Sequence[Message], **options: Any) -> Iterator[str]:
        """Ask for the assistant's next turn piece by piece.

        Args:
            messages: As for `chat`.
            **options: As for `generate`.

        Returns:
            The reply, in pieces of whole characters as they become known.
        """
        return self.stream(self.chat_prompt(messages), **self.chat_options(options))

    def chat_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options` with the template's end of turn as a stop string: it may be no end token."""
        stops, end = validated(Sampling, options, "chat").stop, self._template().end_of_turn()
        return {**options, "stop": (*stops, end) if end else stops}

    def logits(self, prompt: str | Sequence[int], fast: bool | None = None) -> np.ndarray:
        """Score what may follow each token of a text, without a cache.

        Args:
            prompt: A text, or its token ids, of at most `block_size` tokens.
            fast: False chooses the reference implementation. By default as the model was trained.

        Returns:
            The logits, (tokens, vocabulary).
        """
        ids = self._prompt_ids(prompt)
        if len(ids) > self.shape.block_size:
            raise InputError(f"{len(ids):,} tokens exceed block_size, {self.shape.block_size:,}")
        compiled = _compiled(_PATHS[self.fast if fast is None else fast].logits)
        return np.asarray(compiled(self.params, np.array([ids], np.int32), shape=self.shape))[0]

    def token_losses(self, tokens_BT: np.ndarray, targets_BT: np.ndarray) -> np.ndarray:
        """The cross-entropy of each target, in nats."""
        compiled = _compiled(_PATHS[self.fast].token_losses)
        return np.asarray(compiled(self.params, tokens_BT, targets_BT, shape=self.shape))

    def evaluate(self, data: str | os.PathLike[str], window: int | None = None) -> Summary:
        """Score all of a text, or the replies in a file of conversations.

        Args:
            data: A file or a folder, as for `data.path`.
            window: The context length to score in. By default the model's, up to 1,024 tokens.

        Returns:
            The loss in nats per token, and the perplexity.
        """
        return evaluation.evaluate_all(self, read_corpus(Path(data).expanduser()), window)

    def tokenized(self, corpus: Corpus) -> TokenFile | ConversationFile:
        if corpus.kind == "conversations":
            return ConversationFile(corpus, self.tokenizer, self._template())
        ends = np.ravel(self.special_ids.get("eos_token_id", [])).tolist()
        known = (end for end in ends if 0 <= end < self.tokenizer.size)
        return TokenFile(corpus, self.tokenizer, next(known, None))

    def with_chat_template(self) -> "LanguageModel":
        """This model, with ChatML as its template if it has none."""
        if ChatTemplate.among(self.companions):
            return self
        return replace(self, companions={**self.companions, TEMPLATE_FILE: CHATML.encode()})

    def export(self, folder: str | os.PathLike[str]) -> Path:
        """Write the model in Hugging Face's format, as a Llama or a Qwen.

        Args:
            folder: Where to write it. It must be new or empty.

        Returns:
            The folder's absolute path.
        """
        final = Path(folder).expanduser().absolute()
        if final.exists() and (not final.is_dir() or any(final.iterdir())):
            raise InputError(f"{folder} already exists: export to a new or empty folder")
        plain = {"tokenizer_config.json": json.dumps(_PLAIN_TOKENIZER_CONFIG, indent=2).encode()}
        # Without the explicit nulls, transformers would take bytes 1 and 2 for special tokens.
        ids = {key: self.special_ids.get(key) for key in SPECIAL_IDS}
        files = plain | self.files()
        # Without a class of its own, a tokenizer gets that of its model's type.
        tokenizer = json.loads(files["tokenizer_config.json"]).get("tokenizer_class")
        try:
            with replacing(final) as partial:
                partial.mkdir(parents=True)
                llama_format.write(partial, self.shape, self.read_weights(), ids, tokenizer)
                for name, content in files.items():
                    (partial / name).write_bytes(content)
        except OSError as error:
            raise cannot_write(folder, error) from None
        return final

    def files(self) -> dict[str, bytes]:
        """The small files that travel with the weights."""
        code = {VARIANT_FILE: self.shape.variant_source} if self.shape.variant else {}
        return {**self.companions, **code, TOKENIZER: self.tokenizer.definition.encode()}

    def metadata(self) -> dict[str, Any]:
        """What a checkpoint must record beside `files` for the model to be opened again."""
        return {
            "transformer": self.shape.model_dump(mode="json"),
            "parameters": self.shape.parameter_count,
            "code": family_hash("transformer"),
            "special_ids": dict(self.special_ids),
            "fast": self.fast,
        }

    def _template(self) -> ChatTemplate:
        if template := ChatTemplate.among(self.companions):
            return template
        raise InputError(
            "the model has no chat template. Use an instruction-tuned one, or first train this "
            "one on conversations"
        )

    def _prompt_ids(self, prompt: str | Sequence[int]) -> list[int]:
        if not isinstance(prompt, str) and any(isinstance(each, str) for each in prompt):
            raise InputError("only generate takes a list of prompts")
        ids = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(map(int, prompt))
        if outside := [token for token in ids if not 0 <= token < self.shape.vocab_size]:
            raise InputError(
                f"token {outside[0]} is outside a vocabulary of {self.shape.vocab_size}"
            )
        start = self.special_ids.get("bos_token_id")
        return ids or (self.tokenizer.encode("\n") or [0] if start is None else [start])


def on_device(weights: Params, precision: str) -> Params:
    """The weights as JAX arrays, with the matrices in `precision`. This empties `weights`."""
    params = {}
    with out_of_memory(generation.MEMORY_ADVICE):
        for name in list(weights):
            dtype: Any = precision if weights[name].ndim > 1 else None
            # JAX may keep the array itself, which must therefore not be a mapped file.
            params[name] = jax.device_put(np.require(weights.pop(name), dtype, ["O", "E"]))
    return params


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return default_backend().jit_inference(function, static_argnames="shape")
