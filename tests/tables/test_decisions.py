"""One set of rules for files and frames, and later tables read by what the first one decided."""

import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from measureflow import InputError, MeasureflowWarning
from measureflow.tables import Spelling, match_labels, read_like, read_table

pytestmark = pytest.mark.filterwarnings("error")
at = pd.Timestamp


def table(cells, **more):
    return pd.DataFrame({"x": cells, **more})


def reread(first, second, **spelling):
    schema = read_table(table(first), spelling=Spelling(**spelling))[1]
    return read_like(table(second), json.loads(json.dumps(schema)))["x"].tolist()


def test_a_table_is_the_same_in_every_container(tmp_path):
    typed = pd.DataFrame(
        {
            "amount": [1.5, np.nan, -3.25, 4],
            "flag": [True, False, True, True],
            "label": ["a", "b", None, "a"],
            "day": pd.to_datetime(["2024-01-31", None, "2024-03-02", "2024-03-03"]),
            "wait": pd.to_timedelta([6, 36, 48, -12], "h"),
        }
    )
    typed.to_csv(tmp_path / "t.csv", index=False)
    typed.to_parquet(tmp_path / "t.parquet")
    typed.to_excel(tmp_path / "t.xlsx", index=False)
    pl.from_pandas(typed).write_parquet(tmp_path / "polars.parquet")
    text = pd.read_csv(tmp_path / "t.csv", dtype=str)
    expected = read_table(typed)[0]
    assert expected["wait"].tolist() == [0.25, 1.5, 2, -0.5]
    assert [dtype.kind for dtype in expected.dtypes] == list("ffOMf")
    for source in (*tmp_path.iterdir(), text, text.astype(object), pl.from_pandas(typed), expected):
        pd.testing.assert_frame_equal(read_table(source)[0], expected)


@pytest.mark.parametrize(
    ("first", "second", "values"),
    [
        (["13/02/2024"], ["01/02/2024"], [at("2024-02-01")]),
        (["02/13/2024"], ["01/02/2024", "20240305"], [at("2024-01-02"), at("2024-03-05")]),
        (["02/13/2024"], ["01.02.2024"], [at("2024-02-01")]),
        (["2.5"], ["4.435"], [4.435]),
        (["2.5"], ["4,5"], [4.5]),
        (["$5"], [7], [7]),
        (["10%"], ["20 %"], [0.2]),
        (["10%", "150%"], [0.2, 1.7], [0.2, 1.7]),
        ([0.1], ["10%"], [0.1]),
        (["2024-01-01"], ["1/31/25"], [at("2025-01-31")]),
        (["a", "b"], [7, 8], ["7", "8"]),
        (pd.to_timedelta([1], "h").as_unit("ns"), pd.to_timedelta([6], "h").as_unit("s"), [0.25]),
        ([at("2024-01-01", tz="Asia/Tokyo")], ["2024-01-02T00:00-03:30"], [at("2024-01-02 03:30")]),
    ],
)
def test_a_later_table_is_read_as_the_first_was(first, second, values):
    assert reread(first, second) == values


@pytest.mark.parametrize(
    ("first", "second", "values", "message"),
    [
        (["2,5"], ["4.435"], [4435], "decimal comma in training"),
        (["13/02/2024"], ["02/13/2024"], [at("2024-02-13")], "can only be mdy"),
        (["2024-01-01"], [at("2024-01-02", tz="Asia/Tokyo")], [at("2024-01-02")], "no time zone"),
        (["2024-01-01T00:00+09:00"], ["2024-01-02 09:00"], [at("2024-01-02")], r"UTC\+09:00"),
        ([at("2024-01-01", tz="Europe/Rome")], ["2024-07-02 2:00"], [at("2024-07-02")], "Rome"),
    ],
)
def test_a_change_of_spelling_is_said(first, second, values, message):
    with pytest.warns(MeasureflowWarning, match=message):
        assert reread(first, second) == values


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (["10%"], ["10"], "training had percentages"),
        (["10%"], [10], "training had percentages"),
        (["10%"], ["0.1"], "training had percentages"),
        (["0.2%", "0.9%"], [0.5], "training had percentages"),
        ([5, 20], ["10%"], "training had plain numbers"),
        (["$5"], ["5 €"], "training had amounts in"),
        (pd.to_timedelta([1], "h"), [3600], "training had durations"),
        ([3600], pd.to_timedelta([1], "h"), "training had plain numbers"),
        (["1960-01-01"], ["15/03/67"], "1967 or 2067.*four digits"),
        (["1960-01-01"], ["15/03/1921", "15 Mar 22"], "1922 or 2022"),
    ],
)
def test_a_value_with_two_readings_is_refused(first, second, message):
    with pytest.raises(InputError, match=message):
        reread(first, second)


def test_a_schema_without_sizes_takes_fractions_for_percentages():
    schema = {"x": {"kind": "number", "unit": "%"}}
    with pytest.warns(MeasureflowWarning, match="held percentages"):
        assert read_like(table([0.1]), schema)["x"][0] == 0.1
    with pytest.raises(InputError, match="training had percentages"):
        read_like(table([10]), schema)


def test_nan_in_an_arrow_column_is_missing():
    cells = pd.arrays.ArrowExtensionArray(pa.array([1, np.nan, None, 2.5]))
    frame = read_table(table(cells, label=cells), categories=["label"])[0]
    assert frame.isna().to_numpy().T.tolist() == [[False, True, True, False]] * 2


def test_only_an_order_that_was_given_or_shown_is_remembered():
    assert reread(["01.02.2024"], ["03.04.2024"], date_order="mdy") == [at("2024-03-04")]
    for first in ("2024-01-31", "01/01/2024"):
        with pytest.raises(InputError, match="could be"):
            reread([first], ["01/02/2024"])


def test_a_file_that_shows_another_decimal_mark_is_believed():
    schema = read_table(table(["2.5"], z=["3.5"]))[1]
    assert read_like(table(["1,234"], z=["3,5"]), schema).iloc[0].tolist() == [1.234, 3.5]


def test_a_file_whose_commas_contradict_training_is_refused(tmp_path):
    (tmp_path / "t.csv").write_text("x,z\n4.435,1\n")
    with pytest.raises(InputError, match=r"could be 4\.435 or 4435"):
        read_like(tmp_path / "t.csv", read_table(table(["2,5"]))[1])


def test_a_typed_frame_remembers_its_spelling():
    frame, schema = read_table(table(["10,5%", "20%"], t=["2024-01-01T00:00+09:00", None]))
    again = read_table(frame.assign(x=[0.1, 0.15]))[0]
    assert read_table(pd.concat([frame[1:], again]))[1] == schema
    pd.testing.assert_frame_equal(read_like(frame, schema), frame)


def test_required_columns_keep_the_callers_spelling_and_masked_cells_are_empty():
    assert list(read_table(table([1, 2], Y=[3, 4]), required=["y"])[0]) == ["x", "y"]
    frame = read_table(np.ma.masked_equal([[1, -99], [2, 5]], -99))[0]
    np.testing.assert_array_equal(frame, [[1, np.nan], [2, 5]])


def test_labels_match_exactly_and_then_in_any_case():
    values = ["Aa", "AA", "CLAY", "2024-01-02", "peat", None]
    known = ["AA", "Aa", "clay", "2024-01-02 00:00:00"]
    assert match_labels(values, known).tolist() == [1, 0, 2, 3, -1, -1]


def test_spans_of_years_are_labels_and_not_months():
    spans = ["1960-64", "1965-69", "1970-74", "1975-79"]
    with pytest.warns(MeasureflowWarning, match="read as categories"):
        assert read_table(table(spans))[0]["x"].tolist() == spans
    with pytest.raises(InputError, match="2024-13"):
        read_table(table(["2024-09", "2024-10", "2024-11", "2024-12", "2024-13"]))
