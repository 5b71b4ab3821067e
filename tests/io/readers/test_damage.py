"""Any damage to a file gives a catalogue or a message, quickly, with nothing half written."""

import io
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from astropy.table import Table
from hypothesis import example, given
from hypothesis import strategies as st

import armillary as arm
from mutations import examples, mutated, result_or_refusal
from tables import contents

GENES = "g{0}\t1{0}.25\t2{0}.5\n"
# The top of a file, each of its six rows, and its end.
LAYOUTS = {
    "plain.csv": ("id,name,x,y\n", '{0},"a b",1{0}.25,2{0}.5\n', ""),
    "sheet.csv": ("Title;;\n\nid;x;y\n;mag;deg\n", "o{0};1{0}.25;2{0}.5\n", "Total;1;2\n"),
    "eazy.cat": ("# id x y\n# id F1 F2\n", " {0}  1{0}.25 2{0}.5\n", ""),
    "sextractor.cat": ("# 1 ID\n# 2 X Flux [count]\n# 3 Y\n", "{0} 1{0}.25 2{0}.5\n", ""),
    "vizier.tsv": ("#Column\tx\t(F5.2)\tA\nid\tx\ty\n \tmag\tdeg\n--\t---\t---\n", GENES, ""),
    "genes.tsv": ("gene\ta\tb\n", GENES, ""),
    "genes.gct": ("#1.3\n6\t2\t0\t1\nid\ta\tb\nage\t3\t4\n", GENES, ""),
    "genes.pcl": ("UID\tGWEIGHT\ta\tb\nEWEIGHT\t\t1\t1\n", "g{0}\t1\t1{0}.25\t2{0}.5\n", ""),
    "series.txt": (
        '!Sample_characteristics_ch1\t"age: 3"\t"age: 4"\n!series_matrix_table_begin\n'
        "ID_REF\tGSM1\tGSM2\n",
        GENES,
        "!series_matrix_table_end\n",
    ),
    "dataset.soft": (
        "^SUBSET = S\n!subset_description = 3\n!subset_sample_id = GSM1\n!subset_type = age\n"
        "^DATASET = GDS1\n!dataset_table_begin\nID_REF\tGSM1\tGSM2\n",
        GENES,
        "!dataset_table_end\n",
    ),
    "family.soft": (
        "^PLATFORM = P\n!platform_table_begin\nID\tsymbol\ng1\ta\n!platform_table_end\n"
        "^SAMPLE = GSM1\n!Sample_platform_id = P\n!sample_table_begin\nID_REF\tVALUE\tCALL\n",
        GENES,
        "!sample_table_end\n",
    ),
    "map.cod": ("2 hexa 3 2 gaussian\n#n a b\n", "1{0}.25 2{0}.5 label\n", ""),
    "counts.mtx": ("%%MatrixMarket matrix coordinate real general\n6 2 6\n", "{0} 1 1{0}.25\n", ""),
    "dense.mtx": ("%%MatrixMarket matrix array real general\n3 2\n", "1{0}.25\n", ""),
    "table.ecsv": (
        "# %ECSV 1.0\n# ---\n# datatype:\n# - {name: id, datatype: int64}\n"
        "# - {name: x, unit: mag, datatype: float64}\nid x\n",
        "{0} 1{0}.25\n",
        "",
    ),
    "table.ipac": ("\\a = 1\n| id|     x|\n|int|double|\n", "   {0}  1{0}.25 \n", ""),
}
OPTIONS = st.sampled_from([{}] * 4 + [{"transpose": True}, {"skip": 1}, {"decimal": ","}])


def lines_of(name):
    top, row, end = LAYOUTS[name]
    return [top, *map(row.format, range(1, 7)), end]


def ingested(name, content, **options):
    """The columns of a store that is made of this file."""
    with TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes(content)
        try:
            return contents(arm.ingest(path, Path(folder, "sky.zarr"), **options))
        except arm.ArmillaryError:
            assert list(Path(folder).iterdir()) == [path]
            raise


def numbers_in(columns):
    found = set()
    for cell in (cell for column in columns.values() for cell in np.ravel(column)):
        with suppress(ValueError, TypeError):
            found.add(float(cell))
    return found


@pytest.mark.filterwarnings("ignore:.*summary of the rows")
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_samples_are_sound(name):
    columns = ingested(name, "".join(lines_of(name)).encode())
    assert numbers_in(columns) >= {10.25 + row for row in range(1, 7)}


@examples(3)
@given(st.sampled_from(list(LAYOUTS)), OPTIONS, st.data())
def test_damage_anywhere(name, options, data):
    text = data.draw(mutated("".join(lines_of(name))))
    with result_or_refusal():
        assert all(ingested(name, text.encode(), **options).values())


@examples(2)
@given(st.sampled_from(list(LAYOUTS)), st.data())
def test_damage_to_one_row_never_changes_the_others(name, data):
    lines = lines_of(name)
    lines[4] = data.draw(mutated(lines[4][:-1])) + "\n"
    with result_or_refusal():
        columns = ingested(name, "".join(lines).encode())
        assert numbers_in(columns) >= {11.25, 12.25, 13.25, 15.25, 16.25}


def fits_file():
    table = Table({"x": [1.5, 2.5], "n": np.ma.array([1, 2], np.uint16, mask=[0, 1])})
    table["name"], table["flag"], table["flux"] = ["a", "bc"], [True, False], np.ones((2, 3))
    table.write(written := io.BytesIO(), format="fits")
    return written.getvalue()


FITS = fits_file()
CARDS = [at for at in range(2880, 5760, 80) if FITS[at + 8 : at + 9] == b"="]
VALUES = ["0", "-1", "3", "1.5", "T", "''", "'0D'", "'9X'", "'PE'", "'(0,2)'", "'x'", "9" * 18]


@examples(1)
@given(
    st.dictionaries(st.sampled_from(CARDS), st.sampled_from(VALUES), min_size=1, max_size=2),
    st.none() | st.integers(0, len(FITS)),
)
@example({FITS.index(b"TFIELDS"): "9" * 18}, None)
def test_damage_to_fits(cards, length):
    content = bytearray(FITS)
    for at, value in cards.items():
        content[at + 10 : at + 80] = value.ljust(70).encode()
    with result_or_refusal():
        assert all(ingested("sky.fits", content[:length]).values())


def test_broken_rows_do_not_make_the_spaces_in_names_a_delimiter():
    lines = lines_of("plain.csv")
    lines[4] = '4,"a b"\n14.25, ,\n'
    with pytest.raises(arm.ArmillaryError, match=r"Line 5 .* has 2 cells"):
        ingested("plain.csv", "".join(lines).encode())


@pytest.mark.parametrize("text", [",", ",,\n,,\n"])
def test_delimiters_alone_are_no_table(text):
    with pytest.raises(arm.ArmillaryError, match="only delimiters"):
        ingested("empty.csv", text.encode())


MARKET = "%%MatrixMarket matrix {} real general\n"


@pytest.mark.parametrize("end", ["2 x", "2\0\n", "2,5\n"])
@pytest.mark.parametrize("top", ["array\n2 1\n1\n", "coordinate\n2 2 2\n1 1 1\n2 2 "])
def test_a_stray_sign_in_a_market_file_is_named(top, end):
    layout, rest = top.split("\n", 1)
    with pytest.raises(arm.ArmillaryError, match="line 4 has"):
        ingested("a.mtx", (MARKET.format(layout) + rest + end).encode())


def test_a_symmetric_market_file_holds_a_triangle():
    banner = MARKET.format("array").replace("general", "symmetric")
    assert ingested("a.mtx", f"{banner}2 2\n1\n2\n3".encode())["X"] == [[1, 2], [2, 3]]


VAST = {
    "digits.csv": "id,x\n1," + "1" * 200_000 + "x\n",
    "quotes.csv": "id,x\n" + "1,2\n" * 200 + '1,2"\n' * 200_000 + "1\n",
    "names.csv": "x," * 20_000 + "\n",
    "rows.mtx": MARKET.format("coordinate") + "2000000000 2 1\n1 1 1\n",
    "columns.mtx": MARKET.format("coordinate") + "2 2000000000 1\n1 1 1\n",
    "dense.mtx": MARKET.format("array") + "2000000 2000000\n1\n",
    "notes.gct": f"#1.3\n1\t1\t0\t{'9' * 30}\nid\ta\ng\t1\n",
}


@pytest.mark.parametrize("name", VAST)
def test_a_small_file_asks_for_no_vast_work(name):
    with result_or_refusal():
        assert all(ingested(name, VAST[name].encode(), columns="x" * (name == "names.csv")))
