import gzip
import json

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

from pullback.data.text.corpus import read_corpus
from pullback.data.text.tokenizer import Tokenizer, byte_tokenizer, train_bpe
from pullback.data.text.tokens import TokenFile, split_windows
from pullback.errors import InputError

TEXT = "Un café, s’il vous plaît.\nNaïve “quotes” cost €3.\n\n" * 3000
FOREIGN = "नमस्ते 世界 👩‍👩‍👧 שלום \ufffd\x00 é\u0301"


@pytest.fixture
def corpus_of(tmp_path, monkeypatch):
    monkeypatch.setenv("PULLBACK_CACHE", str(tmp_path / "cache"))

    def write(content):
        (tmp_path / "text").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_corpus(tmp_path / "text")

    return write


@pytest.fixture(scope="module")
def bpe():
    return train_bpe(read_corpus(None), 400)


@pytest.mark.parametrize(
    "raw",
    [
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        *(TEXT.replace("\n", end).encode() for end in ("\r\n", "\r")),
        gzip.compress(TEXT.encode()),
    ],
    ids=range(8),
)
def test_every_way_to_save_a_text_gives_the_same_text(corpus_of, raw):
    digest = corpus_of(TEXT).digest
    corpus = corpus_of(raw)
    assert ("".join(corpus.pieces()), corpus.digest) == (TEXT, digest)


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (TEXT.encode() + b"\xff", r"text, line 9,001: byte 0xff is not valid UTF-8"),
        (gzip.compress(TEXT.encode())[:-20], "damaged gzip"),
        (b"%PDF-1.7 ...", "not text"),
        (bytes(range(256)), "not text"),
    ],
    ids=range(4),
)
def test_what_is_not_text_is_refused(corpus_of, raw, message):
    with pytest.raises(InputError, match=message):
        corpus_of(raw)


def test_a_folder_is_its_text_files_in_order(tmp_path):
    files = {"b.txt": b"two", "a/z.md": b"one", "c": "trés\n".encode("utf-16"), "empty": b""}
    for name, raw in (
        files | {".git/x": b"no", ".hidden": b"no", "pic": b"\0\1\2\3\4" * 9}
    ).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(raw)
    corpus = read_corpus(tmp_path)
    assert "".join(corpus.pieces()) == "one\ntwo\ntrés\n"
    assert corpus.skipped == (tmp_path / "pic",)


def test_any_script_survives_whatever_the_corpus_held(bpe):
    assert byte_tokenizer().encode(FOREIGN) == list(FOREIGN.encode())
    for tokenizer in (byte_tokenizer(), bpe, Tokenizer(bpe.definition)):
        assert tokenizer.decode(tokenizer.encode(FOREIGN)) == FOREIGN
    with pytest.raises(InputError, match="character 2"):
        bpe.encode("a\udce9")


def test_streamed_text_equals_whole_text_even_for_broken_characters(bpe):
    rng = np.random.default_rng(0)
    for tokenizer in (byte_tokenizer(), bpe):
        valid = tokenizer.encode(FOREIGN)
        assert "".join(tokenizer.stream(valid)) == FOREIGN
        for _ in range(300):
            ids = [t if rng.random() < 0.8 else int(rng.integers(tokenizer.size)) for t in valid]
            ids = ids[rng.integers(9) : rng.integers(9, len(ids))]
            assert "".join(tokenizer.stream(ids, after=valid)) == tokenizer.decode(ids)


def test_a_character_is_streamed_as_soon_as_its_last_byte_comes():
    ids = iter("a世b".encode())
    pieces = byte_tokenizer().stream(ids)
    assert (next(pieces), next(pieces), list(ids)) == ("a", "世", [ord("b")])


def test_tokenizing_in_pieces_equals_tokenizing_at_once(corpus_of, bpe):
    corpus = corpus_of(TEXT)
    tokens = TokenFile(corpus, bpe)
    assert len(list(corpus.pieces())) > 1
    assert tokens.read(np.arange(len(tokens))).tolist() == bpe.encode(TEXT)


@pytest.mark.parametrize("length", [1, 7, 10, 60])
def test_windows_keep_training_and_validation_apart(corpus_of, length):
    tokens = TokenFile(corpus_of(bytes(range(32, 122))), byte_tokenizer())
    training, validation = split_windows(tokens, "text", length, 0.3, 1000)
    for seed in range(length):
        rows = training.load(np.arange(len(training)), seed)["tokens"] - 32
        assert (np.diff(rows) == 1).all() and rows.shape[1] == length + 1 and rows.max() < 62
    batch = validation.load(np.arange(len(validation)), None)
    targets, weights = batch["tokens"][:, 1:] - 32, batch["weights"]
    assert targets[weights > 0].tolist() == list(range(63, 90))
    assert (targets * weights).mean() == pytest.approx(76)


def test_an_empty_or_short_corpus_is_refused_by_name(corpus_of):
    with pytest.raises(InputError, match="text is empty"):
        TokenFile(corpus_of(""), byte_tokenizer())
    with pytest.raises(InputError, match=r"mine\.txt is shorter than one window.*block_size = 8"):
        split_windows(TokenFile(corpus_of("12345678"), byte_tokenizer()), "mine.txt", 8, 0, 10)


def sentencepiece(kind):
    """Llama 2's pipeline in its older and newer forms, where tokens may span words."""
    inner = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    if kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    trainer = trainers.BpeTrainer(vocab_size=60, show_progress=False)
    inner.train_from_iterator(["Un café, s’il vous plaît.\nNaïve cost"] * 2, trainer)
    definition = json.loads(inner.to_str())
    vocabulary = definition["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    inner = tokenizers.Tokenizer.from_str(json.dumps(definition))
    spaces, strip = decoders.Replace("▁", " "), decoders.Strip(" ", 1, 0)
    inner.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), strip])
    return Tokenizer(inner.to_str())


@pytest.mark.parametrize("prompt", ["", "Un", "Un 狐"])
def test_streamed_byte_fallback_equals_the_tokenizers_own_decoding(prompt):
    tokenizer, rng = sentencepiece("prepend"), np.random.default_rng(0)
    after, valid = tokenizer.encode(prompt), tokenizer.encode(f"狐貉 café {FOREIGN}")
    assert prompt + "".join(tokenizer.stream(valid, after)) == tokenizer.decode(after + valid)
    for _ in range(300):
        ids = [t if rng.random() < 0.9 else int(rng.integers(tokenizer.size)) for t in valid]
        ids = ids[rng.integers(9) : rng.integers(9, len(ids))]
        whole = tokenizer.decode(after + ids)
        expected = whole[len(prompt) :] if whole.startswith(prompt) else tokenizer.decode(ids)
        assert "".join(tokenizer.stream(ids, after)) == expected


@pytest.mark.parametrize("kind", ["prepend", "first", "always"])
@pytest.mark.parametrize("space", [" ", "\n", ""])
def test_no_cut_of_a_corpus_adds_or_splits_a_token(corpus_of, monkeypatch, kind, space):
    monkeypatch.setattr("pullback.data.text.corpus._BLOCK", 404)
    tokenizer, text = sentencepiece(kind), TEXT[:12_000].replace("\n", " ").replace(" ", space)
    tokens = TokenFile(corpus_of(text), tokenizer)
    assert tokens.read(np.arange(len(tokens))).tolist() == tokenizer.encode(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("start", range(3))
def test_a_late_accent_or_a_character_across_blocks_does_not_mislead(corpus_of, encoding, start):
    text = "plain words\n" * 12_000 + "a" * start + "€€€€€€€é\n" * 12_000
    corpus = corpus_of(text.encode(encoding))
    assert "".join(corpus.pieces()) == text
    assert bool(corpus.notes) == (encoding not in ("utf-8", "utf-16"))
