import random

import pytest

from pullback import InputError
from pullback.data.decoding import read_text

WESTERN = ["Köln", "é", "€", "São", "Åland", "’", "“x”", "–", "µg", "°C", "½", "ß"]
OTHER = ["東京", "Москва", "Łódź", "😀", "\u200b", "\ufffd", "−2"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_tables_and_configs_come_back_and_only_a_guess_is_reported(encoding, tmp_path):
    rng, known = random.Random(0), WESTERN if encoding == "cp1252" else WESTERN + OTHER
    if encoding in ("utf-8", "utf-16"):  # without a BOM, a line of it in UTF-16 is refused
        known = [*known, "नमस्ते"]
    for _ in range(100):
        words = rng.sample(known, rng.randint(1, 3))
        rows = [f"{rng.choice(words)},{rng.random():.3f}\n" for _ in range(rng.choice([1, 9, 400]))]
        for text in ("g,x\n" + "".join(rows), f'name = "{" ".join(words)}"\n'):
            (tmp_path / "t").write_bytes(text.encode(encoding))
            found, notes = read_text(tmp_path / "t", 1 << 20)
            assert found == text
            assert bool(notes) == (encoding in ("utf-16-le", "utf-16-be", "cp1252"))


@pytest.mark.parametrize(
    "start",
    ["BMI,age", "ID3,x", "MZ,DZ", "PAR1,PAR2", "# coding: cp1252", "\x1b[32mok\x1b[0m"],
)
def test_a_text_is_not_taken_for_what_it_starts_like(tmp_path, start):
    for text in (f"{start}\n1,2\n", f"{start}\n−1,Köln\n"):
        (tmp_path / "t").write_bytes(text.encode())
        assert read_text(tmp_path / "t", 1000)[0] == text


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b"x,y\n1,\x81\n", "t, line 2: byte 0x81 is not valid UTF-8"),
        (b"x,y\n1,2\n\0\1", "t is not text"),
        (b"PAR1\x15\0", "t is not text, but application/vnd.apache.parquet"),
    ],
)
def test_what_is_no_text_is_refused(tmp_path, raw, message):
    (tmp_path / "t").write_bytes(raw)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "t", 1000)
