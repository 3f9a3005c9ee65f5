import csv
import gzip
import io
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pullback import InputError
from pullback.data.files import data_hash
from pullback.data.tables import table as table_module
from pullback.data.tables.labels import label_notes
from pullback.data.tables.table import describe_columns, read_table
from pullback.runs.model_source import DataConfig, ModelConfig, bind_model

CLEAN = 'group,x,y\n"Köln, Süd",1.5,-2\nNA,0.25,1000\n007,3,4e-1\n'
SEMICOLON = "group;x;y\nKöln, Süd;1,5;-2\nNA;0,25;1.000\n007;3;4e-1\n"
SAME = {
    "clean": CLEAN.encode(),
    "semicolon": SEMICOLON.encode(),
    "tab": "group\tx\ty\nKöln, Süd\t1.5\t-2\nNA\t0.25\t1000\n007\t3\t4e-1".encode(),
    "separator hint": f"sep=;\n{SEMICOLON}".encode(),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "gzip": gzip.compress(CLEAN.encode()),
    "title": f"Survey, 2024\n\n{CLEAN}".encode(),
    "padded title": f"Survey;;\nExported:;today;\n;;\n{SEMICOLON}".encode(),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n").encode(),
    "header case": CLEAN.replace("group,x,y", " Group , X,Y ").encode(),
    "order and row names": ',y,x,group\n0,-2,1.5,"Köln, Süd"\n1,1000,.25,NA\n2,.4,3,007'.encode(),
    "trailing separators": CLEAN.replace("\n", ",\n").encode(),
    "spaces": CLEAN.replace(",1", " , 1").replace("NA", " NA ").encode(),
    "typeset numbers": CLEAN.replace("-2", "−2").replace("1000", '"1,000"').encode(),
    "decomposed accents": CLEAN.replace("ö", "o\u0308").encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / "t.csv")

    return read


@pytest.mark.parametrize("name", SAME)
def test_an_ordinary_file_reads_like_a_clean_one(read, name):
    frame = read(SAME[name]).select(["group", "x", "y"], labels=["group"])
    expected = {"group": ["Köln, Süd", "NA", "007"], "x": [1.5, 0.25, 3], "y": [-2, 1000, 0.4]}
    assert frame.to_dict("list") == expected


def test_labels_keep_their_spelling_and_sort_naturally(read):
    frame = read("g\ng10\n10\n7\n007\ng2\n").select(["g"], labels=["g"])
    assert list(frame["g"].cat.categories) == ["007", "7", "10", "g2", "g10"]
    assert read("g\n2.0\n10.0\n").select([], labels=["g"])["g"].tolist() == ["2", "10"]


@pytest.mark.parametrize("slip", ["st paul", "St Paul.", "St  Paul", "Ｓt Paul"])
def test_labels_that_look_alike_stay_apart_and_are_pointed_out(read, slip):
    levels = read(f"g\nSt Paul\n{slip}\nAnoka\n").select([], labels=["g"])["g"].cat.categories
    [note] = label_notes("g", levels)
    assert len(levels) == 3 and repr(slip) in note and "'St Paul'" in note
    assert not label_notes("g", ["7", "007", "Na", "St Paul"])


@pytest.mark.parametrize("last", ["", "NA", "n/a", "nan", "−3", "1 000", "TRUE", "-.5E+2"])
def test_a_long_column_reads_its_last_cell_as_a_short_one_does(read, last):
    short, long = (read("g,x\n" + f"a,{x}\n" * n + f"b,{last}") for x, n in ((1, 1), (0.5, 2500)))
    assert long.select(["x"])["x"].tolist()[2500:] == short.select(["x"])["x"].tolist()[1:]


def test_only_used_columns_drop_rows(read):
    table = read("g,x,answer,note\na,1,yes,\nb,NA,no,n\n,3,no,n\nc,4,NA,n\nd,nan,no,\ne,6,none,")
    frame = table.select(["x", "answer"], labels=["g"])
    assert (len(table), frame.index.tolist()) == (6, [0, 5])
    assert list(frame["g"].cat.categories) == ["a", "e"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Title\n\nx,y\n1,2\n\n3,oops\n", "t.csv, line 6: 'oops' in column 'y' is not a number"),
        ('x,y\n"a\nb",2\n3,<5\n4,<5\n5,<5\n', "line 4: '<5'"),
        ("x,y\n1,0.5\n2,1_2\n", "line 3: '1_2'"),
        ("x,y\n1,5%\n2,6%\n", "line 2: '5%'"),
        ('x,y\n1,"1,234"\n', "line 2: '1,234'.*decimal comma"),
        ("x;y\n1;1,5\n2;2,5\n3;2.5\n", "line 4: '2.5'"),
        ("x,y\n1,01/02/2024\n2,03/04/2024\n", "line 2: '01/02/2024'.*day or its month first"),
        ("x,y\n1,13/02/2024\n2,02/13/2024\n", "line 3: '02/13/2024'.*not a date"),
        ("x,y\n1,2024-02-01\n2,2024-02-30\n", "line 3: '2024-02-30'.*not a date"),
        ("x,y\n1,2024-02-01\n2,2024-02-02\n3,soon\n", "line 4: 'soon'.*not a date"),
        ("x,y\n1,inf\n", "line 2.*infinite"),
        ("x,y\n1,2\n3,4\n5,6,7\n", "line 4: 3 cells under a header of 2"),
        ("x,y\n1,2\n3,4\n5", "line 4: 1 cell under"),
        ('x,y\n1,2\n3,"4\n5,6\n', "line 3: a quote is never closed"),
        ("x,yy\n1,2\n", "no column 'y'. Did you mean 'yy'"),
        ("x,y,y\n1,2,3\n", "2 columns named 'y'"),
        ("x,y\n1,\n2,\n", "no complete row; column 'y'"),
        ("1,2\n3,4\n", "expected a header"),
        ("x,y\n", "no rows"),
        ("\n", "is empty"),
        ("<!DOCTYPE html><p>Not found", "web page"),
        (b"PK\x03\x04rest", "Excel"),
        (b"x,y\n1,2\n\x00\x01\x02", "not text"),
        (b"x,y\n" + b"1,2\n" * 50 + b"\0", "NUL"),
        (gzip.compress(CLEAN.encode())[:-9], "damaged gzip"),
    ],
)
def test_a_broken_file_is_named_with_its_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content).select(["y"])


def test_the_size_limit_applies_after_decompression(read, monkeypatch):
    monkeypatch.setattr(table_module, "MOST_BYTES", 1 << 20)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(gzip.compress(b"x,y\n" + b"1,2\n" * 300_000))


def test_the_limits_on_columns_and_on_a_cell(read):
    with pytest.raises(InputError, match="100,001 columns; the limit is 100,000"):
        read("x," * 100_000 + "y\n" + "1," * 100_000 + "2\n")
    with pytest.raises(InputError, match=r"line 3: .*over 128 KiB"):
        read("x,y\n1,2\n3," + "a" * 140_000)


def test_a_dataframe_follows_the_same_rules():
    source = pd.DataFrame(
        {
            "id": [1.0, np.nan, 10.0, 2.0],
            "flag": [True, False, True, False],
            "dose": pd.Categorical(["low", "low", "high", "low"], ["low", "mid", "high"]),
            "text": ["1", "2", "x", "4"],
        },
        index=list("abcd"),
    )
    frame = read_table(source).select(["flag", "dose"], labels=["id"])
    assert (frame["id"].tolist(), frame["flag"].tolist()) == (["1", "10", "2"], [1, 1, 0])
    assert list(frame["dose"].cat.categories) == ["low", "high"]
    with pytest.raises(InputError, match="row c: 'x'"):
        read_table(source).select(["text"])


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.tuples(
            st.text('ab1 ,;"\t\n|é', min_size=1).map(str.strip).filter(bool),
            st.floats(allow_nan=False, allow_infinity=False),
        ),
        min_size=1,
    ),
    st.sampled_from(",;\t"),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("g", "x"), *rows])
    path = tmp_path_factory.getbasetemp() / "property.csv"
    path.write_bytes(text.getvalue().encode())
    frame = read_table(path).select(["g", "x"], labels=["g"])
    assert list(frame.itertuples(index=False, name=None)) == rows


def guesses(table, *columns):
    table.select(columns)
    return " ".join(table.guesses)


@pytest.mark.parametrize("name", ["clean", "tab", "utf-8-sig", "utf-16", "gzip", "blank rows"])
def test_a_file_that_leaves_no_doubt_has_no_guesses(read, name):
    assert not guesses(read(SAME[name]), "x", "y")


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (SAME["cp1252"], "as Windows-1252"),
        (SAME["title"], "Took line 3 of"),
        ("x;y\n1,5;1.234\n2,5;2.500\n", "'1.234' is read as 1234:"),
        ("x;y\n1;1.234\n2;2.500\n", "'1.234' is read as 1.234:"),
        ("x;y\n1;1,234\n2;2,500\n", "'1,234' is read as 1.234:"),
        ('x,y,n\n1,2,"big\n3,4,ok\n5,6,"late" again\n7,8,ok\n', "lines 2 to 4 are read as one row"),
        ('n,x,y\rok,0,0\r"big,1,2\r5 ft",3,4\r', "lines 3 to 4 are read as one row"),
    ],
)
def test_a_guess_that_could_change_a_result_is_reported(read, content, said):
    assert said in guesses(read(content), "y")


def test_a_comment_of_two_lines_and_three_decimals_are_no_guess(read):
    assert not guesses(read('x,y,n\n1,1.234,"one,\ntwo"\n3,2.345,ok\n'), "y")


@pytest.mark.parametrize(
    ("kind", "forms"),
    [
        ("dates", ["2024-0{}", "Jan 202{}", "0{}:30", "2024-Q{}"]),
        ("amounts", ["₹{}", "R$ {}", "{} kg", "{}.5mg", "CHF {}", "<{}", "-{}°C"]),
        (None, ["g{}", "site {}", "S-0{}", "marsh{}"]),
    ],
)
def test_dates_and_amounts_that_become_labels_are_pointed_out(read, kind, forms):
    for form in forms:
        table = read("x;y\n" + "".join(f"{form.format(n)};0\n" for n in range(1, 5)))
        table.select([], labels=["x"])
        assert not table.guesses
        said = guesses(table, "x")
        assert f"looks like {kind}" in said if kind else not said, form


@pytest.mark.parametrize(
    "odd",
    ["nan", "#N/A", "NULL", "<NA>", "\\N", "None", "?", "missing", "1.0", "1\u200b", "\ufeff2"],
)
def test_a_group_that_may_be_none_is_pointed_out(odd):
    [note] = label_notes("g", ["0", "1", "2", "3", odd])
    assert odd in note or repr(odd) in note


def test_markers_among_names_are_pointed_out_but_answers_are_not():
    assert "named NULL and one named -;" in label_notes("g", ["a", "b", "NULL", "-"])[0]
    assert not label_notes("g", ["none", "some", "all", "Na", "K"])


def test_columns_are_described_by_type_and_range_or_levels(read):
    table = read("g,x,n\n" + "".join(f"g{n},{n / 4},{n * 10**6}\n" for n in range(1, 12)))
    assert describe_columns(table.select(["g", "x", "n"]).items()) == [
        {"column": "g", "type": "labels", "values": "11 levels: g1, g2, g3, ..., g11"},
        {"column": "x", "type": "number", "values": "0.25 to 2.75"},
        {"column": "n", "type": "integer", "values": "1000000 to 11000000"},
    ]


FRAME = pd.DataFrame({"g": ["NA", "007", "Köln"], "x": [1.234, np.nan, 2.5], "n": ["1,5"] * 3})


def test_a_workbook_reads_like_its_csv_and_names_its_own_rows(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        FRAME.assign(y=[1, 2, "<5"]).to_excel(book, sheet_name="Data", index=False, startrow=2)
        book.sheets["Data"]["A1"] = "Survey"
        FRAME.to_excel(book, sheet_name="Old")
    table = read_table(path)
    frame = table.select(["x"], labels=["g"])
    assert frame.to_dict("list") == {"x": [1.234, 2.5], "g": ["NA", "Köln"]}
    assert "Took row 3" in table.guesses[0] and "sheet 'Data', the first of 2" in table.guesses[1]
    with pytest.raises(InputError, match=r"t\.xlsx, row 6: '<5'"):
        table.select(["y"])


def test_a_sheet_is_chosen_by_name_or_position(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, sheet_name="Old")
        FRAME.assign(x=7).to_excel(book, sheet_name="Week #2")
    for sheet in ("Week #2", "week #2", "2"):
        table = read_table(f"{path}#{sheet}")
        assert table.select(["x"])["x"].tolist() == [7] * 3 and not table.guesses
    with pytest.raises(InputError, match=r"no sheet 'Olde'\. Did you mean 'Old'"):
        read_table(f"{path}#Olde")
    before = data_hash([f"{path}#Old"])
    FRAME.assign(x=8).to_excel(path, sheet_name="Old")
    assert data_hash([f"{path}#Old"]) != before


BODY = "site,dose,y\nA,1,10.5\nB,4,12\nA,2,9\nB,8,14.5\nA,6,11\nB,3,13\n"


@pytest.mark.parametrize(
    "closing",
    [
        "Total,24,70\n",
        "Grand total:,24,70\n,,\nSource: lab book,,\n",
        "Total (n = 6),,68\n",
        "Mean,4,11.67\nSD,2.6,1.9\nQ1,2,10\n",
        "n,6,6\nMin,1,9\nAverage,4.0,11.7\nStd. Dev.,2.61,1.94\n",
        ",Total,70\n",
        "Std Dev,2.608,1.941\n",
        ",24,70\n",
        "Overall,,70\n",
        "World,24,70\n",
        ",,70\n",
        "All,4.4,12.1\n",
        "Grand Total,8,14.5\n",
        ",4,11.667\n,2.608,1.941\n",
    ],
)
@pytest.mark.parametrize("as_frame", [False, True])
def test_closing_summaries_are_no_data(read, closing, as_frame):
    table = (
        read_table(pd.read_csv(io.StringIO(BODY + closing))) if as_frame else read(BODY + closing)
    )
    assert table.select(["dose", "y"])["y"].tolist() == [10.5, 12, 9, 14.5, 11, 13]
    assert "as a summary" in table.guesses[0] and not table.dropped_notes(6)


@pytest.mark.parametrize("kind", ["float32", "Float32", "category"])
def test_narrow_floats_are_the_decimals_that_they_show(kind):
    typed = [0.3, -1e-7, 0.0, 1234.567, 2.0**30, 3e10]
    table = read_table(pd.DataFrame({"x": np.float32(typed)}).astype(kind))
    assert table.numbers("x").tolist() == typed
    assert table.select([], labels=["x"])["x"][0] == "0.3"


def test_subtotals_and_a_total_in_the_index_are_no_data(read):
    table = read("g,y\nA,1\nA,2\nA Total,3\nB,4\nB,5\nB Total,9\nGrand Total,12\n")
    assert table.select(["y"])["y"].tolist() == [1, 2, 4, 5]
    frame = pd.DataFrame({"y": [1, 2, 4]})
    frame.loc["Total"] = frame.sum()
    assert read_table(frame).select(["y"])["y"].tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    "ends", [("Total,7\n", "Total,18\nNote,\n"), ("Mean,2.33\nSD,1.53\n", "Mean,6\nSD,2.65\n")]
)
def test_the_summaries_of_each_block_are_no_data(read, ends):
    table = read("g,y\nA,1\nA,2\nA,4\n{}B,4\nB,5\nB,9\n{}".format(*ends))
    assert table.select(["y"])["y"].tolist() == [1, 2, 4, 4, 5, 9]


@pytest.mark.parametrize(
    "rows",
    [
        "Total,1,25 A,1,1 B,1,2 C,1,4 D,1,4 E,1,5 F,1,9",
        "A,1,1 B,1,2 C,1,4 Total,1,25 U,1,4 V,1,5 W,1,9",
        "World,6,25 A,1,1 B,1,2 C,1,4 D,1,4 E,1,5 F,1,9",
        "All,,25 Total,2023,7 A,2023,1 B,2023,2 C,2023,4 Total,2024,18 A,2024,4 B,2024,5 C,2024,9",
        "A,2023,1 B,2023,2 C,2023,4 Total,2023,7 A,2024,4 B,2024,5 C,2024,9 Total,2024,18",
    ],
)
def test_totals_are_no_data_wherever_they_stand(read, rows):
    table = read("g,x,y\n" + rows.replace(" ", "\n"))
    assert table.select(["y"])["y"].tolist() == [1, 2, 4, 4, 5, 9]


@pytest.mark.parametrize("order", ["year", "sex"])
def test_the_margins_of_a_long_table_are_no_data(read, order):
    cases = pd.DataFrame({"year": [2022, 2023, 2024] * 2, "sex": [*"fffmmm"]})
    cases["n"] = [3, 8, 5, 9, 4, 11]
    wide = cases.pivot_table("n", "year", "sex", "sum", margins=True)
    long = wide.reset_index().melt("year", value_name="n").astype(str).sort_values(order)
    for rows in (long, long[long.year != "All"]):
        assert read(rows.to_csv(index=False)).select(["n"])["n"].sum() == cases.n.sum()
    means = cases.pivot_table("n", ["year", "sex"], margins=True)
    assert len(read_table(means).select(["n"])) == 6
    design = cases.assign(sex=[*"ab", "Both"] * 2, year=[1, 1, 1, 2, 2, 2], drugs=[1, 1, 2] * 2)
    assert len(read_table(design.sort_values(order)).select(["n"])) == 6


def test_sums_beside_a_rate_are_no_data(read):
    rows = "a,510,5,9.8 b,322,4,12.4 c,407,2,4.9 d,615,7,11.4 e,280,3,10.7 Nation,2134,21,9.8"
    assert read("state,people,k,rate\n" + rows.replace(" ", "\n")).select(["k"])["k"].sum() == 21


@pytest.mark.parametrize(("form", "step"), [("%y-%m-%d", "7D"), ("%m.%d.%Y", "MS")])
def test_dates_that_are_likelier_in_another_order_are_refused(read, form, step):
    dates = pd.date_range("2023-01-01", periods=24, freq=step).strftime(form)
    with pytest.raises(InputError, match="Write dates as 2024-12-31"):
        read(pd.DataFrame({"day": dates, "y": 0.5}).to_csv()).select(["day"])


def test_a_rating_of_average_is_data_even_in_an_average_year():
    ratings, years = ["Poor", "Good", "Average"] * 4, [2015, 2017, 2019, 2021] * 3
    table = read_table(pd.DataFrame({"rating": ratings, "year": [*years[:-1], 2018]}))
    assert len(table.select(["year"])) == 12 and not table.guesses


@pytest.mark.parametrize(
    "last", ["SD,5,12", "Max,8,14.5", "Total,5,12", ",4,11.667", "N,6,12", "All,4,16", "C,24,12"]
)
def test_a_row_that_only_resembles_a_summary_is_data(read, last):
    table = read(BODY + last)
    assert len(table.select(["dose", "y"])) == 7
    assert bool(table.guesses) == last.startswith(("Total", "All"))


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d/%m/%y", "%m/%d/%Y", "%d-%b-%y", "%B %d, %Y", None],
)
def test_dates_are_days_since_1970(read, form):
    dates = pd.Series(pd.to_datetime(["1970-01-02", None, "2024-02-29"]))
    frame = pd.DataFrame({"day": dates.dt.strftime(form) if form else dates, "y": 0.5})
    table = read(frame.to_csv()) if form else read_table(frame)
    assert table.select(["day"])["day"].tolist() == [1, 19782]


def test_times_of_day_and_durations_are_parts_of_a_day():
    texts = ["1970-01-02 06:00:00", "1970-01-02T14:00+02:00", "1/13/1970 6:00 PM"]
    frame = pd.DataFrame({"at": texts, "took": pd.to_timedelta([6, 12, 48], unit="h")})
    found = read_table(frame).select(["at", "took"]).to_dict("list")
    assert found == {"at": [1.25, 1.5, 12.75], "took": [0.25, 0.5, 2]}


def test_parquet_keeps_a_named_index_as_a_column(tmp_path):
    FRAME.set_index("g").to_parquet(path := tmp_path / "t.parquet")
    frame = read_table(path).select(["x"], labels=["g"])
    assert frame.to_dict("list") == {"x": [1.234, 2.5], "g": ["NA", "Köln"]}


def test_a_column_of_lists_is_refused_only_if_used(tmp_path):
    FRAME.assign(tags=[[1], [], [2, 3]]).to_parquet(path := tmp_path / "t.parquet")
    assert len(read_table(path).select(["x"])) == 2
    with pytest.raises(InputError, match="'tags' holds lists"):
        read_table(path).select(["tags"])


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet"])
def test_a_damaged_workbook_or_parquet_file_is_named(tmp_path, name):
    (tmp_path / name).write_bytes(b"PK\x03\x04rest")
    with pytest.raises(InputError, match=f"cannot read .*{name}"):
        read_table(tmp_path / name)


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    FRAME.to_excel(tmp_path / "t.xlsx")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match=r"pullback\[tables\]"):
        read_table(tmp_path / "t.xlsx")


def test_a_model_bound_to_a_table_says_what_it_read_and_guessed(tmp_path, capsys):
    (tmp_path / "m.py").write_text("def model(day, y): pass")
    rows = "".join(f"2024-01-0{n},{n / 2}\n" for n in range(1, 4))
    (tmp_path / "t.csv").write_text(f"Survey\nday,y\n{rows}")
    bound = bind_model(ModelConfig(source=tmp_path / "m.py"), DataConfig(path=tmp_path / "t.csv"))
    assert "Took line 2" in bound.notes[0] and "day looks like dates" in bound.notes[1]
    assert "y (number): 0.5 to 1.5" in capsys.readouterr().err


def test_labels_in_place_of_numbers_point_to_a_family(read):
    with pytest.raises(InputError, match=r"line 2: 'sick'.*family bernoulli"):
        read("x,y\n1,sick\n2,well\n").numbers("y")
