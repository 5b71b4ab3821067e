import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import armillary as arm
from armillary.io.readers import text
from armillary.io.readers.som_pak import read_codebook

VALUES = [[1.5, np.nan], [-2, 4], [0, 99]]
BODY = "007|1.5|\n12|-2|4\n1e5|0|99\n"
NAMED_BODY = "007|a|1.5|NA\n12|b|-2|4\n1e5||0|99\n"
SERIES = '!Series_title|"T"\n\n!Sample_characteristics_ch1|"age: 3"|"sex: f"\n'
SAMPLES = {
    "plain.tsv": f"gene|GSM1|GSM2\n{BODY}",
    "bare.pcl": f"|GSM1|GSM2\n{BODY}",
    "full.txt": "UID|NAME|GWEIGHT|GSM1|GSM2\nage|||3|\nEWEIGHT|||1|1\n"
    "007|a|1|1.5|\n12|b|1|-2|4\n1e5||1|0|99\n",
    "old.gct": f"#1.2\n3|2\nName|Description|GSM1|GSM2\n{NAMED_BODY}",
    "new.txt": f"#1.3\n3|2|1|1\nid|symbol|GSM1|GSM2\nage|na|3|na\n{NAMED_BODY}",
    "series.txt": f'{SERIES}!series_matrix_table_begin\n"ID_REF"|"GSM1"|"GSM2"\n{BODY}'
    "!series_matrix_table_end\n",
    "full.soft": "^DATASET = GDS1\n^SUBSET = GDS1_1\n!subset_description = 3\n"
    "!subset_sample_id = GSM1\n!subset_type = age\n^DATASET = GDS1\n!dataset_table_begin\n"
    "ID_REF|GSM1|GSM2|Gene ID\n007|1.5|null|5\n12|-2|4|6\n1e5|0|99|7\n!dataset_table_end\n",
    "family.soft": "^PLATFORM = GPL1\n!platform_table_begin\nID|symbol\n12|b\n007|a\n"
    "!platform_table_end\n^SAMPLE = GSM1\n!Sample_characteristics_ch1 = age: 3\n"
    "!Sample_platform_id = GPL1\n!sample_table_begin\nID_REF|VALUE|CALL\n007|1.5|P\n12|-2|A\n"
    "1e5|0|A\n!sample_table_end\n^SAMPLE = GSM2\n!Sample_platform_id = GPL1\n"
    "!sample_table_begin\nID_REF|VALUE\n1e5|99\n12|4\n!sample_table_end\n",
}
SAVINGS = {
    "clean": lambda text: text,
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
    "old mac": lambda text: text.replace("\n", "\r").rstrip("\r"),
    "decimal comma": lambda text: text.replace("1.5", "1,5"),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        encoded = content.replace("|", "\t").encode()
        (tmp_path / name).write_bytes(gzip.compress(encoded) if name.endswith("gz") else encoded)
        return tmp_path / name

    return save


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", SAMPLES)
def test_every_format_gives_the_same_matrix(saved, name, saving):
    genes = arm.open(saved(name, SAVINGS[saving](SAMPLES[name])))
    assert_array_equal(genes["X"], VALUES)
    assert next(iter(genes.values())).values.tolist() == ["007", "12", "1e5"]
    assert genes["column"].values.tolist() == ["GSM1", "GSM2"]


@pytest.mark.parametrize("name", [name for name in SAMPLES if "age" in SAMPLES[name]])
def test_annotations_of_samples_become_columns(saved, name):
    samples = arm.open(saved(f"{name}.gz", SAMPLES[name]), transpose=True)
    assert_array_equal(samples["X"].T, VALUES)
    assert samples["column"].values.tolist() == ["007", "12", "1e5"]
    assert (samples["age"].values[0], samples["age__null"].values.tolist()) == (3, [False, True])


def test_a_platform_annotates_its_probes(saved):
    path = saved("family.soft", SAMPLES["family.soft"])
    assert arm.open(path)["symbol"].values.tolist() == ["a", "b", ""]
    path = saved("two.soft", "GPL2".join(SAMPLES["family.soft"].rsplit("GPL1", 1)))
    with pytest.raises(arm.ArmillaryError, match="`table`: GPL1, GPL2"):
        arm.open(path)
    assert arm.open(path, table="GPL2")["X"].values.tolist() == [[99], [4]]


@pytest.mark.parametrize(
    ("content", "is_matrix"),
    [
        (',a,b\n"TP53",1,2\n"MYC",3,4\n', True),
        ("a|b\nTP53|1|2\nMYC|3|4\n", True),
        ("Geneid,a,b\n7157,1,2\n4609,3,4\n", True),
        ("# featureCounts\nGeneid|Chr|Start|Length|a|b\nMYC|8|9|5|1|2\nRB1|X|7|6|3|4\n", True),
        ("gene_id,gene_name,a,b\nE1,TP53,1,2\nE2,MYC,3,4\n", True),
        (",ra,dec\n0,1.5,2\n1,3.5,4\n", False),
        ("name,ra,dec\nM31,1.5,2\nM33,3.5,4\n", False),
        ("gene,peak,a,b\nTP53,G1,1,2\nMYC,S,3,4\n", False),
    ],
)
def test_only_plain_matrices_get_default_features(saved, content, is_matrix):
    path = saved("table.txt", content)
    assert ("features" in arm.open(path).attrs) == is_matrix
    assert "X" not in arm.open(path, format="text")
    assert arm.open(path, format="matrix")["X"].shape == (2, 2)


def test_repeated_genes_get_distinct_names_as_features(saved):
    path = saved("twice.csv", "gene,a,b\nA,1,2\nA,3,4\nA-1,5,6\n")
    assert arm.open(path)["gene"].values.tolist() == ["A", "A", "A-1"]
    assert arm.open(path, transpose=True)["column"].values.tolist() == ["A", "A-2", "A-1"]


@pytest.mark.parametrize("transpose", [False, True])
def test_a_matrix_of_many_blocks(saved, monkeypatch, transpose):
    monkeypatch.setattr(text, "BLOCK_BYTES", 500)
    values = np.arange(900.0).reshape(300, 3)
    values[-1, -1] = 0.5
    rows = "".join(f"g{n}|{a:g}|{b:g}|{c:g}\n" for n, (a, b, c) in enumerate(values))
    matrix = arm.open(saved("long.tsv", f"gene|a|b|c\n{rows}"), transpose=transpose)
    assert_array_equal(matrix["X"], values.T if transpose else values)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("old.gct", "-2|4", "-2", "Line 5 of"),
        ("old.gct", "3|2\n", "4|2\n", "promises 4 rows of values, but it has 3"),
        ("old.gct", "3|2\n", "3|3\n", "promises 3 columns"),
        ("old.gct", "#1.2\n", "", "should be #1.2 or #1.3"),
        ("old.gct", "3|2\n", "three\n", "Line 2 of"),
        ("old.gct", NAMED_BODY, "", "no rows"),
        ("new.txt", "3|na\n", "3|4|5\n", "Line 4 of .* annotates 3 columns"),
        ("full.txt", "-2", "failed", "'GSM1' .* 'failed' in line 5 of"),
        ("series.txt", "!series_matrix_table_end\n", "", "cut short"),
        ("series.txt", "-2|4", "-2|4|5", "Line 7 of"),
        ("series.txt", BODY, "", "is empty"),
        ("full.soft", "99|7\n!dataset_table_end\n", "9", "cut short"),
        ("family.soft", "1e5|99", "12|99", "12 is repeated in the table of GSM2"),
        ("family.soft", "|VALUE|", "|SIGNAL|", "no column ID_REF or VALUE"),
        ("bare.pcl", "|", ";", "Line 1 .* with tabs"),
        ("bare.pcl", SAMPLES["bare.pcl"], "\n\n", "is empty"),
    ],
)
def test_faults_name_the_file_the_line_and_the_cause(saved, name, old, new, message):
    path = saved(name, SAMPLES[name].replace(old, new))
    with pytest.raises(arm.ArmillaryError, match=message) as error:
        arm.open(path)
    assert str(path) in str(error.value)


def test_a_word_for_gaps_can_be_named(saved, tmp_path):
    path = saved("old.gct", SAMPLES["old.gct"].replace("|NA", "|failed"))
    assert_array_equal(arm.ingest(path, tmp_path / "out.zarr", missing="failed")["X"], VALUES)


def test_som_pak_data(saved):
    rows = arm.open(saved("d.dat", "# made by hand\n2\n#n a b\n1.5 x one label\n\n-2 4\n0 99 c\n"))
    assert_array_equal(rows["X"], VALUES)
    assert rows["label"].values.tolist() == ["one label", "", "c"]
    assert rows["column"].values.tolist() == ["a", "b"]


def test_a_codebook_runs_along_its_rows(saved):
    nodes = "".join(f"{x} {y} label\n" for y in range(2) for x in range(3))
    codebook = read_codebook(saved("map.cod", f"2 hexa 3 2 bubble\n#n x y\n{nodes}"))
    assert codebook[1:] == ((2, 3), True, ["x", "y"])
    assert codebook.nodes.reshape(2, 3, 2)[1, 2].tolist() == [2, 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("2\n1 2\n", "is not a codebook"),
        ("2 rect 2 1 bubble\n1 2\n", "has 1 nodes, but .* 2 × 1"),
        ("2 rect 2 1 bubble\n1 2\n3\n", "Line 3 .* has 1 of its 2 values"),
        ("2 rect 2 1 bubble\n1 2\n3 Dove\n", "Line 3 .*'Dove'"),
        ("2 rect 2 1 bubble\n1 2\n3 x\n", "Node 2 .* lacks a value"),
        ("a,b\n1,2\n", "Line 1 .* dimension"),
        ("", "no vectors"),
    ],
)
def test_bad_codebooks(saved, content, message):
    with pytest.raises(arm.ArmillaryError, match=message):
        read_codebook(saved("map.cod", content))
