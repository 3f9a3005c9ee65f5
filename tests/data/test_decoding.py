import random
from pathlib import Path

import pytest

from pullback import InputError
from pullback.data.decoding import decode

WESTERN = ["Köln", "é", "€", "São", "Åland", "’", "“x”", "–", "µg", "°C", "½", "ß"]
OTHER = ["東京", "Москва", "Łódź", "😀", "\u200b", "\ufffd", "−2", "नमस्ते"]


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_tables_and_configs_come_back_and_only_a_guess_is_reported(encoding):
    rng = random.Random(0)
    for _ in range(100):
        words = rng.sample(WESTERN if encoding == "cp1252" else WESTERN + OTHER, rng.randint(1, 3))
        rows = [f"{rng.choice(words)},{rng.random():.3f}\n" for _ in range(rng.choice([1, 9, 400]))]
        for text in ("g,x\n" + "".join(rows), f'name = "{" ".join(words)}"\n'):
            decoded = decode(text.encode(encoding), Path("t"))
            assert decoded.text == text
            assert bool(decoded.notes) == (encoding in ("utf-16-le", "utf-16-be", "cp1252"))


@pytest.mark.parametrize("raw", [b"x,y\n1,\x81\n", b"x,y\n1,2\n\0\1", b"x,y\n1,2\n\0"])
def test_what_is_no_text_is_not_taken_for_utf_16(raw):
    with pytest.raises(InputError, match="t is not"):
        decode(raw, Path("t"))
