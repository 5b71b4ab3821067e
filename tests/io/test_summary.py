import json

import numpy as np
import pandas as pd

import armillary as arm
from armillary.io.info import overview
from armillary.store import columns


def test_gaps_ranges_and_sentinels_over_many_blocks(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 16)
    mags = np.linspace(18, 24, 100)
    mags[[5, 50, 51]], mags[60:80] = 99, np.nan
    frame = pd.DataFrame(
        {
            "id": pd.array([None, *range(2**60, 2**60 + 99)]),
            "g": mags,
            "count": range(100),
            "class": ["STAR"] * 70 + ["QSO"] * 29 + [None],
            "name": map(str, range(100)),
            "empty": np.nan,
            "day": pd.date_range("2020-01-01", periods=100),
            "ok": True,
        }
    )
    summary = json.loads(json.dumps(overview(arm.open(frame)), allow_nan=False))
    found = {c["name"]: (c["gaps"], c["min"], c["max"], c["sentinels"]) for c in summary["columns"]}
    assert summary["rows"] == 100
    assert found["id"] == (1, 2**60, 2**60 + 98, {})
    assert found["g"] == (20, 18, 24, {"99": 3})
    assert found["count"] == (0, 0, 99, {})
    assert found["empty"] == (100, None, None, {})
    assert found["day"][1].startswith("2020-01-01")
    assert [c["values"] for c in summary["columns"][3:5]] == [{"STAR": 70, "QSO": 29}, {}]


def test_zeros_without_an_error_are_suspects_as_in_a_fit(monkeypatch):
    monkeypatch.setattr(columns, "BLOCK_ROWS", 4)
    flux = [0, 0, 0, 0, 0, 0.25, 1.5, 3.5]
    table = {"a": flux, "a_err": np.sign(flux) / 10, "b": flux, "b_err": [0.1] * 8, "c": flux}
    found = {c["name"]: (c["min"], c["sentinels"]) for c in overview(arm.open(table))["columns"]}
    assert [found[name] for name in "abc"] == [(0.25, {"0": 5}), (0, {}), (0, {})]
