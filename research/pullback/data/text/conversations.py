"""Conversations as a file of token ids, and as windows whose loss is on the assistant's turns."""

import itertools
from collections.abc import Iterator

import numpy as np

from pullback.data.text.chat import ChatTemplate, Conversation
from pullback.data.text.corpus import Corpus
from pullback.data.text.tokenizer import Tokenizer
from pullback.data.text.tokens import CachedIds
from pullback.display.progress import progress
from pullback.errors import InputError

# Each stored number is a token's id above these bits.
_REPLY, _STARTS_TEXT, _STARTS_CONVERSATION, _FLAG_BITS = 1, 2, 4, 3
_AT_ONCE = 256
_SCANNED = 1 << 20


class ConversationFile:
    """The texts that a chat template makes of a corpus. Its length is in conversations."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        recipe = f"{tokenizer.definition}{template!r}"
        self._stored = stored = CachedIds(
            corpus, recipe, np.dtype(np.uint32), lambda: _encoded(corpus, tokenizer, template)
        )
        edges = itertools.pairwise([*range(0, len(stored), _SCANNED), len(stored)])
        scans = (np.arange(*edge) for edge in edges)
        starts = np.concatenate([scan[stored.read(scan) & _STARTS_TEXT > 0] for scan in scans])
        self._bounds = np.append(starts, len(stored))
        firsts = np.flatnonzero(stored.read(starts) & _STARTS_CONVERSATION)
        self._first_texts = np.append(firsts, len(starts))

    def __len__(self) -> int:
        return len(self._first_texts) - 1

    @property
    def longest(self) -> int:
        """The most tokens in a text."""
        return int(np.diff(self._bounds).max())

    def windows(self, first: int, last: int, length: int, most: int | None = None) -> "ChatWindows":
        """Windows of the conversations from `first` up to `last`, or `most` evenly spaced ones.

        A text longer than `length` is cut from its end, so that its last reply keeps the most
        context. A window without any of a reply is left out.
        """
        bounds = self._bounds[self._first_texts[first] : self._first_texts[last] + 1]
        rows = []
        for start, end in itertools.pairwise(bounds.tolist()):
            replies = self._stored.read(np.arange(start, end)) & _REPLY
            for stop in range(end - start, 1, -length):
                begin = max(0, stop - length - 1)
                if count := int(replies[begin + 1 : stop].sum()):
                    rows.append((start + begin, start + stop, count))
        if most and len(rows) > most:
            rows = [rows[at * len(rows) // most] for at in range(most)]
        cut = int((np.diff(bounds) > length + 1).sum())
        return ChatWindows(self._stored, np.array(rows, np.int64).reshape(-1, 3), length, cut)

    def split(
        self, length: int, validation: float, most_validation_tokens: int
    ) -> tuple["ChatWindows", "ChatWindows | None"]:
        """Training windows, and those of the last `validation` of the conversations."""
        cut, most = self.validation_start(validation), -(-most_validation_tokens // length)
        held_out = self.windows(cut, len(self), length, most)
        return self.windows(0, cut, length), held_out if len(held_out) else None

    def validation_start(self, validation: float) -> int:
        return max(1, int(len(self) * (1 - validation)))


class ChatWindows:
    """A data set in which no row mixes conversations. `rows` has a start, an end and a count.

    A row's loss is the mean of its tokens' losses times their "weights". The mean over the rows of
    a training batch, or over a whole pass of evaluation, is then the mean over the replies' tokens.

    Attributes:
        targets: The tokens of replies.
        tokens: All the tokens but padding.
        cut: The texts that were too long for one window.
    """

    loads_whole_batches = True  # a training row's weights depend on the other rows' replies

    def __init__(self, stored: CachedIds, rows: np.ndarray, length: int, cut: int) -> None:
        self._stored, self._rows, self._length, self.cut = stored, rows, length, cut
        self.targets, self.tokens = int(rows[:, 2].sum()), int((rows[:, 1] - rows[:, 0] - 1).sum())

    def __len__(self) -> int:
        return len(self._rows)

    def load(self, indices: np.ndarray, seed: int | None) -> dict[str, np.ndarray]:
        starts, ends, counts = self._rows[indices].T[..., None]
        positions = starts + np.arange(self._length + 1)
        stored = self._stored.read(np.minimum(positions, ends - 1))
        counted = ((stored & _REPLY > 0) & (positions < ends))[:, 1:]
        usual = self.targets / len(self) if seed is None else counts.mean()
        weights = counted * np.float32(self._length / usual)
        return {"tokens": stored >> _FLAG_BITS, "weights": weights}

    def notes(self) -> list[str]:
        """What a user should know of the window's length."""
        notes, filled = [], self.tokens / (len(self) * self._length)
        if self.cut:
            notes.append(
                f"{self.cut:,} conversation(s) are longer than the window of {self._length:,} "
                "tokens, and are cut into parts that do not see each other. Raise model.block_size."
            )
        elif filled < 0.25:
            notes.append(f"{1 - filled:.0%} of each window is padding. Lower model.block_size.")
        return notes


def _batches(corpus: Corpus) -> Iterator[list[Conversation]]:
    conversations, done = (each for each in corpus.records() if isinstance(each, Conversation)), 0
    with progress("tokenizing", corpus.count) as bar:
        while batch := list(itertools.islice(conversations, _AT_ONCE)):
            yield batch
            bar.update(done := done + len(batch))


def _encoded(corpus: Corpus, tokenizer: Tokenizer, template: ChatTemplate) -> Iterator[np.ndarray]:
    for batch in _batches(corpus):
        examples = [
            (each, number, example)
            for each in batch
            for number, example in enumerate(template.examples(each))
        ]
        encoded = tokenizer.encode_with_ends([example.text for *_, example in examples])
        for (conversation, number, example), (ids, ends) in zip(examples, encoded, strict=True):
            # By its end, a token that joins a prompt's last space to a reply belongs to the reply.
            replies = np.any([(ends > start) & (ends <= end) for start, end in example.spans], 0)
            if not replies[1:].any():
                raise InputError(
                    f"the model's chat template writes no reply for {conversation.where}"
                )
            stored = ids << _FLAG_BITS | replies
            stored[0] |= _STARTS_TEXT | (0 if number else _STARTS_CONVERSATION)
            yield stored
