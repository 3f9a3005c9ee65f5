import io
import json
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from pullback.display import progress
from pullback.display.blocks import Code, Fields, Heading, Note, Table
from pullback.display.figures import figure, literal
from pullback.display.records import write_csv
from pullback.display.result import Result

NAME = "=[bold]<b>x</b>[/bold] :smile:"


@dataclass(repr=False)
class Example(Result):
    name: str = NAME

    def blocks(self):
        name = self.name
        table = Table(self.to_frame(), name, {"y": ".1f"}, index=True)
        return [Heading(name), name, Note(name), Code(name), Fields({name: name}), table]

    def to_frame(self):
        columns = {self.name: [self.name, "-1"], "y": [-1.26, np.nan]}
        return pd.DataFrame(columns, index=[self.name, "b"])

    def to_dict(self):
        return {"rows": self.to_frame(), "array": np.array([1, np.inf]), "n": np.int32(3)}


def test_names_stay_text_in_a_terminal_and_in_html(capsys):
    Example().show()
    assert capsys.readouterr().out.count(NAME) == str(Example()).count(NAME) == 10
    assert "<b>" not in Example()._repr_html_()
    assert Example()._repr_html_().count("&lt;b&gt;") == 10
    assert "\x1b" not in str(Example("\x1b[2J"))


def test_a_wide_table_keeps_every_cell():
    assert str(Example("w" * 150)).splitlines()[-2].split() == ["w" * 150, "w" * 150, "-1.3"]


def test_csv_holds_no_control_characters(tmp_path):
    write_csv(pd.DataFrame({"a\x1b": ["b\r=1+1", "two\r\nlines"]}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text("utf-8") == 'a\ufffd\nb\ufffd=1+1\n"two\nlines"\n'


def test_csv_holds_no_formula_and_keeps_numbers(tmp_path):
    Example().to_csv(tmp_path / "t.csv")
    lines = (tmp_path / "t.csv").read_text().splitlines()
    assert lines == [f"index,'{NAME},y", f"'{NAME},'{NAME},-1.26", "b,-1,"]


def test_json_is_strict():
    document = json.loads(Example().to_json())
    assert (document["array"], document["n"]) == ([1, None], 3)
    assert document["rows"][1] == {"index": "b", NAME: "-1", "y": None}


def test_a_label_is_not_read_as_tex():
    plot = figure(2, 2)
    plot.subplots().set_title(literal(r"$\nonsense_$"))
    assert plot._repr_png_().startswith(b"\x89PNG")


def test_progress_redraws_one_line_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress.progress("work", 2) as bar:
        bar.update(1)
        bar.update(2, "loss 0.5")
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1
    assert "█ 2/2 [00:00<00:00] loss 0.5" in err.split("\r")[-1]


def test_a_narrow_terminal_loses_the_bar_and_keeps_the_status(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("COLUMNS", "40")
    with progress.progress("training", 2) as bar:
        bar.update(1, "accuracy 50.0%")
        bar.update(2, "accuracy 97.5%")
    assert capsys.readouterr().err.endswith("\r2/2 [00:00<00:00] accuracy 97.5%\n")


def test_quick_work_leaves_nothing_in_a_log(capsys):
    with progress.progress("work", 2) as bar:
        bar.update(2)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_whole_lines(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with progress.progress("{work}", 3) as bar:
        bar.update(1)
        bar.update(2, "\x1b[2J")
    err = capsys.readouterr().err
    assert "\r" not in err and "\x1b" not in err
    _, first, second = err.splitlines()  # with no delay, the bar is also drawn as it opens
    assert first.startswith("{work} 1/3 [") and "<" not in first
    assert second.startswith("{work} 2/3 [") and "<" in second and "?" not in second


def test_a_log_that_has_begun_gets_the_last_count(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    with progress.progress("work", 2) as bar:
        bar.update(1)
        bar._tqdm.mininterval = 1e9
        bar.update(2)
    assert [line[5:8] for line in capsys.readouterr().err.splitlines()] == ["0/2", "1/2", "2/2"]


@pytest.mark.parametrize("missing", [False, True])
def test_work_goes_on_without_stderr(monkeypatch, missing):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    monkeypatch.setattr(sys, "stdout", stdout := io.StringIO())
    monkeypatch.setattr(sys, "stderr", None if missing else closed)
    with progress.progress("work", 2) as bar:
        bar.update(1)
        progress.notify("a notice")
    assert not stdout.getvalue()
