import operator
from datetime import datetime, timedelta

import dask.dataframe as dd
import numpy as np
import pytest

import armillary as arm
from surveying import catalogue, select

TIMES = [datetime(2023, 12, 25, 9) + timedelta(days=n, hours=n % 9) for n in range(0, 440, 37)]
TIMES = [TIMES[0], datetime(2024, 1, 31), *TIMES[1:]]
SPELLINGS = [
    "%Y-%m-%dT%H:%M:%SZ",
    "%Y/%m/%d %H:%M",
    "%d/%m/%Y %H:%M",
    "%d.%m.%Y %H:%M:%S",
    "%m/%d/%Y %I:%M %p",
    "%d-%b-%Y %H:%M",
    "%B %d, %Y %H:%M",
]


def rows(where, chunks=None, **columns):
    table = catalogue(**{name: np.array(cells, object) for name, cells in columns.items()})
    table = table.chunk(row=chunks) if chunks else table
    return np.flatnonzero(select(table, where).values).tolist()


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_dates_compare_as_datetimes_do_however_they_are_spelled(spelling):
    day = [time.strftime(spelling) for time in TIMES]
    for sign, test in (">", operator.gt), ("<=", operator.le), ("==", operator.eq):
        expected = [n for n, time in enumerate(TIMES) if test(time, datetime(2024, 1, 31))]
        assert rows(f"day {sign} '2024-01-31'", day=[*day, "", "NA"]) == expected
    assert rows("day < other", day=day, other=day[::-1]) == list(range(len(day) // 2))


@pytest.mark.parametrize(
    ("where", "day", "expected"),
    [
        ("day > '2024-01-31'", ["31/01/2024", "01/03/2025"], [1]),
        ("day > '31/01/2024'", ["31/01/2024", "1/3/2025"], [1]),
        ("day >= '2025'", ["02/01/2024", "01/03/2025"], [1]),  # in either order
        ("day >= '2024-02'", ["2024-1-31", "2024-10-1"], [1]),
        ("dmy(day) > '2024-01-31'", ["02/01/2024", "01/03/2024", ""], [1]),
        ("mdy(day) > '2024-01-31'", ["02/01/2024", "01/03/2024", ""], [0]),
        ("not day > '2024-01-31'", ["2024-01-01", "unknown"], [0]),
        ("day < '2024-01-31'", ["2024-01-31T01:00+02:00", "9999-12-31"], [0]),
        ("day < '2024-01-31'", ["2024-01-31T01:00+02:00", "", "2024-01-31T01:00Z"], [0]),
        ("day == '01/03/2025'", ["01/03/2025", "03/01/2025"], [0]),
        ("day == '1/3/25'", ["1/3/25", "3/1/25"], [0]),
        ("day != '2024-01-31'", ["31.1.2024", "batch 2", "control"], [1, 2]),
        ("day > '9:45'", ["9:30", "10:15", "1:00 PM", "12:10 am", "", "NA"], [1, 2]),
        ("day < '-10:30:00'", ["-20:00:00", "-00:30:00.5", "+05:00:00", "-10:30:01"], [0, 3]),
        ("day > 'M31'", ["M13", "M33"], [1]),
    ],
)
def test_conditions_on_text(where, day, expected):
    assert rows(where, day=day) == expected


@pytest.mark.parametrize(
    ("where", "day", "message"),
    [
        ("day > '2024-01-31'", ["02/01/2024", "01/03/2024"], r"'02/01/2024'.*dmy\(day\)"),
        ("day > '01/03/2024'", ["2024-02-01"], "'01/03/2024' could have the day or the month"),
        ("day > '2024-01-31'", ["31/01/2024", "01/31/2024"], "different orders"),
        ("day == '2024-01-31'", ["1/31/24"], "'1/31/24' is not a date"),
        ("day > '2024-01-31'", ["2024-02-30"], "'2024-02-30' is not a date"),
        ("day > 'Jan 2024'", ["2024-02-01"], "'Jan 2024' is not a date"),
        ("mdy(day) > '2024-01-31'", ["31/01/2024"], "other order"),
        ("day > '9:45'", ["10.15"], "'10.15' is not a time"),
    ],
)
def test_what_is_not_one_date_stops(where, day, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        rows(where, day=day)


def test_a_stated_order_holds_in_every_block():
    day = ["02/01/2024", "01/03/2024", "31/01/2024"]
    assert rows("dmy(day) >= '2024-01-31'", chunks=1, day=day) == [1, 2]


@pytest.mark.parametrize("chunks", [None, 1, 2])
def test_the_order_of_day_and_month_is_judged_from_the_whole_column(chunks):
    day = ["02/01/2024", "", "01/03/2024", "31/01/2024"]
    assert rows("day >= '2024-01-31'", chunks, day=day) == [2, 3]
    assert rows("day in ('2024-03-01', '2024-02-01')", chunks, day=day) == [2]
    assert rows("where(day >= '2024-01-31', 1, 0) > 0", chunks, day=day) == [2, 3]
    with pytest.raises(arm.ArmillaryError, match="different orders"):
        rows("day > '2024-01-31'", chunks, day=[*day, "01/31/2024"])


def test_ingest_judges_the_order_of_day_and_month_from_all_files(tmp_path):
    for number, day in enumerate(["02/01/2024", "01/03/2024", "01/31/2024"]):
        (tmp_path / f"{number}.csv").write_text(f"day,x\n{day},{number}\n")
    for source in tmp_path / "*.csv", dd.read_csv(tmp_path / "*.csv"):
        kept = arm.ingest(source, tmp_path / "t.zarr", where="day > '2024-01-15'", overwrite=True)
        assert kept["x"].values.tolist() == [0, 2]


def test_ingest_and_fit_select_by_date(tmp_path):
    days = ["31/01/2024", "01/03/2025"] * 20
    path = tmp_path / "t.csv"
    path.write_text("day,x,y\n" + "".join(f"{d},{n},{n % 7}\n" for n, d in enumerate(days)))
    for where in "day > '2024-01-31'", "dmy(day) > '2024-01-31'":
        kept = arm.ingest(path, tmp_path / "t.zarr", where=where, overwrite=True)
        assert kept["x"].values.tolist() == list(range(1, 40, 2))
        fitted = arm.PCA(1, features=["x", "y"], where=where).fit(path)
        assert fitted.project(path)["selected"].values.tolist() == [False, True] * 20
