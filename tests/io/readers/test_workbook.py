import pickle
from datetime import date

import pytest
import xlsxwriter

import armillary as arm
from armillary.io import readers
from tables import contents


@pytest.fixture
def saved(tmp_path):
    def save(**sheets):
        options = {"default_date_format": "dd/mm/yyyy"}
        with xlsxwriter.Workbook(tmp_path / "book.xlsx", options) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for number, row in enumerate(rows):
                    sheet.write_row(number, 1, row)
                    if "=1/0" in row:
                        sheet.write_formula(number, 1 + row.index("=1/0"), "=1/0", None, "#DIV/0!")
        return tmp_path / "book.xlsx"

    return save


@pytest.mark.parametrize("decimal", [None, ","])
def test_a_sheet_keeps_every_digit_and_drops_its_title_and_total(saved, decimal):
    rows = [
        ["My stars"],
        [],
        ["id", "flux", "n", "day", "seen", "code"],
        ["007", 1.23456789012345e-12, 1, date(2024, 1, 31), True, str(2**60)],
        ["Côte\n2", 1e25, "=1/0", date(2025, 3, 1), False, str(2**60 + 1)],
        ["NA", 1.234, 3, None, True, "5"],
        ["Total", 1, 4],
    ]
    with pytest.warns(UserWarning, match="'Total' is left out"):
        found = contents(arm.open(saved(stars=rows, unused=[]), decimal=decimal))
    assert found == {
        "id": ["007", "Côte\n2", "NA"],
        "flux": [1.23456789012345e-12, 1e25, 1.234],
        "n": [1, None, 3],
        "day": ["2024-01-31", "2025-03-01", ""],
        "seen": [True, False, True],
        "code": [2**60, 2**60 + 1, 5],
    }


def test_one_of_several_sheets_is_chosen_by_name_or_number(saved):
    path = saved(stars=[["x"], [1]], genes=[["gene", "a", "b"], ["MYC", 1, 2], ["RB1", 3, 4]])
    with pytest.raises(arm.ArmillaryError, match="`table`: 1 stars, 2 genes"):
        arm.open(path)
    assert contents(arm.open(path, table=1)) == {"x": [1]}
    assert arm.open(path, table="genes")["X"].values.tolist() == [[1, 2], [3, 4]]


def test_a_sheet_goes_with_text_of_either_decimal_mark(saved, tmp_path):
    (tmp_path / "more.csv").write_text("id;x\n2;0,5\n")
    both = arm.open([saved(stars=[["id", "x"], [1, 1.234]]), tmp_path / "more.csv"])
    assert contents(both) == {"id": [1, 2], "x": [1.234, 0.5], "file": ["book.xlsx", "more.csv"]}


def test_a_worker_needs_no_file(saved):
    path = saved(stars=[["x"], [1]])
    table = readers.read(readers.SourceFile(str(path)), readers.ReadOptions())
    piece = pickle.loads(pickle.dumps(table.pieces[0]))
    path.unlink()
    assert next(piece.batches(list(table.fields.values()))).to_pydict() == {"x": [1]}


def test_a_damaged_workbook_is_named(saved):
    path = saved(stars=[["x"], [1]])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(arm.ArmillaryError, match=r"Cannot read .*book\.xlsx"):
        arm.open(path)
