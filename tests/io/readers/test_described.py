import gzip

import pytest
from astropy.table import MaskedColumn, Table

import armillary as arm
from tables import contents

ROWS = {"id": [2**60 + 1, None], "name": ["007", "M 31"], "g": [19.5, None]}


def stars():
    return Table(
        {
            "id": MaskedColumn([2**60 + 1, 0], mask=[False, True]),
            "name": ROWS["name"],
            "g": MaskedColumn([19.5, 0], mask=[False, True], unit="mag", description="Green"),
        }
    )


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("ascii.ecsv", {}),
        ("ascii.ipac", {}),
        ("ascii.mrt", {}),
        ("votable", {}),
        ("votable", {"tabledata_format": "binary2"}),
    ],
)
def test_declared_types_and_units_survive_whatever_the_suffix(kind, how, tmp_path):
    stars().write(tmp_path / "t.txt", format=kind, **how)
    (tmp_path / "t.gz").write_bytes(gzip.compress((tmp_path / "t.txt").read_bytes()))
    for name in "t.txt", "t.gz":
        sky = arm.open(tmp_path / name)
        assert contents(sky) == ROWS
        assert sky["g"].attrs["units"] == "mag"


def test_gaia_spells_a_gap_null(tmp_path):
    stars().write(tmp_path / "t.csv", format="ascii.ecsv", delimiter=",")
    (tmp_path / "t.csv").write_text(
        (tmp_path / "t.csv").read_text().replace(",M 31,", "null,M 31,null")
    )
    assert contents(arm.open(tmp_path / "t.csv")) == ROWS


@pytest.mark.parametrize("kind", ["ascii.ecsv", "votable"])
def test_a_cut_file_is_named(kind, tmp_path):
    stars().write(tmp_path / "t.txt", format=kind)
    whole = (tmp_path / "t.txt").read_text()
    (tmp_path / "t.txt").write_text(whole[: whole.index("007")])
    with pytest.raises(arm.ArmillaryError, match=r"t\.txt.*line"):
        arm.open(tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("kind", "last"), [("ascii.ipac", "21.1"), ("ascii.mrt", "21.1"), ("ascii.ecsv", "# datatype:")]
)
def test_a_cut_within_a_number_or_a_header_is_noticed(kind, last, tmp_path):
    Table({"id": [1, 2], "g": [19.375, 21.125]}).write(tmp_path / "t.txt", format=kind)
    whole = (tmp_path / "t.txt").read_text()
    (tmp_path / "t.txt").write_text(whole.rstrip())
    assert contents(arm.open(tmp_path / "t.txt"))["g"] == [19.375, 21.125]
    (tmp_path / "t.txt").write_text(whole[: whole.rindex(last) + len(last)])
    with pytest.raises(arm.ArmillaryError, match=r"t\.txt is cut short"):
        arm.open(tmp_path / "t.txt")


@pytest.mark.parametrize(
    ("inside", "message"),
    [
        ('<INFO name="QUERY_STATUS" value="ERROR">No such table</INFO>', "No such table"),
        (
            '<TABLE><FIELD name="x" datatype="int"/><DATA><BINARY><STREAM href="file:rows.bin"/>'
            "</BINARY></DATA></TABLE>",
            "links are not followed",
        ),
        ('<RESOURCE><INFO name="QUERY_STATUS" value="ERROR">Late</INFO></RESOURCE>', "Late"),
        ("", "holds no table"),
    ],
)
def test_votables_without_rows_say_why(inside, message, tmp_path):
    (tmp_path / "t.vot").write_text(
        f'<VOTABLE version="1.4"><RESOURCE>{inside}</RESOURCE></VOTABLE>'
    )
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.open(tmp_path / "t.vot")


def test_a_vizier_folder_is_read_by_its_readme(tmp_path):
    rule = "-" * 80
    (tmp_path / "ReadMe").write_text(
        f"Byte-by-byte Description of file: table*.dat\n{rule}\n"
        f"   Bytes Format Units   Label   Explanations\n{rule}\n"
        "   1-  4  A4    ---     Name    Name\n"
        f"   5-  9  F5.2  mag     Vmag    ? Magnitude\n{rule}\n"
    )
    (tmp_path / "table1.dat.gz").write_bytes(gzip.compress(b"M 3112.25\nVega\n"))
    sky = arm.open(tmp_path)
    assert contents(sky) == {"Name": ["M 31", "Vega"], "Vmag": [12.25, None]}
    assert sky["Vmag"].attrs["units"] == "mag"
    (tmp_path / "ReadMe").write_text((tmp_path / "ReadMe").read_text().replace("mag  ", "Jy   ", 1))
    assert arm.open(tmp_path).attrs["id"] != sky.attrs["id"]


def test_a_query_that_was_cut_at_its_row_limit_is_not_taken_for_whole(tmp_path):
    (path := tmp_path / "t.vot").write_text(
        '<VOTABLE version="1.4"><RESOURCE type="results"><INFO name="QUERY_STATUS" value="OK"/>'
        '<TABLE><FIELD name="x" datatype="int"/><DATA><TABLEDATA><TR><TD>1</TD></TR></TABLEDATA>'
        '</DATA></TABLE><INFO name="QUERY_STATUS" value="OVERFLOW"/></RESOURCE></VOTABLE>'
    )
    with pytest.raises(arm.ArmillaryError, match=r"t\.vot is incomplete.*MAXREC"):
        arm.open(path)
    with pytest.warns(UserWarning, match="incomplete"):
        assert contents(arm.open(path, format="votable")) == {"x": [1]}
    whole, vizier = path.read_text(), '"Warning" value="truncated result (maxtup=1)"'
    (older := tmp_path / "vizier.vot").write_text(
        whole.replace('"QUERY_STATUS" value="OVERFLOW"', vizier)
    )
    with pytest.raises(arm.ArmillaryError, match="incomplete"):
        arm.open(older)
