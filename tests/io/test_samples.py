"""Many samples: the column `file`, sample sheets, files of counts, and FCS."""

import shutil
from pathlib import Path

import flowio
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.errors import ArmillaryError
from armillary.store.files import file_names
from surveying import surveyed

GENES = [f"ENSG{number:05}" for number in range(30)]
COUNTS = np.random.default_rng(0).poisson(40, (30, 3))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


def files_of(catalogue):
    return catalogue["file"].values.tolist()


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["/d/a.fcs", "/d/e/b.fcs"], ["a.fcs", "b.fcs"]),
        (["/d/x/a.csv", "/d/y/a.csv", "/d/y/b.csv"], ["x/a.csv", "y/a.csv", "b.csv"]),
        (["/s1/outs/filtered_feature_bc_matrix", "/s2/raw_feature_bc_matrix.h5"], ["s1", "s2"]),
        (["/s/raw_gene_bc_x", "/s/filtered_gene_bc_x"], ["raw_gene_bc_x", "filtered_gene_bc_x"]),
    ],
)
def test_files_are_named_by_what_tells_them_apart(paths, names):
    assert file_names(paths) == names


def test_cells_keep_their_sample_and_take_a_sample_sheet(data):
    folders = [f"{name}/outs/filtered_feature_bc_matrix" for name in ("ill", "well")]
    for folder in folders:
        shutil.copytree(data / "formats/10x_mtx", folder)
    sheet = write("sheet.csv", "name,age\nwell,30\nill,70\n")
    cells = arm.ingest(folders, "cells.zarr", join=sheet, join_on="file=name")
    assert files_of(cells) == files_of(arm.open(folders)) == ["ill"] * 1107 + ["well"] * 1107
    assert_array_equal(cells["age"], np.repeat([70, 30], 1107))
    assert cells["X"].attrs["sparse"]
    assert cells.attrs["features"] == arm.open(folders[0]).attrs["features"]


def test_a_folder_of_samples_may_hold_their_sheet(data):
    for name in ("ill", "well"):
        shutil.copytree(data / "formats/10x_mtx", f"study/{name}/filtered_feature_bc_matrix")
    sheet = write("study/sheet.csv", "file,age\nwell,30\nill,70\n")
    cells = arm.ingest("study", "cells.zarr", join=sheet, join_on="file")
    assert_array_equal(cells["age"], np.repeat([70, 30], 1107))
    write_counts()
    sheet = write("counts/a.csv", "sample,dose\ns10,3\ns1,1\ns2,2\n")
    matrix = arm.ingest("counts", "counts.zarr", join=sheet, join_on="sample")
    assert_array_equal(matrix["X"], COUNTS)
    assert matrix["dose"].values.tolist() == [1, 2, 3]


def test_a_sheet_that_lacks_files_names_them():
    tables = [write("a.csv", "x,y\n1,2\n"), write("b.csv", "x,y\n3,4\n")]
    with pytest.warns(UserWarning, match="no line for the file b.csv"):
        arm.ingest(tables, "one.zarr", join={"file": ["a.csv"], "n": [1]}, join_on="file")
    with pytest.raises(ArmillaryError, match=r"file a.csv, b.csv. It lists a, b\."):
        arm.ingest(tables, "two.zarr", join={"file": ["a", "b"], "n": [1, 2]}, join_on="file")


def test_appends_follow_the_store():
    first, second = write("1/a.csv", "x,y\n1,2\n"), write("2/a.csv", "x,y\n3,4\n")
    arm.ingest(first, "grown.zarr", append=True)
    arm.ingest(second, "grown.zarr", append=True)
    assert files_of(arm.ingest({"x": [5], "y": [6]}, "grown.zarr", append=True)) == [
        "a.csv",
        "2/a.csv",
        "",
    ]
    arm.ingest(first, "plain.zarr")
    more = [second, write("b.csv", "x,y\n5,6\n")]
    assert list(arm.ingest(more, "plain.zarr", append=True)) == ["x", "y"]


def test_parquet_gets_the_column_only_if_asked_and_a_table_keeps_its_own():
    for name in "ab":
        pd.DataFrame({"x": [1.5]}).to_parquet(f"{name}.parquet")
        write(f"{name}.csv", f"file,x\nown {name},1\n")
    assert list(arm.ingest("*.parquet", "parts.zarr")) == ["x"]
    named = arm.ingest("*.parquet", "named.zarr", columns="*", where="file == 'b.parquet'")
    assert files_of(named) == ["b.parquet"]
    assert files_of(arm.open("*.csv")) == ["own a", "own b"]


def write_counts(header="", line="{gene}\t{count}\n"):
    for number, name in enumerate(["s1", "s2", "s10"]):
        order = np.random.default_rng(number).permutation(30) if number else range(30)
        lines = "".join(line.format(gene=GENES[at], count=COUNTS[at, number]) for at in order)
        summary = "" if header else line.format(gene="__no_feature", count=9000)
        write(f"counts/{name}.htseq.txt", header.format(name) + lines + summary)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("header", "line", "options"),
    [
        ("", "{gene}\t{count}\n", {}),
        ("", "{gene}\tname\t{count}\n", {}),
        ("Geneid\tChr\tLength\t{}.bam\n", "{gene}\tchr1\t900\t{count}\n", {}),
        ("", "{gene}\t1\t2\t{count}\n", {"format": "counts", "table": "col4"}),
    ],
    ids=["HTSeq", "with names", "featureCounts", "STAR"],
)
def test_files_of_counts_are_one_matrix(header, line, options):
    write_counts(header, line)
    matrix = arm.ingest("counts", "counts.zarr", **options)
    assert_array_equal(matrix["X"], COUNTS)
    assert matrix["Geneid" if header else "gene"].values.tolist() == GENES
    assert matrix["column"].values.tolist() == ["s1", "s2", "s10"]
    assert_array_equal(arm.open("counts", transpose=True, **options)["X"], COUNTS.T)


@pytest.mark.parametrize("transpose", [False, True])
def test_a_sample_sheet_annotates_either_axis(transpose):
    write_counts()
    sheet = write("sheet.csv", "sample,dose,sex\ns10,3,f\ns1,1,m\ns2,2,f\n")
    matrix = arm.ingest("counts", "counts.zarr", join=sheet, join_on="sample", transpose=transpose)
    assert matrix["dose"].dims == ("row" if transpose else "column",)
    assert matrix["dose"].values.tolist() == [1, 2, 3]
    assert matrix["sex"].values.tolist() == ["m", "f", "f"]


@pytest.mark.filterwarnings("ignore:.*summary")
def test_other_files_of_two_columns_are_stacked_or_refused():
    write("parts/1.txt", "a\t1\nb\t2\n"), write("parts/2.txt", "c\t3\nd\t4\n")
    assert arm.open("parts")["col2"].values.tolist() == [1, 2, 3, 4]
    write_counts()
    arm.ingest("counts/s1.htseq.txt", "stacked.zarr")
    assert arm.ingest("counts", "stacked.zarr", append=True).sizes == {"row": 90}
    write("counts/s11.htseq.txt", "".join(f"{gene}\t1\n" for gene in GENES[1:]))
    with pytest.raises(ArmillaryError, match=r"s11.*same genes.*ENSG00000"):
        arm.open("counts")


@pytest.mark.parametrize("name", ["s1", "s2", "s10"])
def test_a_file_of_counts_that_is_cut_short_is_refused(name):
    write_counts()
    write(f"counts/{name}.htseq.txt", "".join(f"{gene}\t1\n" for gene in GENES[:9]))
    with pytest.raises(ArmillaryError, match="do not list the same genes"):
        arm.open("counts")


def write_integer_fcs(events, channels, **keywords):
    """FCS 2.0 with 10 bits in big-endian words, as a FACSCalibur writes it."""
    text = {"MODE": "L", "DATATYPE": "I", "BYTEORD": "4,3,2,1", "PAR": len(channels)}
    for number, channel in enumerate(channels, 1):
        text |= {
            f"P{number}{key}": value for key, value in (channel | {"B": 16, "R": 1024}).items()
        }
    pairs = (text | {"TOT": len(events)} | keywords).items()
    text = "/" + "".join(f"${key}/{value}/" for key, value in pairs if value is not None)
    offsets = 58, 57 + len(text), 1024, 1023 + 2 * events.size, 0, 0
    head = "FCS2.0    " + "".join(f"{offset:8}" for offset in offsets) + text
    Path("old.fcs").write_bytes(head.ljust(1024).encode() + events.astype(">u2").tobytes())
    return "old.fcs"


def test_log_amplified_markers_are_linear_and_keep_their_lower_decades():
    events = np.random.default_rng(0).integers(0, 1024, (50, 4))
    channels = [
        {"N": "FSC-H", "G": 2},
        {"N": "FL1-H", "S": "CD15", "E": "4,0"},
        {"N": "FL2-H", "S": "CD45", "E": "4,0"},
        {"N": "FL2-A", "S": "FL2-Area"},
    ]
    cells = arm.open(write_integer_fcs(events, channels))
    assert_allclose(cells["FSC-H"], events[:, 0] / 2)
    assert_allclose(cells["CD45"], 10 ** (events[:, 2] / 256), rtol=1e-6)
    features = surveyed(cells).features
    assert features.names == ["CD15", "CD45"]
    assert_allclose([item.softening for item in features.items], 5.72, atol=0.01)


def test_an_empty_keyword_hides_no_other():
    dyes = np.random.default_rng(0).integers(0, 50, (50, 2)) * 10
    channels = [{"N": "A", "S": "CD4"}, {"N": "B", "G": "", "S": "CD8"}]
    keywords = {"BYTEORD": "4, 3, 2, 1 ", "SRC": "", "SPILLOVER": "2,A,B,1,0.5,0,1"}
    cells = arm.open(write_integer_fcs(dyes @ [[1, 0.5], [0, 1]], channels, **keywords))
    assert_allclose(cells[["CD4", "CD8"]].to_dataframe(), dyes, atol=1e-9)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"BYTEORD": "3,4,1,2"}, "BYTEORD 3,4,1,2"),
        ({"MODE": "U"}, "MODE U"),
        ({"P1B": 24}, "P1B 24"),
        ({"P2R": None}, "lacks the keyword .P2R"),
        ({"P2N": None}, "names 1 of its 2 channels"),
        ({"SPILL": "2,A,B,1,nan,0,1"}, "values are missing"),
    ],
)
def test_events_that_would_be_misread_are_refused(keywords, message):
    with pytest.raises(ArmillaryError, match=message):
        arm.open(write_integer_fcs(np.ones((4, 2)), [{"N": "A"}, {"N": "B"}], **keywords))


def write_fcs(path, events, channels, markers, **keywords):
    with Path(path).open("wb") as file:
        flowio.create_fcs(file, events.ravel().tolist(), channels, markers, keywords)
    return path


def test_compensation_recovers_the_dyes():
    dyes = np.random.default_rng(0).gamma(1, 900, (50, 2))
    seen = dyes @ [[1, 0.3], [0.05, 1]]
    events = np.column_stack([np.full(50, 7.0), seen[:, ::-1], seen[:, 0]])
    channels, markers = ["FSC-A", "PE-A", "FITC-A", "FITC-H"], ["", "CD4", "CD8", "CD8"]
    path = write_fcs("a.fcs", events, channels, markers, spillover="2,FITC-A,PE-A,1,0.3,0.05,1")
    cells = arm.open(path)
    assert list(cells) == ["FSC-A", "CD4", "CD8", "FITC-H"]
    assert_allclose(cells[["CD8", "CD4"]].to_dataframe(), dyes, rtol=1e-4)
    assert_allclose(arm.open(path, table="raw")["CD4"], seen[:, 1], rtol=1e-6)
    assert [item[::3] for item in surveyed(path).features.items] == [("CD4", 150), ("CD8", 150)]

    stale = write_fcs("b.fcs", events, channels, markers, spillover="2,APC-A,PE-A,1,0.3,0.05,1")
    with pytest.raises(ArmillaryError, match=r"b\.fcs.*no channel APC-A.*raw"):
        arm.open(stale)
    Path(path).write_bytes(Path(path).read_bytes()[:-40])
    with pytest.raises(ArmillaryError, match=r"a\.fcs is cut short"):
        arm.open(path)


def test_a_mass_cytometer_s_markers_lose_their_metals():
    events = np.random.default_rng(0).gamma(1, 90, (50, 5))
    channels = ["Time", "Center", "Xe131Di", "Nd142Di", "Nd145Di"]
    path = write_fcs("a.fcs", events, channels, ["", "", "131Xe", "142Nd_CD19", "145Nd_CD4"])
    assert surveyed(path).features.names == ["CD19", "CD4"]


def test_markers_take_their_customary_cofactor_once(data):
    cells = arm.ingest(data / "cytometry/bodenmiller", "cells.zarr")
    assert files_of(cells).count("PBMC_patient1_BCRXL.fcs") == 528
    assert len(surveyed(cells).features) == 24
    expected = np.arcsinh(cells["CD4"].values / 5).mean()
    for options in (
        {"features": "CD4"},
        {"features": "CD4", "transforms": "asinh"},
        {"features": "asinh(CD4 / 5)"},
    ):
        assert_allclose(surveyed(cells, **options).scaling.center, expected, rtol=1e-5)
    raw = surveyed(cells, features="CD4", transforms="none")
    assert_allclose(raw.scaling.center, cells["CD4"].mean(), rtol=1e-5)


def test_a_real_spillover_matrix_is_applied(data):
    path = data / "cytometry/flowsom_68983.fcs"
    cells, raw = arm.open(path), arm.open(path, table="raw")
    assert raw["FSC-A"].values[0] == pytest.approx(110_519.01)
    gates = pd.read_csv(data / "cytometry/flowsom_68983_gates.csv", header=None)[0]
    is_t_cell = (gates == "CD4 T cells").to_numpy()
    # CD4's dye spills into the channel of CD19, which T cells lack.
    before, after = (np.median(table["CD19"].values[is_t_cell]) for table in (raw, cells))
    assert abs(after) < before / 10
