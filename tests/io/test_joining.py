import pandas as pd
import pytest

import armillary as arm
from tables import contents

BIG = 2**60


def test_columns_are_added_by_exact_id_in_the_catalogues_order(tmp_path):
    sky = pd.DataFrame({"id": pd.array([BIG + 2, BIG + 1, None, BIG + 2, 0]), "z": range(5)})
    (tmp_path / "z.csv").write_text(f"ID,z,kind\n{BIG + 2},0.5,QSO\n0,-1,S\n,9,G\n{BIG},1.5,G\n")
    joined = arm.ingest(
        sky, tmp_path / "t.zarr", join=tmp_path / "z.csv", join_on="id=ID", missing="z_joined=-1"
    )
    assert contents(joined) == {
        "id": [BIG + 2, BIG + 1, None, BIG + 2, 0],
        "z": [0, 1, 2, 3, 4],
        "z_joined": [0.5, None, None, 0.5, None],
        "kind": ["QSO", "", "", "QSO", "S"],
    }


def test_text_ids_keep_their_zeros_and_a_filter_sees_the_labels(tmp_path):
    (tmp_path / "a.csv").write_text("id,g\n007,1\n7,2\n8,3\n")
    (tmp_path / "b.csv").write_text("id,label\n7,1\n8,0\n")
    options = {"join": tmp_path / "b.csv", "join_on": "id", "where": "label == 1", "columns": "g"}
    assert contents(arm.ingest(tmp_path / "a.csv", tmp_path / "t.zarr", **options)) == {"g": [2]}


@pytest.mark.parametrize(
    ("ids", "join_on", "message"),
    [
        ([1, 1], "id", "repeats 1 ids, such as 1"),
        ([8, 9], "id", "No id of .* occurs in"),
        ([1.2e18, 2.0], "id", "rounded number"),
        ([float(2**53 + 1), 2.0], "id", "rounded number"),
        ([1, 2], "id=ID", "no column ID"),
        ([1, 2], None, "join_on="),
        ([1, 2], {"id": "id", "z": "z"}, "one pair of columns"),
    ],
)
def test_a_doubtful_join_is_refused(ids, join_on, message, tmp_path):
    with pytest.raises(arm.ArmillaryError, match=message):
        arm.ingest(
            {"id": [1, 2]}, tmp_path / "t.zarr", join={"id": ids, "z": [1, 2]}, join_on=join_on
        )


def test_a_join_without_a_match_is_reported_under_a_filter_too(tmp_path):
    options = {"join": {"id": [9], "z": [1]}, "join_on": "id", "where": "id > 1"}
    with pytest.warns(UserWarning, match="No id of"):
        arm.ingest({"id": [1, 2]}, tmp_path / "t.zarr", **options)
