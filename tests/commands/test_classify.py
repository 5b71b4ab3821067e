"""`classify` and `fit hierarchy`, as commands and as steps of a recipe."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import armillary as arm
from armillary.estimators import labels
from command_line import refusal, type_in

QUICK = "--nodes 60 --basis 16 --max-iter 6"


@pytest.fixture(autouse=True)
def sky(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return arm.simulate("sky.zarr", rows=1500)


def test_it_validates_labels_and_labels_again(sky):
    report = type_in(
        f"classify sky.zarr --label group -o out.zarr --members 2 --folds 2 {QUICK} "
        "--against true_mag_I --against class"
    ).out
    labelled = arm.open("out.zarr")
    confusion = arm.load("out.zarr").confusion_
    accuracy = float(re.search(r"Accuracy (\S+)", report)[1])
    assert accuracy == pytest.approx(np.trace(confusion) / 1500, abs=1e-4)
    assert confusion.sum(axis=1).round().to_dict() == dict(sky["group"].to_series().value_counts())
    assert (labelled["predicted"] == labelled["group"]).mean() > 0.8
    assert f"{int(labelled['unlike_any'].sum())} are unlike any class" in report

    line = arm.completeness_and_purity(labelled, "true_mag_I").iloc[0]
    assert re.search(rf"Against true_mag_I:\n.*\n{line['class']} +{line.low:.6g} ", report)
    assert "Against the threshold" in report
    type_in("report out.zarr -o out.html")
    page = Path("out.html").read_text("utf-8")
    assert "Purity against true_mag_I" in page
    assert "Completeness and purity against class" in page
    assert labelled["held_out"].all()
    assert_allclose(pd.crosstab(labelled["group"].values, labelled["predicted"].values), confusion)

    type_in("project out.zarr sky.zarr -o again.zarr")
    whole = arm.PPSCommittee(n_members=2, n_nodes=60, basis=16, max_iter=6).fit(sky, "group")
    assert_allclose(arm.open("again.zarr")["probabilities"], whole.predict_proba(sky), atol=1e-6)
    type_in("export out.zarr -o out.csv")
    assert_array_equal(pd.read_csv("out.csv")["predicted"], labelled["predicted"])
    assert "PPSCommittee" in type_in("info out.zarr").out


@pytest.mark.parametrize(
    ("sample", "option", "used"), [(100, "", 2), (100, "--folds 5", 5), (10_000, "", 5)]
)
def test_large_classes_take_two_folds_unless_more_are_asked_for(sample, option, used, monkeypatch):
    monkeypatch.setattr(labels, "SAMPLE_ROWS", sample)
    line = f"classify sky.zarr --label 'id > 700' --method posterior {QUICK} {option} -o a.zarr"
    said = type_in(line)
    assert f"Cross-validating in {used} folds" in said.err
    assert arm.load("a.zarr").folds == (5 if option else "auto")


def test_a_column_without_values_does_not_hide_the_confusion_matrix():
    line = f"classify sky.zarr --label class --method posterior --folds 2 {QUICK} -o out.zarr"
    said = type_in(f"{line} --against 'log(-1 - redshift)'").out
    assert "Accuracy" in said
    assert "not listed. No training row" in said


def test_a_recipe_classifies_another_table_and_grows_a_tree(tmp_path):
    rng = np.random.default_rng(0)
    kind = rng.integers(2, size=400)
    table = pd.DataFrame(rng.normal(size=(400, 3)) + 6 * kind[:, None], columns=list("abc"))
    table.assign(kind=np.where(np.arange(400) % 3, kind, -1))[:300].to_csv("known.csv", index=False)
    table[300:].to_csv("new.csv", index=False)
    (tmp_path / "job.toml").write_text("""
        [steps.labels]
        command = "classify"
        catalogue = "known.csv"
        apply = "new.csv"
        label = "kind"
        missing = ["kind=-1"]
        features = ["a", "b", "c"]
        method = "posterior"
        prior = ["0=1", "1=3"]
        output = "labels.zarr"

        [steps.tree]
        command = "fit hierarchy"
        catalogue = "new.csv"
        features = ["*"]
        kind = "ppca"
        centres = ["root=-1,0; 1,0"]
        output = "tree.zarr"
    """)
    type_in("run job.toml")
    assert_array_equal(arm.open("labels.zarr")["predicted"], kind[300:])
    assert_array_equal(arm.load("labels.zarr").priors_, [0.25, 0.75])
    assert_array_equal(arm.load("tree.zarr").predict("new.csv"), kind[300:])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("classify sky.zarr", "--label is missing"),
        ("classify sky.zarr --label kind", "kind"),
        ("classify sky.zarr --label class --against depth", "--against is wrong"),
        ("classify sky.zarr --label class --against id --folds 0", "needs out-of-fold"),
        ("classify sky.zarr --label redshift", "continuous"),
        ("classify sky.zarr --label class --prior star", "CLASS=SHARE"),
        ("classify sky.zarr --label class --prior star=1", "galaxy, quasar, star"),
        ("classify sky.zarr --label class --method manifold --members 3", "needs a committee"),
        ("classify sky.zarr --label class --apply few.csv", "mag_U"),
        ("fit hierarchy sky.zarr --centres root=left", "2 coordinates each"),
        ("fit hierarchy sky.zarr --kind ppca", "cannot use limits"),
    ],
)
def test_faults_are_named_and_nothing_is_written(line, message, tmp_path):
    (tmp_path / "few.csv").write_text("a,b\n1,2\n3,4\n")
    assert message in refusal(f"{line} -o out.zarr")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["few.csv", "sky.zarr"]
