import gzip

import pytest

from armillary.analysis.enrichment import memberships
from armillary.errors import ArmillaryError

TEXT = "cycle\té\tCLN1\tCLN2\n"


def test_an_open_quote_loses_no_set(tmp_path):
    path = tmp_path / "sets.gmt"
    path.write_bytes(b'"a, b"\t"open\tX\t"Y"\r\n\r\nc \ttext\tZ\t\r\n')
    assert memberships(path).values.tolist() == [["a, b", "X"], ["a, b", "Y"], ["c", "Z"]]


def test_a_set_of_one_gene_needs_no_list():
    assert memberships({"one": "CLN1", "two": {"CLN2"}})["name"].tolist() == ["CLN1", "CLN2"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("cut.gmt.gz", gzip.compress(TEXT.encode())[:20], "ended before"),
        ("latin.gmt", TEXT.encode("latin-1"), "Save it as UTF-8"),
        ("spaces.gmt", TEXT.replace("\t", " ").encode(), "separated by tabs"),
    ],
    ids=["cut short", "latin", "spaces"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ArmillaryError, match=message):
        memberships(tmp_path / name)
