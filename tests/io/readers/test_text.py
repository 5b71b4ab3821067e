import bz2
import csv
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import armillary as arm
from armillary.io.readers import text, text_blocks
from tables import contents

CLEAN = "id,name,g,r\n1,M 31,19.5,-0.25\n2,Côte,,1234.5\n3,NA,21.125,2e-3\n"
ROWS = {
    "id": [1, 2, 3],
    "name": ["M 31", "Côte", "NA"],
    "g": [19.5, None, 21.125],
    "r": [-0.25, 1234.5, 0.002],
}
HEADER, BODY = CLEAN.split("\n", 1)
SPACED = '1 "M 31" 19.5 -0.25\n  2\tCôte   nan 1234.5  \n\n3 NA 21.125 2.0D-3\n'
SAVED_AS = {
    "clean": CLEAN,
    "windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "padded": CLEAN.replace(",", " , "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "declared delimiter": "sep=;\n" + CLEAN.replace(",", ";"),
    "thousands": CLEAN.replace("1234.5", '"1,234.5"'),
    "german thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
    "typeset minus": CLEAN.replace("-", "−"),
    "all quoted": "\n".join('"' + line.replace(",", '","') + '"' for line in CLEAN.splitlines()),
    "space before quote": CLEAN.replace(",M 31", ', "M 31"'),
    "closing delimiters": CLEAN.replace("\n", ",\n"),
    "closing delimiters on rows": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "title": "My stars\nExported on Monday, by me\n\n" + CLEAN,
    "padded title": "My stars,,,\n,,,\n" + CLEAN,
    "grouped headings": "object,,magnitudes,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n2", "\n,,,\n\n  \n2") + ",,,\n",
    "skyserver": "#Table1\n" + CLEAN,
    "commented header": f"# made by hand\n#{CLEAN}",
    "comments among rows": CLEAN.replace("\n2", "\n# a, b, c, d\n#end\n2"),
    "joined files": CLEAN.replace("\n3", f"\n{HEADER}\n3"),
    "units": f"{HEADER}\n,,mag,[mag]\n{BODY}",
    "no units": f"{HEADER}\n,,-,-\n{BODY}",
    "spreadsheet gap": CLEAN.replace(",,", ",#N/A,"),
    "spreadsheet error": CLEAN.replace(",,", ",#DIV/0!,"),
    "french thousands": CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1\u202f234"),
    "swiss thousands": CLEAN.replace("1234", "1'234"),
    "row commented out": CLEAN.replace("\n2", "\n# 9,Vega,1.5,2.5\n2"),
    "title as wide as the table": "TABLE NO. 1 (stars)\nid name g r\n" + SPACED,
    "titles of any width": "Run 7, night 2, 2020, final\nBy me\n" + CLEAN,
    "blanks": "id name g r\n" + SPACED,
    "blanks under a comment": "# A survey of some stars\n# id name g r\n" + SPACED + "# done\n",
    "numbered list": "# 1 id\n# 2 name\n# 3 g Green [mag]\n# 4 r\n" + SPACED.replace('"M 31"', "M"),
}


@pytest.fixture
def read(tmp_path):
    def opened(content, name="t.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return arm.open(tmp_path / name, **options)

    return opened


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 512)
    monkeypatch.setattr(text, "SAMPLE_LINES", (3, 5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("way", SAVED_AS)
def test_however_it_was_saved_a_table_reads_the_same(way, read):
    names = ["M", "Côte", "NA"] if way == "numbered list" else ROWS["name"]
    assert contents(read(SAVED_AS[way])) == ROWS | {"name": names}


@pytest.mark.parametrize("names", ["id,g,r", "name,a,b"])
def test_names_below_a_title_are_not_taken_for_units(names, read):
    with pytest.raises(arm.ArmillaryError, match=r"Lines 1 and 2 .* could each be its header"):
        read(f"Table 3, final, v2\n{names}\n1,2,3\n2,3,4\n")


def zipped(*contents):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for number, content in enumerate(contents):
            archive.writestr(f"{number}.csv", content)
    return packed.getvalue()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [("gz", gzip.compress), ("bz2", bz2.compress), ("xz", lzma.compress), ("zip", zipped)],
)
def test_compressed_files(suffix, pack, read):
    assert contents(read(pack(CLEAN.encode()), f"t.csv.{suffix}")) == ROWS


def test_an_archive_of_several_files_is_not_read_in_part(read):
    with pytest.raises(arm.ArmillaryError, match="holds 2 files"):
        read(zipped(CLEAN, CLEAN), "t.zip")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_other_encodings_are_named_not_guessed(encoding, read):
    with pytest.raises(arm.ArmillaryError, match=r"Line [13] of .* encoding="):
        read(CLEAN.encode(encoding))
    assert contents(read(CLEAN.encode(encoding), encoding=encoding)) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_the_unicode_text_of_excel_is_known_by_its_mark(encoding, read):
    saved = "\ufeff" + CLEAN.replace(",", "\t").replace("\n", "\r\n")
    assert contents(read(saved.encode(encoding))) == ROWS
    matrix = "\ufeffUID\tGWEIGHT\ta\tb\nEWEIGHT\t\t1\t1\ng\t1\t2\t3\n"
    assert read(matrix.encode(encoding))["X"].values.tolist() == [[2, 3]]


@pytest.mark.parametrize(
    "note", ["#INFO\tQUERY_STATUS=OVERFLOW\t\n", "#INFO\tWarning=truncated result (maxtup=2)\t\n"]
)
def test_a_vizier_download_that_was_cut_at_its_row_limit_is_refused(read, note):
    table = "#INFO\t-out.max=2\t\n\nid\tx\n1\t2.5\n2\t3.5\n\n"
    assert read(table).sizes["row"] == 2
    for cut in table + note, note + table:
        with pytest.raises(arm.ArmillaryError, match=r"is incomplete.*out\.max"):
            read(cut)
        with pytest.warns(UserWarning, match="incomplete"):
            assert contents(read(cut, format="text")) == {"id": [1, 2], "x": [2.5, 3.5]}


def test_vizier_units_and_descriptions(read):
    sky = read(
        "#RESOURCE=yCat\n#Column\tJmag\t(F6.3)\tJ magnitude\t[ucd=phot.mag]\n\n"
        "RAJ2000\tJmag\tq\ndeg\tmag\t \n----------\t------\t-\n010.684737\t 9.453\tE\n"
        "010.683469\t      \tU\n\n"
    )
    assert contents(sky) == {
        "RAJ2000": [10.684737, 10.683469],
        "Jmag": [9.453, None],
        "q": ["E", "U"],
    }
    assert sky["Jmag"].attrs == {"units": "mag", "description": "J magnitude"}


@pytest.mark.parametrize(
    ("cells", "kept"),
    [
        ([2**60 + 1, "", 2**60 + 3], [2**60 + 1, None, 2**60 + 3]),
        ([2**63 + 1, 1], [2**63 + 1, 1]),
        ([f"{2**60 + 1}.0", "7.0"], [2**60 + 1, 7]),
        ([10**25, 1], [str(10**25), "1"]),
        (["007", "12"], ["007", "12"]),
        (["-00", "12"], ["-00", "12"]),
        (["+5", "-3"], [5, -3]),
        (["0x1F", "0x20"], ["0x1F", "0x20"]),
        (["2310009E13", "4930403E08"], ["2310009E13", "4930403E08"]),
        (["1e5", "25E3", "12345e-3"], [1e5, 25e3, 12.345]),
        (["1\u00a0200", "7", "#VALUE!"], [1200, 7, None]),
        (["true", "", "False"], [True, None, False]),
        (["1", "2.5", "inf"], [1.0, 2.5, np.inf]),
        (["#ff0000", "#00ff00"], ["#ff0000", "#00ff00"]),
    ],
)
def test_cells_stay_exact(cells, kept, read):
    found = contents(read("n,x\n" + "".join(f"0.5,{cell}\n" for cell in cells)))["x"]
    assert [(cell, type(cell)) for cell in found] == [(cell, type(cell)) for cell in kept]


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
def test_a_type_may_change_on_the_last_row(name, read, small_blocks):
    rows = [f"{n},{n},{n},,{n}.50,{n}" for n in range(500)] + ["0.5,0042,,word,bad,7"]
    content = "\n".join(["a,b,c,d,e,f", *rows]).encode()
    with pytest.warns(UserWarning) as notes:
        found = contents(read(gzip.compress(content) if name.endswith("gz") else content, name))
    assert found["a"] == [*range(500), 0.5]
    assert found["b"] == [*map(str, range(500)), "0042"]
    assert found["c"] == [*range(500), None]
    assert found["d"] == [""] * 500 + ["word"]
    assert found["e"] == [f"{n}.50" for n in range(500)] + ["bad"]
    assert "'bad' in line 502" in str(notes[-1].message)


def test_long_ids_are_never_rounded_to_suit_a_late_fraction(read, small_blocks):
    with pytest.raises(arm.ArmillaryError, match=r"'id'.*exactly.*text="):
        read("id,x\n" + f"{2**60 + 1},1\n" * 100 + "1,1\n" * 300 + "0.5,1\n").load()


def test_long_ids_are_never_rounded_to_suit_early_fractions(read):
    top = "id,x\n" + "0.5,1\n" * 30
    with pytest.warns(UserWarning, match="kept as text"):
        assert contents(read(f"{top}{2**60 + 1},1\n"))["id"][-1] == str(2**60 + 1)
    with pytest.raises(arm.ArmillaryError, match=r"'id'.*exactly.*text="):
        read(top.replace("0.5", "0.0") + f"{2**60 + 1}.0,1\n").load()
    assert contents(read(f"{top}{2**60},1\n1.1e18,1\n"))["id"][-2:] == [2.0**60, 1.1e18]


@pytest.mark.parametrize(
    ("content", "options", "expected"),
    [
        ("x\n1.5\n2.5\n", {}, {"x": [1.5, 2.5]}),
        ("name\nM 31\nVega\nSirius\n", {}, {"name": ["M 31", "Vega", "Sirius"]}),
        ("a,b\n1.5,2.5\n,\n3.5,4.5\n", {}, {"a": [1.5, None, 3.5], "b": [2.5, None, 4.5]}),
        ('"a" "b"\n"1" 5 x\n"2" 6 y\n', {}, {"col1": [1, 2], "a": [5, 6], "b": ["x", "y"]}),
        ("0,1,2\n.5,.5,.5\n", {}, {"0": [0.5], "1": [0.5], "2": [0.5]}),
        ("1 2\n3 4\n", {"names": ["a", "b"]}, {"a": [1, 3], "b": [2, 4]}),
        ("10,20\n.5,.5\n", {"skip": 0}, {"10": [0.5], "20": [0.5]}),
        ("a;b\n1,234;5\n", {"decimal": ","}, {"a": [1.234], "b": [5]}),
        ("a;b\n1,234;5\n", {"decimal": "."}, {"a": [1234], "b": [5]}),
        ("a,b\n1.50,2\n", {"text": "a"}, {"a": ["1.50"], "b": [2]}),
        ('a,b\n1,5" wide\n2,x\n', {}, {"a": [1, 2], "b": ['5" wide', "x"]}),
        ("id,x\n#1,2\n#2,3\n", {}, {"id": ["#1", "#2"], "x": [2, 3]}),
        ("# a b\n1 2 # checked\n3 4\n", {}, {"a": [1, 3], "b": [2, 4]}),
        ("name,35,36\nA,1,2\nB,3,4\n", {}, {"name": ["A", "B"], "35": [1, 3], "36": [2, 4]}),
        (
            "kind,x\nmean,1\nmode,2\nmean,3\n",
            {},
            {"kind": ["mean", "mode", "mean"], "x": [1, 2, 3]},
        ),
        ("word,x\nsum,1\nSUM1,2\n", {}, {"word": ["sum", "SUM1"], "x": [1, 2]}),
        ('a,b\n1,"x\nSum, y"\n', {}, {"a": [1], "b": ["x\nSum, y"]}),
        ("#,x\n1,5\n2,6\n", {}, {"col1": [1, 2], "x": [5, 6]}),
        ("x,y\n#DIV/0!,1\n2,3\n", {}, {"x": [None, 2], "y": [1, 3]}),
        ('what,n\n"# of stars",4\nb,5\n', {}, {"what": ["# of stars", "b"], "n": [4, 5]}),
        ("Table 1\nu g\n1.5 2\n3.5 4\n", {}, {"u": [1.5, 3.5], "g": [2, 4]}),
        ("about,sets,\nname,s1,s2\na,1,2\n", {}, {"name": ["a"], "s1": [1], "s2": [2]}),
        ("a b\n#N/A 1\n2 3\n#N/A 4\n", {}, {"a": [None, 2, None], "b": [1, 3, 4]}),
        ("#NVSS,x\n1,2\n", {}, {"NVSS": [1], "x": [2]}),
        ("Table 1\nid sex\na m\nb f\n", {}, {"id": ["a", "b"], "sex": ["m", "f"]}),
        ("t,x\ns,m\n1,2\n3,4\n", {}, {"t": [1, 3], "x": [2, 4]}),
        ("n\tkind\nc1\t5\tT\nc2\t6\tB\n", {}, {"col1": ["c1", "c2"], "n": [5, 6], "kind": [*"TB"]}),
        ("name,x\nVega,1\nM 31,\n", {}, {"name": ["Vega", "M 31"], "x": [1, None]}),
        ("name,x\na b c,1\nd e f,\n", {}, {"name": ["a b c", "d e f"], "x": [1, None]}),
        ("name,x\nMYC,1\nMAX,2\n", {}, {"name": ["MYC", "MAX"], "x": [1, 2]}),
        ("kind,x\nambiguous,1\nstar,2\n", {}, {"kind": ["ambiguous", "star"], "x": [1, 2]}),
        ("row,x\n5,1\n", {}, {"row_": [5], "x": [1]}),
    ],
)
def test_other_layouts(content, options, expected, read):
    assert contents(read(content, **options)) == expected


@pytest.mark.parametrize("name", ["t.csv", "t.csv.gz"])
@pytest.mark.parametrize(
    "end",
    [
        "Total,9,9\nAverage,1,1",
        ',,\n"SUM:",9,9\r\nMean,1,1\r\n\n',
        "__no_feature,9,9\n__ambiguous,1,1\n",
        "no_feature,9,9\nambiguous,1,1\n",
        "Total (300 genes),300,600\n",
        "Mean,1,2\nStd. dev.,0,0\n",
        "Source: survey 2020,,\n",
        'Total,9,9\n\n"Made by hand, in May",,\nNote:,rounded,\nEnd of report',
    ],
)
def test_totals_below_a_table_or_a_matrix_are_no_rows(name, end, read, small_blocks):
    pack = gzip.compress if name.endswith("gz") else bytes
    for heading in "id", "gene":
        content = f"{heading},a,b\n" + "".join(f"{n},1,2\n" for n in range(300)) + end
        with pytest.warns(UserWarning, match="left out as a summary"):
            assert contents(read(pack(content.encode()), name))[heading] == list(range(300))


@pytest.mark.parametrize("place", [0, 150])
@pytest.mark.parametrize("label", ["N_{}", '"N_{}"'])
def test_the_summary_rows_of_star_are_no_genes(place, label, read, small_blocks):
    rows = [f"g{n}\t1\t2\n" for n in range(300)]
    counters = "unmapped", "multimapping", "noFeature", "ambiguous"
    rows[place:place] = [label.format(name) + "\t900\t900\n" for name in counters]
    with pytest.warns(UserWarning, match="N_unmapped.*left out"):
        genes = read("gene\ta\tb\n" + "".join(rows))
    assert genes["X"].values.tolist() == [[1, 2]] * 300


def test_limits_in_the_first_row_are_no_header(read):
    with pytest.warns(UserWarning, match="kept as text"):
        assert list(read("name,x,y\na,<1,<2\nb,1,2\nc,3,4\n")) == ["name", "x", "y"]


def test_made_up_names_are_announced(read):
    with pytest.warns(UserWarning, match="no header"):
        assert contents(read("1.5 2.5\n3.5 4.5\n")) == {"col1": [1.5, 3.5], "col2": [2.5, 4.5]}
    with pytest.warns(UserWarning, match="repeats the name 'a'"):
        assert contents(read("a,a,a_2\n1,2,3\n")) == {"a": [1], "a_3": [2], "a_2": [3]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("a,b\n", "has no rows"),
        ("# a b\n", "has no rows"),
        ("a,b,c\n" + "1,2,3\n" * 300 + "1,2\n1,2,3\n", "Line 302 .* has 2 cells"),
        ("a,b,c\n1,2,3,4\n1,2,3\n1,2,3\n", "Line 2 .* has 4 cells"),
        ("a,b,c\n1,2,3\n1,2,3,4\n", "Line 3 .* has 4 cells"),
        ("a,b,c,d\n1,2\n1,2\n1,2\n", "Line 2 .* has 2 cells"),
        ("1,2\n1,2,3,4\n1,2,3,4\n1,2,3,4\n", "Line 1 .* has 2 cells"),
        ("a b c\n1 2 3\n4 5 6\n7 8", "Line 4 .* cut short"),
        ('a,b\n1,x\n2,"y\n3,z\n4,w\n', "Line 3 .* never closed"),
        ('a,b,c\n1,"5 slit,3\n2,x,4\n3,6",5\n', "Line 2 .* take in the rows below"),
        ('a\tb\nu\tv\nw\t"x\ny\t"z\n', "Line 3 .* take in the rows below"),
        ("# a b\n1 2\n3\n4 5 6\n7 8\n", "Line 3 .* has 1 cell"),
        ("a,b,\n" + "1,2,\n" * 50 + "1,2,9\n", "Line 52 .* '9' in a column without a name"),
        ("a,a__null\n1,2\n,3\n", "a__null"),
        ("a;b\n1,234;5\n", "'1,234' in line 2 .* fraction or thousands"),
        ("a\tb\n1,2\t19.474\n", "'19.474' in line 2 .* fraction or thousands"),
        ("10,20\n.5,.5\n", "Line 1 .* header or its first row"),
        ("# my star list\n# id ra dec\n1 2 3\n", "Lines 1, 2 .* skip=1"),
        ("My star list\nid ra dec\n1 2 3\n", "Lines 1 and 2 .* skip=1"),
        ("Deep photometry\nu g\n1.5 2.5\n", "Lines 1 and 2 .* skip=1"),
        ("name,x,y\na,1,2,\nb,3,4,check this\n", "Line 1 .* 3 names, but the rows have 4"),
        ("star,x,y\na,1,2,fine\nb,3,4,check\n", "Line 1 .* 3 names, but the rows have 4"),
        ("name\tx\na\t1\t2\nb\t3\t4\n", "Line 1 .* 2 names, but the rows have 3"),
        ("what,n\n# of stars,4\nb,5\n", "Line 2 .* a comment or a row"),
        ("what,n\n" + "a,5\n" * 300 + "# of stars,4\n", "Line 302 .* a comment or a row"),
        ("Star list\nname mag\na 1\nb 2\n", "Lines 1 and 2 .* skip=1"),
        ("what,kind\n# of stars,many\nb,few\n", "Line 2 .* a comment or a row"),
        ("<!DOCTYPE html>\n<html>Not found</html>\n", "web page"),
        (b"PK\x03\x04\x14\0", "workbook or an archive"),
        (gzip.compress(CLEAN.encode(), mtime=0), "Add .gz"),
        (b"\x89PNG\r\n\x1a\n\0\0", "not UTF-8 text"),
        (b"a,b\n" + b"1,x\n" * 300 + b"2,\xff\n", "Line 302 .* not UTF-8"),
    ],
)
def test_faults_name_the_file_the_place_and_the_cause(content, message, read, small_blocks):
    with pytest.raises(arm.ArmillaryError, match=message) as fault:
        read(content)
    assert "t.txt" in str(fault.value)


def test_a_cut_archive_is_refused(read):
    packed = gzip.compress("".join(f"{n},{n}.5\n" for n in range(50_000)).encode())
    with pytest.raises(arm.ArmillaryError, match=r"t\.csv\.gz.*ended before"):
        read(packed[:-2000], "t.csv.gz", names=["a", "b"])


def test_a_line_without_end_is_refused(read, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_BYTES", 2**17)
    monkeypatch.setattr(text_blocks, "MAX_LINE_BYTES", 2**17)
    with pytest.raises(arm.ArmillaryError, match="longer than"):
        read("x" * 2**20)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(
        st.tuples(
            st.integers(-(2**63), 2**63 - 1),
            st.text('a,;\t"\n# é', max_size=12).map("a{}z".format),
            st.floats(allow_nan=False),
        ),
        min_size=1,
        max_size=60,
    ),
    delimiter=st.sampled_from(",;\t"),
)
@example(rows=[(0, "a;z", 0.0), (0, "a;\n;z", 0.0), (0, "a;\nz", 0.0)], delimiter=",")
def test_what_the_csv_module_writes_comes_back(rows, delimiter, read, small_blocks):
    csv.writer(written := io.StringIO(), delimiter=delimiter).writerows([("id", "s", "x"), *rows])
    assert list(zip(*contents(read(written.getvalue())).values(), strict=True)) == rows


@pytest.mark.parametrize("n_before", [0, 300])
def test_ids_that_look_like_powers_of_ten_stay_text(n_before, read):
    ids = [*map(str, range(n_before)), "1E5", "10E4", "12"]
    found = contents(
        read("clone_id,count,acid\n" + "".join(f"{one},{one},0.5\n" for one in ids) + "7,7,1E5\n")
    )
    assert found["clone_id"] == [*ids, "7"]
    assert found["count"][-4:] == [1e5, 1e5, 12, 7]
    assert found["acid"][-1] == 1e5
