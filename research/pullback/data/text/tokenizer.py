"""Text to token ids and back: plain bytes, byte-level BPE, or any `tokenizer.json`."""

import functools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from pullback.data.text.corpus import Corpus
from pullback.errors import InputError

_BPE_SAMPLE_BYTES = 32 << 20
_CONTEXT = 256  # characters on either side of a cut that may bear on its tokens
_FALLBACK_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """A `tokenizers` tokenizer, which `definition` describes in full as JSON."""

    def __init__(self, definition: str, source: str = "tokenizer.json") -> None:
        try:
            self._inner = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"{source} is not a usable tokenizer: {error}") from None
        self._inner.no_truncation()
        self._inner.no_padding()
        self.definition = definition
        self.size: int = max(self._inner.get_vocab().values(), default=-1) + 1

    def encode(self, text: str, special: bool = True) -> list[int]:
        """A prompt's ids. `special` adds the start token, if this tokenizer has one."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"character {error.start + 1} of the text is not Unicode") from None
        return list(self._inner.encode(text, add_special_tokens=special).ids)

    def encode_documents(self, texts: list[str]) -> list[list[int]]:
        """`encode` of each, in parallel."""
        return [one.ids for one in self._inner.encode_batch_fast(texts)]

    def encode_with_ends(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, with no start token, and the character at which each token ends."""
        return [
            (np.array(one.ids, np.uint32), np.array([end for _, end in one.offsets]))
            for one in self._inner.encode_batch(texts, add_special_tokens=False)
        ]

    def recut(self, pieces: Iterable[str]) -> Iterator[str]:
        """The same text, with each cut that would split a token moved on to that token's end."""
        held = ""
        for piece in pieces:
            for end in range(min(len(piece), _CONTEXT) if held else 0):
                left = (held[-_CONTEXT:] + piece[:end])[-_CONTEXT:]
                alone, joined = self._ids([left, left + piece[end : end + _CONTEXT]])
                if joined[: len(alone)] == alone:
                    yield held + piece[:end]
                    held, piece = "", piece[end:]
                    break
            held += piece
        if held:
            yield held

    def encode_pieces(self, pieces: Sequence[str], before: str = "") -> np.ndarray:
        """The ids of consecutive pieces from `recut` that follow `before`, with no start tokens.

        Some tokenizers add a space to a text's start, so each piece is encoded behind the end of
        the one before, whose tokens are then dropped.
        """
        if self.definition == _byte_definition():
            return np.frombuffer("".join(pieces).encode(), np.uint8)
        leads = [text[-_CONTEXT:] for text in (before, *pieces[:-1])]
        joined = self._ids([lead + piece for lead, piece in zip(leads, pieces, strict=True)])
        pairs = zip(self._ids(leads), joined, strict=True)
        return np.concatenate([np.array(ids[len(lead) :], np.uint32) for lead, ids in pairs])

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return [one.ids for one in self._inner.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        """Bytes that are no character become U+FFFD."""
        return str(self._inner.decode(list(ids), skip_special_tokens=False))

    def stream(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids` as they come, holding back whatever a later token could change.

        Some tokenizers spell a token differently at the start of a text, so each is decoded behind
        those before it, beginning with the prompt, `after`.
        """
        context, pending, shown = list(after), [], 0
        for token in ids:
            pending.append(token)
            name = self._inner.id_to_token(token)
            # Byte fallback decodes a run of bytes as one: a bad byte turns all of it into U+FFFD.
            if name is None or _FALLBACK_BYTE.fullmatch(name):
                continue
            text = self._behind(context, pending)
            known = text.removesuffix("\ufffd")  # which may be a character's beginning
            if known[shown:]:
                yield known[shown:]
                shown = len(known)
            if known == text:
                context, pending, shown = pending, [], 0
        if rest := self._behind(context, pending)[shown:]:
            yield rest

    def _behind(self, context: list[int], ids: list[int]) -> str:
        """What `ids` add to the text of `context`, or their own text if they would spoil that."""
        head, text = self.decode(context), self.decode(context + ids)
        return text[len(head) :] if text.startswith(head) else self.decode(ids)


def byte_tokenizer() -> Tokenizer:
    """One token per byte of UTF-8, whose id is the byte's value."""
    return Tokenizer(_byte_definition())


def train_bpe(corpus: Corpus, size: int) -> Tokenizer:
    """Byte-level BPE of at most `size` tokens, from up to 32 MiB spread over the corpus."""
    every = -(-corpus.size // _BPE_SAMPLE_BYTES) or 1
    inner = _byte_level(models.BPE())
    inner.train_from_iterator(
        (piece for number, piece in enumerate(corpus.pieces()) if number % every == 0),
        trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        ),
    )
    return Tokenizer(inner.to_str())


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    return inner


@functools.cache
def _byte_definition() -> str:
    # ByteLevel writes a visible byte as itself, and the others, in order, as U+0100 onwards.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    visible = {letter: ord(letter) for letter in alphabet if ord(letter) < 256}
    hidden = (byte for byte in range(256) if chr(byte) not in visible)
    vocabulary = visible | dict(zip(alphabet[len(visible) :], hidden, strict=True))
    return str(_byte_level(models.BPE(vocabulary, [])).to_str())
